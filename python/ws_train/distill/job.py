"""What ws-host asks of a distillation. It has read the documents, tokenised them, and checked the models' sizes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from ..job import Hardware

# Each phase also trains all that those before it do. Their letters sort in their order.
PHASES = ("A", "B", "C")


@dataclass(frozen=True)
class Settings:
    """The training flags of `ws-host student distill`, whose `--help` describes them. Steps count from 0."""

    start: Literal["teacher", "student"] | None
    steps_a: int
    align_share: float
    align_boost: float
    steps_b: int
    steps_c: int
    context: int
    long_context: int | None
    batch: int
    long_batch: int | None
    seed: int
    input_rate: float
    output_rate: float
    vector_rate: float
    expert_rate: float
    router_rate: float
    warm_up: int
    cool_down: float
    beta1: float
    beta2: float
    weight_decay: float
    clip: float
    cross_entropy_weight: float
    kl_weight: float
    cosine_weight: float
    router_weight: float
    held_out_tokens: int
    curve_tokens: int
    curve_every: int
    cut_mixing: bool

    @property
    def steps(self) -> int:
        """Steps in all."""
        return self.span("C").stop

    @property
    def align_steps(self) -> int:
        """Steps at the start of phase A in which each layer is fitted alone. The flag is an F32."""
        return int(np.float32(self.steps_a) * np.float32(self.align_share))

    @property
    def phases(self) -> list[str]:
        """The phases that have any steps."""
        return [phase for phase in PHASES if self.span(phase)]

    def span(self, phase: str) -> range:
        """A phase's steps."""
        counts, index = [self.steps_a, self.steps_b, self.steps_c], PHASES.index(phase)
        return range(sum(counts[:index]), sum(counts[: index + 1]))

    def phase_of(self, step: int) -> str:
        """The phase that a step is in."""
        return next(phase for phase in PHASES if step in self.span(phase))

    def is_stage(self, steps: int) -> bool:
        """Whether this many steps are none, or complete a phase."""
        return steps == 0 or any(self.span(phase).stop == steps for phase in PHASES)

    def context_in(self, phase: str) -> int:
        """Tokens in one of a phase's passages."""
        return self.context if phase == "A" else self.long_context or self.context

    def batch_in(self, phase: str) -> int:
        """Passages in one of a phase's steps, over all processes."""
        return self.batch if phase == "A" else self.long_batch or self.batch

    def _taken(self, phase: str, steps: int) -> int:
        return len(range(self.span(phase).start, min(steps, self.span(phase).stop)))

    def passages_in(self, steps: int) -> int:
        """Passages that the first `steps` steps read."""
        return sum(self._taken(phase, steps) * self.batch_in(phase) for phase in PHASES)

    def tokens_in(self, steps: int) -> int:
        """Tokens that the first `steps` steps read."""
        return sum(self._taken(phase, steps) * self.batch_in(phase) * self.context_in(phase) for phase in PHASES)


@dataclass(frozen=True)
class Prompt:
    """A text that the student continues after each phase."""

    text: str
    tokens: list[int]


@dataclass(frozen=True)
class Job:
    """A job of the `distill` command."""

    # Hugging Face folders.
    teacher: Path
    student: Path
    teacher_name: str
    # Streams of little-endian 32-bit tokens, and the token that starts each passage that is cut from them.
    data: Path
    held_out: Path
    lead: int
    prompts: list[Prompt]
    reply_tokens: int
    stop_tokens: list[int]
    out: Path
    checkpoint_every: int
    # For each flag that decides the results, its value or a digest of what it names.
    identity: dict[str, str]
    settings: Settings
    hardware: Hardware
    # Whether to shard the trained tensors even if each process could hold them all.
    shard: bool
    compile: bool
