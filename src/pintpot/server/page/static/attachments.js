// The images that will go with the next message: chosen, pasted or dropped.

import { byId, element } from "./dom.js";

const TYPES = ["image/png", "image/jpeg", "image/webp"];
const MOST_MIB = 20; // as base64, more would not fit in a request
const NO_VISION = "This model has no vision encoder, so it reads only text. Start pintpot with --mmproj FILE.";

let attached = []; // of { name, url }, where url holds the image's data
let reading = Promise.resolve(); // one file at a time, so that they keep their order

export function startAttachments() {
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

/** Once those being read are in. */
export const attachments = () => reading.then(() => attached);

export function setAttachments(images) {
  attached = images;
  byId("attach-problem").textContent = "";
  show();
}

export const thumbnail = ({ name, url }) => element("img", { src: url, alt: name, className: "thumbnail" });

function attach(files) {
  byId("attach-problem").textContent = "";
  for (const file of files) {
    reading = reading
      .then(() => read(file))
      .then((image) => (attached = [...attached, image]))
      .then(show, (error) => (byId("attach-problem").textContent = error.message));
  }
  byId("prompt").focus();
}

async function read(file) {
  if (byId("attach").hidden) throw new Error(NO_VISION);
  if (!TYPES.includes(file.type)) throw new Error(`${file.name} is not a PNG, JPEG or WebP image.`);
  if (file.size > MOST_MIB * 2 ** 20) throw new Error(`${file.name} is over ${MOST_MIB} MiB. Scale it down.`);
  const reader = new FileReader();
  await new Promise((done) => Object.assign(reader, { onloadend: done }).readAsDataURL(file));
  if (reader.error) throw new Error(`${file.name} cannot be read.`);
  return { name: file.name, url: reader.result };
}

function show() {
  const items = attached.map((image) => {
    const remove = element("button", { type: "button", ariaLabel: `Remove ${image.name}` }, "\u00d7");
    remove.addEventListener("click", () => setAttachments(attached.filter((each) => each !== image)));
    return element("li", {}, thumbnail(image), remove);
  });
  byId("attachments").replaceChildren(...items);
}
