"""`ws-host fluency-guard`."""

import json

import pytest

from support import run

CAP = ["--set", "retention.virt_kv_max_tokens_per_layer=200"]


def plan(**changes):
    sizes = {"prose_tokens": 120, "passage_tokens": 48, "qa_items": 10, "items_per_quiz": 4}
    return {"fluency": sizes | {"max_perplexity_rise": 1e9, "max_qa_drop": 100} | changes}


@pytest.fixture(scope="module")
def lenient(measure):
    return measure("fluency-guard", *CAP, plan=plan())


def test_the_hooked_model_is_scored_with_its_virtual_cache_full(lenient):
    results = lenient.results
    plain, hooked = results["arms"]
    assert (results["passed"], results["scored_tokens"]) == (True, 144)
    assert (plain["arm"], plain["recalled_entries"], plain["gate_open"]) == ("unhooked", 0, 0)
    assert (hooked["arm"], hooked["recalled_entries"]) == ("hooked", 200)
    assert hooked["perplexity"] != plain["perplexity"]
    assert hooked["perplexity_rise"]["value"] == pytest.approx(100 * (hooked["perplexity"] / plain["perplexity"] - 1))
    assert hooked["qa_change"]["value"] == pytest.approx(hooked["qa"]["value"] - plain["qa"]["value"])
    assert lenient.plots() == {"fluency-guard-perplexity.svg": 1, "fluency-guard-qa.svg": 1}


def test_a_rise_past_the_limit_fails_and_is_still_reported(lenient, measure):
    rise = lenient.results["arms"][1]["perplexity_rise"]["value"]
    failed = measure("fluency-guard", *CAP, plan=plan(max_perplexity_rise=rise - 0.01), status=1)
    assert "hooked: perplexity rose" in failed.process.stderr and "**Failed**" in failed.page
    assert failed.results["passed"] is False
    assert failed.results["arms"] == lenient.results["arms"]


def test_a_fall_in_qa_past_the_limit_fails(lenient, measure):
    fall = -lenient.results["arms"][1]["qa_change"]["value"]
    failed = measure("fluency-guard", *CAP, plan=plan(max_qa_drop=fall - 0.5), status=1)
    assert "hooked: QA fell" in failed.process.stderr and "perplexity rose" not in failed.process.stderr


@pytest.mark.parametrize(("threshold", "share"), [(0, 100), (1000, 0)])
def test_it_reports_how_often_the_gate_was_open(measure, threshold, share):
    gate = ["--set", f"guests.default_options.gate={{threshold: {threshold}}}"]
    assert measure("fluency-guard", *CAP, *gate, plan=plan()).results["arms"][1]["gate_open"] == share


def test_a_short_lifetime_does_not_empty_the_cache(measure):
    brief = measure("fluency-guard", *CAP, "--set", "retention.virt_kv_ttl_steps=2", plan=plan())
    assert brief.results["arms"][1]["recalled_entries"] == 200


def test_too_little_prose_is_refused(measure, tmp_path):
    (tmp_path / "short.txt").write_text("Too short.")
    refused = measure("fluency-guard", "--prose", tmp_path / "short.txt", plan=plan(), status=1)
    assert "expected at least 144 tokens of prose" in refused.process.stderr


def test_an_adapter_is_scored_with_the_episodes_and_without(lenient, measure, tiny_llama, tmp_path):
    turns = [[{"role": "user", "content": word}, {"role": "assistant", "content": word * 3}] for word in "abcd"]
    conversations, adapter = tmp_path / "echo.jsonl", tmp_path / "echo.safetensors"
    conversations.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in turns))
    flags = ["--model", tiny_llama, "--device", "cpu", "--data", tmp_path, "--steps", 3]
    trained = run("train", *flags, "--conversations", conversations, "--out", adapter)
    assert trained.returncode == 0, trained.stderr

    results = measure("fluency-guard", *CAP, "--set", f"hooks.adapter={adapter}", plan=plan()).results
    arms = {arm["arm"]: arm for arm in results["arms"]}
    assert list(arms) == ["unhooked", "hooked", "adapter-only", "episodes-only"]
    assert arms["adapter-only"]["synthesised_entries"] > 0 == arms["adapter-only"]["recalled_entries"]
    for name, without_adapter in zip(["unhooked", "episodes-only"], lenient.results["arms"], strict=True):
        assert arms[name]["perplexity"] == pytest.approx(without_adapter["perplexity"], rel=1e-4)
