"""Samples a step's replies and anchor windows, and their gates."""

from dataclasses import dataclass
from typing import NamedTuple

from ..rng import Rng
from .corpus import Corpus, Sequence
from .job import Settings


class Gate(NamedTuple):
    """How the adapter acts at one step. In serving, `age` and `copies` are 0."""

    open: bool
    # The entries sit this many positions before the step, and each counts as this many more.
    age: int = 0
    copies: float = 0.0


@dataclass(frozen=True)
class Window:
    """Consecutive steps of a sequence, each with its gate. The tokens before them act as the prompt."""

    sequence: Sequence
    positions: range
    gates: list[Gate]


class Sampler:
    """It draws what the embedded trainer draws, in the same order."""

    def __init__(self, settings: Settings, rng: Rng) -> None:
        self.settings, self.rng = settings, rng
        # The replies that this epoch has yet to use.
        self.unused: list[int] = []

    def replies(self, sequences: list[Sequence]) -> list[Window]:
        """Whole replies. The first step is always open, as in serving.

        Once a reply is learnt its entropy is low, and an entropy gate stays shut. So most replies have few other open
        steps or none, and the first step's entries must carry them.
        """
        rng, windows, tokens = self.rng, [], 0
        while tokens < self.settings.batch_tokens:
            self.unused = self.unused or rng.permutation(len(sequences))
            sequence = sequences[self.unused.pop()]
            rate = 1.0 if rng.chance(self.settings.open_share) else rng.uniform(53) ** 3
            gates = [Gate(at == sequence.steps.start or rng.chance(rate)) for at in sequence.steps]
            windows.append(Window(sequence, sequence.steps, gates))
            tokens += len(gates)
        return windows

    def anchors(self, sequences: list[Sequence], corpus: Corpus) -> list[Window]:
        """Windows at random offsets. An anchor should keep the base's entropies, so they set the gate."""
        rng, settings, windows = self.rng, self.settings, []
        for _ in range(settings.anchor_windows if sequences else 0):
            sequence = sequences[rng.below(len(sequences))]
            length = min(settings.window_tokens, len(sequence.steps))
            positions = sequence.steps[rng.below(len(sequence.steps) - length + 1) :][:length]
            held, earlier = rng.chance(settings.open_share), corpus.steps(sequence, positions[:-1])
            gates = [Gate(True), *(Gate(held or corpus.entropies[step] > settings.gate_threshold) for step in earlier)]
            if rng.chance(settings.crowded_share):
                gates = self._crowded(gates)
            windows.append(Window(sequence, positions, gates))
        return windows

    def _crowded(self, gates: list[Gate]) -> list[Gate]:
        """Makes a short window's entries stand in for those of a long reply: older, and more of them."""
        earlier = self.rng.below(self.settings.crowd_steps + 1)
        # A step sees half of its window's entries on average. A reply has one first step, so that is not copied.
        copies = 2 * earlier / len(gates)
        return [Gate(True, earlier), *(Gate(gate.open, self.rng.below(earlier + 1), copies) for gate in gates[1:])]
