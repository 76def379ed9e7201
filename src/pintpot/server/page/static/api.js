// Calls to the server. Paths are relative, so that a proxy may mount it under any prefix.

import { recall, remember } from "./session.js";

const UNREACHABLE = "The server cannot be reached. Is pintpot still running?";

let key = recall("key", "");

export const hasKey = () => key !== "";

export function setKey(value) {
  key = value.trim();
  remember("key", key);
}

async function call(path, body, signal) {
  // A header holds bytes, and the server compares them with the key's UTF-8.
  const keyBytes = String.fromCharCode(...new TextEncoder().encode(key));
  const headers = { "content-type": "application/json", ...(key && { "x-api-key": keyBytes }) };
  const request = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await fetch(path, request).catch(unreachable);
  if (response.ok) return response;
  const answer = await response.json().catch(() => ({}));
  const message = answer.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status, code: answer.error?.code });
}

function unreachable(error) {
  throw error.name === "AbortError" ? error : Object.assign(new Error(UNREACHABLE), { unreachable: true });
}

export const json = async (path, body) => (await call(path, body)).json();

/** Each chunk of a streamed answer. Throws if the stream fails or is cut short. */
export async function* chunks(path, body, signal) {
  const response = await call(path, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  for (;;) {
    const { value, done } = await reader.read().catch(unreachable);
    if (done) unreachable({});
    const lines = (partial + value).split("\n");
    partial = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw Object.assign(new Error(chunk.error.message), { code: chunk.error.code });
      yield chunk;
    }
  }
}
