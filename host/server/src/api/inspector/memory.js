// Browsing and forgetting the episodes of a namespace.

import { get, remove } from "./client.js";
import { byId, counted, described, element } from "./dom.js";

const PAGE = 20;
const list = byId("episodes");
const status = byId("memory-status");

/** The namespace on show, which the field may no longer name, and its oldest episode on show. */
let shown = { name: "", last: null };
/** Counts listings, so that a late answer cannot replace a newer one. */
let listings = 0;

export const namespace = () => byId("namespace").value.trim();

const pathOf = (name) => `v1/memory/${encodeURIComponent(name)}`;

function report(text, className) {
  Object.assign(status, { textContent: text, className });
}

async function forget(query) {
  try {
    await remove(pathOf(shown.name) + query);
    await load(shown.name);
    byId("namespace").focus();
  } catch (error) {
    report(error.message, "error");
  }
}

function row({ id, time, kind, goal, decision, outcome, tags, recalls, superseded_by: newer }) {
  const button = described(element("button", "", "Forget"), { "aria-label": `Forget episode ${id}` });
  button.addEventListener("click", () => forget(`?id=${id}`));
  const facts = [`${kind} ${id}`, ...tags, counted(recalls, "recall")];
  if (newer !== null) facts.push(`superseded by ${newer}`);
  const about = element("span", "muted", facts.join(" · "));
  about.title = new Date(time * 1000).toLocaleString();
  const text = [goal, decision, outcome].filter(Boolean).join("\n");
  return element("li", "", element("p", "text", text), about, button);
}

/** Shows the newest episodes, or adds those that follow the episode `after`. */
async function load(name, after = null) {
  const listing = ++listings;
  const query = `?limit=${PAGE}${after === null ? "" : `&after=${after}`}`;
  const page = name ? await get(pathOf(name) + query).catch((error) => ({ error })) : {};
  if (listing !== listings) return;
  const { data = [], total = 0, has_more: hasMore, error } = page;
  if (after === null) list.replaceChildren();
  list.append(...data.map(row));
  shown = { name, last: data.at(-1)?.id };
  byId("older").hidden = !hasMore;
  byId("forget-all").hidden = total === 0;
  if (error) report(error.message, "error");
  else report(name && `${counted(total, "episode")} in ${name}`, "muted");
}

export const showMemories = () => load(namespace());

export function startMemory() {
  byId("browse").addEventListener("submit", (event) => {
    event.preventDefault();
    showMemories();
  });
  byId("older").addEventListener("click", () => load(shown.name, shown.last));
  byId("forget-all").addEventListener("click", () => {
    if (confirm(`Forget everything in ${shown.name}? This cannot be undone.`)) forget("");
  });
}
