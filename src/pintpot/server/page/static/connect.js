// The settings to paste into each client.

import { json } from "./api.js";
import { byId, codeBlock, copyButton, element } from "./dom.js";

export async function loadClients() {
  const setups = await json("page/clients", { address: location.origin + new URL(".", location).pathname });
  const buttons = setups.map((setup) => element("button", { onclick: () => choose(setup) }, setup.client));

  function choose(setup) {
    buttons.forEach((button, index) => (button.ariaPressed = String(setups[index] === setup)));
    byId("client-setup").replaceChildren(
      element("p", {}, setup.where),
      setup.text ? codeBlock(setup.text, setup.client) : fieldList(setup.fields),
      element("p", { className: "faint" }, setup.note),
    );
  }

  byId("client-names").replaceChildren(...buttons);
  choose(setups[0]);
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
