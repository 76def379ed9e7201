// The choice of model. Each chat has its own, which the server loads at the chat's next message.

import { current, onOpen } from "./chat.js";
import { onChange } from "./chats.js";
import { byId, element, setText } from "./dom.js";
import { count } from "./format.js";
import { modelOf, onServerChange, server } from "./server.js";

const picker = byId("model");

export function startPicker() {
  picker.addEventListener("change", () => current.set("model", picker.value));
  onChange((chat, name) => chat === current && (!name || name === "model") && show());
  onServerChange(show);
  onOpen(show);
}

function show() {
  const { names, props } = server;
  const model = modelOf(current);
  // Touching the options would close the list under the user's pointer.
  if (JSON.stringify([...picker.options].map(({ value }) => value)) !== JSON.stringify(names)) {
    picker.replaceChildren(...names.map((name) => element("option", { value: name }, name)));
  }
  if (model.name && picker.value !== model.name) picker.value = model.name;
  picker.hidden = !names.length;
  byId("no-models").hidden = !props || names.length > 0;
  setText(byId("model-state"), props && model.name ? stateOf(model, props) : "");
}

function stateOf({ name, context, device }, props) {
  const latest = props.model_alias === name;
  if (latest && !props.is_sleeping) return `${count(context)} tokens of context · ${device}`;
  return latest && props.status.value === "loading" ? "Loading…" : "Loads with your next message";
}
