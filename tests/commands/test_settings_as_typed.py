"""Settings and variables as people type them."""

import shutil

import pytest

from support import run

CONFIG = """\
model: {context_length: "1024", name: "007", precision: F32}
kv: {overflow: %s, spill: "no", window: 512.0}
"""


@pytest.mark.parametrize("overflow", ["ERROR", "Slide"])
def test_a_value_that_leaves_no_doubt_is_read_and_a_name_stays_as_it_is(serve, tiny_llama, tmp_path, overflow):
    (tmp_path / "config.yaml").write_text(CONFIG % overflow)
    health = serve(tiny_llama, config=tmp_path / "config.yaml").get("/health")
    assert (health["context_length"], health["model"]) == (1024, "007")
    assert [health["kv"][key] for key in ["overflow", "spill", "window"]] == [overflow.lower(), False, 512]


def test_a_profile_is_read_the_same_way(serve, tiny_llama):
    server = serve(tiny_llama, config={"profiles": {"typed": {"overflow": "ERROR", "trace": "true"}}})
    assert "trace" in server.complete("Hello.", max_tokens=1, model="any:typed")["extra"]


@pytest.mark.parametrize(
    ("key", "value"), [("kv.overflow", "ERRORS"), ("kv.window", '"1k"'), ("kv.window", "512.5"), ("kv.spill", "maybe")]
)
def test_a_value_in_doubt_is_refused_as_it_was_typed(tmp_path, key, value):
    done = run("guest", "list", "--data", tmp_path, "--set", f"{key}={value}")
    assert done.returncode == 1 and key in done.stderr and value in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("variable", "value", "cache"),
    [("HF_HOME", "~/hf", "hf/hub"), ("HF_HUB_CACHE", "~/hub", "hub"), ("XDG_CACHE_HOME", "~", "huggingface/hub")],
)
def test_a_tilde_in_the_hubs_variables_is_the_home_folder(serve, tiny_llama, tmp_path, variable, value, cache):
    repository, commit = tmp_path / cache / "models--tests--tiny", "0" * 40
    shutil.copytree(tiny_llama, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    env = {"HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "HF_HOME": "", "HF_HUB_CACHE": "", variable: value}
    assert serve("tests/tiny", env=env).complete("Hello.", max_tokens=1)["usage"]["completion_tokens"] == 1
