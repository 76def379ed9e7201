// Keeps the newest text in view, unless the reader has scrolled up or is selecting.

import { byId } from "./dom.js";

const AT_BOTTOM_PIXELS = 4;

const scroller = byId("scroller");
let following = true;
let lastTop = 0;

const atBottom = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < AT_BOTTOM_PIXELS;

export function follow() {
  following = true;
  settle();
}

function settle() {
  if (following) scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
  byId("latest").hidden = atBottom();
}

export function startScrolling() {
  const stay = () => (following = false);
  scroller.addEventListener("scroll", () => {
    const moved = scroller.scrollTop - lastTop;
    if (moved < 0 && !atBottom()) stay(); // at the bottom, it is the text that shrank
    if (moved > 0 && atBottom()) following = true;
    lastTop = scroller.scrollTop;
    byId("latest").hidden = atBottom();
  });
  // New text would cancel a smooth scroll before its first step.
  scroller.addEventListener("wheel", (event) => event.deltaY < 0 && scroller.scrollTop && stay(), { passive: true });
  scroller.addEventListener("selectstart", stay);
  scroller.addEventListener("click", (event) => {
    const unfolds = event.target.closest("summary, .question button");
    if (unfolds) stay();
    else if (atBottom() && getSelection().isCollapsed) following = true; // a click that selected nothing
  });
  byId("latest").addEventListener("click", follow);
  const resizes = new ResizeObserver(settle);
  resizes.observe(byId("messages"));
  resizes.observe(scroller);
}
