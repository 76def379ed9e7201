// Shows growing Markdown. The server parses it, and only the tags below are ever made from it.

import { json } from "./api.js";
import { codeBlock, element } from "./dom.js";
import { keepingSelection, patch } from "./patch.js";

const TAGS = new Set(
  "p h1 h2 h3 h4 h5 h6 ul ol li blockquote hr br em strong s code a table thead tbody tr th td".split(" "),
);
const SAFE_LINK = /^(https?:\/\/|mailto:)/i;
const START = { blocks: 0, characters: 0 };
const LEAST_PAUSE_MS = 80;
// Parsing takes time from the engine's thread, so text that is slow to parse is sent less often.
const PAUSE_PER_PARSE = 10;

function build(node) {
  if (typeof node === "string") return document.createTextNode(node);
  if (node.tag === "pre") return codeBlock(node.language, node.children.map(build));
  const made = element(TAGS.has(node.tag) ? node.tag : "span");
  for (const child of node.children) made.append(build(child));
  if (node.tag === "a" && SAFE_LINK.test(node.href)) {
    Object.assign(made, { href: node.href, title: node.href, target: "_blank", rel: "noreferrer" });
  }
  if (node.start !== undefined) made.start = node.start;
  if (node.kind) made.dataset.kind = node.kind;
  if (node.align) made.style.textAlign = node.align;
  return made;
}

const plain = new Set(); // views whose text the server could not parse

/** For when the server has come back, or the key has been given. */
export function redrawPlainText() {
  for (const view of [...plain]) view.redraw();
}

export class MarkdownView {
  node = element("div", { className: "markdown" });
  #text = "";
  #ended = false;
  #drawing = false;
  #settled = START;
  #shown = []; // each block's tree, as JSON

  /** `text` continues what was given before. */
  show(text, ended) {
    if (text === this.#text && ended === this.#ended) return;
    this.#text = text;
    this.#ended = ended;
    this.redraw();
  }

  redraw() {
    plain.delete(this);
    if (this.#text && !this.#drawing) this.#catchUp();
  }

  async #catchUp() {
    this.#drawing = true;
    let text, ended;
    do {
      [text, ended] = [this.#text, this.#ended];
      // A link's definition may come last, so the finished text is parsed whole.
      const seconds = await this.#draw(text, ended ? START : this.#settled).catch(() => this.#drawPlain(text));
      const pause = LEAST_PAUSE_MS + PAUSE_PER_PARSE * 1000 * (seconds ?? 0);
      if (!ended) await new Promise((resume) => setTimeout(resume, pause));
    } while (text !== this.#text || ended !== this.#ended);
    this.#drawing = false;
  }

  /** Gives the processor time that the server spent. */
  async #draw(text, from) {
    const { blocks, settled, rest, seconds } = await json("page/markdown", { text: text.slice(from.characters) });
    keepingSelection(this.node, () => {
      blocks.forEach((block, index) => this.#put(from.blocks + index, block));
      this.#keep(from.blocks + blocks.length);
    });
    this.#settled = { blocks: from.blocks + settled, characters: text.length - rest.length };
    return seconds;
  }

  /** With the server gone, or the text over its limit, nothing is lost. */
  #drawPlain(text) {
    plain.add(this);
    this.#put(this.#settled.blocks, { tag: "p", kind: "plain", children: [text.slice(this.#settled.characters)] });
    this.#keep(this.#settled.blocks + 1);
  }

  #put(index, block) {
    const tree = JSON.stringify(block);
    if (this.#shown[index] === tree) return;
    this.#shown[index] = tree;
    const old = this.node.childNodes[index];
    if (old) patch(old, build(block));
    else this.node.append(build(block));
  }

  #keep(blocks) {
    this.#shown.length = blocks;
    while (this.node.childNodes.length > blocks) this.node.lastChild.remove();
  }
}
