// Keeps the newest words of a turn in view, except while the reader has scrolled away from them.

import { byId } from "./dom.js";

const MARGIN = 16;
const view = byId("turns");

/** Scrolls down until the ends of `parts` show, but leaves the end of the first in view. */
function reveal(parts) {
  if (parts.length === 0) return;
  const { top, bottom } = view.getBoundingClientRect();
  const ends = parts.map((part) => part.getBoundingClientRect().bottom);
  const distance = Math.min(Math.max(...ends) + MARGIN - bottom, ends[0] - top - 4 * MARGIN);
  if (distance > 0) view.scrollTop += distance;
}

/** Follows a new turn as it grows. Returns the function to call when the turn has ended. */
export function follow(turn) {
  const streaming = () => [...turn.querySelectorAll('[aria-busy="true"] .words')];
  let following = true;
  let position = 0;

  const noticeReader = () => {
    if (view.scrollTop === position) return;
    const atBottom = view.scrollHeight - view.scrollTop - view.clientHeight < 2;
    const endShows = streaming()[0]?.getBoundingClientRect().bottom <= view.getBoundingClientRect().bottom;
    following = atBottom || (view.scrollTop > position && endShows);
    position = view.scrollTop;
  };
  const keepUp = () => {
    noticeReader();
    if (following) reveal(streaming());
    position = view.scrollTop;
  };

  // On a phone the page scrolls too, and a visit to the settings leaves the chat partly above the screen.
  scrollBy(0, Math.min(0, view.getBoundingClientRect().top));
  turn.scrollIntoView({ block: "nearest" });
  position = view.scrollTop;
  const observer = new ResizeObserver(keepUp);
  for (const part of [view, turn, ...streaming()]) observer.observe(part);
  view.addEventListener("scroll", noticeReader);

  return () => {
    observer.disconnect();
    view.removeEventListener("scroll", noticeReader);
    if (!following || !turn.isConnected) return;
    // The charts come into view as far as the turn's start allows, but a long reply stays at its end.
    view.scrollTop += Math.max(0, turn.getBoundingClientRect().top - view.getBoundingClientRect().top - MARGIN);
    reveal([turn.querySelector(".words"), ...turn.querySelectorAll(".error, .left-out")]);
  };
}
