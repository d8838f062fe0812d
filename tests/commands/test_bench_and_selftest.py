"""What `bench` and `selftest` report on the CPU, apart from any time."""

import json

from support import run


def bench(model, *flags) -> list[dict]:
    done = run("bench", "--model", model, "--device", "cpu", "--tokens", 4, "--repeats", 1, "--json", *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["rows"]


def test_hooks_on_are_timed_with_the_virtual_cache_full(tiny_llama):
    cap = ["--set", "retention.virt_kv_max_tokens_per_layer=64"]
    rows = bench(tiny_llama, "--depth", 40, "--batch", 2, "--hooks", "off,on,distinct", *cap)
    assert [(row["hooks"], row["virtual_entries"]) for row in rows] == [("off", 0), ("on", 64), ("distinct", 64)]


def test_a_teachers_cache_grows_with_depth_and_its_students_does_not(tiny_llama, tmp_path):
    assert run("student", "init", "--teacher", tiny_llama, "--out", tmp_path / "student").returncode == 0
    models = [tiny_llama, tmp_path / "student"]
    teacher, student = ([row["cache_bytes"] for row in bench(model, "--depth", "192,384")] for model in models)
    assert teacher[1] > 1.5 * teacher[0]
    assert student[1] == student[0] > 0


def test_selftest_runs_the_cases_that_are_named():
    done = run("selftest", "--device", "cpu", "--only", "heads of 96")
    assert done.returncode == 0 and "selftest: 1 passed, 0 failed" in done.stdout, done.stdout + done.stderr
    done = run("selftest", "--device", "cpu", "--only", "no such case")
    assert done.returncode == 1 and "no case's name contains" in done.stderr
