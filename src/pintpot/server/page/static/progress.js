// What an answer is waiting for. Progress is { text }, with the `share` that is done if that is known.

import { element, faint, setText } from "./dom.js";
import { count, duration } from "./format.js";
import { server } from "./server.js";

export class ProgressView {
  #bar = element("progress", { ariaLabel: "Progress" });
  #text = faint("");
  node = element("span", { className: "progress" }, this.#bar, this.#text);

  show(progress) {
    this.node.hidden = !progress;
    this.#bar.hidden = progress?.share === undefined;
    this.#bar.value = progress?.share ?? 0;
    setText(this.#text, progress?.text ?? "");
  }
}

/** Cached tokens take no time, so they are no part of the bar. */
export function promptProgress({ total, cache, processed, time_left_ms: left }) {
  if (processed >= total) return { text: "Writing…" };
  const [read, all] = [processed - cache, total - cache];
  return { text: `Reading the prompt: ${count(read)} of ${count(all)} tokens${timeLeft(left)}`, share: read / all };
}

/** Before the server has begun its answer. */
export function waitProgress(model) {
  const { model_alias: latest, status, requests } = server.props ?? {};
  if (status?.value === "loading") {
    const { time_ms: spent, time_left_ms: left } = status;
    if (left) return { text: `Loading ${latest}${timeLeft(left)}`, share: spent / (spent + left) };
    return { text: `Loading ${latest}${spent ? ` · ${duration(spent)} so far` : "…"}` };
  }
  return { text: latest !== model && requests?.running ? `Waiting for ${latest} to finish its answers…` : "Waiting for the model…" };
}

const timeLeft = (ms) => (ms ? ` · about ${duration(ms)} left` : "");
