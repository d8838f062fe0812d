// A slider for the `scale` in the options of `steer`. The options' text stays the one source of the value.

import { described, element } from "./dom.js";

const SCALED_MODES = ["add", "replace"];
/** The slider reaches this far each way, or a power of ten times it if the typed scale needs that. */
const REACH = 5;
/** The largest scale that `steer` takes. */
const LARGEST = 1e6;
const STEPS_EACH_WAY = 50;

/** The options in `editor`, if they are ones that a scale can go with. */
function scalable(editor) {
  try {
    const options = JSON.parse(editor.value.trim() || "{}") ?? {};
    const fits = typeof options === "object" && !Array.isArray(options) && Number.isFinite(options.scale ?? 1);
    return fits && SCALED_MODES.includes(options.mode ?? "add") ? options : null;
  } catch {
    return null;
  }
}

function reachFor(scale) {
  const tens = Math.max(0, Math.ceil(Math.log10(Math.abs(scale) / REACH)));
  return Math.min(REACH * 10 ** tens, LARGEST);
}

/** Puts a slider under `editor`, which shows while `picker` holds `steer`. A change sends up a `rerun` event. */
export function addStrength(picker, editor) {
  const name = editor.getAttribute("aria-label").replace(/options$/, "strength");
  const slider = described(element("input"), { type: "range", "aria-label": name });
  const shown = element("code");
  const hint = element("span", "hint", "A change reruns the last prompt.");
  const row = element("label", "strength", "Strength", slider, shown, hint);
  editor.after(row);

  const followOptions = () => {
    const options = picker.value === "steer" ? scalable(editor) : null;
    row.hidden = !options;
    if (!options) return;
    const scale = options.scale ?? 1;
    const reach = reachFor(scale);
    Object.assign(slider, { min: -reach, max: reach, step: reach / STEPS_EACH_WAY, value: scale });
    shown.textContent = scale;
  };
  picker.addEventListener("change", followOptions);
  editor.addEventListener("input", followOptions);
  slider.addEventListener("input", () => {
    editor.value = JSON.stringify({ ...scalable(editor), scale: slider.valueAsNumber });
    shown.textContent = slider.valueAsNumber;
  });
  slider.addEventListener("change", () => slider.dispatchEvent(new Event("rerun", { bubbles: true })));
  followOptions();
}
