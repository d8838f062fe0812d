// One reply: plain text while it streams, then its tokens, its charts and what the guests reported.

import { drawCharts } from "./charts.js";
import { chat } from "./client.js";
import { Colouring } from "./colouring.js";
import { counted, described, element, shortHash } from "./dom.js";
import { explained, KINDS } from "./errors.js";
import { drawLenses, lensDetails } from "./lens.js";
import { passage } from "./passages.js";
import { readingsOf } from "./readings.js";
import { drawTokens } from "./tokens.js";

const SILENT = "The server has gone silent. Wait for it, or press Stop.";

/** A titled list, or nothing if it has no items. */
const listed = (title, className, items) =>
  items.length ? [element("h4", "", title), element("ul", className, ...items)] : [];

const finding = ([aside, text]) => element("li", "", element("span", "muted", aside), text);

/** A guest's name, with its place in the chain if another of its kind has the same name. */
function nameOf(guests, index) {
  const { name, kind } = guests[index];
  const isShared = guests.filter((other) => other.name === name && other.kind === kind).length > 1;
  return isShared ? `${name} (${index + 1})` : name;
}

/** One line for each guest that did something. */
const deedsOf = (guests, actions) =>
  [...Map.groupBy(actions, ({ guest }) => guest)].map(
    ([guest, own]) => `${nameOf(guests, guest)}: ${own.map(({ action }) => action).join(", ")}`,
  );

/** The notes of `readings` are shown with their tokens, and so are not listed. */
function findingsOf({ guests, recalled, halt_reason: halt, question, trace }, readings) {
  const endings = [["halted", halt], ["asked", question]].filter(([, text]) => typeof text === "string");
  const passages = recalled.map((found) => passage(found, "Why it was recalled"));
  const isChain = guests.filter(({ kind, required }) => kind === "controller" && !required).length > 1;
  const required = guests.filter((guest) => guest.required).map(({ name }) => element("li", "", name));
  const drawn = new Set(readings.flatMap((reading) => reading.notes));
  const notes = trace.notes.filter((note) => !drawn.has(note)).map(({ step, guest, key, value }) => [
    [step !== null && `step ${step}`, isChain && guest !== null && nameOf(guests, guest), key].filter(Boolean).join(" · "),
    JSON.stringify(value),
  ]);
  return [
    ...listed("Ended by the controller", "endings", endings.map(finding)),
    ...listed("Required by the server", "required", required),
    ...listed("Before the first token", "deeds", deedsOf(guests, trace.start).map((deed) => element("li", "", deed))),
    ...listed("Recalled", "recalled", passages),
    ...listed("Notes", "notes", notes.map(finding)),
  ];
}

function summaryOf({ trace: { steps }, evicted_tokens: evicted, remembered }, finish) {
  const count = (mark) => steps.filter((step) => step[mark]).length;
  const counts = { forced: count("forced"), rewound: count("rewound"), evicted, remembered };
  const others = Object.entries(counts).flatMap(([name, value]) => (value ? `${value} ${name}` : []));
  return [counted(steps.length - counts.rewound, "token"), ...others, finish].join(" · ");
}

/** What a request asked of its guests, beyond the controller's name and the defaults. */
function optionsOf(extra) {
  const rows = Object.entries(KINDS).flatMap(([key, kind]) => {
    const guests = [extra[key] ?? []].flat();
    return guests.flatMap(({ name, options }) => {
      if (options === undefined && (key === "controller" || name === "default")) return [];
      const label = key !== "controller" ? `${kind} ${name}` : guests.length > 1 ? name : "options";
      return element("li", "", `${label} `, element("code", "", JSON.stringify(options) ?? ""));
    });
  });
  return element("ul", "options muted", ...rows);
}

const remark = (className, role, text) => described(element("p", className, text), { role });

export class Reply {
  #request;
  #title;
  #summary = element("span", "muted");
  #text = element("div", "tokens");
  #silence = remark("warning", "status", SILENT);
  /** The text, and under it any warning or error. */
  #words = element("div", "words", this.#text);
  #charts = element("div", "charts");
  #findings = element("div", "findings");

  constructor(label, request) {
    const names = [request.extra.controller ?? []].flat().map(({ name }) => name);
    const title = label + (names.join(" + ") || "plain model");
    this.#request = request;
    this.#title = element("span", "", title);
    const heading = element("div", "", element("h3", "", this.#title, this.#summary), optionsOf(request.extra));
    this.card = element("article", "reply", heading, this.#words, this.#charts, this.#findings);
    described(this.card, { "aria-label": title, "aria-busy": true });
  }

  /** Sends the request. Gives the reply's content, as far as it got if it was stopped, or null if there is none to keep. */
  async run(signal) {
    const whole = { content: "", logprobs: [], finish: null, extra: null };
    const onSilence = (silent) => (silent ? this.#words.append(this.#silence) : this.#silence.remove());
    try {
      for await (const chunk of chat(this.#request, signal, onSilence)) this.#take(chunk, whole);
      this.#explain(whole);
      return whole.content;
    } catch (error) {
      this.#summary.textContent = signal.aborted ? "stopped" : "failed";
      if (signal.aborted) return whole.content || null;
      this.#words.append(remark("error", "alert", explained(error)));
      return null;
    } finally {
      this.card.setAttribute("aria-busy", false);
    }
  }

  #take({ choices: [choice], extra }, whole) {
    whole.extra ??= extra;
    if (!choice) return;
    const { content, reasoning_content: reasoning } = choice.delta;
    if (reasoning) this.#text.append(element("span", "unseen", reasoning));
    if (content) this.#text.append(content);
    whole.content += content ?? "";
    whole.logprobs.push(...(choice.logprobs?.content ?? []));
    whole.finish ??= choice.finish_reason;
  }

  #explain({ logprobs, finish, extra }) {
    const controllers = extra.guests.filter((guest) => guest.kind === "controller" && !guest.required);
    for (const { sha256 } of controllers) this.#title.append(" ", element("code", "muted", shortHash(sha256)));
    this.#summary.textContent = summaryOf(extra, finish);
    for (const { message } of extra.warnings ?? []) this.#words.append(remark("warning", "status", message));
    const readings = readingsOf(extra.trace).map((reading) => ({ ...reading, name: nameOf(extra.guests, reading.guest) }));
    this.#findings.append(...findingsOf(extra, readings));
    if (extra.trace.steps.length > 0) this.#draw(extra, logprobs, readings);
  }

  #draw({ guests, trace }, logprobs, readings) {
    const colouring = new Colouring(readings);
    const steps = trace.steps.map((step, index) => ({
      ...step,
      deeds: deedsOf(guests, step.actions),
      details: () => [...colouring.details(index), ...lensDetails(readings, index, step.token)],
    }));
    const lenses = element("div");
    this.#charts.append(lenses);
    const { tokens, spans } = drawTokens(this.#text, steps, logprobs, drawCharts(this.#charts, trace));
    colouring.draw(this.#text, spans);
    drawLenses(lenses, readings, tokens, spans);
  }
}
