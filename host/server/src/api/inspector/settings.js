// The guest pickers and the sampling fields, and the requests that they describe.

import { byId, described, element } from "./dom.js";
import { namespace } from "./namespaces.js";
import { addStrength } from "./strength.js";

const DEFAULT = "default";
/** The choice of no controller, which no guest can be named. */
const PLAIN = "";
const ALTERNATIVES = 5;
const LONGEST_CHAIN = 8;
/** Options to start from, for built-in controllers. */
const EXAMPLES = new Map([
  ["phrase-ban", '{"phrases": ["the"], "ignore_case": true}'],
  ["beam", '{"width": 4}'],
  ["best-of", '{"n": 4}'],
  ["call-guard", '{"deny": ["delete_.*"]}'],
  ["loop-breaker", '{"repeats": 3}'],
  ["reasoning-budget", '{"tokens": 64}'],
]);

const form = byId("settings");
const fields = form.elements;
const editorOf = (picker) => fields[`${picker.name}_options`];
/** The pickers of the controllers that run after the first. */
const chained = () => [...form.querySelectorAll(".chained select")];

/** The latest listing of the guests. */
let listed = [];

function startPicker(picker) {
  const editor = editorOf(picker);
  const drafts = new Map();
  Object.assign(editor, { placeholder: "options, as JSON", spellcheck: false });
  const keepDraft = () => {
    drafts.set(picker.value, editor.value);
    editor.removeAttribute("aria-invalid");
  };
  // The strength slider writes to the editor too.
  editor.parentElement.addEventListener("input", ({ target }) => target !== picker && keepDraft());
  picker.addEventListener("change", () => {
    editor.value = drafts.get(picker.value) ?? EXAMPLES.get(picker.value) ?? "";
    editor.disabled = picker.value === PLAIN;
    editor.removeAttribute("aria-invalid");
  });
  if (picker.dataset.kind === "controller") addStrength(picker, editor);
}

/** Adds a picker to the end of the first controller's chain. One that is left at none is not sent. */
function chainAnother() {
  const place = chained().length + 2;
  const [name, label] = [`controller_${place}`, `Controller ${place}`];
  const picker = described(element("select"), { name, "data-kind": "controller" });
  const editor = described(element("textarea"), { name: `${name}_options`, rows: 1, "aria-label": `${label} options` });
  byId("chain").before(element("div", "guest chained", element("label", "", `${label} `, picker), editor));
  offerGuests(listed);
  startPicker(picker);
  byId("chain").hidden = place === LONGEST_CHAIN;
  picker.focus();
}

export function startSettings() {
  offerGuests([]);
  form.querySelectorAll("select").forEach(startPicker);
  byId("chain").addEventListener("click", chainAnother);
}

/** Lists the guests. One that is picked stays so if its file goes, and the server then says so. */
export function offerGuests(guests) {
  listed = guests;
  for (const picker of form.querySelectorAll("select")) {
    const { kind } = picker.dataset;
    const isChained = chained().includes(picker);
    const picked = picker.length ? picker.value : isChained ? PLAIN : DEFAULT;
    const names = guests.filter((guest) => guest.kind === kind).map((guest) => guest.name);
    const values = [...new Set([DEFAULT, ...names, ...(kind === "controller" ? [PLAIN] : []), picked])];
    if (values.join() === [...picker.options].map((option) => option.value).join()) continue;
    picker.replaceChildren(...values.map((name) => new Option(name || (isChained ? "none" : "none: the plain model"), name)));
    picker.value = picked;
    editorOf(picker).disabled = picked === PLAIN;
  }
}

function guestOf(picker) {
  const editor = editorOf(picker);
  if (!editor.value.trim()) return { name: picker.value };
  try {
    return { name: picker.value, options: JSON.parse(editor.value) };
  } catch (error) {
    editor.setAttribute("aria-invalid", "true");
    editor.focus();
    throw new Error(`${editor.getAttribute("aria-label")} are not JSON: ${error.message}`);
  }
}

function extraOf(pickers, write) {
  const chain = pickers.filter((picker) => picker.value !== PLAIN).map(guestOf);
  const hooks = chain.length > 0;
  const extra = hooks ? { controller: chain.length > 1 ? chain : chain[0], gate: guestOf(fields.gate) } : { hooks };
  if (namespace()) extra.memory = { namespace: namespace(), write, recall: hooks };
  return { ...extra, memory_policy: guestOf(fields.memory_policy), trace: true };
}

/**
 * One request for each compared chain, without messages. They share a seed, and only the first remembers. If they
 * are to replace an `earlier` request, they keep its random seed, and none remembers the turn a second time.
 */
export function requests(earlier = null) {
  if (!form.reportValidity()) throw new Error("A sampling setting is out of range.");
  const shared = {
    temperature: fields.temperature.valueAsNumber,
    max_tokens: fields.max_tokens.valueAsNumber,
    seed: fields.seed.value ? fields.seed.valueAsNumber : (earlier?.seed ?? Math.floor(Math.random() * 2 ** 31)),
    logprobs: true,
    top_logprobs: ALTERNATIVES,
  };
  const chains = [[fields.controller, ...chained()], ...(fields.compare.checked ? [[fields.rival]] : [])];
  return chains.map((chain, index) => ({ ...shared, extra: extraOf(chain, index === 0 && !earlier) }));
}
