"""What ws-host asks of the adapter trainer. It has rendered, split and tokenised the conversations and the anchors."""

from dataclasses import dataclass
from pathlib import Path

from ..job import Hardware


@dataclass(frozen=True)
class Settings:
    """The training flags of `ws-host train`, whose `--help` describes them."""

    seed: int
    steps: int
    batch_tokens: int
    anchor_windows: int
    window_tokens: int
    rank: int
    shared_projector: bool
    logit_bias: float
    slot_rate: float
    entry_rate: float
    delta_rate: float
    kl: float
    reply_kl: float
    l2: float
    sparsity: float
    open_share: float
    gate_threshold: float
    crowded_share: float
    crowd_steps: int


@dataclass(frozen=True)
class Hooks:
    """How the adapter will be served: the config's `hooks`."""

    layers: list[int]
    probe_dim: int
    slots: int
    slot_dim: int
    iterations: int
    nvirt: int
    max_write_ratio: float


@dataclass(frozen=True)
class Example:
    """A prompt and what follows it. The adapter acts from the prompt's last token on."""

    prompt: list[int]
    reply: list[int]


@dataclass(frozen=True)
class Data:
    """Replies to learn, and anchor text on which the adapter should change nothing."""

    replies: list[Example]
    held_out_replies: list[Example]
    anchors: list[Example]
    held_out_anchors: list[Example]


@dataclass(frozen=True)
class Job:
    """A job of the `adapter` command."""

    # A Hugging Face folder.
    model: Path
    data: Data
    hooks: Hooks
    settings: Settings
    evaluate_every: int | None
    # The adapter to write, and the metadata that names its base model.
    out: Path
    base: dict[str, str]
    # A JSON file to write: the losses, the held-out scores, and what the `mlp` controller is fitted to.
    results: Path
    hardware: Hardware
