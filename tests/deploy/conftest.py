"""Two replicas behind HAProxy."""

import pytest
from routing import replica, route


@pytest.fixture(scope="session")
def replicas(tiny_llama):
    """Shared. They have one guests folder, as with a shared mount."""
    with replica(tiny_llama) as first, replica(tiny_llama) as second:
        second.guests_dir.rmdir()
        second.guests_dir.symlink_to(first.guests_dir)
        yield [first, second]


@pytest.fixture
def router(replicas):
    with route(replicas) as client:
        yield client
