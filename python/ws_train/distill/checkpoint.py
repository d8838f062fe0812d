"""A distillation's state, as one file that is replaced whole. It does not depend on the number of processes.

The file is `MAGIC`, a 32-bit version, a 64-bit length, that many bytes of JSON, and then three runs of F32 for each
tensor that the JSON lists: its values and AdamW's two moments. All numbers are little-endian.
"""

import json
import struct
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from ..events import Refusal
from ..files import replacing
from ..network import Network
from .log import Log
from .optimiser import Optimiser

MAGIC = b"WSDISTIL"
VERSION = 1
PREFIX = struct.Struct("<8sIQ")

# A mixer's tensors in the file, each with the parameters that it joins. Those that a layer lacks are left out.
TPA_INPUTS = [f"W_{factor}_{part}.weight" for part in "qkv" for factor in "AB"]
KDA_INPUTS = [f"{stem}_proj.weight" for stem in ("q", "k", "v", "forget_gate.f_a", "g_a", "b")]
MIXER = {
    "inputs.weight": TPA_INPUTS + KDA_INPUTS,
    "sinks": ["sinks"],
    "forget_out.weight": ["forget_gate.f_b_proj.weight"],
    "gate_out.weight": ["g_b_proj.weight"],
    "convolution": ["conv1d.weight"],
    "forget_bias": ["forget_gate.dt_bias"],
    "log_rates": ["forget_gate.A_log"],
    "norm": ["o_norm.weight"],
    "output.weight": ["o_proj.weight"],
    "output.bias": ["o_proj.bias"],
}


def _layout(tensors: dict[str, Tensor]) -> dict[str, list[Tensor]]:
    """A layer's tensors in the file, each as views of its trained parameters that are stored one after another."""

    def present(module: str, names: list[str]) -> list[Tensor]:
        return [tensors[f"{module}.{name}"] for name in names if f"{module}.{name}" in tensors]

    layout = {stored: present("self_attn", names) for stored, names in MIXER.items()}
    for kind in ("weight", "bias"):
        layout[f"experts.0.gate_and_up.{kind}"] = present(
            "mlp", [f"{n}_proj.{kind}" for n in ("gate", "up", "gate_up")]
        )
    for kind in ("weight", "bias"):
        layout[f"experts.0.down.{kind}"] = present("mlp", [f"down_proj.{kind}"])
    stacks = present("mlp.experts", ["gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias"])
    # An expert is stored as `[outputs, inputs]`, with the gate's rows before the up projection's.
    for index, (both, both_bias, down, down_bias) in enumerate(zip(*stacks, strict=True)):
        layout[f"experts.{index}.gate_and_up.weight"] = [both.T[0::2], both.T[1::2]]
        layout[f"experts.{index}.gate_and_up.bias"] = [both_bias[0::2], both_bias[1::2]]
        layout[f"experts.{index}.down.weight"] = [down.T]
        layout[f"experts.{index}.down.bias"] = [down_bias]
    layout |= {name: present("mlp", [name]) for name in ("router.weight", "router.bias")}
    return {name: views for name, views in layout.items() if views}


def _runs(states: dict[str, list[Tensor]]) -> Iterator[Tensor]:
    """Views of a layer's values and moments, in the order of their bytes."""
    layouts = [_layout({name: state[part] for name, state in states.items()}) for part in range(3)]
    return (view for stored in layouts[0] for layout in layouts for view in layout[stored])


def _trained(student: Network) -> list[dict[str, Tensor]]:
    layers = student.model.layers
    return [{name: own for name, own in layer.named_parameters() if own.requires_grad} for layer in layers]


def _inventory(student: Network) -> list[list[Any]]:
    """The name and length of each tensor in the file."""
    return [
        [f"layers.{index}.{stored}", sum(view.numel() for view in views)]
        for index, trained in enumerate(_trained(student))
        for stored, views in _layout({n: torch.empty(own.shape, device="meta") for n, own in trained.items()}).items()
    ]


def save(path: Path, identity: dict[str, str], log: Log, optimiser: Optimiser, writer: bool) -> None:
    """Every process must call it, to give its shards to the one that is the `writer`."""
    header = json.dumps({"identity": identity, "log": log, "tensors": _inventory(optimiser.student)}).encode()
    with ExitStack() as stack:
        file = stack.enter_context(stack.enter_context(replacing(path)).open("wb")) if writer else None
        if file:
            file.write(PREFIX.pack(MAGIC, VERSION, len(header)) + header)
        for trained in _trained(optimiser.student):
            states = {name: optimiser.state(parameter) for name, parameter in trained.items()}
            if file:
                file.writelines(run.contiguous().numpy().data for run in _runs(states))


class Checkpoint:
    """A file whose header has been read, and found to be this run's."""

    def __init__(self, path: Path, identity: dict[str, str]) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                magic, version, length = PREFIX.unpack(self._read(file, PREFIX.size))
                if magic != MAGIC:
                    raise self._refusal("it is not a checkpoint of a distillation")
                if version != VERSION:
                    raise self._refusal(f"expected format version {VERSION}, found {version}")
                header = json.loads(self._read(file, min(length, path.stat().st_size)))
                saved, self.tensors, self.start = header["identity"], header["tensors"], file.tell()
                self.log: Log = header["log"]
        except OSError as cause:
            raise self._refusal(str(cause.strerror)) from cause
        except (ValueError, KeyError, TypeError) as cause:
            raise self._refusal(f"its header is damaged: {cause}") from cause
        pairs = {flag: (saved.get(flag, "unset"), now) for flag, now in identity.items()}
        if changes := [f"{flag} was {old} and is now {now}" for flag, (old, now) in pairs.items() if old != now]:
            raise self._refusal(f"{'; '.join(changes)}. Undo that, or choose another --out")

    def _refusal(self, cause: str) -> Refusal:
        return Refusal(f"cannot resume from {self.path}: {cause}")

    def _read(self, file: BinaryIO, length: int) -> bytearray:
        buffer = bytearray(file.read(length))
        if len(buffer) < length:
            raise self._refusal("the file is cut short")
        return buffer

    def restore(self, optimiser: Optimiser) -> None:
        """Sets a new optimiser, and its student, to the saved state."""
        steps = self.log["steps"]
        if steps:
            optimiser.free(steps[-1]["phase"])
        if self.tensors != _inventory(optimiser.student):
            raise self._refusal("its tensors are not this student's")
        with self.path.open("rb") as file:
            file.seek(self.start)
            for trained in _trained(optimiser.student):
                states = {name: [torch.empty(own.shape) for _ in range(3)] for name, own in trained.items()}
                for run in _runs(states):
                    run.copy_(torch.frombuffer(self._read(file, 4 * run.numel()), dtype=torch.float32).view(run.shape))
                for name, state in states.items():
                    optimiser.restore(trained[name], state, len(steps))
