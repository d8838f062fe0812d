// The Memory panel: keeps its parts in step with each other.

import { resetAdding, startAdding } from "./adding.js";
import { byId } from "./dom.js";
import { refreshEpisodes, resetEpisodes, startEpisodes } from "./episodes.js";
import { refreshNamespaces, resetNamespaces, route, startNamespaces } from "./namespaces.js";
import { resetSearch, startSearch, withdrawSearch } from "./search.js";

function showNamespace() {
  byId("memory-tools").hidden = route() === null;
  resetAdding();
  resetSearch();
  resetEpisodes();
}

export function refreshMemories() {
  refreshNamespaces();
  refreshEpisodes();
}

/** Takes away all that the previous key could see, and lists anew. */
export function resetMemories() {
  resetNamespaces();
  showNamespace();
}

export function startMemory() {
  startNamespaces(showNamespace);
  startAdding(refreshMemories);
  startSearch();
  startEpisodes(() => {
    withdrawSearch();
    refreshNamespaces();
  });
  byId("browse").addEventListener("submit", (event) => {
    event.preventDefault();
    refreshMemories();
  });
  resetMemories();
}
