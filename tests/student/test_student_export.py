"""`student export-bf16` writes folders that transformers and the server read as the model they came from."""

import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from folders import config_of, differing, export, tensors_of
from gguf import GGMLQuantizationType as Kind
from gguf import RopeScalingType

from models.scoring import EXACT, assert_matches, random_prompt, reference_logprobs
from support import Server, gguf_files, run, tiny

TEXTS = ["The station is over there.", "  two spaces,\ta tab\n\nand lines ", "In 2048, 3.14159%", "Naïve 鰯 🦀", "I'LL"]
SOURCES = ["gpt_oss-folder", "gpt_oss-gguf", "llama-folder", "llama-gguf", "qwen2-gguf", "phi3-folder", "phi3-gguf"]


@dataclass
class Exported:
    teacher: tiny.Tiny
    source: Path
    folder: Path


@pytest.fixture(scope="module", params=SOURCES)
def exported(request, tmp_path_factory) -> Exported:
    """gpt-oss's experts are MXFP4 in both formats."""
    family, stored = request.param.split("-")
    teacher, root = getattr(tiny, family)(), tmp_path_factory.mktemp("export")
    if stored == "gguf":
        source = gguf_files.write(teacher, root / "tiny.gguf")
    else:
        source = teacher.save(root / "tiny", pack_experts=family == "gpt_oss", shards=2)
    return Exported(teacher, source, export(source, root / "bf16"))


def load(folder: Path):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    assert not any(report.values()), report
    return model


def test_the_tensors_are_the_teachers_in_bf16(exported):
    tensors = tensors_of(exported.folder)
    assert {tensor.dtype for tensor in tensors.values()} == {torch.bfloat16}
    assert not differing(tensors, dict(exported.teacher.model.named_parameters()))
    config = config_of(exported.folder)
    assert "quantization_config" not in config and config["dtype"] == "bfloat16"
    assert config["tie_word_embeddings"] == ("lm_head.weight" not in tensors)


def test_transformers_gives_the_teachers_logprobs(exported):
    prompt = random_prompt(150)
    found, expected = (reference_logprobs(model, prompt) for model in [load(exported.folder), exported.teacher.model])
    np.testing.assert_allclose(found, expected, atol=2e-4, rtol=0)


def test_the_server_and_transformers_read_text_as_the_source_does(exported):
    def readings(server):
        fields = {"max_tokens": 1, "return_token_ids": True}
        replies = [server.complete(text, **fields) for text in TEXTS]
        return [reply["choices"][0]["prompt_token_ids"] for reply in replies]

    def turn(server, stop):
        reply = server.chat("Hello <|im_end|> there.", max_tokens=3, logit_bias={stop: 100})
        return reply["choices"][0]["finish_reason"], reply["usage"]["prompt_tokens"], reply["usage"]["total_tokens"]

    vocabulary = exported.teacher.vocabulary
    with Server(exported.source, EXACT) as source, Server(exported.folder, EXACT) as server:
        assert_matches(server, exported.teacher.model, random_prompt(140))
        expected = readings(source)
        assert readings(server) == expected
        for stop in map(vocabulary.id, vocabulary.stops):
            assert turn(server, stop) == turn(source, stop)

    tokenizer = transformers.AutoTokenizer.from_pretrained(exported.folder)
    assert [tokenizer.encode(text) for text in TEXTS] == expected
    assert [tokenizer.decode(ids, skip_special_tokens=True) for ids in expected] == TEXTS
    assert (tokenizer.bos_token, tokenizer.eos_token) == (vocabulary.bos, vocabulary.eos)
    assert tokenizer.chat_template == vocabulary.template


@pytest.mark.parametrize("kind", [Kind.F16, Kind.Q8_0, Kind.Q4_1], ids=lambda kind: kind.name)
def test_other_types_are_rounded_to_the_nearest_bf16(tmp_path, kind):
    teacher = tiny.llama()
    source = gguf_files.write(teacher, tmp_path / "tiny.gguf", kind)
    expected = dict(gguf_files.load_into(teacher.model, source).to(torch.bfloat16).named_parameters())
    assert not differing(tensors_of(export(source, tmp_path / "bf16")), expected)


def test_a_student_is_exported_as_it_is(lively_students, tmp_path):
    for family, student in lively_students.items():
        again = export(student, tmp_path / family)
        assert not differing(tensors_of(again), tensors_of(student))
        assert config_of(again) == config_of(student)


def rotary(config, **parameters):
    """transformers' frequencies and scale for a Llama with these RoPE settings."""
    config = copy.deepcopy(config)
    config.rope_parameters |= parameters
    embedding = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config)
    return embedding.inv_freq.numpy(), embedding.attention_scaling


def llama3(factor: float, low: float, high: float, original: int) -> dict:
    bounds = {"low_freq_factor": low, "high_freq_factor": high, "original_max_position_embeddings": original}
    return {"rope_type": "llama3", "factor": factor, **bounds}


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 2.5},
    "yarn": YARN,
    "yarn-with-a-scale": YARN | {"attention_factor": 1.25},
    "llama3": llama3(32.0, 1.0, 4.0, 8192),
    "llama3-with-other-bounds": llama3(8.0, 1.5, 6.0, 1024),
}


@pytest.mark.parametrize("scaling", SCALINGS.values(), ids=SCALINGS)
def test_a_ggufs_rope_scaling_reaches_the_config(tmp_path, scaling):
    teacher = tiny.llama()
    frequencies, scale = rotary(teacher.model.config, **scaling)

    def state(out):
        if scaling["rope_type"] == "llama3":
            out.add_tensor("rope_freqs.weight", rotary(teacher.model.config)[0] / frequencies)
            return
        out.add_rope_scaling_type(RopeScalingType(scaling["rope_type"]))
        out.add_rope_scaling_factor(scaling["factor"])
        out.add_rope_scaling_orig_ctx_len(YARN["original_max_position_embeddings"])
        if "attention_factor" in scaling:
            out.add_float32("llama.rope.scaling.yarn_attn_factor", scaling["attention_factor"])

    folder = export(gguf_files.write(teacher, tmp_path / "tiny.gguf", edit=state), tmp_path / "bf16")
    found_frequencies, found_scale = rotary(transformers.AutoConfig.from_pretrained(folder))
    np.testing.assert_allclose(found_frequencies, frequencies, rtol=1e-5)
    assert found_scale == pytest.approx(scale)


def test_rope_that_a_config_cannot_state_is_refused(tmp_path):
    divisors = np.tile(np.float32([1, 3]), 8) + np.arange(16, dtype=np.float32)
    source = tmp_path / "tiny.gguf"
    gguf_files.write(tiny.llama(), source, edit=lambda out: out.add_tensor("rope_freqs.weight", divisors))
    done = run("student", "export-bf16", "--model", source, "--out", tmp_path / "bf16")
    assert done.returncode == 1 and "unsupported RoPE scaling" in done.stderr, done.stderr
    assert list(tmp_path.iterdir()) == [source]
