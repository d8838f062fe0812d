"""Models in F32, each beside its twin in transformers."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from models.scoring import EXACT
from support import Server, tiny


@dataclass
class Pair:
    server: Server
    reference: PreTrainedModel

    def direction(self, seed: int = 0) -> torch.Tensor:
        return torch.randn(self.reference.config.hidden_size, generator=torch.Generator().manual_seed(seed))


@pytest.fixture(scope="module")
def real(smollm2: Path):
    with Server(smollm2, EXACT) as server:
        yield Pair(server, AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32).eval())


@pytest.fixture(scope="module")
def experts(tiny_gpt_oss):
    # Its prompts take several steps.
    with Server(tiny_gpt_oss, EXACT | {"server.max_step_tokens": 64}) as server:
        yield Pair(server, tiny.gpt_oss().model)


@pytest.fixture(params=["real", "experts"])
def pair(request) -> Pair:
    return request.getfixturevalue(request.param)
