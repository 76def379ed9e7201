// Files that go with a message: an image is { name, url }, with its data in the URL, and text is { name, text }.

import { button, byId, element, faint } from "./dom.js";
import { count } from "./format.js";

const IMAGE_TYPES = ["image/png", "image/jpeg", "image/webp"];
const IMAGES_MIB = 20; // as base64, more would not fit in a request
const TEXT_MIB = 1; // about the longest context
const MOST_FILES = 20;
const NO_VISION = "This model has no vision encoder, so it reads only text. Start pintpot with --mmproj FILE.";

/** Calls `attach` with the files that are chosen, pasted or dropped. */
export function onFiles(attach) {
  const chooser = byId("files");
  byId("attach").addEventListener("click", () => chooser.click());
  chooser.addEventListener("change", () => {
    attach([...chooser.files]);
    chooser.value = ""; // so that the same file can be chosen again
  });
  byId("prompt").addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // Word processors and spreadsheets put an image of the text beside the text.
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    attach([...files]);
  });
  for (const kind of ["dragover", "drop"]) {
    addEventListener(kind, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault(); // or the browser leaves the page to show the file
      if (kind === "drop") attach([...event.dataTransfer.files]);
    });
  }
}

export async function readAttachment(file, others, model) {
  const { name } = file;
  if (others.length >= MOST_FILES) throw new Error(`${name} was left out: a message takes ${MOST_FILES} files at most.`);
  if (!IMAGE_TYPES.includes(file.type)) return { name, text: await readText(file) };
  if (model.vision === false) throw new Error(NO_VISION);
  const size = others.reduce((sum, { url = "" }) => sum + url.length * 0.75, file.size);
  if (size > IMAGES_MIB * 2 ** 20) throw new Error(`${name} takes the images over ${IMAGES_MIB} MiB. Scale it down.`);
  return { name, url: await read(file, "readAsDataURL") };
}

async function readText(file) {
  const most = TEXT_MIB * 2 ** 20;
  // The browser takes UTF-8 or UTF-16 from the byte order mark, and drops the mark.
  const text = await read(file, "readAsText", file.slice(0, most));
  if (text.includes("\0") || text.startsWith("%PDF-")) {
    throw new Error(`${file.name} is not plain text, or a PNG, JPEG or WebP image. Save it as one of those.`);
  }
  if (file.size > most) throw new Error(`${file.name} is over ${TEXT_MIB} MiB. Attach the part that matters.`);
  const lines = text.split(/\r\n?|\n/);
  // That character marks bytes that could not be read, unless the file itself holds it.
  const damaged = lines.findIndex((line) => line.includes("\ufffd"));
  if (damaged >= 0 && new Blob([text]).size > file.size) {
    throw new Error(`Line ${damaged + 1} of ${file.name} is not UTF-8. Save the file as UTF-8.`);
  }
  if (!text.trim()) throw new Error(`${file.name} is empty.`);
  return lines.join("\n");
}

async function read(file, how, part = file) {
  const reader = new FileReader();
  await new Promise((done) => Object.assign(reader, { onloadend: done })[how](part));
  if (reader.error) throw new Error(`${file.name} cannot be read. If it is a folder, attach the files in it.`);
  return reader.result;
}

/** With `keep`, each has a button that removes it, by calling `keep` with the others. */
export function attachmentItems(attachments, keep) {
  return attachments.map((each) => {
    const { name, url } = each;
    const item = element("li", {}, url ? element("img", { src: url, alt: name, className: "thumbnail" }) : textFile(each));
    if (keep) {
      const remove = button("\u00d7", () => keep(attachments.filter((other) => other !== each)), "remove");
      item.append(Object.assign(remove, { ariaLabel: `Remove ${name}` }));
    }
    return item;
  });
}

function textFile({ name, text }) {
  const lines = text.trimEnd().split("\n").length;
  const summary = element("summary", {}, name, " ", faint(`${count(lines)} ${lines === 1 ? "line" : "lines"}`));
  return element("details", { className: "file" }, summary, element("pre", {}, text));
}
