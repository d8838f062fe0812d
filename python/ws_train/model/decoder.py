"""The stack of layers, with Hugging Face's names for its tensors. The residual is always F32."""

from collections.abc import Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .attention import Attention, Tpa
from .cache import HybridCache, LayerCache
from .feed_forward import Mlp, Moe
from .frame import Frame
from .kda import Kda
from .norm import RMSNorm
from .spec import Spec


class Pass(NamedTuple):
    """A forward pass."""

    # What the head reads.
    output: Tensor
    # The residual after each layer, and each router's logits. Both are empty unless they were asked for.
    hidden: list[Tensor]
    routes: list[Tensor]


class Layer(nn.Module):
    """A mixer, in which tokens read each other, and then a feed-forward block."""

    def __init__(self, spec: Spec, mechanism: str, window: int | None) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(spec.hidden_size, spec.norm_eps)
        self.self_attn: Attention | Tpa | Kda
        if mechanism == "kda":
            self.self_attn = Kda(spec)
        else:
            self.self_attn = (Tpa if mechanism == "tpa" else Attention)(spec, window)
        self.post_attention_layernorm = RMSNorm(spec.hidden_size, spec.norm_eps)
        self.mlp = Moe(spec) if spec.experts else Mlp(spec)

    def feed_forward(self, residual: Tensor) -> tuple[Tensor, Tensor | None]:
        """The residual after the second half, and the router's logits."""
        update, route = self.mlp(self.post_attention_layernorm(residual))
        return residual + update, route

    def forward(self, residual: Tensor, frame: Frame, cache: LayerCache | None) -> tuple[Tensor, Tensor | None]:
        return self.feed_forward(residual + self.self_attn(self.input_layernorm(residual), frame, cache))


class Decoder(nn.Module):
    """A model without its head."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self.embed_tokens = nn.Embedding(spec.vocab_size, spec.hidden_size)
        self.layers = nn.ModuleList(Layer(spec, *kind) for kind in zip(spec.mechanisms, spec.windows, strict=True))
        self.norm = RMSNorm(spec.hidden_size, spec.norm_eps)
        # Whether the backward pass runs each layer again, instead of keeping its activations.
        self.recompute = False

    def each_layer(self) -> Iterator[Layer]:
        """`layers`, with their type."""
        return (cast(Layer, layer) for layer in self.layers)

    def embed(self, tokens: Tensor) -> Tensor:
        """The first residual."""
        return cast(Tensor, self.embed_tokens(tokens)).float()

    def frame(self, count: int, cache: HybridCache | None = None, real: Tensor | None = None) -> Frame:
        """The frame of the next `count` tokens. Padding takes no positions."""
        if real is not None:
            return Frame.at(self.spec, (real.cumsum(-1) - 1)[:, -count:], real)
        first = 0 if cache is None else cache.tokens
        return Frame.at(self.spec, torch.arange(first, first + count, device=self.norm.weight.device))

    def forward(
        self, tokens: Tensor, cache: HybridCache | None = None, real: Tensor | None = None, traced: bool = False
    ) -> Pass:
        """Runs `[batch, tokens]`. `real` covers the cache's tokens too, and is false for padding."""
        residual, frame = self.embed(tokens), self.frame(tokens.shape[1], cache, real)
        hidden, routes = [], []
        for index, layer in enumerate(self.layers):
            if self.recompute and torch.is_grad_enabled():
                residual, route = checkpoint(layer, residual, frame, None, use_reentrant=False)
            else:
                residual, route = layer(residual, frame, None if cache is None else cache.layers[index])
            if traced:
                hidden.append(residual)
                routes += [] if route is None else [route]
        if cache is not None:
            cache.tokens += tokens.shape[1]
        return Pass(self.norm(residual), hidden, routes)
