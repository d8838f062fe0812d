// The header, and the polling that keeps the page in step with the server.

import { startChat } from "./chat.js";
import { get, health, useKey } from "./client.js";
import { byId, say } from "./dom.js";
import { showMemories, startMemory } from "./memory.js";
import { noteReloads } from "./reloads.js";
import { offerGuests, startSettings } from "./settings.js";

const POLL_MS = 1000;

let key = "";
/** A key that the server refused. Polling does not send it again. */
let refusedKey = null;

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
  const used = key;
  try {
    const { data } = await get("v1/guests");
    refusedKey = null;
    say(byId("refusal"), "");
    offerGuests(data);
    noteReloads(data);
  } catch (error) {
    if (used !== key) return;
    const refused = error.status === 401;
    refusedKey = refused ? used : null;
    const aboutKey = used
      ? "The server does not know this API key."
      : "This server needs an API key. Enter it above.";
    say(byId("refusal"), refused ? aboutKey : `The guests cannot be listed: ${error.message}`);
  }
}

async function poll() {
  if (!document.hidden) await Promise.all([pollHealth(), key === refusedKey || pollGuests()]);
  setTimeout(poll, POLL_MS);
}

byId("access").addEventListener("submit", (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
  useKey(key);
  pollGuests();
  showMemories();
});
byId("theme").addEventListener("change", ({ target }) => {
  document.documentElement.style.colorScheme = target.value;
});

startSettings();
startMemory();
startChat();
poll();
