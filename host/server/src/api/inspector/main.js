// The header, and the polling that keeps the page in step with the server.

import { startChat } from "./chat.js";
import { get, health, useKey } from "./client.js";
import { byId, say } from "./dom.js";
import { showMemories, startMemory } from "./memory.js";
import { noteReloads } from "./reloads.js";
import { offerGuests, startSettings } from "./settings.js";

const POLL_MS = 1000;

/** Whether the server refused the key. It is not sent again until it changes. */
let refused = false;

async function pollHealth() {
  const state = await health().catch(() => ({ status: "The server does not answer" }));
  const ok = state.status === "ok";
  const adapter = state.hooks?.adapter ?? "no adapter";
  const hooks = state.hooks?.enabled ? adapter : "hooks off";
  const parts = ok ? [state.model, state.device, hooks] : [state.status, state.error?.message];
  say(byId("health"), parts.filter(Boolean).join(" · "));
  byId("health").classList.toggle("ok", ok);
}

async function pollGuests() {
  try {
    const { data } = await get("v1/guests");
    refused = false;
    say(byId("refusal"), "");
    offerGuests(data);
    noteReloads(data);
  } catch (error) {
    refused = error.status === 401;
    const aboutKey = byId("key").value
      ? "The server does not know this API key."
      : "This server needs an API key. Enter it above.";
    say(byId("refusal"), refused ? aboutKey : `The guests cannot be listed: ${error.message}`);
  }
}

async function poll() {
  if (!document.hidden) await Promise.all([pollHealth(), refused || pollGuests()]);
  setTimeout(poll, POLL_MS);
}

byId("access").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(byId("key").value.trim());
  refused = false;
  showMemories();
});
byId("theme").addEventListener("change", ({ target }) => {
  document.documentElement.style.colorScheme = target.value;
});

startSettings();
startMemory();
startChat();
poll();
