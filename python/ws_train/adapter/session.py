"""Trains an adapter to the end, from the start or from its checkpoint, and writes it and the results."""

import time
from typing import Any

from safetensors.torch import save

from ..events import Refusal, emit, progress, say
from ..files import replacing, write_json
from ..world import World
from .checkpoint import Checkpoint
from .job import Job
from .trainer import Trainer

# The share of a run's time that goes to checkpoints. They are small, so a kill loses a few steps.
CHECKPOINT_SHARE = 0.02


def run(job: Job, world: World) -> None:
    """Each evaluation is also sent as an event, for ws-host to print."""
    if world.size > 1:
        raise Refusal(f"expected one process for an adapter, found {world.size}")
    checkpoint = Checkpoint(job)
    saved, trainer = checkpoint.load(), Trainer(job, world)
    steps: list[dict[str, float]] = []
    evaluations: list[dict[str, Any]] = []
    seconds, due = 0.0, 0.0

    def evaluate(*gatings: str) -> None:
        for gating in gatings:
            evaluations.append(trainer.evaluate(gating))
            emit("evaluated", evaluation=evaluations[-1])

    if saved:
        steps, evaluations, seconds = saved["log"]
        trainer.restore(saved["trainer"])
        say(f"resuming after step {trainer.taken}")
    else:
        evaluate("off")
    for step in range(trainer.taken + 1, job.settings.steps + 1):
        started = time.perf_counter()
        try:
            steps.append(losses := trainer.step())
        except Refusal:
            # It has diverged, and would again. The next run will have other rates.
            checkpoint.remove()
            raise
        seconds += time.perf_counter() - started
        message = f"loss {losses['reply']:.3f}, anchor KL {losses['anchor_kl']:.4f}"
        progress("training", step, job.settings.steps, message)
        if step == job.settings.steps or (job.evaluate_every and step % job.evaluate_every == 0):
            evaluate("first_step", "open")
        if (now := time.perf_counter()) >= due:
            checkpoint.save({"trainer": trainer.state(), "log": (steps, evaluations, seconds)})
            due = now + (time.perf_counter() - now) / CHECKPOINT_SHARE

    _write_adapter(job, trainer)
    results = {
        "steps": steps,
        "evaluations": evaluations,
        "hardware": world.describe() | {"tokens_per_second": trainer.tokens / seconds},
        "predictions": trainer.predictions("replies"),
        "held_out_predictions": trainer.predictions("held_out_replies"),
    }
    write_json(job.results, results)
    checkpoint.remove()


def _write_adapter(job: Job, trainer: Trainer) -> None:
    sizes = {name: getattr(job.hooks, name) for name in ("probe_dim", "slots", "slot_dim", "iterations", "nvirt")}
    metadata = job.base | {"format": "ws-host-adapter", "version": "1", "layers": ",".join(map(str, job.hooks.layers))}
    metadata |= {name: str(size) for name, size in (sizes | {"rank": job.settings.rank}).items()}
    tensors = {name: tensor.detach().contiguous().cpu() for name, tensor in vars(trainer.workspace()).items()}
    with replacing(job.out) as draft:
        draft.write_bytes(save(tensors, metadata))
