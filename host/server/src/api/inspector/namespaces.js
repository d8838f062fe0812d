// Which namespace the page works in: the field that names it, and a picker of those that the caller has.

import { get } from "./client.js";
import { byId, counted } from "./dom.js";

const field = byId("namespace");
const picker = byId("namespaces");

/** Counts listings, so that an answer to the previous key cannot pass for one to this key. */
let listings = 0;

export const namespace = () => field.value.trim();

/** The namespace's route, or null. The browser would read `.` and `..` as steps in a path, and ask another route. */
export const route = () => (/^[^.]/.test(namespace()) ? `v1/memory/${encodeURIComponent(namespace())}` : null);

function matchField() {
  picker.value = namespace();
  if (picker.selectedIndex < 0) picker.selectedIndex = 0;
}

function offer(namespaces) {
  const options = namespaces.map(({ name, episodes }) => new Option(`${name} · ${counted(episodes, "episode")}`, name));
  picker.replaceChildren(new Option("none", ""), ...options);
  picker.closest("label").hidden = options.length === 0;
  matchField();
}

/** A failure leaves nothing to pick. The list of episodes says what went wrong. */
export async function refreshNamespaces() {
  const listing = ++listings;
  const { data } = await get("v1/memory").catch(() => ({ data: [] }));
  if (listing === listings) offer(data);
}

export function resetNamespaces() {
  offer([]);
  refreshNamespaces();
}

export function startNamespaces(onChange) {
  field.addEventListener("input", () => {
    matchField();
    onChange();
  });
  picker.addEventListener("change", () => {
    field.value = picker.value;
    onChange();
  });
}
