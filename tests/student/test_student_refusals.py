"""Bad student folders and command lines end with a message that names the cause, and lose nothing."""

import re
import resource
import signal
import subprocess

import pytest
from folders import edited, tensors_of

from support import binary, run

A_LOG = "model.layers.1.self_attn.forget_gate.A_log"
FACTOR = "model.layers.0.self_attn.W_B_k.weight"
# Each command that writes a folder, with the flag that names its model.
WRITERS = [("export-bf16", "--model"), ("init", "--teacher")]


def assert_fails(done: subprocess.CompletedProcess, cause: str, status: int = 1):
    assert done.returncode == status and "panicked" not in done.stderr, done.stderr
    assert re.search(cause, done.stderr.partition("error: ")[2], re.DOTALL), done.stderr


def serve_until_it_fails(folder) -> subprocess.CompletedProcess:
    folders = ["--data", folder.parent / "data", "--guests", folder.parent / "guests"]
    return run("serve", "--port", 0, "--device", "cpu", "--model", folder, *folders, timeout=60)


@pytest.mark.parametrize("command", ["calibrate", "fluency-guard"])
def test_virtual_kv_is_not_measured_on_a_student(fresh_students, tmp_path, command):
    done = run(command, "--model", fresh_students["llama"], "--device", "cpu", "--out", tmp_path)
    assert_fails(done, "no virtual KV to measure")


BAD_FIELDS = {
    "newer-version": ({"student_format_version": 2}, "`student_format_version` 2.*a newer ws-host"),
    "no-version": ({"student_format_version": None}, "`student_format_version` is missing"),
    "few-mechanisms": ({"layer_mechanisms": ["tpa", "kda"]}, "`layer_mechanisms` should have 4 entries.*found 2"),
    "few-masks": ({"layer_types": ["full_attention"]}, "`layer_types` should have 4 entries.*found 1"),
    "unknown-mechanism": ({"layer_mechanisms": ["tpa", "kda", "mamba", "kda"]}, "tpa or kda, not mamba"),
    "other-mechanism": ({"layer_mechanisms": ["tpa"] * 4}, r"layers\.1\.self_attn\.W_A_q\.weight` is missing"),
    "unknown-teacher": ({"teacher_model_type": "bert"}, '`teacher_model_type` "bert"'),
    "no-rank": ({"tpa_k_rank": 0}, "`tpa_k_rank` should be from 1"),
    "other-rank": ({"tpa_v_rank": 2}, r"W_A_v\.weight` does not fit.*expected shape \[8, 96\], found \[16, 96\]"),
    "other-taps": ({"linear_conv_kernel_dim": 3}, r"conv1d\.weight` does not fit"),
}


@pytest.mark.parametrize(("fields", "cause"), BAD_FIELDS.values(), ids=BAD_FIELDS)
def test_a_bad_config_is_refused(fresh_students, tmp_path, fields, cause):
    assert_fails(serve_until_it_fails(edited(fresh_students["gpt_oss"], tmp_path / "bad", **fields)), cause)


BAD_TENSORS = {
    "no-factor": (lambda tensors: tensors.pop(FACTOR), f"{FACTOR}` is missing"),
    "no-rates": (lambda tensors: tensors.pop(A_LOG), f"{A_LOG}` is missing"),
    "nan-rates": (lambda tensors: tensors[A_LOG].fill_(float("nan")), f"{A_LOG}` should be finite"),
    "sinks-in-kda": (
        lambda tensors: tensors.update({"model.layers.1.self_attn.sinks": tensors[A_LOG].flatten().clone()}),
        r"layers\.1\.self_attn\.sinks` has no place",
    ),
}


@pytest.mark.parametrize(("damage", "cause"), BAD_TENSORS.values(), ids=BAD_TENSORS)
def test_bad_tensors_are_refused(fresh_students, tmp_path, damage, cause):
    tensors = {name: tensor.clone() for name, tensor in tensors_of(fresh_students["gpt_oss"]).items()}
    damage(tensors)
    assert_fails(serve_until_it_fails(edited(fresh_students["gpt_oss"], tmp_path / "bad", tensors)), cause)


def test_a_student_cannot_be_a_teacher(fresh_students, tmp_path):
    done = run("student", "init", "--teacher", fresh_students["llama"], "--out", tmp_path / "out")
    assert_fails(done, "--teacher .*found a student")
    assert not list(tmp_path.iterdir())


def test_a_seed_is_a_whole_number(tiny_llama, tmp_path):
    assert_fails(run("student", "init", "--teacher", tiny_llama, "--out", tmp_path, "--seed", "x"), "--seed", status=2)


@pytest.mark.parametrize(("command", "flag"), WRITERS)
class TestWritingAFolder:
    def test_the_model_and_the_folder_are_required(self, command, flag, tiny_llama, tmp_path):
        assert_fails(run("student", command, flag, tiny_llama), "required.*--out", status=2)
        assert_fails(run("student", command, "--out", tmp_path), f"required.*{flag}", status=2)
        assert f"Examples:\n  ws-host student {command} {flag}" in run("student", command, "--help").stdout

    def test_a_missing_model_is_named(self, command, flag, tmp_path):
        done = run("student", command, flag, tmp_path / "absent.gguf", "--out", tmp_path / "out")
        assert_fails(done, "cannot find the model .*absent.gguf")
        assert not list(tmp_path.iterdir())

    def test_nothing_is_overwritten(self, command, flag, tiny_llama, tmp_path):
        notes = tmp_path / "notes.txt"
        notes.write_text("mine")
        assert_fails(run("student", command, flag, tiny_llama, "--out", tmp_path), "is not empty")
        assert_fails(run("student", command, flag, tiny_llama, "--out", notes), "is not a folder")
        assert_fails(run("student", command, flag, tiny_llama, "--out", notes / "inside"), "cannot write")
        assert list(tmp_path.iterdir()) == [notes] and notes.read_text() == "mine"

    def test_the_folder_may_be_empty_linked_or_below_missing_ones(self, command, flag, tiny_llama, tmp_path):
        (tmp_path / "empty").mkdir()
        (tmp_path / "target").mkdir()
        (tmp_path / "link").symlink_to("target")
        for out in ["empty/", "link", "new/deep/"]:
            done = run("student", command, flag, tiny_llama, "--out", out, cwd=tmp_path)
            assert done.returncode == 0 and f"wrote {out}" in done.stdout, done.stderr
            assert (tmp_path / out / "model.safetensors").exists()
        assert {path.name for path in tmp_path.iterdir()} == {"empty", "target", "link", "new"}

    def test_a_failed_write_leaves_nothing(self, command, flag, tiny_gpt_oss, tmp_path):
        def limit_files_to_a_megabyte():
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))

        arguments = [binary(), "student", command, flag, tiny_gpt_oss, "--out", tmp_path / "out"]
        done = subprocess.run(arguments, capture_output=True, text=True, preexec_fn=limit_files_to_a_megabyte)
        assert_fails(done, "cannot write .*out: File too large")
        assert not list(tmp_path.iterdir())
