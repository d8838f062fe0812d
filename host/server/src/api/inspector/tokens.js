// A reply's tokens, and the tip that shows one token's alternatives.

import { byId, described, element, figure } from "./dom.js";

/** The entropy, in nats, that gets the strongest colour. The page's legend states it. */
const HOTTEST = 5;
/** What the server reports for a token of no probability. */
const LOWEST_LOGPROB = -9999;
const TIP_GAP = 6;

const tip = byId("tip");
export const quoted = (text) => element("code", "", JSON.stringify(text));
export const percent = (logprob) => `${(100 * Math.exp(logprob ?? LOWEST_LOGPROB)).toFixed(1)}%`;

/** The bytes of a token, which the server spells `bytes:\xf0\x9f` if they are not whole characters. */
function bytesOf(spelt) {
  if (!/^bytes:.*\\x/.test(spelt)) return new TextEncoder().encode(spelt);
  const escapes = { n: "\n", r: "\r", t: "\t" };
  const unescaped = (_, hex, letter) => (hex ? String.fromCharCode(parseInt(hex, 16)) : (escapes[letter] ?? letter));
  const bytes = spelt.slice("bytes:".length).replace(/\\(?:x(..)|(.))/g, unescaped);
  return Uint8Array.from(bytes, (byte) => byte.charCodeAt(0));
}

/** Gives each step its entry of `logprobs`, which lists only the tokens of the visible text. */
function paired(steps, logprobs) {
  let next = 0;
  return steps.map((step) => {
    const entry = logprobs[next];
    const logprob = Math.max(step.logprob ?? LOWEST_LOGPROB, LOWEST_LOGPROB);
    const matches = !step.rewound && entry?.logprob === logprob && (step.text ?? entry.token) === entry.token;
    if (!matches) return { ...step, text: step.text ?? `⟨${step.token}⟩` };
    next += 1;
    return { ...step, text: entry.token, alternatives: entry.top_logprobs };
  });
}

/** A character that spans tokens is shown in the last of them, even if it is left unfinished. */
function textsOf(tokens) {
  const texts = [];
  const [standing, undone] = [0, 1].map(() => ({ decoder: new TextDecoder("utf-8", { ignoreBOM: true }), last: null }));
  tokens.forEach(({ text, rewound }, index) => {
    const [run, bytes] = [rewound ? undone : standing, bytesOf(text)];
    const startsCharacter = bytes.length > 0 && (bytes[0] & 0xc0) !== 0x80;
    if (startsCharacter && run.last !== null) texts[run.last] += run.decoder.decode();
    texts.push(run.decoder.decode(bytes, { stream: true }));
    run.last = index;
  });
  return texts;
}

function spansOf(tokens) {
  const texts = textsOf(tokens);
  return tokens.map(({ entropy, forced, rewound, alternatives }, index) => {
    const shown = texts[index];
    const marks = { forced, rewound, unseen: !rewound && !alternatives, blank: /^\n+$/.test(shown) };
    const span = element("span", "token", shown);
    span.classList.add(...Object.keys(marks).filter((mark) => marks[mark]));
    span.style.setProperty("--heat", Math.min(entropy / HOTTEST, 1));
    span.tabIndex = -1;
    return span;
  });
}

export function hideTip() {
  tip.hidden = true;
}

function showTip(span, { step, token, text, logprob, entropy, forced, rewound, deeds, details, alternatives = [] }) {
  const rows = alternatives.map((other) => {
    const share = percent(other.logprob);
    const row = element("li", other.token === text ? "chosen" : "", quoted(other.token), share);
    row.style.setProperty("--share", share);
    return row;
  });
  const facts = [`step ${step}`, `id ${token}`, `entropy ${figure(entropy)}`, forced && "forced", rewound && "rewound"];
  tip.replaceChildren(
    element("p", "chosen", quoted(text), ` ${percent(logprob)}`),
    element("p", "muted", facts.filter(Boolean).join(" · ")),
    ...deeds.map((deed) => element("p", "muted", deed)),
    element("ul", "", ...rows),
    ...details(),
  );
  tip.hidden = false;
  span.setAttribute("aria-describedby", tip.id);

  const { left, top, bottom } = span.getBoundingClientRect();
  const fitsBelow = bottom + TIP_GAP + tip.offsetHeight < innerHeight;
  tip.style.left = `${Math.max(0, Math.min(left, innerWidth - tip.offsetWidth - TIP_GAP))}px`;
  tip.style.top = `${fitsBelow ? bottom + TIP_GAP : Math.max(0, top - tip.offsetHeight - TIP_GAP)}px`;
}

/**
 * Fills `container`, which is one tab stop, and returns the tokens and their spans. `point` is told the index of the
 * step in view, or null. A step's `details` gives the elements that end its tip.
 */
export function drawTokens(container, steps, logprobs, point) {
  const tokens = paired(steps, logprobs);
  const spans = spansOf(tokens);
  let current = 0;
  spans[current].tabIndex = 0;
  described(container, { role: "group", "aria-label": "Tokens" }).replaceChildren(...spans);

  const enter = ({ target }) => {
    const index = spans.indexOf(target);
    if (index < 0) return;
    showTip(target, tokens[index]);
    point(index);
  };
  const leave = () => {
    hideTip();
    point(null);
  };
  container.addEventListener("pointerover", enter);
  container.addEventListener("pointerout", leave);
  container.addEventListener("focusout", leave);
  container.addEventListener("focusin", (event) => {
    spans[current].tabIndex = -1;
    current = Math.max(spans.indexOf(event.target), 0);
    spans[current].tabIndex = 0;
    enter(event);
  });
  container.addEventListener("keydown", (event) => {
    if (event.key === "Escape") leave();
    const wanted = { ArrowLeft: current - 1, ArrowRight: current + 1, Home: 0, End: spans.length - 1 }[event.key];
    if (wanted === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    spans[wanted]?.focus();
  });
  return { tokens, spans };
}
