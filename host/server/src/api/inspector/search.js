// Searching the namespace, which shows what a request would recall.

import { send } from "./client.js";
import { byId, counted, element } from "./dom.js";
import { onSubmit, report, reportFailure } from "./forms.js";
import { route } from "./namespaces.js";
import { gist, passage } from "./passages.js";

const query = byId("query");
const list = byId("found");
const status = byId("search-status");

/** Counts searches, so that a late answer cannot bring back what was taken away. */
let searches = 0;

export function resetSearch() {
  searches += 1;
  list.replaceChildren();
  report(status, "");
}

/** What was found may hold erased text. It goes, but its room stays, so that no Forget slides under the pointer. */
export function withdrawSearch() {
  if (!list.hasChildNodes()) return resetSearch();
  const notice = element("li", "forgotten muted", "Memory has changed. Search again.");
  notice.style.height = `${list.getBoundingClientRect().height}px`;
  list.replaceChildren(notice);
}

async function search() {
  resetSearch();
  if (!query.value.trim()) return;
  const number = searches;
  report(status, "Searching");
  const asked = send("POST", `${route()}/search`, { query: query.value });
  const { data, warnings, error } = await asked.catch((error) => ({ error }));
  if (number !== searches) return;
  if (error) return reportFailure(status, error);
  list.append(...data.map((found) => passage(found, `Why: ${gist(found)}`)));
  report(status, data.length ? `${counted(data.length, "passage")} found, oldest first` : "Nothing was found.", warnings);
}

export function startSearch() {
  onSubmit(query.form, search);
  query.addEventListener("input", () => query.value || resetSearch());
}
