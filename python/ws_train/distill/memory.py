"""Estimates a process's memory before anything is loaded, and chooses the fastest way of training that fits."""

from dataclasses import dataclass, replace

from torch import nn

from ..events import Refusal
from ..head import block_bytes
from ..model.delta_rule import BLOCK, CHUNK
from ..model.spec import Spec
from ..network import Network
from ..world import World
from .job import PHASES, Job
from .optimiser import freed_by

# A trained number's value, gradient and two moments.
TRAINED_BYTES = 16
# The allocator cannot use all that it has.
SLACK = 1.1


@dataclass(frozen=True)
class Plan:
    """A way of training, and the MiB that it takes."""

    sharded: bool
    recompute: bool
    models: int
    optimiser: int
    batch: int

    @property
    def total(self) -> int:
        """All of its MiB."""
        return self.models + self.optimiser + self.batch


def layer_bytes(spec: Spec, mechanism: str, half: int) -> int:
    """About what a layer keeps of one token for the backward pass. `half` is the size of a frozen number."""
    if mechanism == "kda":
        # The delta rule keeps F32: vectors, the keys once for each block, states and slopes, and a chunk's triangles.
        floats = spec.width * (21 + 3 * CHUNK // BLOCK + 3 * spec.head_dim // CHUNK) + 6 * spec.heads * CHUNK
        mixer = 10 * half * spec.width + 4 * floats
    else:
        mixer = half * (6 * spec.width + sum(spec.ranks) * (spec.heads + spec.head_dim))
    inner = 7 * spec.intermediate_size + 2 * spec.hidden_size if spec.experts else 4 * spec.intermediate_size
    return mixer + half * spec.active_experts * inner + (16 + 2 * half) * spec.hidden_size


def _count(module: nn.Module | None) -> int:
    return 0 if module is None else sum(own.numel() for own in module.parameters())


def _estimate(job: Job, teacher: Spec, student: Spec, common: set[str], world: World, way: tuple[bool, bool]) -> Plan:
    (sharded, recompute), settings, half = way, job.settings, world.dtype.itemsize
    packed = student.packed or any(name.endswith("_blocks") for name in common)
    tensors = Network.hollow(replace(student, packed=packed)).state_dict()
    own = [tensor for name, tensor in tensors.items() if name not in common]
    models = Network.hollow(teacher).size_bytes(world.dtype)
    models += sum(tensor.numel() * (half if tensor.is_floating_point() else 1) for tensor in own)

    layers = list(Network.hollow(replace(student, packed=False)).model.each_layer())
    trained = [sum(_count(freed_by(layer, due)) for due in PHASES if due <= settings.phases[-1]) for layer in layers]
    optimiser = TRAINED_BYTES * sum(trained)
    if sharded:
        # One layer at a time is gathered, and its gradient is whole until it is scattered.
        optimiser = optimiser // world.size + TRAINED_BYTES * max(trained)
    if half < 4:
        # The backward pass keeps the rounded copies that took part in products.
        optimiser += half * (max(trained) if recompute else sum(trained))

    tokens = max(settings.batch_in(phase) * settings.context_in(phase) for phase in settings.phases) // world.size
    each = [layer_bytes(student, mechanism, half) for mechanism in student.mechanisms]
    # Both models' residuals and the student's gradients, and the temporaries of one layer's backward pass.
    token = 12 * student.hidden_size * len(layers) + max(each) + (max(each) if recompute else sum(each))
    unpacking = (half + 2) * _count(freed_by(layers[0], "B")) if packed or teacher.packed else 0
    batch = tokens * token + unpacking + block_bytes(tokens, student.vocab_size, world.on_gpu)
    return Plan(sharded, recompute, *(int(SLACK * part) // 2**20 + 1 for part in (models, optimiser, batch)))


def plan(job: Job, teacher: Spec, student: Spec, common: set[str], world: World) -> Plan:
    """Recomputes activations only if it must, and shards only if that is not enough or the job asks for it."""
    shardings = [False] if world.size == 1 else [True] if job.shard else [False, True]
    ways = [(sharded, recompute) for sharded in shardings for recompute in (False, True)]
    plans = [_estimate(job, teacher, student, common, world, way) for way in ways]
    for found in plans:
        if found.total <= world.memory_mib:
            return found
    least = min(plans, key=lambda found: found.total)
    raise Refusal(
        f"this needs {least.total} MiB{' in each process' if world.size > 1 else ''}: {least.models} for both models, "
        f"{least.optimiser} for the optimiser and {least.batch} for a batch; {world.memory_source} {world.memory_mib}"
    )
