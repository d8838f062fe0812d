"""What a distillation has measured so far, as it is stored in the checkpoint and the report."""

from typing import NotRequired, TypedDict


class Losses(TypedDict):
    """One step's loss, measured before its update."""

    # Counts from 1, through all phases.
    step: int
    phase: str
    # The weighted sum of the terms. While layers are aligned, their relative squared error, and there are no terms.
    loss: float
    terms: dict[str, float] | None
    # The gradient's norm before clipping.
    gradient: float


class Scores(TypedDict):
    """How the student predicts held-out text."""

    step: int
    trained_tokens: int
    # Tokens that were scored.
    tokens: int
    # KL(teacher || student) at temperature 1, in nats a token.
    kl: float
    perplexity: float
    teacher_perplexity: float
    # The share of tokens at which both find the same successor likeliest.
    agreement: float


class Sample(TypedDict):
    """A piece of free generation."""

    prompt: str
    reply: str


class Stage(TypedDict):
    """The student at the end of a phase, or with no phase at the start."""

    phase: str | None
    scores: Scores
    samples: list[Sample]


class Log(TypedDict):
    """It has an entry for each step taken."""

    # Whether the mixers started from the teacher's attention weights. The oldest checkpoints do not say.
    from_teacher: NotRequired[bool]
    steps: list[Losses]
    curve: list[Scores]
    stages: list[Stage]
    # Time spent in steps, without evaluation and checkpoints.
    training_seconds: float
