// Charts of a trace. Each has one column for each step, the rewound ones included.

import { described, element, figure } from "./dom.js";

const SERIES_CLASSES = ["first", "second"];
/** A heat map's colours. A cell's opacity is its size, so they suit either theme. */
const [POSITIVE, NEGATIVE] = [[240, 128, 24], [76, 110, 245]];

/** The norm over all hooked layers. */
const overall = (norms) => Math.hypot(...norms);
const largest = (values) => values.reduce((most, value) => Math.max(most, Math.abs(value)), 0);

/** `top` fixes a chart's scale; the others reach to their largest value. */
const TRACKS = [
  { title: "Entropy", series: { nats: (step) => step.entropy } },
  {
    title: "Gate strength",
    top: 1,
    series: { KV: (step) => step.gate?.kv ?? null, residual: (step) => step.gate?.residual ?? null },
  },
  {
    title: "Delta norms",
    series: { residual: (step) => overall(step.write_norms), KV: (step) => overall(step.kv_norms) },
  },
  {
    title: "Virtual KV",
    series: { recalled: (step) => step.recalled_entries, synthesised: (step) => step.synthesised_entries },
  },
];

const shape = (tag, attributes) => described(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes);

function track(title, readings, plot) {
  const caption = element("figcaption", "", element("b", "", title), ...readings);
  return described(element("figure", "track", caption, plot), { "aria-label": title });
}

/** A chart, and a function that makes its caption read one step's values, or else the largest. */
function lineChart({ title, top, series }, steps) {
  const lines = Object.entries(series).map(([name, read], index) => {
    const kind = SERIES_CLASSES[index];
    return { name, kind, values: steps.map(read), reading: element("span", kind) };
  });
  const scale = top ?? (largest(lines.flatMap((line) => line.values)) || 1);
  const viewBox = `0 -0.1 ${steps.length} 1.16`;
  const svg = shape("svg", { viewBox, preserveAspectRatio: "none", "aria-hidden": true });
  for (const { kind, values } of lines) {
    const stairs = values.map((value) => `V${(1 - value / scale).toFixed(3)}h1`).join("");
    // It starts and ends out of view, so that only the top of the area has an outline.
    svg.append(shape("path", { class: kind, d: `M-1 2${stairs.replace("h1", "h2")}h1V2` }));
  }
  const read = (index) => {
    for (const { name, values, reading } of lines) {
      const peak = values.every((value) => value === null) ? "–" : `max ${figure(largest(values))}`;
      reading.textContent = `${name} ${index === null ? peak : figure(values[index])}`;
    }
  };
  return { chart: track(title, lines.map((line) => line.reading), element("div", "plot along", svg)), read };
}

/** One row for each slot. */
function heatMap(title, columns, rows, className) {
  const [width, height, values] = [rows[0].length, rows.length, rows.flat()];
  const scale = largest(values);
  const pixels = values.flatMap((value) => [...(value < 0 ? NEGATIVE : POSITIVE), (255 * Math.abs(value)) / (scale || 1)]);
  const size = `${height} slots × ${width} ${columns}`;
  const canvas = described(element("canvas"), { width, height, role: "img", "aria-label": size });
  canvas.getContext("2d").putImageData(new ImageData(Uint8ClampedArray.from(pixels), width), 0, 0);
  return track(title, [element("span", "", `${size} · max ${figure(scale)}`)], element("div", className, canvas));
}

/** Fills `container`, and returns a function that points every chart at a step's index, or at none. */
export function drawCharts(container, { steps, slots = [] }) {
  const charts = TRACKS.map((plan) => lineChart(plan, steps));
  container.append(...charts.map(({ chart }) => chart));
  const drift = steps[0].slot_drift.map((_, slot) => steps.map((step) => step.slot_drift[slot]));
  if (drift.length > 0) container.append(heatMap("Slot drift", "steps", drift, "plot along"));
  if (slots.length > 0) container.append(heatMap("Slots at the end", "features", slots, "plot"));

  const point = (index) => {
    container.classList.toggle("pointed", index !== null);
    container.style.setProperty("--cursor", `${(100 * (index + 0.5)) / steps.length}%`);
    charts.forEach(({ read }) => read(index));
  };
  point(null);
  return point;
}
