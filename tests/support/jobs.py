"""Jobs for the PyTorch trainer, written as `ws-host` writes them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from ws_train.__main__ import run

from .paths import ROOT
from .server import environment

HARDWARE = {"device": "cpu", "precision": None, "memory_mib": None}
DISTILLATION = {
    **{"start": "student", "steps_a": 2, "align_share": 0.6, "align_boost": 8, "steps_b": 2, "steps_c": 2},
    **{"context": 24, "long_context": 40, "batch": 2, "long_batch": None, "seed": 0},
    **{"input_rate": 2e-4, "output_rate": 4e-4, "vector_rate": 4e-3, "expert_rate": 2e-4, "router_rate": 1e-4},
    **{"warm_up": 0, "cool_down": 0.5, "beta1": 0.9, "beta2": 0.98, "weight_decay": 0, "clip": 1},
    **{"cross_entropy_weight": 0.2, "kl_weight": 0.2, "cosine_weight": 0.6, "router_weight": 0.1},
    **{"held_out_tokens": 48, "curve_tokens": 24, "curve_every": 25, "cut_mixing": False},
}


def write(folder: Path, job: dict) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "job.json").write_text(json.dumps({"version": 1} | job, default=str))
    return folder / "job.json"


def distillation(folder: Path, teacher: Path, student: Path, streams: tuple | None = None, **changes) -> Path:
    """A job whose output is `folder / "out"`. `changes` are settings, hardware or the job's own keys."""
    folder.mkdir(parents=True, exist_ok=True)
    streams = streams or [np.random.default_rng(count).integers(3, 40, count) for count in (2000, 300)]
    for name, tokens in zip(["data.bin", "held-out.bin"], streams, strict=True):
        np.asarray(tokens, "<u4").tofile(folder / name)
    settings, hardware = ({key: changes.pop(key, usual) for key, usual in d.items()} for d in (DISTILLATION, HARDWARE))
    job = {"teacher": teacher, "student": student, "teacher_name": teacher.name, "out": "out"}
    job |= {"data": "data.bin", "held_out": "held-out.bin", "lead": 1, "checkpoint_every": 100}
    job |= {"prompts": [{"text": "short", "tokens": [5, 6]}, {"text": "long", "tokens": [9, 8, 7, 6, 5]}]}
    job |= {"reply_tokens": 3, "stop_tokens": [], "identity": {"--seed": str(settings["seed"])}}
    return write(folder, job | {"settings": settings, "hardware": hardware, "shard": False, "compile": False} | changes)


def report_of(job: Path) -> dict:
    return json.loads((job.parent / "out/report.json").read_text())


def distil(job: Path) -> dict:
    """Runs a job in this process, and returns its report."""
    run("distill", job)
    return report_of(job)


def start(command: str, job: Path, *flags: str, processes: int = 1, **options) -> subprocess.Popen:
    """Starts a job in processes of its own, with their events on a pipe."""
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={processes}",
    ]
    words = [sys.executable, *(torchrun if processes > 1 else []), "-m", "ws_train", command, job, *flags]
    env = environment({"PYTHONPATH": str(ROOT / "python")})
    return subprocess.Popen(words, env=env, stdout=subprocess.PIPE, text=True, **options)
