// The conversation. When two controllers answer, it goes on from the first one's reply.

import { byId, element, say } from "./dom.js";
import { showMemories } from "./memory.js";
import { Reply } from "./reply.js";
import { requests } from "./settings.js";

const message = byId("message");
const turns = byId("turns");

let history = [];
/** Cancels the turn in progress, if there is one. */
let running = null;

function setRunning(controller) {
  running = controller;
  if (["send", "stop"].includes(document.activeElement.id)) message.focus();
  byId("send").disabled = running !== null;
  byId("stop").disabled = running === null;
}

async function takeTurn(text, planned) {
  const conversation = history;
  const asked = { role: "user", content: text };
  const replies = planned.map((request, index) => {
    const label = planned.length > 1 ? `${"AB"[index]} · ` : "";
    return new Reply(label, { ...request, messages: [...conversation, asked] });
  });
  const cards = element("div", "replies", ...replies.map((reply) => reply.card));
  const turn = element("section", "turn", element("p", "asked", text), cards);
  turns.append(turn);
  turn.scrollIntoView();

  setRunning(new AbortController());
  const [content] = await Promise.all(replies.map((reply) => reply.run(running.signal)));
  if (content !== null) conversation.push(asked, { role: "assistant", content });
  else if (turn.isConnected) message.value ||= text;
  setRunning(null);
  turn.scrollIntoView();
  showMemories();
}

function submit(event) {
  event.preventDefault();
  if (running) return;
  try {
    const [text, planned] = [message.value, requests()];
    message.value = "";
    say(byId("problem"), "");
    takeTurn(text, planned);
  } catch (error) {
    say(byId("problem"), error.message);
  }
}

export function startChat() {
  byId("composer").addEventListener("submit", submit);
  message.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    message.form.requestSubmit();
  });
  byId("stop").addEventListener("click", () => running?.abort());
  byId("clear").addEventListener("click", () => {
    running?.abort();
    history = [];
    turns.querySelectorAll(".turn").forEach((turn) => turn.remove());
    message.focus();
  });
}
