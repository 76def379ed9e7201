// The chats' place in the browser: IndexedDB, holding entries of { chat, name, value }.
//
// Each question, answer and setting is an entry of its own, so two tabs never write over each
// other's messages. Each tab tells the others what it has saved.

export const VERSION = 2; // of the entries. Version 1 was one chat, in sessionStorage

const JOURNAL = `pintpot.v${VERSION}.unsaved.`; // in localStorage, which a closing tab can still write
const JOURNAL_CHARACTERS = 1_000_000; // surely fit there
const LAZY_MS = 1000;
const RETRY_MS = 5000;

const tabs = new BroadcastChannel(`pintpot.v${VERSION}`);
const unsaved = new Map(); // by chat, a Map of its entries by name
const failures = new Map(); // by chat, why it could not be saved
let listener, timer;
let saving = false;

const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("pintpot", VERSION);
  opening.onupgradeneeded = () =>
    opening.result.createObjectStore("entries", { keyPath: ["chat", "name"] }).createIndex("name", "name");
  opening.onerror = () => reject(opening.error);
  opening.onsuccess = () => {
    opening.result.onversionchange = () => opening.result.close(); // for a newer page in another tab
    resolve(opening.result);
  };
});
database.catch(() => {}); // each use reports it

/** `handlers` are `changed(entry)` and `deleted(chat)` for other tabs' work, and `failed(failures)`. */
export function startStorage(handlers) {
  listener = handlers;
  tabs.onmessage = ({ data: { entries = [], deleted } }) => {
    for (const entry of entries) if (!unsaved.get(entry.chat)?.has(entry.name)) listener.changed(entry);
    if (deleted) listener.deleted(deleted);
  };
  addEventListener("beforeunload", (event) => {
    if (failures.size || JSON.stringify([...unsaved.keys()].map(unsavedEntries)).length > JOURNAL_CHARACTERS) {
      event.preventDefault(); // the browser asks before it leaves
    }
  });
  addEventListener("pagehide", writeJournal);
  addEventListener("storage", (event) => event.newValue && readJournal());
  readJournal();
}

export const entriesOf = (chat) => transact("readonly", (store) => store.getAll(range(chat))).then(({ result }) => result);

export const entriesNamed = (name) =>
  transact("readonly", (store) => store.index("name").getAll(name)).then(({ result }) => result);

export const isSaved = (chat) => !unsaved.has(chat);

/** A `lazy` entry, such as a growing answer, may wait a second. */
export function write(entry, lazy = false) {
  if (!unsaved.has(entry.chat)) unsaved.set(entry.chat, new Map());
  unsaved.get(entry.chat).set(entry.name, entry);
  if (lazy || failures.has(entry.chat)) timer ??= setTimeout(save, LAZY_MS);
  else queueMicrotask(save); // so that entries written together are saved together
}

export async function erase(chat, tellOthers) {
  unsaved.delete(chat);
  failures.delete(chat);
  if (tellOthers) tabs.postMessage({ deleted: chat });
  await transact("readwrite", (store) => store.delete(range(chat))).catch(() => {});
  await save(); // there may be room now
}

const range = (chat) => IDBKeyRange.bound([chat], [chat, []]);

const unsavedEntries = (chat) => [...unsaved.get(chat).values()];

async function transact(mode, work) {
  const transaction = (await database).transaction("entries", mode);
  const request = work(transaction.objectStore("entries"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request);
    transaction.onabort = () => reject(transaction.error);
  });
}

async function save() {
  if (saving) return;
  saving = true;
  clearTimeout(timer);
  timer = null;
  for (const chat of [...unsaved.keys()]) if (unsaved.has(chat)) await saveChat(chat);
  saving = false;
  listener.failed(failures);
  if (unsaved.size) timer ??= setTimeout(save, unsaved.size > failures.size ? 0 : RETRY_MS);
}

async function saveChat(chat) {
  const [waiting, entries] = [unsaved.get(chat), unsavedEntries(chat)];
  try {
    await transact("readwrite", (store) => entries.forEach((entry) => store.put(entry)));
  } catch (error) {
    if (unsaved.has(chat)) failures.set(chat, error);
    return;
  }
  if (unsaved.get(chat) !== waiting) return; // it was deleted meanwhile
  failures.delete(chat);
  for (const entry of entries) if (waiting.get(entry.name) === entry) waiting.delete(entry.name);
  if (!waiting.size) unsaved.delete(chat);
  tabs.postMessage({ entries });
}

function writeJournal() {
  for (const chat of unsaved.keys()) {
    try {
      localStorage.setItem(`${JOURNAL}${chat}.${Math.random()}`, JSON.stringify(unsavedEntries(chat)));
    } catch {
      // Too large, and the user was asked before leaving.
    }
  }
}

function readJournal() {
  try {
    for (const key of Object.keys(localStorage).filter((each) => each.startsWith(JOURNAL))) {
      const text = localStorage.getItem(key);
      localStorage.removeItem(key); // if this tab cannot save them either, it writes them back
      for (const entry of JSON.parse(text) ?? []) {
        write(entry);
        listener.changed(entry);
      }
    }
  } catch {
    // Storage is forbidden, which the first save will say.
  }
}
