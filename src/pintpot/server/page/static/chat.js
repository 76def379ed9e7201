// The conversation: sending, streaming, stopping and starting again.

import { AnswerView } from "./answer.js";
import { chunks } from "./api.js";
import { attachments, setAttachments, startAttachments, thumbnail } from "./attachments.js";
import { byId, element } from "./dom.js";
import { rate } from "./format.js";
import { recall, remember } from "./stored.js";

const SPEED_WINDOW = 64; // tokens
const NEAR_BOTTOM_PIXELS = 40;

const prompt = byId("prompt");
let turns = recall("turns", []); // of { question, images, answer }
let running = null; // the AbortController of the answer under way
let following = true; // until the reader scrolls up

export function startChat() {
  byId("composer").addEventListener("submit", async (event) => {
    event.preventDefault();
    const images = await attachments();
    if (!running && (prompt.value.trim() || images.length)) send(prompt.value, images);
  });
  prompt.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("composer").requestSubmit();
  });
  prompt.addEventListener("input", fitPrompt);
  byId("stop").addEventListener("click", () => running?.abort());
  byId("new-chat").addEventListener("click", newChat);
  addEventListener("pagehide", keepTurns);
  followNewText();
  startAttachments();
  for (const turn of turns) addTurn(turn).showEnded(turn.answer);
}

function newChat() {
  running?.abort();
  turns = [];
  keepTurns();
  byId("messages").replaceChildren();
  prompt.focus();
}

function addTurn({ question, images = [] }) {
  const view = new AnswerView();
  const shown = images.length ? [element("div", { className: "images" }, ...images.map(thumbnail))] : [];
  byId("messages").append(element("article", { className: "user" }, ...shown, question), view.node);
  return view;
}

async function send(question, images) {
  const answer = { content: "", reasoning: "", ending: "Stopped" }; // until the server says otherwise
  const messages = [...turns.flatMap(asMessages), asked(question, images)];
  turns.push({ question, images, answer });
  const view = addTurn(turns.at(-1));
  setPrompt("");
  setAttachments([]);
  following = true;
  setRunning(new AbortController());
  try {
    await stream(messages, answer, view);
  } catch (error) {
    if (error.name !== "AbortError") Object.assign(answer, { ending: "", error: error.message });
    if (answer.error && !isAnswered(answer)) await offerAgain(question, images);
  }
  view.showEnded(answer);
  setRunning(null);
  keepTurns();
}

/** A tab may store about 5 MB. If the images are more, at least the words outlive a reload. */
function keepTurns() {
  if (!remember("turns", turns)) remember("turns", turns.map(({ images, ...rest }) => rest));
}

async function offerAgain(question, images) {
  if (prompt.value || (await attachments()).length) return;
  setPrompt(question);
  setAttachments(images);
}

function asked(question, images) {
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text: question }] : question };
}

const isAnswered = (answer) => Boolean(answer.content || answer.reasoning);

/** Reasoning goes back too: without it, the prompt would not match the cache. */
function asMessages({ question, images = [], answer }) {
  if (!isAnswered(answer)) return [];
  return [
    asked(question, images),
    { role: "assistant", content: answer.content, reasoning_content: answer.reasoning },
  ];
}

async function stream(messages, answer, view) {
  const body = { messages, stream: true, ...(!byId("think").checked && { enable_thinking: false }) };
  const arrivals = [];
  view.showGrowing(answer, "Reading the prompt…");
  for await (const { choices: [choice], timings } of chunks("v1/chat/completions", body, running.signal)) {
    const { content = "", reasoning_content: reasoning = "" } = choice.delta;
    answer.content += content;
    answer.reasoning += reasoning;
    if (content || reasoning) view.showGrowing(answer, liveSpeed(arrivals));
    if (choice.finish_reason) {
      answer.ending = choice.finish_reason === "length" ? "Cut at the token limit" : "";
      answer.timings = timings;
    }
  }
}

/** Notes one more chunk. Nearly every chunk is one token; the server's own count comes last. */
function liveSpeed(arrivals) {
  if (arrivals.push(performance.now()) > SPEED_WINDOW) arrivals.shift();
  const seconds = (arrivals.at(-1) - arrivals[0]) / 1000;
  return seconds > 0.05 ? `${rate((arrivals.length - 1) / seconds)} tokens/s` : "Writing…";
}

function setRunning(controller) {
  running = controller;
  byId("stop").hidden = !running;
  byId("send").hidden = Boolean(running);
}

function setPrompt(text) {
  prompt.value = text;
  fitPrompt();
}

function fitPrompt() {
  prompt.style.height = "auto";
  if (prompt.value) prompt.style.height = `${prompt.scrollHeight}px`;
}

function followNewText() {
  const scroller = byId("scroller");
  let lastTop = 0;
  scroller.addEventListener("scroll", () => {
    const below = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
    following = below < NEAR_BOTTOM_PIXELS || (following && scroller.scrollTop >= lastTop);
    lastTop = scroller.scrollTop;
  });
  // Unfolding some reasoning must not carry the reader to its end.
  scroller.addEventListener("click", (event) => {
    if (event.target.closest("summary") && !running) following = false;
  });
  const resizes = new ResizeObserver(() => {
    if (following) scroller.scrollTop = scroller.scrollHeight;
  });
  resizes.observe(byId("messages"));
  resizes.observe(byId("attachments")); // which take their room from the conversation
}
