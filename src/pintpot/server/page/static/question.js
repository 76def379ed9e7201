// One of the user's messages on the page, with its editor and its other versions.

import { ask } from "./answering.js";
import { attachmentItems } from "./attachments.js";
import { button, element, faint, fitToText, setText, submitOnEnter } from "./dom.js";

export class QuestionView {
  #place = faint("");

  constructor(chat, turn) {
    Object.assign(this, { chat, turn });
    const files = element("ul", { className: "attachments" }, ...attachmentItems(turn.attachments));
    this.bubble = element("div", { className: "user" }, files, turn.question);
    this.older = element("button", { className: "small", ariaLabel: "Previous version", onclick: () => this.#step(-1) }, "‹");
    this.newer = element("button", { className: "small", ariaLabel: "Next version", onclick: () => this.#step(1) }, "›");
    this.versions = element("span", { className: "versions" }, this.older, this.#place, this.newer);
    this.edit = button("Edit", () => this.#openEditor(), "small");
    this.footer = element("footer", {}, this.versions, this.edit);
    this.node = element("article", { className: "question" }, this.bubble, this.footer);
  }

  /** `versions` are this turn and its retries and edits. */
  show(versions) {
    const index = versions.findIndex(({ id }) => id === this.turn.id);
    this.versions.hidden = versions.length < 2;
    setText(this.#place, `${index + 1} of ${versions.length}`);
    this.older.disabled = index === 0;
    this.newer.disabled = index === versions.length - 1;
    for (const each of this.node.querySelectorAll(".primary")) each.disabled = Boolean(this.chat.running);
    this.edit.disabled = Boolean(this.chat.running);
  }

  #step(by) {
    const versions = this.chat.children(this.turn.parent);
    const place = [...this.node.parentNode.children].indexOf(this.node);
    const messages = this.node.parentNode;
    this.chat.set("leaf", versions[versions.findIndex(({ id }) => id === this.turn.id) + by].id);
    // This view has gone, so the keyboard moves to the one in its place.
    const arrows = [...messages.children[place].querySelectorAll(".versions button:enabled")];
    arrows.at(by < 0 ? 0 : -1)?.focus({ preventScroll: true });
  }

  #openEditor() {
    const { chat, turn } = this;
    let { attachments } = turn;
    const files = element("ul", { className: "attachments" });
    const showFiles = (kept) => files.replaceChildren(...attachmentItems((attachments = kept), showFiles));
    const text = element("textarea", { value: turn.question, rows: 1, ariaLabel: "Your edit" });
    const close = () => {
      this.node.replaceChildren(this.bubble, this.footer);
      this.edit.focus();
    };
    const send = element("button", { className: "primary" }, "Ask again");
    const form = element("form", { className: "box" }, files, text, element("div", { className: "row" }, send, button("Cancel", close)));
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (chat.running || !(text.value.trim() || attachments.length)) return;
      close();
      ask(chat, turn.parent, text.value, attachments);
    });
    form.addEventListener("keydown", (event) => event.key === "Escape" && close());
    text.addEventListener("input", () => fitToText(text));
    submitOnEnter(text);
    showFiles(attachments);
    this.node.replaceChildren(form);
    fitToText(text);
    text.focus();
  }
}
