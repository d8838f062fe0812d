"""Students of the tiny models."""

from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def fresh_students(tiny_gpt_oss, tiny_llama, tmp_path_factory) -> dict[str, Path]:
    """As `student init` writes them, by the teacher's family."""
    # Imported late, so that a run that needs no model does not wait for PyTorch.
    from folders import init

    teachers = {"gpt_oss": tiny_gpt_oss, "llama": tiny_llama}
    return {family: init(path, tmp_path_factory.mktemp("fresh") / family) for family, path in teachers.items()}


@pytest.fixture(scope="session")
def lively_students(fresh_students, tmp_path_factory) -> dict[str, Path]:
    """The same, with mixers that matter as much as trained ones do."""
    from folders import enlivened

    return {name: enlivened(path, tmp_path_factory.mktemp("lively") / name) for name, path in fresh_students.items()}
