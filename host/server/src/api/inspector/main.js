// Starts the page.

import { startChat } from "./chat.js";
import { startConnection } from "./connection.js";
import { byId } from "./dom.js";
import { startMemory } from "./memory.js";
import { startSettings } from "./settings.js";

/** A double click presses once. The first click can move another button, such as a Forget, under the pointer. */
function dropRepeatedClick(event) {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}

document.addEventListener("click", dropRepeatedClick, { capture: true });
byId("theme").addEventListener("change", ({ target }) => {
  document.documentElement.style.colorScheme = target.value;
});

startSettings();
startMemory();
startChat();
startConnection();
