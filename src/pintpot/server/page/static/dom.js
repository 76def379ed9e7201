// Small parts that every view is built from. Strings only ever become text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const faint = (text) => element("span", { className: "faint" }, text);

/** Leaves the node alone if it can, since a new one would lose the reader's selection. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** A double click counts once. */
export const onClick = (node, action) => node.addEventListener("click", (event) => event.detail > 1 || action());

export function button(label, action, className = "") {
  const node = element("button", { type: "button", className }, label);
  onClick(node, action);
  return node;
}

export function copyButton(getText) {
  const node = button("Copy", async () => {
    node.textContent = (await copy(getText())) ? "Copied" : "Cannot copy";
    setTimeout(() => (node.textContent = "Copy"), 1500);
  }, "small");
  return node;
}

export function codeBlock(label, parts) {
  const code = element("pre");
  for (const part of parts) code.append(part);
  const head = element("div", {}, faint(label), copyButton(() => code.textContent));
  return element("div", { className: "code" }, head, code);
}

const onTouchScreen = () => matchMedia("(pointer: coarse)").matches;

/** But not where that would cover the page with a keyboard. */
export const focusPrompt = () => onTouchScreen() || byId("prompt").focus();

/** A phone has no Shift+Enter, so there Enter starts a new line. */
export function submitOnEnter(area) {
  area.addEventListener("keydown", (event) => {
    // Safari ends a composition before its Enter, which it marks with the code 229.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229 || onTouchScreen()) return;
    event.preventDefault();
    area.form.requestSubmit();
  });
}

export function fitToText(area) {
  area.style.height = "auto";
  if (area.value) area.style.height = `${area.scrollHeight}px`;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Over plain HTTP from another machine, there is only the old way.
    const area = document.body.appendChild(element("textarea", { value: text }));
    area.select();
    const copied = document.execCommand("copy");
    area.remove();
    return copied;
  }
}
