// The list of saved chats, and the dialog that renames, exports or deletes one.

import { current, newChat, onOpen } from "./chat.js";
import { chats, LISTED, onChange } from "./chats.js";
import { button, byId, element, focusPrompt, setText } from "./dom.js";
import { exportJson, exportMarkdown } from "./export.js";

const DAY_MS = 86_400_000;
const dialog = byId("chat-dialog");
let chosen = null; // the chat that the dialog is for
let shown = "";

export function startChatList(showChat) {
  byId("new-chat").addEventListener("click", () => {
    showChat();
    newChat();
  });
  byId("chat-list").addEventListener("click", (event) => {
    if (!event.target.closest("a")) return;
    showChat();
    focusPrompt();
  });
  byId("chat-name").addEventListener("input", (event) => {
    event.target.setCustomValidity(event.target.value.trim() ? "" : "A chat needs a name.");
  });
  dialog.querySelector("form").addEventListener("submit", (event) => {
    event.preventDefault();
    chosen.set("title", byId("chat-name").value.trim());
    chosen.set("renamed", true);
    dialog.close();
  });
  byId("close-chat-dialog").addEventListener("click", () => dialog.close());
  byId("export-markdown").addEventListener("click", () => exportMarkdown(chosen));
  byId("export-json").addEventListener("click", () => exportJson(chosen));
  byId("delete-chat").addEventListener("click", () => {
    if (!confirm(`Delete “${chosen.get("title")}”? This cannot be undone.`)) return;
    dialog.close();
    chosen.delete();
  });
  dialog.addEventListener("close", () => (byId(`options-${chosen.id}`) ?? byId("new-chat")).focus());
  onChange((_, name) => (!name || LISTED.includes(name)) && show());
  onOpen(show);
}

/** Says so for as long as any chat is only in this tab's memory. */
export function showUnsaved(failures) {
  byId("unsaved").hidden = !failures.size;
  if (!failures.size) return;
  const [error] = failures.values();
  const names = [...failures.keys()].map((id) => chats.get(id)?.get("title")).filter(Boolean);
  const what = names.length ? `Not saved: ${names.map((name) => `“${name}”`).join(", ")}.` : "Chats cannot be saved.";
  const why = {
    QuotaExceededError: "The browser's storage is full. Delete some chats, or export this one before you close the tab.",
    VersionError: "A newer pintpot saved the chats in this browser. Upgrade pintpot to see them.",
    InvalidStateError: "The browser has closed its storage. Export the chat, and then reload.",
  }[error?.name];
  setText(byId("unsaved"), `${what} ${why ?? "The browser does not let this page store data. Export the chat to keep it."}`);
}

function show() {
  const listed = [...chats.values()].filter((chat) => chat.get("title"));
  listed.sort((a, b) => b.get("updated", 0) - a.get("updated", 0));
  const rows = listed.map((chat) => [chat.id, chat.get("title"), age(chat.get("updated", 0)), !chat.get("leaf"), chat === current]);
  if (shown === JSON.stringify(rows)) return;
  shown = JSON.stringify(rows);
  const focused = document.activeElement.id;
  const nodes = rows.flatMap(([id, title, heading, draft, open], index) => {
    const link = element("a", { id: `open-${id}`, href: `#${id}`, title, className: draft ? "draft" : "", dir: "auto" }, title);
    link.ariaCurrent = open ? "page" : null;
    const options = button("⋯", () => openDialog(chats.get(id)));
    Object.assign(options, { id: `options-${id}`, ariaLabel: `Rename, export or delete ${title}` });
    const row = element("div", { className: "chat-row" }, link, options);
    return heading === rows[index - 1]?.[2] ? [row] : [element("h2", {}, heading), row];
  });
  byId("chat-list").replaceChildren(...nodes);
  if (/^(open|options)-/.test(focused)) byId(focused)?.focus();
}

function age(time) {
  const days = (new Date().setHours(24, 0, 0, 0) - time) / DAY_MS;
  return days <= 1 ? "Today" : days <= 2 ? "Yesterday" : days <= 7 ? "Last 7 days" : "Earlier";
}

function openDialog(chat) {
  chosen = chat;
  byId("chat-name").value = chat.get("title");
  byId("chat-name").setCustomValidity("");
  dialog.showModal();
  byId("chat-name").select();
}
