"""A model, its cached unhooked pass, and the adapter so far: one step or one evaluation at a time."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..events import Refusal
from ..head import block_bytes, in_blocks
from ..model.spec import Spec
from ..network import Folder, Network
from ..rng import Rng
from ..world import World
from . import hooked, parameters
from .corpus import BATCH_TOKENS, Corpus, Sequence, Trie
from .job import Job
from .sampler import Gate, Sampler, Window
from .workspace import Workspace

WARMUP_STEPS = 8
# The share of the rates that is left at the end.
FINAL_RATE = 0.05
MAX_GRADIENT = 1.0
# Held-out texts that are run together.
EVALUATION_BATCH = 8
# Below this, the probability outside the base's top tokens is lost in rounding.
MIN_TAIL_MASS = 1e-6


def _batch_bytes(job: Job, spec: Spec, world: World) -> int:
    """About what a step holds at its peak, if it draws the longest reply."""
    settings, examples, half = job.settings, job.data.replies + job.data.anchors, world.dtype.itemsize
    longest = max(len(example.reply) for example in job.data.replies)
    steps = settings.batch_tokens + longest + settings.anchor_windows * settings.window_tokens
    rows = max(len(example.prompt) + len(example.reply) for example in examples) + longest * job.hooks.nvirt
    scores = sum((4 + half) * spec.heads * min(rows, 2 * (window or rows)) for window in spec.windows)
    layer = half * (spec.active_experts * 7 * spec.intermediate_size + 4 * spec.width) + 16 * spec.hidden_size
    unpacking = (half + 2) * 3 * spec.experts * spec.intermediate_size * spec.hidden_size if spec.packed else 0
    logits = block_bytes(max(steps, 2 * BATCH_TOKENS), spec.vocab_size, world.on_gpu)
    return steps * (scores + layer * len(spec.windows)) + unpacking + logits


def _check_memory(job: Job, spec: Spec, trie: Trie, world: World) -> None:
    parts = Network.hollow(spec).size_bytes(world.dtype), trie.size_bytes(spec, len(job.hooks.layers), world.dtype)
    model, cache, batch = (math.ceil(part / 2**20) for part in (*parts, _batch_bytes(job, spec, world)))
    if model + cache + batch > world.memory_mib:
        raise Refusal(
            f"the model needs {model} MiB, the cached examples {cache} MiB and a batch {batch} MiB, "
            f"and {world.memory_source} {world.memory_mib}"
        )


class Trainer:
    """Making one loads the model and runs the unhooked pass."""

    def __init__(self, job: Job, world: World) -> None:
        self.hooks, self.settings, folder, trie = job.hooks, job.settings, Folder(job.model), Trie()
        self.sequences = {name: [trie.add(example) for example in own] for name, own in vars(job.data).items()}
        _check_memory(job, folder.spec, trie, world)
        self.network = folder.load(world.device, world.dtype)
        self.corpus, rng = Corpus(self.network, trie, job.hooks.layers), Rng(job.settings.seed)
        self.parameters = parameters.initial(folder.spec, job.hooks, job.settings, self.corpus, rng)
        groups = [{"params": [own.variable], "rate": own.rate} for own in self.parameters.values()]
        # The betas are low because the entries' gradients start tiny and grow quickly.
        self.adam = torch.optim.Adam(groups, betas=(0.85, 0.95), eps=1e-10)
        self.sampler, self.taken, self.tokens = Sampler(job.settings, rng), 0, 0

    def workspace(self) -> Workspace:
        """The adapter as it is now."""
        return Workspace(**{name: own.variable * own.scale for name, own in self.parameters.items()})

    def state(self) -> dict[str, Any]:
        """All that steps change."""
        return {
            "variables": {name: own.variable.detach() for name, own in self.parameters.items()},
            "adam": self.adam.state_dict(),
            "sampler": (self.sampler.rng.state, self.sampler.unused),
            "counts": (self.taken, self.tokens),
        }

    @torch.no_grad()
    def restore(self, state: dict[str, Any]) -> None:
        """Sets what `state` gave, on any device."""
        for name, own in self.parameters.items():
            own.variable.copy_(state["variables"][name])
        self.adam.load_state_dict(state["adam"])
        self.sampler.rng.state, self.sampler.unused = state["sampler"]
        self.taken, self.tokens = state["counts"]

    def step(self) -> dict[str, float]:
        """Samples a batch and updates the adapter. Returns the terms before their weights."""
        settings, workspace = self.settings, self.workspace()
        replies = self.sampler.replies(self.sequences["replies"])
        anchors = self.sampler.anchors(self.sequences["anchors"], self.corpus)
        counts = [sum(len(window.gates) for window in windows) for windows in (replies, anchors)]
        weights = [[1 / counts[0], settings.reply_kl / counts[0]]] * counts[0]
        weights += [[0, settings.kl / max(counts[1], 1)]] * counts[1]
        outcome = hooked.run(self.network, self.corpus, self.hooks, workspace, replies + anchors)
        fit, scores = self._judge(outcome.output, replies + anchors, weights)
        entry_size = sum(self.parameters[name].variable.square().mean() for name in ("projector", "entry_bias"))
        l2, sparsity = outcome.delta_size + entry_size, outcome.openness + workspace.logit_bias.sigmoid().mean()
        (fit + settings.l2 * l2 + settings.sparsity * sparsity).backward()
        variables = [own.variable for own in self.parameters.values()]
        gradient = torch.nn.utils.clip_grad_norm_(variables, MAX_GRADIENT).item()
        if not math.isfinite(gradient):
            raise Refusal(f"training diverged at step {self.taken + 1}; lower the learning rates")

        self.taken += 1
        self.tokens += sum(counts)
        # The rate is constant after the warm-up, and decays linearly through the second half.
        share = min(self.taken / WARMUP_STEPS, 1) * min(max(2 * (1 - self.taken / settings.steps), FINAL_RATE), 1)
        for group in self.adam.param_groups:
            group["lr"] = group["rate"] * share
        self.adam.step()
        self.adam.zero_grad()
        reply, reply_kl, _ = scores[: counts[0]].mean(0).tolist()
        anchor_kl = scores[counts[0] :, 1].sum().item() / max(counts[1], 1)
        terms = {"reply": reply, "reply_kl": reply_kl, "anchor_kl": anchor_kl}
        return {"step": self.taken, **terms, "l2": l2.item(), "sparsity": sparsity.item(), "gradient": gradient}

    def _judge(self, output: Tensor, windows: list[Window], weights: list[list[float]]) -> tuple[Tensor, Tensor]:
        """The weighted loss, and for each step its cross-entropy, its KL from the base, and 1 if it is right."""
        corpus, mix = self.corpus, output.new_tensor(weights, dtype=torch.float32)
        steps = corpus.indices([step for own in windows for step in corpus.steps(own.sequence, own.positions)])
        targets = corpus.indices([own.sequence.tokens[at + 1] for own in windows for at in own.positions])

        def judge(block: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            logprobs = F.linear(block, self.network.head).log_softmax(-1, dtype=torch.float32)
            loss = F.nll_loss(logprobs, targets[rows], reduction="none")
            base, own = corpus.top_logprobs[steps[rows]], logprobs.gather(1, corpus.top_tokens[steps[rows]])
            base_tail, tail = ((1 - part.exp().sum(1)).clamp(min=MIN_TAIL_MASS) for part in (base, own))
            kl = (base.exp() * (base - own)).sum(1) + base_tail * (base_tail / tail).log()
            scores = torch.stack([loss, kl, (logprobs.detach().amax(1) <= -loss).float()], 1)
            return (scores[:, :2] * mix[rows]).sum(), scores

        return in_blocks(output, self.network.spec.vocab_size, judge)

    def evaluate(self, gating: str) -> dict[str, Any]:
        """Scores the held-out texts with the gate `off`, `open`, or open at the `first_step` alone."""
        scores = {kind: self._score(self.sequences[f"held_out_{kind}"], gating) for kind in ("replies", "anchors")}
        return {"step": self.taken, "gating": gating, **scores}

    @torch.no_grad()
    def _score(self, sequences: list[Sequence], gating: str) -> dict[str, float] | None:
        if not sequences:
            return None
        first, later, found = Gate(gating != "off"), Gate(gating == "open"), []
        for start in range(0, len(sequences), EVALUATION_BATCH):
            batch = sequences[start : start + EVALUATION_BATCH]
            windows = [Window(own, own.steps, [first, *[later] * (len(own.steps) - 1)]) for own in batch]
            output = hooked.run(self.network, self.corpus, self.hooks, self.workspace(), windows).output
            found.append(self._judge(output, windows, [[0, 0]] * len(output))[1])
        scores = torch.cat(found)
        exact = [bool(own.all()) for own in torch.split(scores[:, 2], [len(own.steps) for own in sequences])]
        return {"loss": scores[:, 0].mean().item(), "kl": scores[:, 1].mean().item(), "exact": sum(exact) / len(exact)}

    def predictions(self, kind: str) -> list[list[dict[str, float]]]:
        """For each step of each of these texts: how sure the unhooked model was, and whether it missed."""
        corpus, texts = self.corpus, []
        tokens, logprobs = corpus.top_tokens[:, 0].tolist(), corpus.top_logprobs[:, :2].tolist()
        for sequence in self.sequences[kind]:
            pairs = zip(sequence.steps, corpus.steps(sequence, sequence.steps), strict=True)
            texts.append(
                [
                    {
                        "entropy": corpus.entropies[step],
                        "top_logprob": logprobs[step][0],
                        "margin": logprobs[step][0] - logprobs[step][-1],
                        "missed": tokens[step] != sequence.tokens[at + 1],
                    }
                    for at, step in pairs
                ]
            )
        return texts
