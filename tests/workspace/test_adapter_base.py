"""A trained adapter knows its base model in any format, and tells it from a fine-tune."""

import json

import pytest
import torch
from gguf import GGMLQuantizationType as Kind

from support import gguf_files, run, tiny


@pytest.fixture(scope="module")
def adapter(tiny_llama, tmp_path_factory) -> dict:
    """The setting that loads it."""
    folder = tmp_path_factory.mktemp("trained")
    turns = [{"role": "user", "content": "Any news?"}, {"role": "assistant", "content": "The ferry leaves at dawn."}]
    (folder / "chats.jsonl").write_text(f"{json.dumps({'messages': turns})}\n" * 3)
    files = ["--conversations", folder / "chats.jsonl", "--out", folder / "trained.safetensors", "--data", folder]
    done = run("train", "--model", tiny_llama, "--device", "cpu", "--steps", 1, *files)
    assert done.returncode == 0, done.stderr
    return {"hooks.adapter": str(folder / "trained.safetensors")}


def fine_tuned(part: str, share: float) -> tiny.Tiny:
    """As after merging a LoRA, the norms are the same."""
    source, generator = tiny.llama(), torch.Generator().manual_seed(1)
    for name, weight in source.model.named_parameters():
        if part in name:
            weight += share * weight.std() * torch.randn(weight.shape, generator=generator)
    return source


@pytest.mark.parametrize("kind", [Kind.F16, Kind.Q8_0, Kind.Q4_0, Kind.Q5_1], ids=lambda kind: kind.name)
def test_it_loads_on_a_gguf_file_of_its_model(serve, adapter, tmp_path, kind):
    server = serve(gguf_files.write(tiny.llama(), tmp_path / "base.gguf", kind), adapter)
    assert server.get("/health")["hooks"]["adapter"] == "trained.safetensors"


def test_it_loads_on_its_model_quantised_at_the_start(serve, tiny_llama, adapter):
    health = serve(tiny_llama, adapter | {"model.quantize": "Q4_0"}).get("/health")
    assert "Q4_0" in health["quant_kind"] and health["hooks"]["adapter"] == "trained.safetensors"


@pytest.mark.parametrize(
    ("part", "share", "settings", "place"),
    [
        ("v_proj", 0.01, {}, "the attention of layer 0"),
        ("layers.4.mlp", 0.01, {}, "the feed-forward block of layer 4"),
        ("v_proj", 0.05, {"model.quantize": "Q8_0"}, "the attention of layer 0"),
    ],
    ids=["attention", "one-block", "quantised"],
)
def test_it_is_refused_on_a_fine_tune(serve, adapter, tmp_path, part, share, settings, place):
    with pytest.raises(AssertionError, match=f"another base model, tiny-llama.*{place}, as a fine-tune"):
        serve(fine_tuned(part, share).save(tmp_path), adapter | settings)
