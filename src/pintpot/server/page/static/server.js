// What the page knows of the server and its models. It asks again every second.

import { json } from "./api.js";

const POLL_MS = 1000;
const LIST_MS = 10_000; // listing the models reads the disk

/** `problem` is the error that is keeping the page from the server. `props` are of the latest model. */
export const server = { props: null, names: [], problem: null };

const facts = new Map(); // by name, of the models that this tab has seen loaded
const listeners = [];
let listed = { at: -Infinity, state: "" };
let asked = 0;

export const onServerChange = (listener) => listeners.push(listener);

/** The chat's own model if the server has it, or else the latest. Only its name is known until it has been loaded. */
export function modelOf(chat) {
  const name = [chat.get("model"), server.props?.model_alias].find((each) => server.names.includes(each)) ?? server.names[0];
  return { name, ...facts.get(name) };
}

export async function refresh() {
  const turn = ++asked;
  let found;
  try {
    const props = await json("props");
    found = { props, names: await names(props), problem: null };
  } catch (problem) {
    found = { props: null, problem };
  }
  if (turn !== asked) return; // a later call may have had the key
  if (found.problem) listed.at = -Infinity; // it may come back with other models
  else note(found.props);
  Object.assign(server, found);
  for (const listener of listeners) listener();
}

export async function watchServer() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(watchServer, POLL_MS);
  }
}

async function names(props) {
  const state = `${props.model_alias} ${props.is_sleeping}`;
  if (state !== listed.state || performance.now() - listed.at > LIST_MS) {
    const { data } = await json("v1/models");
    const forChat = data.filter(({ embeds }) => !embeds);
    listed = { at: performance.now(), state, names: forChat.map(({ id }) => id).sort((a, b) => a.localeCompare(b)) };
  }
  return listed.names;
}

function note(props) {
  if (props.is_sleeping) return;
  facts.set(props.model_alias, {
    context: props.default_generation_settings.n_ctx,
    sampling: props.default_generation_settings.params,
    vision: props.modalities.vision,
    thinks: props.chat_template.includes("enable_thinking"),
    device: props.device,
  });
}
