// The form in which an episode is corrected.

import { byId, described } from "./dom.js";
import { onSubmit, submitOnEnter } from "./forms.js";

const PARTS = ["goal", "decision", "outcome"];

/** `save` is given the fields that were changed, and `close` is called if there are none or the user gives up. */
export function editor(episode, save, close) {
  const form = byId("editor").content.firstElementChild.cloneNode(true);
  const { time, cancel } = form.elements;
  for (const part of PARTS) {
    const box = form.elements[part];
    box.value = episode[part];
    box.closest("label").hidden = !episode[part];
    submitOnEnter(box);
  }
  form.elements.outcome.required = episode.outcome !== "";
  time.valueAsNumber = Math.floor(episode.time / 60) * 60_000;

  // The fields round the time and normalise line ends, so a change is measured from what they first held.
  const read = () => ({
    ...Object.fromEntries(PARTS.map((part) => [part, form.elements[part].value])),
    time: time.value ? time.valueAsNumber / 1000 : undefined,
  });
  const before = read();
  onSubmit(form, () => {
    const changes = Object.entries(read()).filter(([name, value]) => value !== undefined && value !== before[name]);
    return changes.length ? save(Object.fromEntries(changes)) : close();
  });
  cancel.addEventListener("click", close);
  form.addEventListener("keydown", ({ key, isComposing }) => key === "Escape" && !isComposing && close());
  return described(form, { "aria-label": `Correction of episode ${episode.id}` });
}
