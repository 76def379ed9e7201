// A chat as a file. It holds the versions of the messages that are shown.

import { element } from "./dom.js";
import { asMessages, fenced, withFiles } from "./messages.js";

const VERSION = 1; // of the JSON
const REVOKE_MS = 60_000;

/** Also a request that /v1/chat/completions accepts. */
export async function exportJson(chat) {
  await chat.load();
  const head = { pintpot_chat_version: VERSION, title: chat.get("title"), model: chat.get("model") };
  const body = { ...head, ...chat.get("sampling"), messages: asMessages(chat, withDraft(chat)) };
  download(chat, "json", JSON.stringify(body, null, 2));
}

export async function exportMarkdown(chat) {
  await chat.load();
  const parts = [`# ${chat.get("title")}`];
  if (chat.get("system")) parts.push("## System prompt", chat.get("system"));
  for (const turn of withDraft(chat)) {
    const { content, reasoning, model } = chat.answerTo(turn);
    const images = turn.attachments.filter(({ url }) => url).map(({ url }) => `![image](${url})`);
    parts.push("## You", ...images, withFiles(turn));
    if (content || reasoning) parts.push(`## ${model ?? "Model"}`, reasoning && `Reasoning:\n${fenced(reasoning)}`, content);
  }
  download(chat, "md", parts.filter(Boolean).join("\n\n"));
}

function withDraft(chat) {
  const draft = { id: "draft", question: chat.get("draft", ""), attachments: chat.get("attachments", []) };
  return [...chat.branch(), ...(draft.question || draft.attachments.length ? [draft] : [])];
}

function download(chat, extension, text) {
  const href = URL.createObjectURL(new Blob([text, "\n"], { type: "application/octet-stream" }));
  const name = chat.get("title").replace(/[^\p{L}\p{M}\p{N}]+/gu, " ").trim().slice(0, 60) || "chat";
  element("a", { href, download: `${name}.${extension}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), REVOKE_MS);
}
