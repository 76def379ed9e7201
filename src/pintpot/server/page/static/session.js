// What outlives a reload, until the tab is closed. The page works without it.

const PREFIX = "pintpot.v1.";

export function recall(name, fallback) {
  try {
    return JSON.parse(sessionStorage.getItem(PREFIX + name)) ?? fallback;
  } catch {
    return fallback;
  }
}

export function remember(name, value) {
  try {
    sessionStorage.setItem(PREFIX + name, JSON.stringify(value));
  } catch {
    // Storage is full, or forbidden.
  }
}
