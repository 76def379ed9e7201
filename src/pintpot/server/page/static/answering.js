// Fetches answers: anew, on from where one stopped, or with less of the chat once the context is full.
//
// An answer's `ending` is writing, done, stopped, interrupted, length, full or failed.

import { chunks } from "./api.js";
import { chatById, chats } from "./chats.js";
import { rate } from "./format.js";
import { asMessages, earlierTurns, isAnswered, withFiles } from "./messages.js";
import { promptProgress } from "./progress.js";
import { modelOf, refresh } from "./server.js";
import { recall, remember } from "./session.js";

const SPEED_WINDOW = 64; // tokens

/** Call this before the chats start, so that an answer is marked before the closing tab saves it. */
export function markAnswersOnLeaving() {
  addEventListener("pagehide", () => {
    for (const chat of chats.values()) {
      if (chat.running) amend(chat, chat.running.turn, { ending: "interrupted" });
    }
  });
}

/** Goes on with the answers that a reload cut off. */
export async function resumeAnswers() {
  const unfinished = Object.entries(recall("answering", {}));
  remember("answering", {});
  if (performance.getEntriesByType("navigation")[0]?.type !== "reload") return;
  for (const [chatId, turnId] of unfinished) {
    const chat = chatById(chatId);
    await chat.load();
    const turn = chat.get(`turn:${turnId}`);
    if (turn && chat.answerTo(turn).ending === "interrupted") answer(chat, turn);
  }
}

export function ask(chat, parent, question, attachments) {
  if (!chat.running) answer(chat, chat.addTurn(parent, question, attachments));
}

/** Adds to whatever the turn's answer already holds. */
export async function answer(chat, turn) {
  if (chat.running) return;
  chat.running = { turn, controller: new AbortController(), progress: null };
  const { name } = modelOf(chat);
  if (name) chat.set("model", name); // so that it stays with its model when others load theirs
  remember("answering", { ...recall("answering", {}), [chat.id]: turn.id });
  amend(chat, turn, { ending: "writing", error: "", timings: null });
  let end;
  // A user who has let old messages go once is not asked again in that chat.
  do end = await stream(chat, turn).catch(failure);
  while (end.ending === "full" && end.error && chat.get("first") && leaveOutOldest(chat, turn));
  chat.running = null;
  if (end.ending !== "interrupted") remember("answering", { ...recall("answering", {}), [chat.id]: undefined });
  amend(chat, turn, end);
}

/** Hides the older half of the chat from the model, so that many more turns will find the rest cached. */
export function leaveOutOldest(chat, turn) {
  const earlier = earlierTurns(chat, turn);
  if (!earlier.length) return false;
  const sizes = earlier.map((each) => withFiles(each).length + chat.answerTo(each).content.length + 1);
  let excess = sizes.reduce((sum, size) => sum + size) / 2;
  const last = sizes.findIndex((size) => (excess -= size) <= 0);
  chat.set("first", (earlier[last + 1] ?? turn).id);
  return true;
}

function amend(chat, turn, changes, lazy = false) {
  chat.set(`answer:${turn.id}`, { ...chat.answerTo(turn), ...changes }, lazy);
}

function failure(error) {
  if (error.name === "AbortError") return { ending: "stopped" };
  // A reload breaks the connection too, so whether the server is down is not saved with the answer.
  if (error.unreachable) return { ending: "interrupted" };
  const full = error.code === "context_length_exceeded" || error.status === 413;
  return { ending: full ? "full" : "failed", error: error.message };
}

async function stream(chat, turn) {
  const { running } = chat;
  const body = {
    model: chat.get("model"),
    messages: asMessages(chat, [...earlierTurns(chat, turn), turn]),
    continue_final_message: isAnswered(chat.answerTo(turn)),
    stream: true,
    return_progress: true,
    ...chat.get("sampling"),
    ...(!chat.get("think", true) && { enable_thinking: false }),
  };
  const arrivals = [];
  let end = { ending: "interrupted" };
  for await (const chunk of chunks("v1/chat/completions", body, running.controller.signal)) {
    const { delta = {}, finish_reason: reason } = chunk.choices?.[0] ?? {};
    const { content, reasoning } = chat.answerTo(turn);
    if (!running.progress && modelOf(chat).context === undefined) await refresh(); // it has just been loaded
    running.progress ??= { text: "Waiting for its turn…" };
    if (chunk.prompt_progress) running.progress = promptProgress(chunk.prompt_progress);
    if (delta.content || delta.reasoning_content) running.progress = { text: liveSpeed(arrivals) };
    const grown = { content: content + (delta.content ?? ""), reasoning: reasoning + (delta.reasoning_content ?? "") };
    amend(chat, turn, { ...grown, model: chunk.model }, true);
    if (reason) end = { ending: endingOf(chat, reason, chunk.timings), timings: chunk.timings };
  }
  return end;
}

export const contextUsed = (timings) => timings.cache_n + timings.prompt_n + timings.predicted_n;

function endingOf(chat, reason, timings) {
  if (reason !== "length") return "done";
  return contextUsed(timings) >= modelOf(chat).context ? "full" : "length";
}

/** Notes one more chunk. Nearly every chunk is one token; the server's own count comes last. */
function liveSpeed(arrivals) {
  if (arrivals.push(performance.now()) > SPEED_WINDOW) arrivals.shift();
  const seconds = (arrivals.at(-1) - arrivals[0]) / 1000;
  return seconds > 0.05 ? `${rate((arrivals.length - 1) / seconds)} tokens/s` : "Writing…";
}
