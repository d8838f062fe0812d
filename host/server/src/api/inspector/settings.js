// The guest pickers and the sampling fields, and the requests that they describe.

import { byId } from "./dom.js";
import { namespace } from "./namespaces.js";

const DEFAULT = "default";
/** The choice of no controller, which no guest can be named. */
const PLAIN = "";
const ALTERNATIVES = 5;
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
const pickers = [...form.querySelectorAll("select")];
const editorOf = (picker) => fields[`${picker.name}_options`];

export function startSettings() {
  offerGuests([]);
  for (const picker of pickers) {
    const editor = editorOf(picker);
    const drafts = new Map();
    Object.assign(editor, { placeholder: "options, as JSON", spellcheck: false });
    editor.addEventListener("input", () => {
      drafts.set(picker.value, editor.value);
      editor.removeAttribute("aria-invalid");
    });
    picker.addEventListener("change", () => {
      editor.value = drafts.get(picker.value) ?? EXAMPLES.get(picker.value) ?? "";
      editor.disabled = picker.value === PLAIN;
      editor.removeAttribute("aria-invalid");
    });
  }
}

/** Lists the guests. One that is picked stays so if its file goes, and the server then says so. */
export function offerGuests(guests) {
  for (const picker of pickers) {
    const { kind } = picker.dataset;
    const picked = picker.length ? picker.value : DEFAULT;
    const names = guests.filter((guest) => guest.kind === kind).map((guest) => guest.name);
    const values = [...new Set([DEFAULT, ...names, ...(kind === "controller" ? [PLAIN] : []), picked])];
    if (values.join() === [...picker.options].map((option) => option.value).join()) continue;
    picker.replaceChildren(...values.map((name) => new Option(name || "none: the plain model", name)));
    picker.value = picked;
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

function extraOf(controller, write) {
  const hooks = controller.value !== PLAIN;
  const extra = hooks ? { controller: guestOf(controller), gate: guestOf(fields.gate) } : { hooks };
  if (namespace()) extra.memory = { namespace: namespace(), write, recall: hooks };
  return { ...extra, memory_policy: guestOf(fields.memory_policy), trace: true };
}

/** One request for each controller, without messages. They share a seed, and only the first remembers. */
export function requests() {
  if (!form.reportValidity()) throw new Error("A sampling setting is out of range.");
  const shared = {
    temperature: fields.temperature.valueAsNumber,
    max_tokens: fields.max_tokens.valueAsNumber,
    seed: fields.seed.value ? fields.seed.valueAsNumber : Math.floor(Math.random() * 2 ** 31),
    logprobs: true,
    top_logprobs: ALTERNATIVES,
  };
  const controllers = fields.compare.checked ? [fields.controller, fields.rival] : [fields.controller];
  return controllers.map((controller, index) => ({ ...shared, extra: extraOf(controller, index === 0) }));
}
