// The settings to paste into each client.

import { json } from "./api.js";
import { current, onOpen } from "./chat.js";
import { onChange } from "./chats.js";
import { button, byId, codeBlock, copyButton, element } from "./dom.js";
import { modelOf, onServerChange, refresh, server } from "./server.js";

let described = ""; // the server and model that the settings were written for
let client = null; // the one that is shown

export function startConnect() {
  onServerChange(describe);
  onOpen(describe);
  onChange((chat, name) => chat === current && name === "model" && describe());
}

async function describe() {
  const model = modelOf(current);
  const state = server.problem ? "" : JSON.stringify([model, server.props?.model_alias, server.props?.is_sleeping]);
  if (state === described) return;
  described = state;
  if (!state || !model.name) return;
  const address = location.origin + new URL(".", location).pathname;
  try {
    const setups = await json("page/clients", { address, model: model.name });
    if (state === described) setups.length ? showSetups(setups) : offerToLoad(model.name);
  } catch {
    described = ""; // the next reading of the server tries again, or says what is wrong
  }
}

function offerToLoad(model) {
  const outcome = element("p", { role: "status" });
  const load = button("Load it", async () => {
    load.disabled = true;
    outcome.textContent = "Loading…";
    await json("models/load", { model }).then(refresh, (error) => (outcome.textContent = error.message));
    load.disabled = false;
  }, "outlined");
  const why = `The settings give the size of the context, which is chosen when ${model} is loaded.`;
  byId("client-names").replaceChildren();
  byId("client-setup").replaceChildren(element("p", {}, why), load, outcome);
}

function showSetups(setups) {
  const buttons = setups.map((setup) => element("button", { onclick: () => choose(setup) }, setup.client));

  function choose(setup) {
    client = setup.client;
    buttons.forEach((each, index) => (each.ariaPressed = String(setups[index] === setup)));
    byId("client-setup").replaceChildren(
      element("p", {}, setup.where),
      setup.text ? codeBlock(setup.client, [setup.text]) : fieldList(setup.fields),
      element("p", { className: "faint" }, setup.note),
    );
  }

  byId("client-names").replaceChildren(...buttons);
  choose(setups.find((setup) => setup.client === client) ?? setups[0]);
}

function fieldList(fields) {
  const rows = fields.map(([label, value]) =>
    element(
      "div",
      {},
      element("dt", { className: "faint" }, label),
      element("dd", {}, element("code", {}, value), copyButton(() => value)),
    ),
  );
  return element("dl", { className: "fields" }, ...rows);
}
