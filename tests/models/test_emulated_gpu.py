"""The CUDA backend on an emulated GPU, which runs the kernels' own source on the CPU."""

import json
import platform
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers
from scoring import assert_deterministic, random_prompt, reference_logprobs, score
from test_loras import named, source, with_loras, write_lora

from emulator import gpu
from support import families, run, tiny, vocabulary
from support.server import eventually

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulator is written for x86-64")

# In nats, for a prompt's mean. A router's close call can move a single token further.
TOLERANCE = 0.02
# What the backend leaves free.
RESERVE_MIB = 256
SMALL = {"kv.pool_mib": 64, "server.max_concurrency": 4, "server.max_step_tokens": 256}


@pytest.fixture
def emulated(serve):
    def start(model, settings=None, **options):
        return serve(model, SMALL | (settings or {}), device="cuda", env=gpu.environment(), **options)

    return start


def assert_near(server, model, length: int = 150):
    scores = score(server, random_prompt(length), generate=5)
    assert scores.errors(reference_logprobs(model, scores.tokens)).mean() < TOLERANCE


@pytest.mark.parametrize("case", ["tiny gpt-oss, Mxfp4Hf", "awkward sizes"])
def test_selftest_passes(case):
    result = run("selftest", "--device", "cuda", "--only", case, env=gpu.environment(), timeout=1200)
    assert "selftest: 1 passed, 0 failed" in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize("family", ["qwen35", "gemma4_moe", "gemma4_edge"])
def test_a_family_matches_transformers(emulated, tmp_path, family):
    assert_near(emulated(families.save(source(family), tmp_path / family)), source(family).model)


def test_loras_in_one_batch_match_peft(emulated, tmp_path):
    sparse = {"r": 3, "target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]}
    models = {"one": write_lora("qwen3", tmp_path / "one"), "two": write_lora("qwen3", tmp_path / "two", 1, **sparse)}
    config = with_loras(**{name: tmp_path / name for name in models})
    server = emulated(families.save(source("qwen3"), tmp_path / "base"), config=config)
    models["base"] = source("qwen3").model
    with ThreadPoolExecutor(len(models)) as pool:
        list(pool.map(lambda name: assert_near(named(server, name), models[name], 40), models))


def test_a_lora_that_comes_after_the_gpu_is_full_is_served_from_host_memory(emulated, tmp_path):
    base, model = families.save(source("qwen3"), tmp_path / "base"), write_lora("qwen3", tmp_path / "late")
    limit = (emulated(base).get("/health")["vram_bytes_used"] >> 20) + RESERVE_MIB + 2
    config = tmp_path / "config.json"
    config.write_text(json.dumps(with_loras()))
    server = emulated(base, {"model.vram_limit_mib": limit}, config=config)
    server.save(config, json.dumps(with_loras(late=tmp_path / "late")))
    eventually(lambda: "the LoRA late was loaded" in server.logs(), "the LoRA")
    assert_near(named(server, "late"), model, 40)
    assert "a LoRA does not fit on the GPU" in server.logs()


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    """Three layers, whose experts each take 48 MiB on a GPU."""
    experts = {"num_experts": 128, "num_experts_per_tok": 2, "moe_intermediate_size": 1024, "norm_topk_prob": True}
    model = tiny.build(transformers.Qwen3MoeConfig, vocabulary.chatml(), **tiny.shape(3, 64, 96, 2, 1), **experts)
    return families.save(model, tmp_path_factory.mktemp("sparse")), model.model


def test_the_fewest_experts_that_fit_go_to_host_memory_unless_that_is_forbidden(emulated, sparse):
    folder, model = sparse
    roomy = emulated(folder).get("/health")
    assert roomy["cpu_experts"] == 0
    limit = {"model.vram_limit_mib": (roomy["vram_bytes_used"] >> 20) + RESERVE_MIB - 70}

    server = emulated(folder, limit)
    assert server.get("/health")["cpu_experts"] == 2
    assert "the experts of 2 of 3 layers are in host memory" in server.logs()
    assert_near(server, model)

    for refused in [0, 1]:
        strict = emulated(folder, limit | {"model.cpu_experts": refused}, wait=False)
        eventually(lambda own=strict: "VRAM_OOM" in own.http.get("/health").text, "the refusal")


def test_a_dense_model_has_no_experts_to_move(tiny_llama, tmp_path):
    flags = ["--port", 0, "--device", "cuda", "--data", tmp_path, "--set", "model.cpu_experts=1"]
    result = run("serve", "--model", tiny_llama, *flags, env=gpu.environment())
    assert result.returncode == 1 and "model.cpu_experts: this model has 0 layers with experts" in result.stderr


def test_a_deterministic_reply_is_the_same_under_load_and_with_drafts(emulated, tiny_llama):
    settings = {"model.deterministic": True, "server.max_concurrency": 8}
    assert_deterministic(emulated, tiny_llama, settings)

    request = {"max_tokens": 30, "logprobs": True, "temperature": 0.9, "seed": 5, "repetition_penalty": 1.3}
    request |= {"logit_bias": dict.fromkeys(range(300, 303), 12), "ignore_eos": True}
    server = emulated(tiny_llama, settings)
    plain = emulated(tiny_llama, settings | {"speculation.enabled": False}).chat("Go.", **request)["choices"]
    prediction = {"type": "content", "content": plain[0]["message"]["content"]}
    assert server.chat("Go.", **request, prediction=prediction)["choices"] == plain
    assert server.get("/health")["engine"]["verified_tokens"] > 0
