"""`selftest --model` on real weights, whole and with one thing broken."""

import json
import re
from pathlib import Path

from support import run

CHECKS = ["reference", "prefill", "decode", "template", "tool call", "recall", "overflow"]


def selftest(model, *flags, env=None) -> tuple[dict[str, str], str]:
    """Each check's verdict, and the report."""
    done = run("selftest", "--model", model, "--device", "cpu", *flags, env=env)
    verdicts = {name.strip(): word for word, name in re.findall(r"^(ok|unsure|FAILED) +(.{10})", done.stdout, re.M)}
    assert verdicts and done.returncode == int("FAILED" in verdicts.values()), done.stdout + done.stderr
    return verdicts, done.stdout


def linked(model: Path, folder: Path, *, but: str) -> Path:
    """Links a model's files into a folder, and returns the path of the one that is left out."""
    for file in model.iterdir():
        if file.name != but:
            (folder / file.name).symlink_to(file)
    return folder / but


def test_real_quantised_weights_pass_and_nothing_private_is_printed_or_stored(smollm2, tmp_path):
    env = {"HOME": str(tmp_path), "XDG_DATA_HOME": str(tmp_path), "WS_HOST_API_KEY": "a-key-that-is-secret"}
    verdicts, report = selftest(smollm2, "--set", "model.quantize=Q8_0", env=env)
    assert list(verdicts) == CHECKS
    # So small a model may ignore its tool's result.
    assert verdicts.pop("tool call") == "ok" or "the call and its result are in the prompt" in report, report
    assert set(verdicts.values()) == {"ok"}, report
    assert run("--version").stdout.strip() in report and "cpu (" in report and "Llama, Q8_0, 30 layers" in report
    assert "secret" not in report and str(smollm2.parent) not in report
    assert not list(tmp_path.iterdir())


def test_a_template_that_drops_the_assistants_turns_fails_the_chat_checks_alone(smollm2, tmp_path):
    config = json.loads((smollm2 / "tokenizer_config.json").read_text())
    loop = "for message in messages"
    assert loop in config["chat_template"]
    config["chat_template"] = config["chat_template"].replace(loop, f"{loop} if message['role'] != 'assistant'")
    linked(smollm2, tmp_path, but="tokenizer_config.json").write_text(json.dumps(config))
    verdicts, report = selftest(tmp_path)
    assert [name for name in CHECKS if verdicts[name] != "ok"] == ["template", "tool call"], report
    assert "lacks the assistant's text" in report and "the next prompt lacks the call" in report


def test_values_past_f16_fail_as_overflow_while_the_reference_is_sound(smollm2, tmp_path):
    from safetensors.torch import load_file, save_file

    tensors = load_file(smollm2 / "model.safetensors")
    # In F32 the two cancel exactly.
    tensors["model.layers.3.self_attn.v_proj.weight"] *= 2.0**20
    tensors["model.layers.3.self_attn.o_proj.weight"] /= 2.0**20
    weights = linked(smollm2, tmp_path, but="model.safetensors")
    save_file(tensors, weights)
    verdicts, report = selftest(tmp_path)
    weights.unlink()
    assert (verdicts["reference"], verdicts["prefill"], verdicts["overflow"]) == ("ok", "FAILED", "FAILED"), report


def test_recall_that_is_cut_short_fails_alone(smollm2):
    verdicts, report = selftest(smollm2, "--set", "retention.virt_kv_max_tokens_per_layer=8")
    assert [name for name in CHECKS if verdicts[name] == "FAILED"] == ["recall"], report


def test_a_check_that_does_not_fit_the_context_is_unsure(smollm2):
    verdicts, report = selftest(smollm2, "--set", "model.context_length=256")
    assert {name: word for name, word in verdicts.items() if word != "ok"} == {"tool call": "unsure"}, report
    assert "the context holds 256" in report


def test_untrained_weights_fail_although_the_device_agrees_with_the_reference(tiny_llama):
    verdicts, report = selftest(tiny_llama)
    assert (verdicts["reference"], verdicts["prefill"], verdicts["decode"]) == ("FAILED", "ok", "ok"), report


def test_a_model_that_does_not_load_is_reported_without_the_home_folder(tmp_path):
    verdicts, report = selftest(tmp_path / "absent.gguf", env={"HOME": str(tmp_path)})
    assert verdicts == {"load": "FAILED"}
    assert "~/absent.gguf" in report and str(tmp_path) not in report
