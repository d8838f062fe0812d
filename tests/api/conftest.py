"""A tiny model for each way of writing prompts: Harmony, a template that knows tools, and one that does not."""

from pathlib import Path

import pytest
from tokenizers import Tokenizer

from support import Server


class ChatFormat:
    """A server, and the means to put words in its model's mouth."""

    def __init__(self, server: Server, folder: Path):
        self.server, self.tokenizer = server, Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.is_harmony = self.tokenizer.token_to_id("<|channel|>") is not None
        self.end_marker = "<|end|>" if self.is_harmony else "<|im_end|>"

    def encode(self, markup: str) -> list[int]:
        return self.tokenizer.encode(markup).ids

    def forcing(self, markup: str) -> dict:
        """An `extra` under which the reply starts with these tokens."""
        return {"controller": {"name": "probe", "options": {"start": [{"force": self.encode(markup)}]}}}


def _served(folder: Path, probe: Path):
    with Server(folder, guests=[probe]) as server:
        yield ChatFormat(server, folder)


@pytest.fixture(scope="session")
def harmony(tiny_gpt_oss, probe):
    yield from _served(tiny_gpt_oss, probe)


@pytest.fixture(scope="session")
def own_tools(tiny_qwen2, probe):
    yield from _served(tiny_qwen2, probe)


@pytest.fixture(scope="session")
def generic_tools(tiny_llama, probe):
    yield from _served(tiny_llama, probe)


@pytest.fixture(params=["own_tools", "generic_tools"])
def tagged(request):
    """Both formats whose calls are JSON between tags."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["harmony", "own_tools", "generic_tools"])
def chat_format(request):
    return request.getfixturevalue(request.param)
