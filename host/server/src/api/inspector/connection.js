// The polling that keeps the page in step with the server, and the key that it is done with.

import { get, health, useKey } from "./client.js";
import { byId, say } from "./dom.js";
import { explained, isAboutKey } from "./errors.js";
import { refreshMemories, resetMemories } from "./memory.js";
import { noteReloads } from "./reloads.js";
import { offerGuests } from "./settings.js";

const POLL_MS = 1000;
/** The server logs each refusal, so a refused key is tried less often. It is tried, since the keys can change. */
const REFUSED_POLL_MS = 5000;

let timer = null;
/** Counts polls, so that an answer to the previous key cannot pass for one to this key. */
let polls = 0;
/** The error of the last poll, or null. */
let trouble = null;

function showHealth(state) {
  const ok = state?.status === "ok";
  const adapter = state?.hooks?.adapter ?? "no adapter";
  const hooks = state?.hooks?.enabled ? adapter : "hooks off";
  const parts = ok ? [state.model, state.device, hooks] : [state?.status ?? "Not connected", state?.error?.message];
  say(byId("health"), parts.filter(Boolean).join(" · "));
  byId("health").classList.toggle("ok", ok);
}

function showGuests({ value: listing, reason: error = null }) {
  say(byId("refusal"), error ? explained(error) : "");
  if (listing) {
    offerGuests(listing.data);
    noteReloads(listing.data);
    if (trouble) refreshMemories();
  }
  trouble = error;
}

async function poll() {
  clearTimeout(timer);
  const number = ++polls;
  if (!document.hidden) {
    const [state, guests] = await Promise.allSettled([health(), get("v1/guests")]);
    if (number !== polls) return;
    showHealth(state.value);
    showGuests(guests);
  }
  timer = setTimeout(poll, trouble && isAboutKey(trouble) ? REFUSED_POLL_MS : POLL_MS);
}

export function startConnection() {
  byId("access").addEventListener("submit", (event) => {
    event.preventDefault();
    useKey(byId("key").value.trim());
    // Each key has its own namespaces.
    resetMemories();
    poll();
  });
  poll();
}
