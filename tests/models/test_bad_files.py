"""A checkpoint that cannot be run ends the server with a message that names the cause."""

import json
import re
import shutil
import struct

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from safetensors.torch import load_file, save_file

from support import gguf_files, run, tiny

QUERY = "blk.0.attn_q.weight"


@pytest.fixture(scope="module")
def source():
    return tiny.gpt_oss()


@pytest.fixture(scope="module")
def sound_gguf(source, tmp_path_factory):
    return gguf_files.write(source, tmp_path_factory.mktemp("sound") / "tiny.gguf", Kind.Q8_0).read_bytes()


@pytest.fixture
def assert_refused(tmp_path):
    def check(model, cause):
        folders = ["--data", tmp_path / "data", "--guests", tmp_path / "guests"]
        done = run("serve", "--port", 0, "--device", "cpu", "--model", model, *folders, timeout=60)
        assert done.returncode == 1 and "panicked" not in done.stderr, done.stderr
        # The folder is named after the test, so it could match by accident.
        message = done.stderr.partition("error: ")[2].replace(str(tmp_path), "")
        assert re.search(cause, message, re.IGNORECASE), done.stderr

    return check


def patched(data: bytes, at: int, layout: str, *values) -> bytes:
    return data[:at] + struct.pack(layout, *values) + data[at + struct.calcsize(layout) :]


def after(data: bytes, name: str) -> int:
    return data.index(name.encode()) + len(name)


TOO_SHORT = "truncat|cut short|ends|past the end|beyond|remain|left"
# The header is magic, version, tensor count and key count. A tensor's entry is name, rank, dimensions, type, offset.
DAMAGE = {
    "empty": (lambda data: b"", f"empty|not a GGUF|{TOO_SHORT}"),
    "text": (lambda data: b"This is no model.\n" * 9, "magic|not a GGUF|expected.*GGUF"),
    "version": (lambda data: patched(data, 4, "<I", 99), "version.* 99"),
    "cut-in-the-metadata": (lambda data: data[:3000], TOO_SHORT),
    "cut-in-the-weights": (lambda data: data[:-3000], TOO_SHORT),
    "huge-tensor-count": (lambda data: patched(data, 8, "<Q", 2**60), f"{2**60}|{TOO_SHORT}"),
    "huge-key-count": (lambda data: patched(data, 16, "<Q", 2**60), f"{2**60}|{TOO_SHORT}"),
    "huge-string": (lambda data: patched(data, 24, "<Q", 2**60), f"{2**60}|{TOO_SHORT}"),
    "huge-array": (lambda data: patched(data, after(data, "ggml.tokens") + 8, "<Q", 2**60), f"{2**60}|{TOO_SHORT}"),
    "huge-dimensions": (lambda data: patched(data, after(data, QUERY) + 4, "<QQ", 2**40, 2**40), QUERY),
    "huge-offset": (lambda data: patched(data, after(data, QUERY) + 24, "<Q", 2**64 - 32), QUERY),
    "unknown-type": (lambda data: patched(data, after(data, QUERY) + 20, "<I", 77), "type.* 77"),
    "ollama-experts": (lambda data: patched(data, after(data, "blk.0.ffn_up_exps.weight") + 28, "<I", 4), "ollama"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_gguf_is_refused(assert_refused, sound_gguf, tmp_path, damage):
    change, cause = DAMAGE[damage]
    (tmp_path / "model.gguf").write_bytes(change(sound_gguf))
    assert_refused(tmp_path / "model.gguf", cause)


def replace_query(out, values, kind):
    del out.tensors[0][QUERY]
    out.add_tensor(QUERY, values, raw_dtype=kind)


def replace_key(key, value):
    def edit(out):
        out.kv_data[0][key].value = value

    return edit


EDITS = {
    "architecture": (replace_key("general.architecture", "mamba"), "mamba"),
    "pre-tokenizer": (replace_key("tokenizer.ggml.pre", "unheard-of"), "unheard-of"),
    "no-heads": (replace_key("gpt-oss.attention.head_count_kv", 0), "head"),
    "huge-layer-count": (replace_key("gpt-oss.block_count", 2**32 - 1), "block_count|layer"),
    "missing-key": (lambda out: out.kv_data[0].pop("gpt-oss.embedding_length"), "embedding_length"),
    "missing-tensor": (lambda out: out.tensors[0].pop(QUERY), QUERY),
    "wrong-shape": (lambda out: replace_query(out, np.zeros((256, 64), np.float32), Kind.F32), QUERY),
    "unsupported-type": (lambda out: replace_query(out, np.zeros((256, 50), np.uint8), Kind.IQ1_S), "IQ1_S"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_inconsistent_or_unsupported_gguf_is_refused(assert_refused, source, tmp_path, edit):
    change, cause = EDITS[edit]
    assert_refused(gguf_files.write(source, tmp_path / "model.gguf", edit=change), cause)


@pytest.fixture
def folder(tiny_gpt_oss, tmp_path):
    return shutil.copytree(tiny_gpt_oss, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "mamba"),
        ({"hidden_size": 128}, "128"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "head"),
        ({"num_experts_per_tok": 9}, "expert"),
        ({"vocab_size": 2**40}, f"vocab|{2**40}"),
        ({"rope_scaling": {"rope_type": "unheard-of"}}, "unheard-of"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(assert_refused, folder, changes, cause):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    assert_refused(folder, cause)


@pytest.mark.parametrize("cut", [False, True], ids=["missing", "cut-short"])
@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_folder_with_a_bad_file_is_refused_by_that_files_name(assert_refused, folder, name, cut):
    file = folder / name
    if cut:
        file.write_bytes(file.read_bytes()[:-200])
    else:
        file.unlink()
    assert_refused(folder, name)


def test_a_missing_safetensor_is_named(assert_refused, folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    del tensors["model.layers.2.self_attn.sinks"]
    save_file(tensors, folder / "model.safetensors")
    assert_refused(folder, "model.layers.2.self_attn.sinks")


def test_a_path_that_does_not_exist_is_named(assert_refused, tmp_path):
    assert_refused(tmp_path / "absent.gguf", "absent.gguf")
