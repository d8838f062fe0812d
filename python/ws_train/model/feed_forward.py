"""A layer's feed-forward half. Each kind returns its output, and its router's logits if it has a router."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .mxfp4 import BLOCK, PackedProduct, dequantize, grouped_product
from .spec import Spec

SWIGLU_ALPHA = 1.702
STACKS = ("gate_up_proj", "down_proj")


class Mlp(nn.Module):
    """A dense model's SwiGLU block. Phi-3 stores its gate and up projections as one."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        hidden, inner, self.fused = spec.hidden_size, spec.intermediate_size, spec.family == "phi3"
        if self.fused:
            self.gate_up_proj = nn.Linear(hidden, 2 * inner, bias=False)
        else:
            self.gate_proj, self.up_proj = (nn.Linear(hidden, inner, bias=spec.mlp_bias) for _ in range(2))
        self.down_proj = nn.Linear(inner, hidden, bias=spec.mlp_bias)

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        if self.fused:
            gate, up = self.gate_up_proj(hidden).chunk(2, -1)
        else:
            gate, up = self.gate_proj(hidden), self.up_proj(hidden)
        return self.down_proj(F.silu(gate) * up), None


class Experts(nn.Module):
    """gpt-oss's experts, each projection as one stack: `[experts, inputs, outputs]`, or else in MXFP4."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        hidden, inner = spec.hidden_size, spec.intermediate_size
        self.packed, self.limit = spec.packed, spec.swiglu_limit
        for name, (inputs, outputs) in zip(STACKS, [(hidden, 2 * inner), (inner, hidden)], strict=True):
            if spec.packed:
                shape = (spec.experts, outputs, inputs // BLOCK)
                self.register_buffer(f"{name}_blocks", torch.zeros(*shape, BLOCK // 2, dtype=torch.uint8))
                self.register_buffer(f"{name}_scales", torch.zeros(shape, dtype=torch.uint8))
            else:
                self.register_parameter(name, nn.Parameter(torch.zeros(spec.experts, inputs, outputs)))
            self.register_parameter(f"{name}_bias", nn.Parameter(torch.zeros(spec.experts, outputs)))

    def unpack(self) -> None:
        """Replaces MXFP4 by parameters in F32, which can be trained."""
        for name in STACKS if self.packed else ():
            stack = dequantize(self.get_buffer(f"{name}_blocks"), self.get_buffer(f"{name}_scales"), torch.bfloat16)
            delattr(self, f"{name}_blocks")
            delattr(self, f"{name}_scales")
            self.register_parameter(name, nn.Parameter(stack.mT.contiguous().float()))
        self.packed = False

    def _project(self, name: str, rows: Tensor, owners: Tensor, counts: list[int]) -> Tensor:
        output: Tensor
        if self.packed:
            packed = self.get_buffer(f"{name}_blocks"), self.get_buffer(f"{name}_scales")
            output = PackedProduct.apply(rows, counts, *packed)  # type: ignore[no-untyped-call]
        else:
            output = grouped_product(rows, counts, getattr(self, name).to(rows.dtype))
        bias: Tensor = getattr(self, f"{name}_bias")
        return output + bias.index_select(0, owners).to(output.dtype)

    def forward(self, hidden: Tensor, chosen: Tensor) -> Tensor:
        """From `[tokens, hidden]` and each token's experts, `[tokens, active]`, to `[tokens, active, hidden]`."""
        owners, order = chosen.flatten().sort(stable=True)
        counts = owners.bincount(minlength=getattr(self, f"{STACKS[0]}_bias").shape[0]).tolist()
        rows = hidden.index_select(0, order // chosen.shape[1])
        gate, up = self._project(STACKS[0], rows, owners, counts).unflatten(-1, (-1, 2)).unbind(-1)
        gate = gate.clamp(max=self.limit)
        inner = gate * (SWIGLU_ALPHA * gate).sigmoid() * (up.clamp(-self.limit, self.limit) + 1)
        output = self._project(STACKS[1], inner, owners, counts)
        return output.index_select(0, order.argsort()).view(*chosen.shape, -1)


class Moe(nn.Module):
    """A router and its experts."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.active = spec.active_experts
        self.router = nn.Linear(spec.hidden_size, spec.experts)
        self.experts = Experts(spec)

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        rows = hidden.flatten(0, -2)
        logits = self.router(rows)
        best, chosen = logits.topk(self.active)
        shares = best.softmax(-1).to(rows.dtype)
        return (self.experts(rows, chosen) * shares[..., None]).sum(1).view_as(hidden), logits
