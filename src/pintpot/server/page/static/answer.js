// One answer on the page: its folded reasoning, its text, and its figures.

import { copyButton, element, faint } from "./dom.js";
import { count, rate } from "./format.js";
import { MarkdownView } from "./markdown.js";

export class AnswerView {
  #summary = element("summary");
  #thoughts = document.createTextNode("");
  #reasoning = element("details", { className: "reasoning" }, this.#summary, element("div", {}, this.#thoughts));
  #content = new MarkdownView();
  #footer = element("footer");
  node = element("article", { className: "assistant" }, this.#reasoning, this.#content.node, this.#footer);

  showGrowing(answer, progress) {
    this.#showText(answer, false);
    this.#footer.replaceChildren(faint(progress));
  }

  showEnded(answer) {
    this.#showText(answer, true);
    this.#footer.replaceChildren(faint([answer.ending, ...figures(answer.timings)].filter(Boolean).join(" · ")));
    if (answer.content) this.#footer.append(copyButton(() => answer.content));
    if (answer.error) this.#footer.before(element("p", { className: "error", role: "alert" }, answer.error));
  }

  #showText({ reasoning, content }, ended) {
    this.node.ariaBusy = String(!ended);
    this.#reasoning.hidden = !reasoning;
    this.#summary.textContent = ended || content ? "Reasoning" : "Thinking…";
    this.#thoughts.appendData(reasoning.slice(this.#thoughts.length));
    this.#content.show(content, ended);
  }
}

function figures(timings) {
  if (!timings) return [];
  const prompt = timings.cache_n + timings.prompt_n;
  return [
    `${count(timings.predicted_n)} tokens`,
    timings.predicted_per_second && `${rate(timings.predicted_per_second)} tokens/s`,
    timings.draft_n && `${count(timings.draft_n_accepted)} of ${count(timings.draft_n)} drafts accepted`,
    `${count(timings.cache_n)} of ${count(prompt)} prompt tokens reused`,
  ];
}
