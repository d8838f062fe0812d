// What the page says about a failed request: what happened, and what the user can do.

import { hasKey } from "./client.js";

/** The kinds of guest, by their key in a request's `extra`. */
export const KINDS = { controller: "controller", gate: "gate", memory_policy: "memory policy" };

const CONNECTION = new Map([
  ["page_unreachable", "The server cannot be reached. Check that ws-host is running."],
  ["page_timeout", "The server is not answering. It may be overloaded or stuck."],
  ["page_cut_off", "The connection to the server was lost before the reply ended."],
  ["page_foreign", "The answer did not come from ws-host. Check that it is running behind its proxy."],
]);

/** A sentence to go before the server's own message, if that needs one. */
function adviceOn({ code, param }) {
  if (code === "context_length_exceeded" || code === "body_too_large") {
    return "The conversation is too long. Shorten the message, or press New chat.";
  }
  const kind = Object.entries(KINDS).find(([key]) => param === `extra.${key}`)?.[1];
  if (!kind) return null;
  return code === "guest_refused" ? `The ${kind} refused to start. Check its options.` : `The ${kind} could not run.`;
}

export const isAboutKey = (error) => error.code === "invalid_api_key";

export function explained(error) {
  if (isAboutKey(error)) {
    return hasKey()
      ? "The server does not know this API key."
      : "This server needs an API key. Enter it at the top, and press Use key.";
  }
  return CONNECTION.get(error.code) ?? [adviceOn(error), error.message].filter(Boolean).join("\n");
}
