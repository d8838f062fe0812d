// The conversation. When two controllers answer, it goes on from the first one's reply.

import { byId, element, say } from "./dom.js";
import { submitOnEnter } from "./forms.js";
import { refreshMemories } from "./memory.js";
import { Reply } from "./reply.js";
import { follow } from "./scrolling.js";
import { requests } from "./settings.js";
import { hideTip } from "./tokens.js";

/** A held arrow key changes a slider many times a second, and only the last change is worth a reply. */
const RERUN_DELAY_MS = 200;

const message = byId("message");
const turns = byId("turns");

let history = [];
/** Cancels the turn in progress, if there is one. */
let running = null;
/** What it takes to run the last turn again, or null if there is none. */
let last = null;
let rerunTimer = null;

function setRunning(controller) {
  running = controller;
  if (["send", "stop"].includes(document.activeElement.id)) message.focus();
  byId("send").disabled = running !== null;
  byId("stop").disabled = running === null;
}

/** Puts `text` in the box, before any draft. It is selected, so that typing replaces it and is not joined to it. */
function offer(text) {
  if (!message.value.startsWith(text)) message.value = [text, message.value].filter(Boolean).join("\n\n");
  message.setSelectionRange(0, text.length);
}

/** Marks a turn that later requests do not hold. */
function leaveOut(turn, text) {
  const button = element("button", "", "Edit message");
  button.addEventListener("click", () => {
    message.focus();
    offer(text);
  });
  turn.append(element("p", "left-out muted", "Left out of the conversation: the model will not see this turn.", button));
}

/** `replaced` is the element of the turn that this one runs again, if it does. */
async function takeTurn(text, planned, replaced = null) {
  const conversation = history;
  const asked = { role: "user", content: text };
  const replies = planned.map((request, index) => {
    const label = planned.length > 1 ? `${"AB"[index]} · ` : "";
    return new Reply(label, { ...request, messages: [...conversation, asked] });
  });
  const cards = element("div", "replies", ...replies.map((reply) => reply.card));
  const turn = element("section", "turn", element("p", "asked", text), cards);
  if (replaced) replaced.replaceWith(turn);
  else turns.append(turn);
  const { promise: ended, resolve: end } = Promise.withResolvers();
  last = { text, turn, ended, request: planned[0], before: [...conversation] };
  const settle = follow(turn);

  setRunning(new AbortController());
  const [content] = await Promise.all(replies.map((reply) => reply.run(running.signal)));
  if (content !== null) conversation.push(asked, { role: "assistant", content });
  else leaveOut(turn, text);
  // A failed message is likely to be sent again. A stopped one is not.
  if (content === null && !replaced && !running.signal.aborted && !message.value) offer(text);
  setRunning(null);
  settle();
  refreshMemories();
  end();
}

/** Replaces the last turn, even one in progress, with its answer under the present settings. */
async function rerun() {
  const earlier = last;
  if (!earlier) return;
  try {
    const planned = requests(earlier.request);
    running?.abort();
    await earlier.ended;
    if (last !== earlier) return;
    history = earlier.before;
    say(byId("problem"), "");
    hideTip();
    takeTurn(earlier.text, planned, earlier.turn);
  } catch (error) {
    say(byId("problem"), error.message);
  }
}

function submit(event) {
  event.preventDefault();
  if (running) return;
  try {
    const [text, planned] = [message.value, requests()];
    clearTimeout(rerunTimer);
    message.value = "";
    say(byId("problem"), "");
    takeTurn(text, planned);
  } catch (error) {
    say(byId("problem"), error.message);
  }
}

export function startChat() {
  byId("composer").addEventListener("submit", submit);
  submitOnEnter(message);
  byId("settings").addEventListener("rerun", () => {
    clearTimeout(rerunTimer);
    rerunTimer = setTimeout(rerun, RERUN_DELAY_MS);
  });
  byId("stop").addEventListener("click", () => running?.abort());
  byId("clear").addEventListener("click", () => {
    running?.abort();
    history = [];
    last = null;
    turns.querySelectorAll(".turn").forEach((turn) => turn.remove());
    message.focus();
  });
}
