"""Loads a teacher and its student, which share every frozen tensor that they have in common."""

from dataclasses import replace

import torch
from torch import Tensor

from ..model.mxfp4 import dequantize
from ..network import Folder, Network
from ..world import World

# A forget gate with this bias keeps nothing, and has no gradient to reopen it.
FORGET_ALL = 1e4


def common_tensors(teacher: Folder, student: Folder, device: torch.device) -> set[str]:
    """The names of the teacher's tensors that the student can use as its own.

    They include the teacher's MXFP4 if the student's experts are all just that, unpacked.
    """
    theirs, own = (Network.hollow(folder.spec).state_dict().keys() for folder in (teacher, student))

    def same(name: str) -> bool:
        first, second = (folder.tensor(name).to(device) for folder in (teacher, student))
        if name.endswith("_scales"):
            # Some files type these bytes as 8-bit floats.
            first, second = first.view(torch.uint8), second.view(torch.uint8)
        return torch.equal(first, second)

    def unpacks(stack: str) -> bool:
        blocks, scales = (teacher.tensor(f"{stack}_{part}").to(device) for part in ("blocks", "scales"))
        unpacked = dequantize(blocks, scales.view(torch.uint8), torch.bfloat16)
        return torch.equal(unpacked.mT, student.tensor(stack).to(device))

    common = {name for name in theirs & own if ".self_attn." not in name and same(name)}
    stacks = [name.removesuffix("_blocks") for name in theirs - own if name.endswith("_blocks")]
    if all(unpacks(stack) for stack in stacks):
        common |= {f"{stack}_{part}" for stack in stacks for part in ("blocks", "scales")}
    return common


def load(teacher: Folder, student: Folder, common: set[str], world: World, cut_mixing: bool) -> tuple[Network, Network]:
    """Both models, frozen."""
    theirs = teacher.load(world.device, world.dtype)
    given = {name: tensor for name, tensor in theirs.state_dict().items() if name in common}
    if cut_mixing:
        given |= {name: tensor.to(world.device, world.dtype) for name, tensor in _cut_mixing(student).items()}
    return theirs, student.load(world.device, world.dtype, given)


def _cut_mixing(student: Folder) -> dict[str, Tensor]:
    """Leaves TPA a window of one token, the convolution its newest tap, and KDA's state no memory.

    The cut is made in the configuration and in the tensors that this returns, so the server runs it too.
    """
    count, tensors = len(student.spec.mechanisms), {}
    student.config |= {"sliding_window": 1, "layer_types": ["sliding_attention"] * count, "linear_conv_kernel_dim": 1}
    student.spec = replace(student.spec, windows=(1,) * count, taps=1)
    for name, place in Network.hollow(student.spec).state_dict().items():
        if name.endswith("conv1d.weight"):
            tensors[name] = student.tensor(name)[..., -1:].contiguous()
        elif name.endswith(("dt_bias", "A_log")):
            tensors[name] = torch.full(place.shape, FORGET_ALL if name.endswith("dt_bias") else 0.0)
    return tensors
