// Building elements. A string is always added as a text node, so nothing is ever read as markup.

export const byId = (id) => document.getElementById(id);

/** An element with a class and children. */
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

/** Sets attributes, and returns the element. */
export function described(target, attributes) {
  for (const [name, value] of Object.entries(attributes)) target.setAttribute(name, value);
  return target;
}

/** Leaves equal text alone, so that a screen reader does not repeat it. */
export function say(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/** A number to three significant digits. JSON has null where the server had no finite number. */
export const figure = (value) => (value === null ? "–" : String(Number(value.toPrecision(3))));

export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

export const shortHash = (sha256) => sha256.slice(0, 8);
