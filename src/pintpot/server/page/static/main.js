// Starts the views, asks for the key, and keeps the status fresh.

import { hasKey, json, setKey } from "./api.js";
import { startChat } from "./chat.js";
import { loadClients } from "./connect.js";
import { byId } from "./dom.js";
import { count } from "./format.js";
import { showStatus } from "./status.js";

const POLL_MS = 1000;

const viewButtons = document.querySelectorAll("nav button");
let described = ""; // the server that the clients' settings were written for

function showView(view) {
  document.body.dataset.view = view;
  for (const button of viewButtons) button.ariaPressed = String(button.dataset.view === view);
}

async function refresh() {
  try {
    const props = await json("props");
    byId("key-form").hidden = byId("trouble").hidden = true;
    showStatus(props);
    await describe(props);
  } catch (error) {
    described = ""; // it may come back with other settings
    byId("trouble").textContent = error.message;
    byId("trouble").hidden = error.status === 401;
    if (error.status === 401) askForKey();
  }
}

async function describe(props) {
  const context = count(props.default_generation_settings.n_ctx);
  const text = `${props.model_alias} · ${context} tokens of context · ${props.device}`;
  byId("attach").hidden = !props.modalities.vision;
  if (text === described) return;
  byId("model").textContent = text;
  byId("think-label").hidden = !props.chat_template.includes("enable_thinking");
  await loadClients();
  described = text;
}

function askForKey() {
  byId("key-form").hidden = false;
  byId("key-problem").textContent = hasKey() ? "That key is wrong." : "";
  byId("key").select();
  byId("key").focus();
}

async function poll() {
  if (!document.hidden && byId("key-form").hidden) await refresh();
  setTimeout(poll, POLL_MS);
}

for (const button of viewButtons) button.addEventListener("click", () => showView(button.dataset.view));
byId("key-form").addEventListener("submit", async (event) => {
  event.preventDefault();
  setKey(byId("key").value);
  await refresh();
  if (byId("key-form").hidden) byId("prompt").focus();
});
startChat();
poll();
