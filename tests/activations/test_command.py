"""`ws-host activations` writes what the route gives, and resumes after a kill."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hooked import assert_near, reference_at, steer
from safetensors.numpy import load_file

from models.scoring import random_prompt
from support import tiny
from support.paths import binary
from support.server import environment, eventually, run


@pytest.fixture
def command(tiny_llama, tmp_path):
    def arguments(content: str | bytes, *more, name="input.jsonl", out="out"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        model = ["--model", tiny_llama, "--device", "cpu", "--set", "model.precision=f32"]
        return ["activations", *model, "--input", tmp_path / name, "--out", tmp_path / out, "--layers", "1,4", *more]

    return arguments


def lines(*records) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


def tensors(folder) -> dict:
    shards = [load_file(path) for path in sorted(folder.glob("*.safetensors"))]
    merged = {name: tensor for shard in shards for name, tensor in shard.items()}
    assert len(merged) == sum(map(len, shards))
    return merged


def succeeds(arguments) -> str:
    result = run(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_every_form_of_input_is_read_under_a_controller(command, tmp_path):
    records = [{"text": "Low tide.", "id": 7}, {"tokens": [4, 5]}, {"messages": [{"role": "user", "content": "Hi."}]}]
    controller = json.dumps(steer(vector=[1.0] * 64, layer=0, prompt=True))
    succeeds(command(lines(*records), "--site", "mlp_out", "--controller", controller))
    found, model = tensors(tmp_path / "out"), tiny.llama().model
    assert len(found) == 9 and found["1.tokens"].tolist() == [4, 5]
    for index in range(3):
        tokens = found[f"{index}.tokens"].tolist()
        assert_near(found[f"{index}.4"], reference_at(model, tokens, 4, "mlp_out", (0, "resid_post", lambda x: x + 1)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_text_file_reads_the_same_however_it_was_saved(command, tmp_path, encoding):
    succeeds(command(lines({"text": "  Café."}, {"text": "[1] tide"}), out="clean"))
    succeeds(command("  Café. \r\n\r\n[1] tide".encode(encoding), name="input.txt"))
    np.testing.assert_equal(tensors(tmp_path / "out"), tensors(tmp_path / "clean"))


def test_a_killed_run_resumes_and_loses_and_repeats_nothing(command, tmp_path):
    prompts, out = [random_prompt(512, seed) for seed in range(120)], tmp_path / "out"
    arguments = command(lines(*({"tokens": prompt} for prompt in prompts)), "--shard-mib", "1")
    with subprocess.Popen([binary(), *arguments], env=environment(), stderr=subprocess.DEVNULL) as process:
        eventually(lambda: list(out.glob("*.safetensors")), "a shard")
        process.kill()
    before = {path: path.stat().st_mtime_ns for path in out.glob("*.safetensors")}
    assert len(before) < 30
    assert f"after {4 * len(before)} that were there" in succeeds(arguments)
    assert before == {path: path.stat().st_mtime_ns for path in before}
    found = tensors(out)
    assert [found[f"{index}.tokens"].tolist() for index in range(120)] == prompts
    assert_near(found["119.4"], reference_at(tiny.llama().model, prompts[119], 4, "resid_post"))
    assert len(list(out.iterdir())) == 31
    assert "wrote 0 inputs" in succeeds(arguments)


@pytest.mark.parametrize(
    ("content", "more", "cause"),
    [
        (lines({"text": "b"}), [], "tokens_sha256"),
        (lines({"text": "a"}), ["--site", "mlp_out"], "selection"),
        (lines({"text": "a"}), ["--set", "model.quantize=Q8_0"], "quant_kind"),
    ],
)
def test_the_folder_of_another_run_is_left_alone(command, tmp_path, content, more, cause):
    succeeds(command(lines({"text": "a"})))
    before = tensors(tmp_path / "out")
    result = run(*command(content, *more))
    assert result.returncode != 0 and cause in result.stderr
    np.testing.assert_equal(tensors(tmp_path / "out"), before)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ('{"text": ', "EOF"),
        ('{"prompt": "a"}', "`text`"),
        ('{"tokens": [99999]}', "99999"),
        (json.dumps({"tokens": [4] * 9000}), "--max-tokens"),
    ],
)
def test_a_bad_line_is_named_before_anything_is_written(command, tmp_path, bad, cause):
    result = run(*command(lines({"text": "a"}) + bad))
    assert result.returncode != 0 and cause in result.stderr and "2" in result.stderr.partition("input.jsonl")[2][:9]
    assert not (tmp_path / "out").exists()


def test_a_run_does_not_resume_under_another_sae(command, tmp_path):
    saes = Path(__file__).parent / "fixtures" / "saes"
    folder = shutil.copytree(saes / "lens-standard", tmp_path / "guests" / "features.assets" / "sae")
    controller = json.dumps({"name": "features", "options": {"clamp": {"1": 5}, "prompt": True}})
    arguments = command(lines({"text": "a"}), "--set", f"guests.dir={tmp_path / 'guests'}", "--controller", controller)
    succeeds(arguments)
    assert "wrote 0 inputs" in succeeds(arguments)
    shutil.copytree(saes / "lens-bf16", folder, dirs_exist_ok=True)
    assert "`guests` differs" in run(*arguments).stderr


def test_a_controller_that_cannot_run_is_refused_before_anything_is_written(command, tmp_path):
    content = lines({"tokens": [4] * 9}, {"tokens": [4, 5]})
    for controller, cause in [
        (steer(asset="mistyped"), "mistyped"),
        (steer(vector=[1.0] * 64, layer=0, positions=[3]), "position 3"),
    ]:
        result = run(*command(content, "--controller", json.dumps(controller)))
        assert result.returncode != 0 and cause in result.stderr
        assert not (tmp_path / "out").exists()


def test_chats_keep_the_first_runs_date(command, tiny_gpt_oss, tiny_llama):
    arguments = command(lines({"messages": [{"role": "user", "content": "Hi."}]}))
    arguments = [{tiny_llama: tiny_gpt_oss, "1,4": "1"}.get(argument, argument) for argument in arguments]
    succeeds([*arguments, "--set", "model.harmony_date=2020-02-02"])
    assert "wrote 0 inputs" in succeeds(arguments)
