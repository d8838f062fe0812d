// Browsing and forgetting the episodes of the namespace that the field names.

import { get, remove } from "./client.js";
import { byId, counted, described, element } from "./dom.js";
import { explained } from "./errors.js";

const PAGE = 20;
/** The pause in typing after which a namespace is listed. */
const TYPING_MS = 200;
const list = byId("episodes");
const status = byId("memory-status");

/** What is on show: the row of each episode by id, the oldest id, and how many episodes the namespace has. */
let shown = null;
/** Counts listings, so that a late answer cannot replace a newer one. */
let listings = 0;
let typing = null;

export const namespace = () => byId("namespace").value.trim();

const path = () => `v1/memory/${encodeURIComponent(namespace())}`;

function report(text, className = "muted") {
  Object.assign(status, { textContent: text, className });
}

function showTotal() {
  byId("forget-all").hidden = shown.total === 0;
  report(`${counted(shown.total, "episode")} in ${namespace()}`);
}

function empty() {
  shown = { rows: new Map(), last: null, total: 0 };
  list.replaceChildren();
  byId("older").hidden = byId("forget-all").hidden = true;
}

/** Whether the episodes that `query` picks are gone. `button` is off meanwhile, since erasing can be slow. */
async function erase(button, query) {
  const name = namespace();
  button.disabled = true;
  try {
    await remove(path() + query);
    return true;
  } catch (error) {
    if (error.code === "episode_not_found") return true;
    report(`Forgetting in ${name} failed. ${explained(error)}`, "error");
    return false;
  } finally {
    button.disabled = false;
  }
}

async function forget(button, id) {
  if (!(await erase(button, `?id=${id}`))) return;
  const item = shown.rows.get(id);
  if (!item) return;
  // The row keeps its place and its height, so that the next episode's button does not slide under the pointer.
  item.style.height = `${item.getBoundingClientRect().height}px`;
  item.replaceChildren(element("span", "muted", `Episode ${id} is forgotten.`));
  shown.rows.delete(id);
  shown.total -= 1;
  showTotal();
}

async function forgetAll({ target }) {
  if (!confirm(`Forget everything in ${namespace()}? This cannot be undone.`)) return;
  if (await erase(target, "")) refreshMemories();
}

function row({ id, time, kind, goal, decision, outcome, tags, recalls, superseded_by: newer }) {
  const button = described(element("button", "", "Forget"), { "aria-label": `Forget episode ${id}` });
  button.addEventListener("click", () => forget(button, id));
  const facts = [`${kind} ${id}`, ...tags, counted(recalls, "recall")];
  if (newer !== null) facts.push(`superseded by ${newer}`);
  const about = element("span", "muted", facts.join(" · "));
  about.title = new Date(time * 1000).toLocaleString();
  const text = [goal, decision, outcome].filter(Boolean).join("\n");
  return element("li", "", element("p", "text", text), about, button);
}

/** Shows the newest episodes, or adds those that follow the episode `after`. */
async function load(after) {
  clearTimeout(typing);
  const listing = ++listings;
  if (!namespace()) return;
  // The browser would read `.` and `..` as steps in the path, and ask another route.
  if (namespace().startsWith(".")) return report("A namespace cannot begin with a dot.", "error");
  const query = `?limit=${PAGE}${after === null ? "" : `&after=${after}`}`;
  const { data, total, has_more: hasMore, error } = await get(path() + query).catch((error) => ({ error }));
  if (listing !== listings) return;
  if (error) return report(explained(error), "error");
  if (after === null) empty();
  for (const episode of data) shown.rows.set(episode.id, list.appendChild(row(episode)));
  Object.assign(shown, { last: data.at(-1)?.id, total });
  byId("older").hidden = !hasMore;
  showTotal();
}

export const refreshMemories = () => load(null);

/** Takes the episodes away at once, so that none can be forgotten in another namespace's name, and lists anew. */
export function resetMemories() {
  listings += 1;
  empty();
  report(namespace() && `Listing ${namespace()}`);
  clearTimeout(typing);
  typing = setTimeout(refreshMemories, TYPING_MS);
}

export function startMemory() {
  byId("namespace").addEventListener("input", resetMemories);
  byId("browse").addEventListener("submit", (event) => {
    event.preventDefault();
    refreshMemories();
  });
  byId("older").addEventListener("click", () => load(shown.last));
  byId("forget-all").addEventListener("click", forgetAll);
  resetMemories();
}
