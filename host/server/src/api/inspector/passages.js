// How a passage of memory is shown: when it was said, by whom, and why it was recalled.

import { element, figure } from "./dom.js";

const percent = (share) => `${Math.round(share * 100)}%`;
const yesOrNo = (holds) => (holds ? "yes" : "no");

/** In UTC, as the dates that the model reads are. The API takes times that no calendar has. */
export function dated(time) {
  const iso = new Date(time * 1000).toJSON();
  return iso ? `${iso.replace("T", " ").slice(0, -":00.000Z".length)} UTC` : `${time} seconds since 1970`;
}

/** Only a controller's note has no role. */
export const speaker = ({ role, name }) => (name ? `${name} (${role})` : (role ?? "note"));

/** Each signal's name, value and meaning. */
const signalsOf = ({ similarity, why }) => [
  ["Similarity", figure(similarity), "nearness in meaning, up to 1"],
  ["Shared terms", percent(why.overlap), "of the query's; rare ones count more"],
  ["Neighbouring turns", figure(why.neighbours), "what the turns around it add"],
  ["Speaker named", yesOrNo(why.speaker), "whether the query names who said it"],
  ["Period named", yesOrNo(why.period), "whether the query names when"],
  ["Reranker score", figure(why.reranker), why.reranker === null ? "it did not run" : "higher is a better answer"],
  ["Relevance", figure(why.relevance), "all of these together; the best has 1"],
  ["Weight", figure(why.weight), "what the memory policy made of it"],
];

/** The signals that speak for a passage, in one line. */
export function gist({ similarity, why }) {
  const reasons = [
    `similarity ${figure(similarity)}`,
    why.overlap > 0 && `${percent(why.overlap)} of terms`,
    why.neighbours > 0 && "neighbouring turns",
    why.speaker && "speaker named",
    why.period && "period named",
  ];
  return reasons.filter(Boolean).join(", ");
}

/** A list item for an entry of `extra.recalled`. Its signals unfold under `summary`. */
export function passage(recalled, summary) {
  const { id, time, role, text } = recalled;
  const facts =
    id === null ? ["evicted text", role && speaker(recalled)] : [dated(time), speaker(recalled), `episode ${id}`];
  const heading = element("p", "muted", facts.filter(Boolean).join(" · "));
  const signals = signalsOf(recalled).map(([name, value, meaning]) =>
    element("div", "", element("dt", "", name), element("dd", "", value), element("dd", "muted", meaning)),
  );
  const why = element("details", "why", element("summary", "muted", summary), element("dl", "", ...signals));
  return element("li", "passage", heading, element("p", "text", text), why);
}
