// The list of the namespace's episodes, a page at a time.

import { get, send } from "./client.js";
import { byId, counted } from "./dom.js";
import { EpisodeRow } from "./episode.js";
import { report, reportFailure } from "./forms.js";
import { namespace, route } from "./namespaces.js";

const PAGE = 20;
const LONGEST_PAGE = 100;
/** The pause in typing after which a namespace is listed. */
const TYPING_MS = 200;
const list = byId("episodes");
const status = byId("memory-status");

/** The row of each episode on show, by id. */
const rows = new Map();
/** The oldest id of the last page. */
let last = null;
/** These count listings and reviews, so that a late answer cannot replace a newer one. */
let listings = 0;
let reviews = 0;
let typing = null;
let onChange = null;

const page = (limit, after) =>
  get(`${route()}?limit=${limit}${after === null ? "" : `&after=${after}`}`).catch((error) => ({ error }));

function showTotal(total, warnings) {
  byId("forget-all").hidden = total === 0;
  report(status, `${counted(total, "episode")} in ${namespace()}`, warnings);
}

/** Marks the rows that went with a change, since its answer counts them but does not name them. */
async function review() {
  const [number, ids, kept] = [++reviews, [...rows.keys()], new Map()];
  listings += 1;
  if (ids.length === 0) return;
  for (let after = Math.max(...ids) + 1; after > Math.min(...ids); ) {
    const { data, total, has_more: hasMore, error } = await page(LONGEST_PAGE, after);
    if (number !== reviews) return;
    if (error) return reportFailure(status, error);
    for (const episode of data) kept.set(episode.id, episode);
    after = hasMore ? data.at(-1).id : 0;
    showTotal(total);
  }
  for (const id of ids) {
    if (kept.has(id)) rows.get(id)?.show(kept.get(id));
    else rows.get(id)?.showForgotten();
  }
}

/** A row that is already on show is not moved, so that it keeps the focus. */
function place(episode) {
  if (rows.has(episode.id)) return rows.get(episode.id).show(episode);
  const row = new EpisodeRow(episode, route(), () => {
    review();
    onChange();
  });
  rows.set(episode.id, row);
  list.insertBefore(row.item, [...list.children].find((item) => item.dataset.id < episode.id) ?? null);
}

/** Takes away every other row, unless a correction is being typed in it. */
function keepOnly(episodes) {
  for (const [id, row] of rows) {
    if (row.isEdited || episodes.some((episode) => episode.id === id)) continue;
    row.item.remove();
    rows.delete(id);
  }
}

/** Shows the newest episodes, or adds those that follow the episode `after`. */
async function load(after, warnings) {
  clearTimeout(typing);
  const listing = ++listings;
  if (!namespace()) return;
  if (!route()) return reportFailure(status, new Error("A namespace cannot begin with a dot."));
  const { data, total, has_more: hasMore, error } = await page(PAGE, after);
  if (listing !== listings) return;
  if (error) return reportFailure(status, error);
  if (after === null) keepOnly(data);
  data.forEach(place);
  last = data.at(-1)?.id;
  byId("older").hidden = !hasMore;
  showTotal(total, warnings);
}

async function forgetAll({ target }) {
  const name = namespace();
  if (!confirm(`Forget everything in ${name}? This cannot be undone.`)) return;
  target.disabled = true;
  const { warnings, error } = await send("DELETE", route()).catch((error) => ({ error }));
  target.disabled = false;
  if (error) return reportFailure(status, error, `Forgetting in ${name} failed. `);
  resetEpisodes();
  load(null, warnings);
  onChange();
}

export const refreshEpisodes = () => load(null);

/** Takes the episodes away at once, so that none can be changed in another namespace's name, and lists anew. */
export function resetEpisodes() {
  listings += 1;
  reviews += 1;
  rows.clear();
  list.replaceChildren();
  byId("older").hidden = byId("forget-all").hidden = true;
  report(status, namespace() && `Listing ${namespace()}`);
  clearTimeout(typing);
  typing = setTimeout(refreshEpisodes, TYPING_MS);
}

/** `changed` is called after each correction or erasure. */
export function startEpisodes(changed) {
  onChange = changed;
  byId("older").addEventListener("click", () => load(last));
  byId("forget-all").addEventListener("click", forgetAll);
}
