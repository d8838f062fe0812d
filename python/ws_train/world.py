"""This process's device and precision, and its place among those that torchrun started."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .events import Refusal
from .job import Hardware

CPU_MEMORY_MIB = 12288
# The other processes wait while the first writes a checkpoint, which can be hundreds of GB.
PATIENCE = timedelta(hours=2)


class World:
    """One is made by each process. Without torchrun there is one process."""

    def __init__(self, hardware: Hardware) -> None:
        self.rank, self.size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.device = _choose_device(hardware.device)
        self.on_gpu = self.device.type == "cuda"
        halved = hardware.precision == "bf16" or (hardware.precision is None and self.on_gpu)
        # The type of frozen weights, and of products.
        self.dtype = torch.bfloat16 if halved else torch.float32
        if self.on_gpu:
            torch.cuda.set_device(self.device)
            torch.set_float32_matmul_precision("high" if halved else "highest")
            # cuDNN builds a plan for each new length, and every token of a sample brings one.
            torch.backends.cuda.enable_cudnn_sdp(False)
        else:
            # KDA's decays underflow all the time, and a CPU is very slow on subnormal numbers.
            torch.set_flush_denormal(True)
        if self.size > 1:
            dist.init_process_group("nccl" if self.on_gpu else "gloo", timeout=PATIENCE)
        free = torch.cuda.mem_get_info()[0] >> 20 if self.on_gpu else CPU_MEMORY_MIB
        # The least of all processes, so that they all make the same plan.
        allowed = torch.tensor(free if hardware.memory_mib is None else hardware.memory_mib, device=self.device)
        if self.size > 1:
            dist.all_reduce(allowed, dist.ReduceOp.MIN)
        self.memory_mib = int(allowed)
        self.memory_source = "the GPU has" if self.on_gpu and hardware.memory_mib is None else "--memory-mib allows"

    def autocast(self) -> torch.autocast:
        """A context in which F32 parameters take part in products at the world's precision."""
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False)

    def mean(self, tensor: Tensor) -> Tensor:
        """Replaces a tensor by its mean over the processes."""
        if self.size > 1:
            dist.all_reduce(tensor)
            tensor /= self.size
        return tensor

    def broadcast(self, tensor: Tensor) -> None:
        """Replaces a tensor by the first process's."""
        if self.size > 1:
            dist.broadcast(tensor, 0)

    def wait(self) -> None:
        """Returns when every process has come this far."""
        self.mean(torch.zeros(1, device=self.device)).item()

    def describe(self) -> dict[str, Any]:
        """What a report says of the hardware."""
        return {
            "device": torch.cuda.get_device_name() if self.on_gpu else "cpu",
            "processes": self.size,
            "precision": "bf16" if self.dtype == torch.bfloat16 else "f32",
            "peak_memory_mib": torch.cuda.max_memory_allocated() >> 20 if self.on_gpu else None,
        }

    def close(self) -> None:
        """Ends a job that has succeeded."""
        if self.size > 1:
            self.wait()
            dist.destroy_process_group()


def _choose_device(name: str) -> torch.device:
    kind, _, first = name.partition(":")
    if name not in ("auto", "cpu", "cuda") and not (kind == "cuda" and first.isdecimal()):
        raise Refusal(f"--device: expected auto, cpu, cuda or cuda:N, found {name}")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    needed, found = int(first or 0) + int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if found < needed:
        build = "" if torch.version.cuda else "; it was built without CUDA"
        raise Refusal(f"--device {name}: expected {needed} or more GPUs, and PyTorch finds {found}{build}")
    return torch.device("cuda", int(first or 0) + int(os.environ.get("LOCAL_RANK", 0)))
