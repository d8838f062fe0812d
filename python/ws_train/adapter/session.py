"""Trains an adapter to the end, and writes it and the results."""

import time

from safetensors.torch import save

from ..events import Refusal, emit, progress
from ..files import replacing, write_json
from ..world import World
from .job import Job
from .trainer import Trainer


def run(job: Job, world: World) -> None:
    """Each evaluation is also sent as an event, for ws-host to print."""
    if world.size > 1:
        raise Refusal(f"expected one process for an adapter, found {world.size}")
    trainer, steps, evaluations, seconds = Trainer(job, world), [], [], 0.0

    def evaluate(*gatings: str) -> None:
        for gating in gatings:
            evaluations.append(trainer.evaluate(gating))
            emit("evaluated", evaluation=evaluations[-1])

    evaluate("off")
    for step in range(1, job.settings.steps + 1):
        started = time.perf_counter()
        steps.append(losses := trainer.step())
        seconds += time.perf_counter() - started
        message = f"loss {losses['reply']:.3f}, anchor KL {losses['anchor_kl']:.4f}"
        progress("training", step, job.settings.steps, message)
        if step == job.settings.steps or (job.evaluate_every and step % job.evaluate_every == 0):
            evaluate("first_step", "open")

    _write_adapter(job, trainer)
    results = {
        "steps": steps,
        "evaluations": evaluations,
        "hardware": world.describe() | {"tokens_per_second": trainer.tokens / seconds},
        "predictions": trainer.predictions("replies"),
        "held_out_predictions": trainer.predictions("held_out_replies"),
    }
    write_json(job.results, results)


def _write_adapter(job: Job, trainer: Trainer) -> None:
    sizes = {name: getattr(job.hooks, name) for name in ("probe_dim", "slots", "slot_dim", "iterations", "nvirt")}
    metadata = job.base | {"format": "ws-host-adapter", "version": "1", "layers": ",".join(map(str, job.hooks.layers))}
    metadata |= {name: str(size) for name, size in (sizes | {"rank": job.settings.rank}).items()}
    tensors = {name: tensor.detach().contiguous().cpu() for name, tensor in vars(trainer.workspace()).items()}
    with replacing(job.out) as draft:
        draft.write_bytes(save(tensors, metadata))
