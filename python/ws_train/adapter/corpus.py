"""The examples, and the cached results of the unhooked model on them.

Each distinct prefix is one node, so a system prompt is run and stored once.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ..events import progress
from ..model.attention import Attention
from ..model.frame import Frame
from ..model.spec import Spec
from ..network import Network
from .attention import Span, attend
from .job import Example

# Tokens in one batch of the unhooked pass.
BATCH_TOKENS = 512
# How many of the base model's logprobs are kept. The KL treats the other tokens as one.
TOP_K = 256


@dataclass(frozen=True)
class Sequence:
    """An example, with the node of each token but the last."""

    tokens: list[int]
    nodes: list[int]
    # The positions of the tokens that predict the reply.
    steps: range


class Trie:
    """A prefix tree of the sequences. Nodes are numbered in the order in which they first appear."""

    def __init__(self) -> None:
        self.children: dict[tuple[int, int], int] = {}
        # The nodes that predict a reply's token.
        self.predicting: set[int] = set()
        # Each is a sequence and a range of its positions, whose nodes are new.
        self.segments: list[tuple[Sequence, range]] = []

    def add(self, example: Example) -> Sequence:
        """Gives an example its nodes."""
        tokens, known, node, nodes = example.prompt + example.reply, len(self.children), -1, []
        for token in tokens[:-1]:
            node = self.children.setdefault((node, token), len(self.children))
            nodes.append(node)
        sequence = Sequence(tokens, nodes, range(len(example.prompt) - 1, len(nodes)))
        for start in range(bisect_left(nodes, known), len(nodes), BATCH_TOKENS):
            self.segments.append((sequence, range(start, min(start + BATCH_TOKENS, len(nodes)))))
        self.predicting.update(nodes[sequence.steps.start :])
        return sequence

    def size_bytes(self, spec: Spec, hooks: int, dtype: torch.dtype) -> int:
        """The memory that its `Corpus` takes."""
        node = dtype.itemsize * len(spec.mechanisms) * 2 * spec.kv_heads * spec.head_dim
        return len(self.children) * node + len(self.predicting) * (4 * hooks * spec.hidden_size + 12 * TOP_K)

    def batches(self) -> Iterator[list[tuple[Sequence, range]]]:
        """The segments, in batches of at least `BATCH_TOKENS`."""
        batch, tokens = [], 0
        for segment in self.segments:
            batch.append(segment)
            tokens += len(segment[1])
            if tokens >= BATCH_TOKENS:
                yield batch
                batch, tokens = [], 0
        if batch:
            yield batch


class Corpus:
    """All that is kept of the unhooked pass. A step is a node that predicts a reply's token."""

    @torch.no_grad()
    def __init__(self, network: Network, trie: Trie, hooked: list[int]) -> None:
        spec, head, nodes, steps = network.spec, network.head, len(trie.children), len(trie.predicting)
        self.step_of = {node: step for step, node in enumerate(sorted(trie.predicting))}
        # For each layer, `[nodes, 2, KV heads, D]` after RoPE.
        self.cache = head.new_empty(len(spec.mechanisms), nodes, 2, spec.kv_heads, spec.head_dim)
        # For each step: the hooked residuals, the likeliest tokens and their logprobs, and the entropy.
        self.residuals = head.new_empty(steps, len(hooked), spec.hidden_size, dtype=torch.float32)
        self.top_tokens = head.new_empty(steps, min(TOP_K, spec.vocab_size), dtype=torch.int64)
        self.top_logprobs = torch.empty_like(self.top_tokens, dtype=torch.float32)
        self.entropies: list[float] = []
        done = 0
        for batch in trie.batches():
            done += self._run(network, batch, hooked, done)
            progress("reading tokens", done, nodes)

    def steps(self, sequence: Sequence, positions: range) -> list[int]:
        """The steps at these positions."""
        return [self.step_of[sequence.nodes[at]] for at in positions]

    def indices(self, values: list[int]) -> torch.Tensor:
        """Numbers on the corpus's device."""
        return torch.tensor(values, dtype=torch.int64, device=self.cache.device)

    def _run(self, network: Network, batch: list[tuple[Sequence, range]], hooked: list[int], first: int) -> int:
        """Fills in the nodes from `first` on, and returns how many there were."""
        tokens = self.indices([sequence.tokens[at] for sequence, positions in batch for at in positions])
        frame = Frame.at(network.spec, self.indices([at for _, positions in batch for at in positions]))
        spans = [Span(self.indices(own.nodes[: part.start]), len(part), self.indices([])) for own, part in batch]
        wanted = self.indices([row for row in range(len(tokens)) if first + row in self.step_of])
        steps, residual = slice(len(self.entropies), len(self.entropies) + len(wanted)), network.model.embed(tokens)
        for index, layer in enumerate(network.model.each_layer()):
            attention = layer.self_attn
            assert isinstance(attention, Attention)
            query, key, value = attention.project(layer.input_layernorm(residual), frame)
            # The KV is stored first, because a span's past may lie in an earlier span of this batch.
            self.cache[index, first : first + len(tokens)] = own = torch.stack([key, value], 1)
            residual = residual + attention.o_proj(attend(attention, query, own, self.cache[index], spans, None))
            if index in hooked:
                self.residuals[steps, hooked.index(index)] = residual[wanted]
            residual, _ = layer.feed_forward(residual)
        logprobs = F.linear(network.model.norm(residual[wanted]), network.head).log_softmax(-1, dtype=torch.float32)
        self.top_logprobs[steps], self.top_tokens[steps] = logprobs.topk(self.top_tokens.shape[1])
        self.entropies += (-logprobs.exp() * logprobs).sum(-1).tolist()
        return len(tokens)
