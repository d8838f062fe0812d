// One reply: plain text while it streams, then its tokens, its charts and what the guests reported.

import { drawCharts } from "./charts.js";
import { chat } from "./client.js";
import { counted, described, element, figure, shortHash } from "./dom.js";
import { drawTokens } from "./tokens.js";

/** A titled list of [aside, text] rows, or nothing if there are none. */
function listed(title, className, rows) {
  if (rows.length === 0) return [];
  const items = rows.map(([aside, text]) => element("li", "", element("span", "muted", aside), text));
  return [element("h4", "", title), element("ul", className, ...items)];
}

function findingsOf({ recalled, halt_reason: halt, question, trace }) {
  const endings = [["halted", halt], ["asked", question]].filter(([, text]) => typeof text === "string");
  const episodes = recalled.map(({ id, similarity, text }) => [
    `${id === null ? "evicted text" : `episode ${id}`} · ${figure(similarity)}`,
    text,
  ]);
  const notes = trace.notes.map(({ step, key, value }) => [
    step === null ? key : `step ${step} · ${key}`,
    JSON.stringify(value),
  ]);
  return [
    ...listed("Ended by the controller", "endings", endings),
    ...listed("Recalled", "recalled", episodes),
    ...listed("Notes", "notes", notes),
  ];
}

function summaryOf({ trace: { steps }, evicted_tokens: evicted, remembered }, finish) {
  const count = (mark) => steps.filter((step) => step[mark]).length;
  const counts = { forced: count("forced"), rewound: count("rewound"), evicted, remembered };
  const others = Object.entries(counts).flatMap(([name, value]) => (value ? `${value} ${name}` : []));
  return [counted(steps.length - counts.rewound, "token"), ...others, finish].join(" · ");
}

export class Reply {
  #request;
  #title;
  #summary = element("span", "muted");
  #text = element("div", "tokens");
  #charts = element("div", "charts");
  #findings = element("div", "findings");

  constructor(label, request) {
    const title = label + (request.extra.controller?.name ?? "plain model");
    this.#request = request;
    this.#title = element("span", "", title);
    const heading = element("h3", "", this.#title, this.#summary);
    this.card = element("article", "reply", heading, this.#text, this.#charts, this.#findings);
    described(this.card, { "aria-label": title, "aria-busy": true });
  }

  /** Sends the request. Gives the reply's content, or null if it failed or was stopped. */
  async run(signal) {
    const whole = { content: "", logprobs: [], finish: null, extra: null };
    try {
      for await (const chunk of chat(this.#request, signal)) this.#take(chunk, whole);
      this.#explain(whole);
      return whole.content;
    } catch (error) {
      this.#summary.textContent = signal.aborted ? "stopped" : "failed";
      const alert = described(element("p", "error", error.message), { role: "alert" });
      if (!signal.aborted) this.#findings.append(alert);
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
    const controller = extra.guests.find((guest) => guest.kind === "controller");
    if (controller) this.#title.append(" ", element("code", "muted", shortHash(controller.sha256)));
    this.#summary.textContent = summaryOf(extra, finish);
    this.#findings.append(...findingsOf(extra));
    if (extra.trace.steps.length === 0) return;
    const point = drawCharts(this.#charts, extra.trace);
    drawTokens(this.#text, extra.trace.steps, logprobs, point);
  }
}
