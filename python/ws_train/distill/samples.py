"""Has the student continue the job's prompts, greedily."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer

from ..model.cache import HybridCache
from ..network import Network
from ..world import World
from .job import Job
from .log import Sample
from .parallel import own_part


@contextmanager
def _as_written(student: Network) -> Iterator[None]:
    """Rounds the trained tensors to BF16 for a while, so that a sample is what the student's folder gives."""
    trained = [own_part(parameter) for parameter in student.parameters() if parameter.requires_grad]
    exact = [tensor.to("cpu", copy=True) for tensor in trained]
    for tensor in trained:
        tensor.copy_(tensor.bfloat16())
    yield
    for tensor, values in zip(trained, exact, strict=True):
        tensor.copy_(values)


@torch.no_grad()
def generate(student: Network, job: Job, tokenizer: Tokenizer, world: World) -> list[Sample]:
    """Any markup that the student writes is kept."""
    if not job.prompts:
        return []
    longest = max(len(prompt.tokens) for prompt in job.prompts)
    rows = [[-1] * (longest - len(prompt.tokens)) + prompt.tokens for prompt in job.prompts]
    tokens, cache, written = torch.tensor(rows, device=world.device), HybridCache(len(student.model.layers)), []
    tokens, real = tokens.clamp(min=0), tokens >= 0
    with _as_written(student), world.autocast(), torch.compiler.set_stance("force_eager"):
        # Sharded processes must all take the same number of steps, so none stops early.
        for _ in range(job.reply_tokens):
            tokens = F.linear(student.model(tokens, cache, real).output[:, -1:], student.head).argmax(-1)
            real = F.pad(real, (0, 1), value=True)
            written.append(tokens)
    samples = []
    for prompt, reply in zip(job.prompts, torch.cat(written, 1).tolist(), strict=True):
        end = next((index + 1 for index, token in enumerate(reply) if token in job.stop_tokens), len(reply))
        samples.append(Sample(prompt=prompt.text, reply=tokenizer.decode(reply[:end], skip_special_tokens=False)))
    return samples
