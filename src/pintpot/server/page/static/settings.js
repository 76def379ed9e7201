// Each chat's system prompt and sampling. An empty field leaves the server's default.

import { current, onOpen } from "./chat.js";
import { onChange } from "./chats.js";
import { byId } from "./dom.js";
import { modelOf } from "./server.js";

const dialog = byId("settings-dialog");
const form = dialog.querySelector("form");
const fields = [...form.querySelectorAll("input")];

export function startSettings() {
  byId("settings").addEventListener("click", openDialog);
  // Each change is saved at once, so that closing the dialog in any way loses nothing.
  form.addEventListener("input", save);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    dialog.close();
  });
  dialog.addEventListener("cancel", (event) => form.reportValidity() || event.preventDefault());
  byId("default-sampling").addEventListener("click", () => {
    for (const field of fields) field.value = "";
    save();
  });
  onChange((chat) => chat === current && mark());
  onOpen(() => {
    dialog.close();
    mark();
  });
}

function openDialog() {
  const model = modelOf(current);
  const defaults = ((current.get("think", true) || !model.thinks) && model.sampling) || {}; // not thinking has its own
  byId("system").value = current.get("system", "");
  for (const field of fields) {
    const usual = defaults[field.name];
    field.value = current.get("sampling", {})[field.name] ?? "";
    field.placeholder = field.dataset.unset ?? (usual === undefined ? "Default" : String(Number(usual.toFixed(3))));
  }
  dialog.showModal();
}

function save() {
  const given = fields.filter((field) => field.value && field.validity.valid);
  current.set("system", byId("system").value);
  current.set("sampling", Object.fromEntries(given.map((field) => [field.name, field.valueAsNumber])));
}

function mark() {
  const changed = current.get("system", "").trim() || Object.keys(current.get("sampling", {})).length;
  byId("settings").classList.toggle("changed", Boolean(changed));
}
