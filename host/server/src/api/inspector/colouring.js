// Colours a reply's tokens by a probe or by a feature of a sparse autoencoder, in place of entropy.

import { described, element, figure } from "./dom.js";

const ENTROPY = "entropy";
const UNREAD = "not read";
/** A feature that a note does not list is either off or too small to be among the largest. */
const UNLISTED = "not in the top";
/** How many of a token's features its tip lists. */
const LISTED = 8;

/** What the user last chose. Later replies start with it, so that a rerun is easy to compare. */
const wanted = { id: ENTROPY, feature: null, figures: false };

// A measure's `of` takes a noted value, and gives a number, or null if the note does not list it.
const probeOf = (reading) => ({ id: `${reading.name} score`, title: "probe score", top: 1, of: (score) => score, reading });

/** The features that were noted, the strongest first, and the chosen one even if it was not. */
function featuresOf(reading) {
  const peaks = new Map(wanted.feature === null ? [] : [[wanted.feature, 0]]);
  for (const [feature, value] of [...reading.values, reading.atPrompt].flatMap((pairs) => pairs ?? [])) {
    peaks.set(feature, Math.max(peaks.get(feature) ?? 0, value));
  }
  return [...peaks]
    .sort((one, other) => other[1] - one[1])
    .map(([feature, top]) => {
      const of = (pairs) => pairs.find(([listed]) => listed === feature)?.[1] ?? null;
      return { id: `${reading.name} ${feature}`, title: `feature ${feature}`, top, of, reading, feature };
    });
}

function worded({ of }, noted) {
  if (noted === undefined) return UNREAD;
  return of(noted) === null ? UNLISTED : figure(of(noted));
}

function optionOf({ id, title, top, feature }) {
  if (feature === undefined) return new Option(title, id);
  return new Option(`${title} · ${top > 0 ? `max ${figure(top)}` : UNLISTED}`, id);
}

function legendOf(measure) {
  const { atPrompt } = measure.reading;
  return [
    element("span", "", "0 ", element("i", "ramp"), ` ${figure(measure.top)}`),
    element("span", "mark unread", UNREAD),
    element("span", "", `Prompt's last token: ${worded(measure, atPrompt)}`),
    element("span", "", "A token shows the value read at it, one step after it was chosen."),
  ];
}

function paint(span, measure, noted) {
  const value = measure && noted !== undefined ? measure.of(noted) : null;
  span.classList.toggle("unread", Boolean(measure) && noted === undefined);
  span.style.setProperty("--level", value > 0 ? value / measure.top : 0);
  if (value === null) delete span.dataset.value;
  else span.dataset.value = figure(value);
}

export class Colouring {
  #readings;
  #measure;

  constructor(readings) {
    this.#readings = readings.filter(({ key }) => key !== "lens");
  }

  /** The lines for a token's tip: the value that colours it, and whatever else was read at it. */
  details(index) {
    const chosen = this.#measure;
    const line = (className, ...parts) => element("p", `reading ${className}`, ...parts);
    const others = this.#readings.flatMap((reading) => {
      const { name, key, values } = reading;
      if (values[index] === undefined) return [];
      if (key === "score") return reading === chosen?.reading ? [] : line("muted", `${name}: ${figure(values[index])}`);
      const pairs = values[index].slice(0, LISTED).map(([feature, value]) => `#${feature}\u00a0${figure(value)}`);
      return line("muted", `${name}: ${pairs.join(", ") || "none active"}`);
    });
    return chosen ? [line("chosen", `${chosen.title}: ${worded(chosen, chosen.reading.values[index])}`), ...others] : others;
  }

  /** Puts the picker and its legend above the tokens, if there is anything to pick. */
  draw(container, spans) {
    if (this.#readings.length === 0) return;
    const groups = this.#readings.map((reading) => (reading.key === "score" ? [probeOf(reading)] : featuresOf(reading)));
    const measures = new Map(groups.flat().map((measure) => [measure.id, measure]));
    const picker = element("select", "", new Option(ENTROPY));
    for (const group of groups.filter((group) => group.length > 0)) {
      picker.append(described(element("optgroup", "", ...group.map(optionOf)), { label: group[0].reading.name }));
    }
    picker.value = measures.has(wanted.id) ? wanted.id : ENTROPY;
    const figures = Object.assign(element("input"), { type: "checkbox", checked: wanted.figures });
    const toggle = element("label", "check", figures, "Show values");
    const legend = element("p", "legend");
    const bar = element("div", "colouring", element("label", "", "Colour by ", picker), toggle, legend);
    container.before(bar);

    const show = () => {
      const measure = (this.#measure = measures.get(picker.value));
      toggle.hidden = legend.hidden = !measure;
      legend.replaceChildren(...(measure ? legendOf(measure) : []));
      container.classList.toggle("measured", Boolean(measure));
      container.classList.toggle("figures", figures.checked);
      spans.forEach((span, index) => paint(span, measure, measure?.reading.values[index]));
    };
    bar.addEventListener("change", () => {
      show();
      Object.assign(wanted, { id: picker.value, feature: this.#measure?.feature ?? null, figures: figures.checked });
    });
    show();
  }
}
