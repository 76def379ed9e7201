// Shows growing Markdown. The server parses it, and only the tags below are ever made from it.

import { json } from "./api.js";
import { codeBlock, element } from "./dom.js";

const TAGS = new Set(
  "p h1 h2 h3 h4 h5 h6 ul ol li blockquote hr br em strong s code a table thead tbody tr th td".split(" "),
);
const SAFE_LINK = /^(https?:\/\/|mailto:)/i;
const LEAST_PAUSE_MS = 80;
// Parsing takes time from the engine's thread, so text that is slow to parse is sent less often.
const PAUSE_PER_PARSE = 10;

function build(node) {
  if (typeof node === "string") return document.createTextNode(node);
  if (node.tag === "pre") return codeBlock(node.children[0], node.language);
  const made = element(TAGS.has(node.tag) ? node.tag : "span");
  for (const child of node.children) made.append(build(child));
  if (node.tag === "a" && SAFE_LINK.test(node.href)) {
    Object.assign(made, { href: node.href, title: node.href, target: "_blank", rel: "noreferrer" });
  }
  if (node.start !== undefined) made.start = node.start;
  if (node.align) made.style.textAlign = node.align;
  return made;
}

export class MarkdownView {
  node = element("div", { className: "markdown" });
  #text = "";
  #ended = false;
  #drawing = false;
  #settled = { blocks: 0, characters: 0 };
  #shown = []; // each block's tree, as JSON

  /** `text` continues what was given before. */
  show(text, ended) {
    this.#text = text;
    this.#ended = ended;
    if (text && !this.#drawing) this.#catchUp();
  }

  async #catchUp() {
    this.#drawing = true;
    let text, ended;
    do {
      [text, ended] = [this.#text, this.#ended];
      // A link's definition may come last, so the finished text is parsed whole.
      if (ended) this.#settled = { blocks: 0, characters: 0 };
      const seconds = await this.#draw(text).catch(() => this.#drawPlain(text));
      const pause = LEAST_PAUSE_MS + PAUSE_PER_PARSE * 1000 * (seconds ?? 0);
      if (!ended) await new Promise((resume) => setTimeout(resume, pause));
    } while (text !== this.#text || ended !== this.#ended);
    this.#drawing = false;
  }

  /** Gives the processor time that the server spent. */
  async #draw(text) {
    const from = this.#settled;
    const { blocks, settled, rest, seconds } = await json("page/markdown", { text: text.slice(from.characters) });
    blocks.forEach((block, index) => this.#put(from.blocks + index, block));
    this.#keep(from.blocks + blocks.length);
    this.#settled = { blocks: from.blocks + settled, characters: text.length - rest.length };
    return seconds;
  }

  /** With the server gone, or the text over its limit, nothing is lost. */
  #drawPlain(text) {
    this.#keep(this.#settled.blocks);
    this.node.append(element("p", { className: "plain" }, text.slice(this.#settled.characters)));
  }

  /** An unchanged block keeps its node, and so the reader's selection. */
  #put(index, block) {
    const tree = JSON.stringify(block);
    if (this.#shown[index] === tree) return;
    this.#shown[index] = tree;
    const old = this.node.childNodes[index];
    if (old) old.replaceWith(build(block));
    else this.node.append(build(block));
  }

  #keep(blocks) {
    this.#shown.length = blocks;
    while (this.node.childNodes.length > blocks) this.node.lastChild.remove();
  }
}
