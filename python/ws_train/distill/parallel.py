"""How processes share the trained tensors: each holds a copy, or FSDP2 gives each a shard.

Frozen tensors are never sharded, so they cost no communication.
"""

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from ..model.feed_forward import Experts
from ..world import World


class Parallel:
    """Each process takes its part of a batch, and gradients are averaged."""

    def __init__(self, world: World, sharded: bool) -> None:
        self.world = world
        self.mesh = init_device_mesh(world.device.type, (world.size,)) if sharded else None

    def free(self, module: nn.Module) -> None:
        """Gives a module parameters of its own in F32, which may have been the teacher's, and lets them be trained."""
        for owner in module.modules():
            for name, parameter in list(owner.named_parameters(recurse=False)):
                setattr(owner, name, nn.Parameter(parameter.to(torch.float32, copy=True)))
        if isinstance(module, Experts):
            module.unpack()
        if self.mesh is not None:
            fully_shard(module, mesh=self.mesh, reshard_after_forward=True)

    def average(self, gradients: list[Tensor]) -> None:
        """Averages gradients over the processes, unless FSDP2 has."""
        if self.mesh is None:
            for gradient in gradients:
                self.world.mean(gradient)


def whole(tensor: Tensor) -> Tensor:
    """A tensor with all of its shards. Every process must ask for it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def own_part(tensor: Tensor) -> Tensor:
    """This process's shard of a tensor, as a view."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def like(values: Tensor, parameter: Tensor) -> Tensor:
    """Whole values, placed and sharded as a parameter is."""
    values = values.to(parameter.device)
    if isinstance(parameter, DTensor):
        return distribute_tensor(values, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return values
