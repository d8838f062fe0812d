// What the page's forms share: how they are submitted, and how they say what came of it.

import { explained } from "./errors.js";

/** Enter in `box` submits its form, and Shift+Enter starts a new line. */
export function submitOnEnter(box) {
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    box.form.requestSubmit();
  });
}

/** Runs `work` on each submission, one at a time. The form's first button is off meanwhile. */
export function onSubmit(form, work) {
  const button = form.querySelector("button");
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (button.disabled) return;
    const hadFocus = document.activeElement === button;
    button.disabled = true;
    try {
      await work();
    } finally {
      button.disabled = false;
      if (hadFocus && document.activeElement === document.body) button.focus();
    }
  });
}

/** Says what came of a request, and then its answer's warnings. */
export function report(status, text, warnings = []) {
  status.textContent = [text, ...warnings.map(({ message }) => `Warning: ${message}`)].join("\n");
  status.className = warnings.length ? "warning" : "muted";
}

export function reportFailure(status, error, lead = "") {
  Object.assign(status, { textContent: lead + explained(error), className: "error" });
}
