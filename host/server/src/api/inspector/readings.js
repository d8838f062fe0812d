// What controllers noted of the model's activations, sorted by the token that each note is about.
//
// A step's note describes the pass that chose the step's token. So its lens is about that token, but its
// probe score and its features were read at the token before.

const isListOf = (value, fits) => Array.isArray(value) && value.every(fits);
const isGuess = (guess) => typeof guess?.text === "string" && (guess.logprob === null || Number.isFinite(guess.logprob));

/** Any guest may use these keys, so a note counts only if it has the shape that the built-in controller gives it. */
const SHAPES = new Map([
  ["score", (value) => Number.isFinite(value) && value >= 0 && value <= 1],
  ["features", (value) => isListOf(value, (pair) => isListOf(pair, Number.isFinite) && pair.length === 2)],
  ["lens", (value) => isListOf(value, (row) => Number.isInteger(row?.layer) && isListOf(row.top, isGuess))],
]);

/** Each step's note, if it has one. Step numbers repeat after a rewind, so the two lists are walked together. */
function aligned(steps, notes) {
  let next = 0;
  return steps.map(({ step, rewound, actions }) => {
    // A rewind keeps its tick from the rest of the chain.
    const missed = rewound && actions.some(({ guest, action }) => action === "rewind" && guest < notes[0].guest);
    return !missed && notes[next]?.step === step ? notes[next++] : undefined;
  });
}

/** Moves each step's note to the token that the step followed. */
function movedBack(steps, notes) {
  const [moved, latest] = [steps.map(() => undefined), new Map()];
  steps.forEach(({ step }, index) => {
    if (notes[index] && latest.has(step - 1)) moved[latest.get(step - 1)] = notes[index];
    latest.set(step, index);
  });
  return moved;
}

/**
 * One reading for each guest and key. Its `notes` and `values` have an entry for each step's token, which is
 * undefined where nothing was read. `atPrompt` is the value at the prompt's last token.
 */
export function readingsOf({ steps, notes }) {
  const known = notes.filter(({ step, guest, key, value }) => step !== null && guest !== null && SHAPES.get(key)?.(value));
  return [...Map.groupBy(known, ({ guest, key }) => `${guest} ${key}`).values()].map((own) => {
    const [{ guest, key }] = own;
    const placed = key === "lens" ? aligned(steps, own) : movedBack(steps, aligned(steps, own));
    const atPrompt = own.findLast(({ step }) => step === 0)?.value;
    return { guest, key, notes: placed, values: placed.map((note) => note?.value), atPrompt };
  });
}
