// The box in which the next message is written. What is in it is saved with the chat.

import { ask, contextUsed } from "./answering.js";
import { attachmentItems, onFiles, readAttachment } from "./attachments.js";
import { current, onOpen } from "./chat.js";
import { onChange } from "./chats.js";
import { byId, fitToText, focusPrompt, onClick, setText, submitOnEnter } from "./dom.js";
import { count } from "./format.js";
import { follow } from "./scrolling.js";
import { modelOf, onServerChange } from "./server.js";

const prompt = byId("prompt");
let reading = Promise.resolve(); // one file at a time, so that they keep their order
let listed = null; // the attachments that are shown
let fitted = ""; // the text that the box is sized for
let answering = null;

export function startComposer() {
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    send(current);
  });
  // Send and Stop take each other's place, so the second click of a double click does nothing.
  byId("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
  onClick(byId("stop"), () => current.running?.controller.abort());
  submitOnEnter(prompt);
  prompt.addEventListener("input", () => setDraft(current, "draft", prompt.value));
  byId("think").addEventListener("change", () => current.set("think", byId("think").checked));
  onFiles(attach);
  onChange((chat) => chat === current && show());
  onServerChange(show);
  onOpen(() => {
    byId("attach-problem").textContent = "";
    show();
  });
}

async function send(chat) {
  await Promise.all([reading, chat.load()]);
  const [question, attachments] = [chat.get("draft", ""), chat.get("attachments", [])];
  if (chat.running || !(question.trim() || attachments.length)) return;
  ask(chat, chat.branch().at(-1)?.id ?? null, question, attachments);
  chat.set("draft", "");
  chat.set("attachments", []);
  byId("attach-problem").textContent = "";
}

async function setDraft(chat, name, value) {
  chat.set(name, value);
  await chat.load();
  chat.nameAfter(chat.get("draft", ""), chat.get("attachments", []));
}

function attach(files) {
  const chat = current;
  byId("attach-problem").textContent = "";
  for (const file of files) {
    reading = reading
      .then(() => chat.load())
      .then(() => readAttachment(file, chat.get("attachments", []), modelOf(chat)))
      .then((attachment) => setDraft(chat, "attachments", [...chat.get("attachments", []), attachment]))
      .catch((error) => byId("attach-problem").append(`${error.message}\n`));
  }
  focusPrompt();
}

function show() {
  const chat = current;
  const [draft, model] = [chat.get("draft", ""), modelOf(chat)];
  if (prompt.value !== draft) prompt.value = draft;
  if (fitted !== draft) fitToText(prompt);
  fitted = draft;
  if (listed !== chat.get("attachments")) {
    listed = chat.get("attachments");
    byId("attachments").replaceChildren(...attachmentItems(listed ?? [], (kept) => setDraft(chat, "attachments", kept)));
  }
  byId("think").checked = chat.get("think", true);
  byId("think-label").hidden = !model.name || model.thinks === false;
  showRunning(chat.running);
  const counted = chat.branch().findLast((turn) => chat.answerTo(turn).timings);
  const used = counted && model.context ? contextUsed(chat.answerTo(counted).timings) : 0;
  setText(byId("context"), used ? `${Math.min(Math.ceil((100 * used) / model.context), 100)}% of context` : "");
  byId("context").title = used ? `${count(used)} of ${count(model.context)} tokens` : "";
}

function showRunning(running) {
  if (running === answering) return;
  answering = running;
  // The button that had the keyboard is about to be hidden, or just was.
  const stranded = document.activeElement.matches("body, #send, #stop, #messages button");
  byId("stop").hidden = !running;
  byId("send").hidden = Boolean(running);
  if (running) follow();
  if (stranded && (running || document.activeElement.id === "stop")) focusPrompt();
}
