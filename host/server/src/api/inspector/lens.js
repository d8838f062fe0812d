// The logit lens: what each layer would have predicted in a token's place.

import { described, element } from "./dom.js";
import { percent, quoted } from "./tokens.js";

/** A tip cannot scroll, so it holds no more than this. */
const [TIP_LAYERS, TIP_GUESSES] = [8, 3];

/** One row for each layer. The token that was chosen is marked wherever it appears. */
function tableOf(caption, layers, chosen) {
  const cellOf = ({ token, text, logprob }) => {
    const guess = element(token === chosen ? "mark" : "span", "", quoted(text), " ", element("span", "", percent(logprob)));
    guess.style.setProperty("--share", percent(logprob));
    return element("td", "", guess);
  };
  const rows = layers.map(({ layer, top }) =>
    element("tr", "", described(element("th", "", `layer ${layer}`), { scope: "row" }), ...top.map(cellOf)),
  );
  return element("table", "lens", element("caption", "", ...caption), element("tbody", "", ...rows));
}

/** Evenly spaced layers up to the last, each with its first guesses. */
function abridged(layers) {
  const stride = Math.ceil(layers.length / TIP_LAYERS);
  const kept = layers.filter((_, index) => (layers.length - 1 - index) % stride === 0);
  return kept.map(({ layer, top }) => ({ layer, top: top.slice(0, TIP_GUESSES) }));
}

/** The table for a token's tip, if it has a lens. */
export function lensDetails(readings, index, chosen) {
  const layers = readings.find(({ key }) => key === "lens")?.values[index];
  return layers ? [tableOf([element("b", "", "Logit lens")], abridged(layers), chosen)] : [];
}

/** Adds a panel for each lens, which shows in full the token that was last clicked or moved to. */
export function drawLenses(container, readings, tokens, spans) {
  for (const { values } of readings.filter(({ key }) => key === "lens")) {
    const panel = described(element("div", "lens-panel"), { role: "region", "aria-label": "Logit lens", tabindex: 0 });
    const show = (index) => {
      const { step, token, text } = tokens[index];
      const about = values[index] ? [`How each layer predicted step ${step}, `, quoted(text)] : [`Not read at step ${step}`];
      const caption = [element("b", "", "Logit lens"), " ", ...about, ". Click a token to see its own."];
      panel.replaceChildren(tableOf(caption, values[index] ?? [], token));
    };
    spans.forEach((span, index) => span.addEventListener("focus", () => show(index)));
    show(0);
    container.append(panel);
  }
}
