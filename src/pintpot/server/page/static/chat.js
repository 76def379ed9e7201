// Shows the chat that the address names, and keeps it in step with its data.

import { AnswerView } from "./answer.js";
import { chatById, newId, onChange } from "./chats.js";
import { button, byId, element, focusPrompt } from "./dom.js";
import { QuestionView } from "./question.js";
import { follow, startScrolling } from "./scrolling.js";
import { onServerChange } from "./server.js";

export let current = null;

const views = new Map(); // by turn id
const openers = [];
const divider = element(
  "p",
  { className: "divider faint" },
  "The model no longer sees the messages above.",
  button("Include them again", () => current.set("first", null), "small strong"),
);

/** `opener()` is called when another chat comes to be shown. */
export const onOpen = (opener) => openers.push(opener);

export function startChat(first) {
  startScrolling();
  onChange((chat, name) => {
    if (chat !== current || name === "draft") return;
    if (chat.deleted) open(newId(), "replaceState");
    else show();
  });
  onServerChange(show);
  addEventListener("hashchange", () => open(addressed(), "replaceState"));
  open(first?.id ?? addressed(), "replaceState");
}

export function newChat() {
  const before = current;
  if (before.get("title")) {
    open(newId(), "pushState");
    for (const name of ["model", "think"]) if (before.get(name) !== undefined) current.set(name, before.get(name));
  }
  focusPrompt();
}

const addressed = () => location.hash.match(/^#(\w{1,40})$/)?.[1] ?? newId();

const isBlank = (chat) => !chat.get("title") && !chat.get("leaf");

function open(id, how) {
  history[how](null, "", `#${id}`);
  const before = current;
  current = chatById(id);
  current.load();
  if (before && before !== current) before.load().then(() => before !== current && isBlank(before) && !before.deleted && before.delete(false));
  views.clear();
  follow();
  show();
  for (const opener of openers) opener();
}

function show() {
  const chat = current;
  const branch = chat.branch();
  const nodes = branch.flatMap((turn, index) => {
    if (!views.has(turn.id)) views.set(turn.id, [new QuestionView(chat, turn), new AnswerView(chat, turn)]);
    const [question, answer] = views.get(turn.id);
    question.show(chat.children(turn.parent));
    answer.show(index === branch.length - 1);
    return [...(index && turn.id === chat.get("first") ? [divider] : []), question.node, answer.node];
  });
  place(nodes);
  document.title = chat.get("leaf") ? `${chat.get("title")} · pintpot` : "pintpot";
}

/** A node that stays is not moved, which would cost it the selection and the focus. */
function place(nodes) {
  const [messages, wanted] = [byId("messages"), new Set(nodes)];
  for (const node of [...messages.children]) if (!wanted.has(node)) node.remove();
  nodes.forEach((node, index) => messages.children[index] === node || messages.insertBefore(node, messages.children[index] ?? null));
}
