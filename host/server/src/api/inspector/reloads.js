// A log of how each listing of the guests differs from the one before.

import { byId, element, shortHash } from "./dom.js";

const KEPT = 50;

/** The last listing by kind and name, or null before the first. */
let known = null;

function log(text, className = "") {
  const list = byId("reloads");
  list.prepend(element("li", className, element("time", "", new Date().toLocaleTimeString()), text));
  list.children[KEPT]?.remove();
}

export function noteReloads(guests) {
  const listed = new Map(guests.map((guest) => [`${guest.kind}/${guest.name}`, guest]));
  for (const [key, { name, sha256, error }] of listed) {
    const before = known?.get(key);
    if (known && sha256 && (sha256 !== before?.sha256 || (before.error && !error))) {
      log(`${name} ${before ? "reloaded" : "loaded"}: ${shortHash(sha256)}`);
    }
    if (error && error !== before?.error) {
      log(`${name} did not load${sha256 ? `, so ${shortHash(sha256)} stays` : ""}: ${error}`, "error");
    }
  }
  for (const [key, { name, kind }] of known ?? []) {
    // A file has no kind until it first loads.
    const mended = kind === null && guests.some((guest) => guest.name === name);
    if (!listed.has(key) && !mended) log(`${name} was removed`);
  }
  known = listed;
}
