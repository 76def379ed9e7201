// Starts the views, switches between them, and says when the server needs a key or is gone.

import { markAnswersOnLeaving, resumeAnswers } from "./answering.js";
import { hasKey, setKey } from "./api.js";
import { startChat } from "./chat.js";
import { showUnsaved, startChatList } from "./chat-list.js";
import { startChats } from "./chats.js";
import { startComposer } from "./composer.js";
import { startConnect } from "./connect.js";
import { byId, focusPrompt, setText } from "./dom.js";
import { redrawPlainText } from "./markdown.js";
import { startPicker } from "./picker.js";
import { onServerChange, refresh, server, watchServer } from "./server.js";
import { startSettings } from "./settings.js";
import { showStatus } from "./status.js";

const viewButtons = document.querySelectorAll("nav button");
const keyForm = byId("key-form");
let troubled = false;

function showView(view) {
  document.body.dataset.view = view;
  for (const button of viewButtons) button.ariaPressed = String(button.dataset.view === view);
}

function showServer() {
  const { problem, props } = server;
  const locked = problem?.status === 401;
  setText(byId("trouble"), problem?.message ?? "");
  byId("trouble").hidden = !problem || locked;
  showKeyForm(locked);
  showStatus(props);
  if (troubled && !problem) redrawPlainText();
  troubled = Boolean(problem);
}

function showKeyForm(locked) {
  setText(byId("key-problem"), locked && hasKey() ? "That key is wrong." : "");
  if (keyForm.hidden !== locked) return;
  const focused = keyForm.contains(document.activeElement);
  keyForm.hidden = !locked;
  // In the middle of a message, the next words must not go into the key's field.
  if (locked && !byId("prompt").value) byId("key").focus();
  if (!locked && focused) focusPrompt();
}

for (const button of viewButtons) button.addEventListener("click", () => showView(button.dataset.view));
// A wider window shows that view beside the chat, and has no button to leave it by.
addEventListener("resize", () => document.querySelector("nav [aria-pressed=true]").offsetParent || showView("chat"));
keyForm.addEventListener("submit", async (event) => {
  event.preventDefault();
  setKey(byId("key").value);
  await refresh();
  if (!keyForm.hidden) byId("key").select();
});

onServerChange(showServer);
markAnswersOnLeaving();
startChatList(() => showView("chat"));
startComposer();
startSettings();
startPicker();
startConnect();
startChat(startChats(showUnsaved));
watchServer().then(resumeAnswers);
