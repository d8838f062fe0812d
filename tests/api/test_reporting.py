"""What the server says about itself: health, models, metrics and logs."""

import json

import pytest
from exchanges import CHAT, COMPLETIONS, greeting, refusal, user

from support import ROOT, vocabulary
from support.server import eventually


def test_health_describes_what_was_loaded(serve, tiny_gpt_oss):
    server, tokens = serve(tiny_gpt_oss), vocabulary.harmony()
    health = server.get("/health")
    expected = {
        "status": "ok",
        "model": server.model,
        "resident": True,
        "tokenizer_kind": "hf-json",
        "vocab_size": tokens.rows,
        "context_length": 131_072,
        "bos_id": tokens.id("<|startoftext|>"),
        "eos_id": tokens.id("<|return|>"),
        "vram_bytes_used": 0,
        "sm": None,
        "cuda_runtime_version": None,
        "hooks": {
            "enabled": True,
            "layers": [1],
            "probes": True,
            "kv_append": False,
            "residual_delta": False,
            "gate": True,
            "nvirt": 0,
            "adapter": None,
            "device": "model",
            "recall_layers": [1, 3],
            "unavailable": {},
        },
        "kv": {"overflow": "error", "window": None, "spill": True, "spill_bytes_limit": 4096 << 20},
        "memory_pressure": 0,
    }
    assert {name: health[name] for name in expected} == expected
    assert "MXFP4" in health["quant_kind"]
    assert server.get("/healthz")["uptime_seconds"] >= health["uptime_seconds"] > 0


def test_health_says_when_hooks_are_off(serve, tiny_llama):
    server = serve(tiny_llama, config=ROOT / "configs" / "hooks_off.yaml")
    hooks = server.get("/health")["hooks"]
    assert {name for name, value in hooks.items() if value} == {"device"}


def test_a_profile_is_a_model_name(serve, tiny_llama):
    server = serve(tiny_llama, config={"model": {"name": "tiny"}, "profiles": {"traced": {"trace": True}}})
    assert [model["id"] for model in server.get("/v1/models")["data"]] == ["tiny", "tiny:traced"]
    plain, traced = (server.chat(**greeting(CHAT), model=name) for name in ["tiny", "tiny:traced"])
    assert "trace" not in plain["extra"]
    assert (
        traced["model"] == "tiny:traced"
        and len(traced["extra"]["trace"]["steps"]) == traced["usage"]["completion_tokens"]
    )
    assert refusal(server.post(CHAT, **greeting(CHAT), model="tiny:absent"), 404)["code"] == "model_not_found"


def samples(server) -> dict[str, float]:
    lines = (line.rsplit(" ", 1) for line in server.http.get("/metrics").text.splitlines() if not line.startswith("#"))
    return {name.removeprefix("ws_host_"): float(value) for name, value in lines}


def test_metrics_count_requests_and_tokens(serve, tiny_llama):
    server = serve(tiny_llama)
    server.complete([5, 6, 7], max_tokens=4, ignore_eos=True)
    refusal(server.post(COMPLETIONS, prompt=[5], top_p=-3))
    refusal(server.http.get("/made-up"), 404)
    expected = {
        f'http_requests_total{{route="{COMPLETIONS}",status="200"}}': 1,
        f'http_requests_total{{route="{COMPLETIONS}",status="400"}}': 1,
        'generations_total{outcome="completed"}': 1,
        "first_token_seconds_count": 1,
        "prompt_tokens_total": 3,
        "generated_tokens_total": 4,
        "evicted_tokens_total": 0,
        "spills_total": 0,
        "remembered_total": 0,
    }
    # The engine publishes its counts after the step that ends the reply.
    eventually(lambda: samples(server)["generated_tokens_total"] == 4, "the last step to be counted")
    found = samples(server)
    assert {name: found[name] for name in expected} == expected
    assert not any("made-up" in name for name in found)


@pytest.mark.parametrize("level", ["info", "debug"])
def test_logs_are_json_with_request_ids_and_hold_no_text_or_key(serve, tiny_llama, level):
    key, secret = "a-test-key", "puffins"
    server = serve(tiny_llama, api_key=key, env={"WS_HOST_API_KEY": key, "WS_HOST_LOG": f"info,ws_={level}"})
    answered = server.post(CHAT, messages=[user(secret)], max_tokens=12, logit_bias={vocabulary.chatml().id("z"): 100})
    refused = server.http.post(CHAT, json={"messages": [{"role": secret}]}, headers={"X-Request-Id": "mine-1"})
    assert secret in refusal(refused)["message"] and refused.headers["x-request-id"] == "mine-1"
    server.stop()

    entries = [json.loads(line) for line in server.logs().splitlines()]
    statuses = {entry["span"]["request_id"]: entry["status"] for entry in entries if entry.get("route") == CHAT}
    assert statuses == {answered.headers["x-request-id"]: 200, "mine-1": 400}
    for private in [secret, key, "z" * 12]:
        assert private not in server.logs()
