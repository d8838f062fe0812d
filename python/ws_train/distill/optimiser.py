"""Which tensors each phase trains, and AdamW's schedule for them."""

import torch
from torch import Tensor, nn

from ..model.attention import Tpa
from ..model.decoder import Layer
from ..model.feed_forward import Moe
from ..network import Network
from .job import PHASES, Settings
from .parallel import Parallel, like, whole

EPSILON = 1e-10
# A norm whose gains are smaller than this raises a learning rate no further.
LEAST_GAIN = 0.02
# A mixer's tensors by the last parts of their names. The rest are its projections of the layer's input.
VECTORS = ("sinks", "conv1d.weight", "dt_bias", "A_log", "o_norm.weight")
OUTPUTS = ("o_proj.weight", "o_proj.bias", "f_b_proj.weight", "g_b_proj.weight")


def freed_by(layer: Layer, phase: str) -> nn.Module | None:
    """The part of a layer that a phase is the first to train."""
    if isinstance(layer.mlp, Moe):
        return {"A": layer.self_attn, "B": layer.mlp.experts, "C": layer.mlp.router}[phase]
    return {"A": layer.self_attn, "B": layer.mlp, "C": None}[phase]


class Optimiser:
    """AdamW with clipping, over the tensors that are free so far."""

    def __init__(self, student: Network, settings: Settings, parallel: Parallel, settled_tpa: bool) -> None:
        """`settled_tpa` is for TPA layers that start as copies of the teacher's, which a boost would only disturb."""
        self.student, self.settings, self.parallel = student, settings, parallel
        self.settled_tpa = settled_tpa
        self.freed: list[str] = []
        betas = (settings.beta1, settings.beta2)
        self.adam = torch.optim.AdamW([{"params": []}], betas=betas, eps=EPSILON, fused=True)
        self.adam.param_groups.clear()

    def free(self, phase: str) -> None:
        """Frees what this phase and those before it train."""
        for due in PHASES[len(self.freed) : PHASES.index(phase) + 1]:
            self.freed.append(due)
            groups: dict[tuple[float, float, float], list[Tensor]] = {}
            for layer in self.student.model.each_layer():
                if (module := freed_by(layer, due)) is None:
                    continue
                self.parallel.free(module)
                gain = layer.input_layernorm.weight.float().square().mean().sqrt().item()
                boost = 1.0 if self.settled_tpa and isinstance(module, Tpa) else self.settings.align_boost
                for name, parameter in module.named_parameters():
                    decay = 0.0 if name.endswith(VECTORS) else self.settings.weight_decay
                    groups.setdefault((self._rate(due, name, gain), boost, decay), []).append(parameter)
            for (rate, boost, decay), members in groups.items():
                schedule = {"rate": rate, "boost": boost, "phase": due}
                self.adam.add_param_group({"params": members, "weight_decay": decay, **schedule})

    def _rate(self, phase: str, name: str, gain: float) -> float:
        settings = self.settings
        if phase != "A":
            return settings.expert_rate if phase == "B" else settings.router_rate
        if name.endswith(VECTORS):
            return settings.vector_rate
        # An input projection's step then changes its outputs as much as it would behind gains of 1.
        return settings.output_rate if name.endswith(OUTPUTS) else settings.input_rate / max(gain, LEAST_GAIN)

    def _span(self, step: int) -> range:
        """Alignment has a loss of its own, and so a schedule and moments of its own."""
        aligned = self.settings.align_steps
        return range(aligned) if step < aligned else range(aligned, self.settings.steps)

    def _age(self, phase: str, step: int) -> int:
        """How many steps, this one included, the moments of a phase's tensors have seen."""
        return step + 1 - max(self._span(step).start, self.settings.span(phase).start)

    def clip(self) -> Tensor:
        """Averages the gradient over the processes and clips it. Returns its norm before clipping."""
        gradients = [own.grad for own in self.student.parameters() if own.grad is not None]
        self.parallel.average(gradients)
        norm = nn.utils.get_total_norm(gradients)
        nn.utils.clip_grads_with_norm_(self.student.parameters(), self.settings.clip, norm)
        return whole(norm)

    def descend(self, step: int) -> None:
        """Takes a step, and drops the gradient."""
        settings, span = self.settings, self._span(step)
        left = (span.stop - step) / len(span)
        for group in self.adam.param_groups:
            age = self._age(group["phase"], step)
            if age == 1:
                for parameter in group["params"]:
                    self.adam.state.pop(parameter, None)
            boost = group["boost"] if step < settings.align_steps else 1.0
            warmth = age / max(age, settings.warm_up)
            group["lr"] = group["rate"] * boost * warmth * left / max(left, settings.cool_down)
        self.adam.step()
        self.adam.zero_grad()

    def state(self, parameter: Tensor) -> list[Tensor]:
        """A trained tensor's values and its two moments, whole and on the CPU."""
        kept = self.adam.state[parameter]
        return [whole(part.detach()).cpu() for part in (parameter, kept["exp_avg"], kept["exp_avg_sq"])]

    @torch.no_grad()
    def restore(self, parameter: Tensor, state: list[Tensor], steps: int) -> None:
        """Sets what `state` gave after this many steps."""
        values, mean, square = (like(part, parameter) for part in state)
        parameter.copy_(values)
        group = next(group for group in self.adam.param_groups if any(own is parameter for own in group["params"]))
        age = torch.tensor(float(self._age(group["phase"], steps - 1)), device=self.parallel.world.device)
        self.adam.state[parameter] = {"step": age, "exp_avg": mean, "exp_avg_sq": square}
