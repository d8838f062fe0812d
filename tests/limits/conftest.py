"""Servers under a cap on memory, so that one that asks for too much dies at once."""

from contextlib import ExitStack

import pytest
from straining import capped


@pytest.fixture
def serve_capped():
    """As `serve`."""
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(capped(*args, **options))


@pytest.fixture(scope="module")
def shared(request):
    """Gives a model's server, by the model's fixture. One that a test has killed is replaced."""
    servers = {}
    with ExitStack() as stack:

        def server_of(model: str):
            if model not in servers or servers[model].process.poll() is not None:
                servers[model] = stack.enter_context(capped(request.getfixturevalue(model)))
            return servers[model]

        yield server_of
