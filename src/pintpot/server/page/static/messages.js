// A chat's turns as the API's messages.

export const isAnswered = (answer) => Boolean(answer.content || answer.reasoning);

/** The turns before `turn` that the model sees. */
export function earlierTurns(chat, turn) {
  const path = chat.pathTo(turn.id);
  const first = path.findIndex(({ id }) => id === chat.get("first"));
  return path.slice(Math.max(first, 0), -1).filter((each) => isAnswered(chat.answerTo(each)));
}

/** Reasoning goes back too: without it, the prompt would not match the cache. */
export function asMessages(chat, turns) {
  const system = chat.get("system", "").trim();
  const messages = system ? [{ role: "system", content: system }] : [];
  for (const turn of turns) {
    const answer = chat.answerTo(turn);
    const images = turn.attachments.filter(({ url }) => url).map(({ url }) => ({ type: "image_url", image_url: { url } }));
    const text = withFiles(turn);
    messages.push({ role: "user", content: images.length ? [...images, { type: "text", text }] : text });
    if (isAnswered(answer)) {
      messages.push({ role: "assistant", content: answer.content, reasoning_content: answer.reasoning });
    }
  }
  return messages;
}

/** The question, after its text files. They come first so that an edit finds them in the cache. */
export function withFiles({ question, attachments }) {
  const files = attachments.filter(({ url }) => !url).map(({ name, text }) => `File: ${name}\n${fenced(text)}`);
  return [...files, question].filter(Boolean).join("\n\n");
}

/** In a fence that nothing in the text can close. */
export function fenced(text) {
  const longest = (text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
}
