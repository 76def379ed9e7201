// The chats, as data. A chat is a tree of turns: a retry or an edit is a new branch, so it loses nothing.
//
// A chat's entries are:
//   title, renamed, updated   for the list. A chat with no title is blank, and is not listed
//   turn:ID                   { id, parent, created, question, attachments }
//   answer:ID                 { content, reasoning, ending, error, timings, model }
//   leaf                      a turn of the branch that is shown
//   first                     the first turn that the model sees, once the context has filled
//   draft, attachments        the message that is being written
//   model, think, system, sampling

import { recall, remember } from "./session.js";
import { entriesNamed, entriesOf, erase, isSaved, startStorage, write } from "./stored.js";

export const LISTED = ["title", "updated", "leaf"];
const TITLE_CHARACTERS = 60;

export const chats = new Map();
const listeners = [];

/** `listener(chat, name)` hears of each change. With no name, anything may have changed. */
export const onChange = (listener) => listeners.push(listener);

const announce = (chat, name) => listeners.forEach((listener) => listener(chat, name));

// crypto.randomUUID is missing over plain HTTP.
export const newId = () => Array.from(crypto.getRandomValues(new Uint32Array(2)), (part) => part.toString(36)).join("");

export function chatById(id) {
  if (!chats.has(id)) chats.set(id, new Chat(id));
  return chats.get(id);
}

class Chat {
  running = null; // { turn, controller, progress } of the answer that this tab is fetching
  deleted = false;
  #values = new Map();
  #loading = null;

  constructor(id) {
    this.id = id;
  }

  get(name, fallback) {
    return this.#values.get(name) ?? fallback;
  }

  set(name, value, lazy = false) {
    if (this.deleted) return;
    write({ chat: this.id, name, value }, lazy);
    this.receive(name, value);
  }

  /** A value that needs no saving. */
  receive(name, value) {
    this.#values.set(name, value);
    announce(this, name);
  }

  /** What is in memory already is never older than what was read. */
  fill(entries) {
    for (const { name, value } of entries) if (!this.#values.has(name)) this.#values.set(name, value);
  }

  load() {
    return (this.#loading ??= entriesOf(this.id)
      .then((entries) => this.fill(entries), () => {})
      .then(() => announce(this)));
  }

  delete(tellOthers = true) {
    this.deleted = true;
    this.running?.controller.abort();
    chats.delete(this.id);
    erase(this.id, tellOthers);
    announce(this);
  }

  /** The turns that follow `parent`, oldest first. The first turns have the parent null. */
  children(parent) {
    const turns = [...this.#values].filter(([name, turn]) => name.startsWith("turn:") && turn.parent === parent);
    return turns.map(([, turn]) => turn).sort((a, b) => a.created - b.created);
  }

  /** The turns from the first to this one. */
  pathTo(id) {
    const path = [];
    for (let turn = this.get(`turn:${id}`); turn; turn = this.get(`turn:${turn.parent}`)) path.unshift(turn);
    return path;
  }

  /** The turns that are shown. */
  branch() {
    const path = this.pathTo(this.get("leaf"));
    for (let next; (next = this.children(path.at(-1)?.id ?? null).at(-1)); ) path.push(next);
    return path;
  }

  answerTo(turn) {
    return this.get(`answer:${turn.id}`, { content: "", reasoning: "", ending: "writing" });
  }

  addTurn(parent, question, attachments) {
    const turn = { id: newId(), parent, created: Date.now(), question, attachments };
    this.nameAfter(question, attachments);
    this.set(`turn:${turn.id}`, turn);
    this.set("leaf", turn.id);
    this.set("updated", turn.created);
    return turn;
  }

  /** Until its first message is sent, or it is renamed, a chat is named after that message. */
  nameAfter(text, attachments) {
    if (this.get("leaf") || this.get("renamed")) return;
    const words = (text.trim() || attachments[0]?.name || "").slice(0, 1000).replace(/\s+/g, " ");
    const title = [...words].slice(0, TITLE_CHARACTERS).join("");
    if (title === this.get("title", "")) return;
    this.set("title", title);
    this.set("updated", Date.now());
  }
}

/** `failed` gets a Map, by chat id, of the errors that are keeping chats from being saved. */
export function startChats(failed) {
  let carried = null;
  startStorage({
    changed: ({ chat, name, value }) => chatById(chat).receive(name, value),
    deleted: (chat) => chats.get(chat)?.delete(false),
    failed(failures) {
      if (carried && isSaved(carried.id)) remember("turns", null);
      failed(failures);
    },
  });
  carried = carryOver(recall("turns", []));
  Promise.all(LISTED.map(entriesNamed)).then(
    (lists) => {
      for (const entry of lists.flat()) chatById(entry.chat).fill([entry]);
      announce(null);
    },
    (error) => failed(new Map([[null, error]])),
  );
  return carried;
}

/** The one chat that version 1 kept. */
function carryOver(turns) {
  if (!turns.length) return null;
  const endings = { Stopped: "stopped", "Cut at the token limit": "length" };
  const chat = chatById(newId());
  let parent = null;
  for (const { question, images = [], answer } of turns) {
    parent = chat.addTurn(parent, question, images).id;
    chat.set(`answer:${parent}`, { ...answer, ending: answer.error ? "failed" : (endings[answer.ending] ?? "done") });
  }
  return chat;
}
