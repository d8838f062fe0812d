// One episode's row, where it is read, corrected and forgotten.

import { send } from "./client.js";
import { counted, described, element } from "./dom.js";
import { editor } from "./editor.js";
import { report, reportFailure } from "./forms.js";
import { dated, speaker } from "./passages.js";

const isGone = (error) => error.code === "episode_not_found";
const replies = (count) => (count === 1 ? "1 reply" : `${count || "No"} replies`);

export class EpisodeRow {
  #episode;
  #path;
  #onChange;
  #heading = element("p", "muted");
  #text = element("p", "text");
  #facts = element("span", "muted");
  #status = described(element("p", ""), { role: "status" });
  #correctButton;
  #view;
  #editor = null;

  /** `route` is the namespace's. `onChange` is called once the episode is corrected or forgotten. */
  constructor(episode, route, onChange) {
    const button = (name, press) => {
      const made = described(element("button", "", name), { "aria-label": `${name} episode ${episode.id}` });
      made.addEventListener("click", () => press(made));
      return made;
    };
    this.#path = `${route}?id=${episode.id}`;
    this.#onChange = onChange;
    this.#correctButton = button("Correct", () => this.#edit());
    this.#correctButton.hidden = episode.kind === "summary";
    const forgetButton = button("Forget", (pressed) => this.#forget(pressed));
    this.#view = element("div", "", this.#text, element("div", "actions", this.#facts, this.#correctButton, forgetButton));
    this.item = element("li", "", this.#heading, this.#view, this.#status);
    this.item.dataset.id = episode.id;
    this.show(episode);
  }

  get isEdited() {
    return this.#editor !== null;
  }

  show(episode) {
    const { id, time, kind, role, goal, decision, outcome, tags, recalls, superseded_by: newer } = episode;
    const facts = [`${kind} ${id}`, ...tags.filter((tag) => tag !== role), counted(recalls, "recall")];
    if (newer !== null) facts.push(`superseded by ${newer}`);
    this.#episode = episode;
    this.#heading.textContent = kind === "summary" ? dated(time) : `${dated(time)} · ${speaker(episode)}`;
    this.#text.textContent = [goal, decision, outcome].filter(Boolean).join("\n");
    this.#facts.textContent = facts.join(" · ");
  }

  /** The row keeps its place and its height, so that another episode's button does not slide under the pointer. */
  showForgotten() {
    if (this.item.classList.contains("forgotten")) return;
    const hadFocus = this.item.matches(":focus-within");
    this.#editor = null;
    this.item.style.minHeight = `${this.item.getBoundingClientRect().height}px`;
    this.item.replaceChildren(this.#status);
    described(this.item, { class: "forgotten", tabindex: -1 });
    report(this.#status, `Episode ${this.#episode.id} is forgotten.`);
    if (hadFocus) this.item.focus({ preventScroll: true });
  }

  /** `button` is off meanwhile, since erasing can be slow. */
  async #forget(button) {
    button.disabled = true;
    const { deleted, warnings, error } = await send("DELETE", this.#path).catch((error) => ({ error }));
    button.disabled = false;
    // Turning the button off took the focus from it.
    if (document.activeElement === document.body) button.focus({ preventScroll: true });
    if (error && !isGone(error)) return reportFailure(this.#status, error, "Forgetting failed. ");
    this.showForgotten();
    if (!error) report(this.#status, `${this.#status.textContent} ${replies(deleted - 1)} went with it.`, warnings);
    this.#onChange();
  }

  #edit() {
    this.#editor = editor(this.#episode, (changes) => this.#correct(changes), () => this.#closeEditor());
    this.#view.hidden = true;
    this.#view.after(this.#editor);
    report(this.#status, "");
    [...this.#editor.querySelectorAll("label:not([hidden]) textarea")].at(-1)?.focus();
  }

  #closeEditor() {
    const hasFocus = this.item.matches(":focus-within") || document.activeElement === document.body;
    this.#editor?.remove();
    this.#editor = null;
    this.#view.hidden = false;
    report(this.#status, "");
    if (hasFocus) this.#correctButton.focus();
  }

  async #correct(changes) {
    const { error, deleted, warnings, ...episode } = await send("PATCH", this.#path, changes).catch((error) => ({ error }));
    if (error && !isGone(error)) return reportFailure(this.#status, error, "Correcting failed. ");
    if (error) {
      this.showForgotten();
    } else {
      this.show(episode);
      this.#closeEditor();
      report(this.#status, `Corrected. ${replies(deleted)} went with the old version.`, warnings);
    }
    this.#onChange();
  }
}
