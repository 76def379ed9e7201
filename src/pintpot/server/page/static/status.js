// The server's speed, memory and cache, from /props. They cover every client, not only this page.

import { byId, element, faint, setText } from "./dom.js";
import { bytes, count, rate } from "./format.js";

const PART_NAMES = { kv: "KV cache", state: "Recurrent state" };
const SOURCE_NAMES = { ngram: "Look-up", mtp: "MTP" };
const TIER_NAMES = { device: "Ready to use", ram: "Set aside in RAM", disk: "On disk" };

const drawn = new Map();
let before = null; // the last reading of the totals

/** With no `props`, no old figure is left to pass for a fresh one. */
export function showStatus(props) {
  byId("status").classList.toggle("unknown", !props);
  if (!props || props.totals.generated_tokens < before?.generated_tokens) {
    before = null;
    setText(byId("speed"), "–");
  }
  if (!props) return;
  showSpeed(props);
  showDrafts(props.totals.drafts);
  showCache(props);
  const devices = props.plan?.memory.devices.filter((device) => device.peak);
  redraw("memory", devices ?? null, () => devices?.map(deviceMeter) ?? [faint("No model is in memory.")]);
  const warnings = props.plan?.warnings ?? [];
  redraw("warnings", warnings, () => warnings.map((text) => element("p", {}, text)));
  byId("warnings").hidden = !warnings.length;
}

/** Only if `data` has changed, so that the text can be selected. */
function redraw(id, data, nodes) {
  if (drawn.get(id) === JSON.stringify(data)) return;
  drawn.set(id, JSON.stringify(data));
  byId(id).replaceChildren(...nodes());
}

function showSpeed({ totals, requests }) {
  const now = { ...totals, seconds: performance.now() / 1000 };
  const tokens = now.generated_tokens - (before?.generated_tokens ?? 0);
  const busy = now.generation_seconds - (before?.generation_seconds ?? 0);
  // Requests that overlap are busy for longer than the clock has run.
  const seconds = before ? Math.min(busy, now.seconds - before.seconds) : busy;
  if (tokens > 1 && seconds > 0) setText(byId("speed"), rate(tokens / seconds));
  before = now;
  const idle = now.generated_tokens ? "Idle. This was the latest speed." : "Idle";
  const active = `${requests.running} running, ${requests.waiting} waiting`;
  setText(byId("activity"), requests.running || requests.waiting ? active : idle);
}

function showDrafts(drafts) {
  const used = Object.entries(drafts).filter(([, { drafted }]) => drafted);
  const line = ([source, { drafted, accepted }]) =>
    `${SOURCE_NAMES[source]} drafts: ${Math.floor((100 * accepted) / drafted)}% of ${count(drafted)} accepted.`;
  setText(byId("drafts"), used.map(line).join(" "));
  byId("drafts").hidden = !used.length;
}

function showCache({ totals, cache }) {
  const { cached_tokens: reused, prompt_tokens: all } = totals;
  setText(byId("reuse"), all ? `${Math.floor((100 * reused) / all)}%` : "–");
  setText(byId("reuse-counts"), `${count(reused)} of ${count(all)} since the start`);
  const tiers = Object.keys(TIER_NAMES).filter((tier) => cache[tier].limit_bytes);
  redraw("tiers", cache, () =>
    tiers.map((tier) => meter(TIER_NAMES[tier], [["used", cache[tier].used_bytes]], cache[tier].limit_bytes)),
  );
}

function deviceMeter(device) {
  const parts = Object.entries(device.parts).filter(([, size]) => size);
  const legend = parts.map(([part, size]) => ofPart(part, element("li", {}, partName(part), faint(bytes(size)))));
  const node = meter(device.name, parts, device.available);
  node.append(element("ul", { className: "legend" }, ...legend));
  return node;
}

function meter(name, parts, limit) {
  const used = parts.reduce((sum, [, size]) => sum + size, 0);
  const segments = parts.map(([part, size]) => {
    const segment = ofPart(part, element("span"));
    segment.style.width = `${(100 * size) / Math.max(limit, used)}%`;
    return segment;
  });
  const title = element("p", {}, name, faint(`${bytes(used)} of ${bytes(limit)}`));
  return element("div", { className: "meter" }, title, element("div", { className: "bar" }, ...segments));
}

function ofPart(part, node) {
  node.dataset.part = part;
  return node;
}

const partName = (part) => PART_NAMES[part] ?? part[0].toUpperCase() + part.slice(1).replaceAll("_", " ");
