"""A teacher, its student so far, and the log: one step or one score at a time."""

import math
import time

import torch
import torch._functorch.config
from torch import Tensor

from ..events import Refusal
from ..network import Network
from ..world import World
from .job import Job
from .log import Log, Losses, Scores
from .loss import LEAST_SQUARE, Loss
from .memory import Plan
from .optimiser import Optimiser
from .parallel import Parallel
from .passages import Batch, Stream
from .transplant import fits_whole

# A perplexity is capped at the exponential of this, since the report's numbers must fit in F32.
MAX_NATS = 88.0


def _diverged(step: int) -> Refusal:
    return Refusal(f"training diverged at step {step}; lower the learning rates")


class Distiller:
    """Every process has one, and all make the same calls."""

    def __init__(self, teacher: Network, student: Network, job: Job, plan: Plan, world: World, log: Log) -> None:
        self.teacher, self.student, self.settings, self.world = teacher, student, job.settings, world
        self.data, self.held_out = Stream(job.data, job.lead), Stream(job.held_out, job.lead)
        settled_tpa = log.get("from_teacher", False) and fits_whole(student.spec)
        self.optimiser = Optimiser(student, job.settings, Parallel(world, plan.sharded), settled_tpa)
        self.loss = Loss(student, teacher, job.settings, job.compile)
        self.log = log
        student.model.recompute = plan.recompute
        if job.compile:
            # By default a compiled backward pass is autocast too, which would round the delta rule's F32 to BF16.
            torch._functorch.config.backward_pass_autocast = "off"
            # Layers of one kind share their compiled code, and the mixers are where eager PyTorch is slowest.
            for layer in student.model.each_layer():
                layer.self_attn.forward = torch.compile(layer.self_attn.forward, dynamic=False)  # type: ignore[method-assign]

    def step(self) -> Losses:
        """Trains on the next batch."""
        started, settings, world, step = time.perf_counter(), self.settings, self.world, len(self.log["steps"])
        phase = settings.phase_of(step)
        self.optimiser.free(phase)
        length, turns = settings.context_in(phase), range(settings.passages_in(step), settings.passages_in(step + 1))
        chosen = self.data.shuffled(length, settings.seed, turns)[world.rank :: world.size]
        batch = self.data.batch(length, chosen, world.device)

        loss, terms = (self._align(batch.inputs), {}) if step < settings.align_steps else self._follow(batch, phase)
        found = torch.stack([self.optimiser.clip(), loss, *terms.values()])
        gradient, total, *values = world.mean(found).tolist()
        if not all(map(math.isfinite, [gradient, total, *values])):
            raise _diverged(step + 1)
        self.optimiser.descend(step)
        named = dict(zip(terms, values, strict=True)) or None
        self.log["steps"].append(Losses(step=step + 1, phase=phase, loss=total, terms=named, gradient=gradient))
        self.log["training_seconds"] += time.perf_counter() - started
        return self.log["steps"][-1]

    def _align(self, tokens: Tensor) -> Tensor:
        """Fits each mixer alone, from the teacher's residual to what the teacher's attention makes of it.

        A fresh student's mixers add almost nothing to the residual. In SmolLM2 the frozen MLPs then take every token
        for a text's first, and training from end to end stalls. The loss is the mixers' squared error as a share of
        their targets' square, averaged over the layers.
        """
        teacher, student, errors = self.teacher.model, self.student.model, []
        residual, frame, own_frame = teacher.embed(tokens), *(own.frame(tokens.shape[1]) for own in (teacher, student))
        for own, theirs in zip(student.each_layer(), teacher.each_layer(), strict=True):
            with self.world.autocast():
                target = theirs.self_attn(theirs.input_layernorm(residual), frame).float()
                output = own.self_attn(own.input_layernorm(residual), own_frame, None)
                residual, _ = theirs.feed_forward(residual + target)
            size = self.world.mean(target.square().sum()).clamp(min=LEAST_SQUARE)
            error = (output - target).square().sum() / (size * len(student.layers))
            error.backward()
            errors.append(error.detach())
        return torch.stack(errors).sum()

    def _follow(self, batch: Batch, phase: str) -> tuple[Tensor, dict[str, Tensor]]:
        """Runs both models from end to end."""
        with self.world.autocast():
            theirs = self.teacher.model(batch.inputs, traced=True)
            loss, terms = self.loss(self.student.model(batch.inputs, traced=True), theirs, batch.targets, phase)
        del theirs
        loss.backward()
        return loss.detach(), terms

    @torch.no_grad()
    def score(self, most_tokens: int) -> Scores:
        """Scores evenly spaced held-out passages, always the same ones."""
        settings, step = self.settings, len(self.log["steps"])
        chosen, size = self.held_out.spread(settings.context, most_tokens), max(1, settings.batch // self.world.size)
        means: dict[str, float] = {}
        for part in (chosen[start : start + size] for start in range(0, len(chosen), size)):
            inputs, targets = self.held_out.batch(settings.context, part, self.world.device)
            with self.world.autocast(), torch.compiler.set_stance("force_eager"):
                _, terms = self.loss.of_logits(self.student.model(inputs), self.teacher.model(inputs), targets)
            means = {name: means.get(name, 0) + term.item() * len(part) / len(chosen) for name, term in terms.items()}
        if not all(map(math.isfinite, means.values())):
            raise _diverged(step)
        return Scores(
            step=step,
            trained_tokens=settings.tokens_in(step),
            tokens=len(chosen) * settings.context,
            kl=means["kl"],
            perplexity=math.exp(min(means["cross_entropy"], MAX_NATS)),
            teacher_perplexity=math.exp(min(means["teacher_cross_entropy"], MAX_NATS)),
            agreement=means["agreement"],
        )
