// Adding a message to the namespace, without asking the model.

import { send } from "./client.js";
import { byId, counted } from "./dom.js";
import { onSubmit, report, reportFailure, submitOnEnter } from "./forms.js";
import { namespace, route } from "./namespaces.js";

const form = byId("add");
const status = byId("add-status");

async function add(onAdded) {
  const { role, speaker, time, content } = form.elements;
  const message = { role: role.value, name: speaker.value.trim() || undefined, content: content.value };
  const body = { messages: [message], time: time.value ? time.valueAsNumber / 1000 : undefined };
  const name = namespace();
  report(status, "Adding");
  const { remembered, error } = await send("POST", route(), body).catch((error) => ({ error }));
  if (error) return reportFailure(status, error);
  if (remembered === 0) return report(status, "The memory policy kept nothing of it.");
  report(status, `Added ${counted(remembered, "episode")} to ${name}.`);
  // The next message may have been begun meanwhile.
  if (content.value === message.content) content.value = "";
  onAdded();
}

export const resetAdding = () => report(status, "");

export function startAdding(onAdded) {
  submitOnEnter(form.elements.content);
  onSubmit(form, () => add(onAdded));
}
