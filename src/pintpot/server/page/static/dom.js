// Small parts that every view is built from. Strings only ever become text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const faint = (text) => element("span", { className: "faint" }, text);

export function copyButton(getText) {
  const button = element("button", { type: "button", className: "copy" }, "Copy");
  button.addEventListener("click", async () => {
    button.textContent = (await copy(getText())) ? "Copied" : "Cannot copy";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  return button;
}

export function codeBlock(text, label = "") {
  const head = element("div", {}, faint(label), copyButton(() => text));
  return element("div", { className: "code" }, head, element("pre", {}, text));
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
