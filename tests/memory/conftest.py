"""Servers for the memory tests. Those that do not read the model's answer use a tiny model."""

from uuid import uuid4

import pytest

from support import Server


@pytest.fixture
def namespace() -> str:
    """One that no other test uses."""
    return uuid4().hex


@pytest.fixture(scope="session")
def sliding_server(smollm2, probe):
    """Real weights, whose real KV holds 256 tokens and keeps the first 32. It has the scripted controller."""
    settings = {"model.quantize": "Q8_0", "kv.overflow": "slide", "kv.window": 256, "kv.keep_first": 32}
    with Server(smollm2, settings, guests=[probe]) as server:
        yield server


@pytest.fixture(scope="session")
def scripted_server(tiny_llama, probe):
    """A tiny model with the scripted controller."""
    with Server(tiny_llama, guests=[probe]) as server:
        yield server
