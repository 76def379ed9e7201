// One answer on the page: its folded reasoning, its text, its figures, and the ways to go on from it.

import { answer as goOn, ask, leaveOutOldest } from "./answering.js";
import { button, copyButton, element, faint, setText } from "./dom.js";
import { count, rate } from "./format.js";
import { MarkdownView } from "./markdown.js";
import { earlierTurns, isAnswered } from "./messages.js";
import { ProgressView, waitProgress } from "./progress.js";

const ENDINGS = {
  writing: "Unfinished", // in another tab, or in one that crashed
  stopped: "Stopped",
  interrupted: "Interrupted",
  length: "Cut at the token limit",
};
const FULL = "The context is full. The model can go on if it no longer sees the oldest messages. They stay saved.";
const FULL_ALONE = "This exchange alone fills the context. Edit the message, or write the next one.";

export class AnswerView {
  #summary = element("summary");
  #thoughts = document.createTextNode("");
  #reasoning = element("details", { className: "reasoning" }, this.#summary, element("div", {}, this.#thoughts));
  #content = new MarkdownView();
  #problem = element("p", { role: "alert" });
  #progress = new ProgressView();
  #figures = faint("");
  #shown = "";

  constructor(chat, turn) {
    Object.assign(this, { chat, turn });
    const retry = () => {
      const fresh = !isAnswered(chat.answerTo(turn)) && chat.answerTo(turn).ending !== "writing";
      if (fresh) goOn(chat, turn);
      else ask(chat, turn.parent, turn.question, turn.attachments);
    };
    this.copy = copyButton(() => chat.answerTo(turn).content);
    this.retry = button("Retry", retry, "small");
    this.resume = button("Continue", () => goOn(chat, turn), "small strong");
    this.trim = button("Leave them out and go on", () => leaveOutOldest(chat, turn) && goOn(chat, turn), "outlined");
    this.notice = element("div", { className: "problem" }, this.#problem, this.trim);
    const footer = element("footer", {}, this.resume, this.copy, this.retry, this.#figures, this.#progress.node);
    this.node = element("article", { className: "assistant" }, this.#reasoning, this.#content.node, this.notice, footer);
  }

  show(last) {
    const { chat, turn } = this;
    const answer = chat.answerTo(turn);
    const growing = chat.running?.turn.id === turn.id;
    this.retry.disabled = this.resume.disabled = this.trim.disabled = Boolean(chat.running);
    this.#progress.show(growing && (chat.running.progress ?? waitProgress(chat.get("model"))));
    const state = [answer, growing, last, chat.get("first")];
    if (state.every((part, index) => part === this.#shown[index])) return;
    this.#shown = state;

    this.node.ariaBusy = String(growing);
    this.#reasoning.hidden = !answer.reasoning;
    setText(this.#summary, growing && !answer.content ? "Thinking…" : "Reasoning");
    this.#thoughts.appendData(answer.reasoning.slice(this.#thoughts.length));
    this.#content.show(answer.content, answer.ending !== "writing");

    const unfinished = ["stopped", "interrupted", "length", "failed"].includes(answer.ending);
    this.copy.hidden = !answer.content;
    this.retry.hidden = growing;
    this.resume.hidden = !(last && unfinished && isAnswered(answer));
    const unseen = !last && !isAnswered(answer) && "The model does not see this message";
    const notes = [ENDINGS[answer.ending], unseen, ...figures(answer.timings)];
    setText(this.#figures, growing ? "" : notes.filter(Boolean).join(" · "));
    this.#figures.title = answer.model ? `Answered by ${answer.model}` : "";
    this.#showProblem(answer, last);
  }

  #showProblem({ ending, error }, last) {
    const full = ending === "full";
    this.trim.hidden = !(full && last && earlierTurns(this.chat, this.turn).length);
    const advice = this.trim.hidden ? [error, FULL_ALONE].filter(Boolean).join(" ") : FULL;
    const text = full ? (last ? advice : "The context filled up here.") : (error ?? "");
    setText(this.#problem, text);
    this.#problem.className = full ? "" : "error";
    this.notice.hidden = !text;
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
