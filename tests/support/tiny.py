"""Small random checkpoints, built by transformers, which is then the reference for their logprobs."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as Kind
from gguf import quants
from safetensors.torch import save_file

from . import vocabulary as vocabularies
from .vocabulary import Vocabulary

YARN = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
YARN |= {"original_max_position_embeddings": 4096, "rope_theta": 150_000}
# Stored as [expert, input, output], where every other matrix is [output, input].
EXPERTS = ("experts.gate_up_proj", "experts.down_proj")


@dataclass
class Tiny:
    model: transformers.PreTrainedModel
    vocabulary: Vocabulary

    def save(self, folder: Path, *, pack_experts: bool = False, rope_key: str = "rope_scaling", shards: int = 1):
        """Writes a Hugging Face folder in BF16, which holds these weights exactly."""
        folder.mkdir(parents=True, exist_ok=True)
        config = json.loads(self.model.config.to_json_string(use_diff=False))
        config["architectures"] = [type(self.model).__name__]
        if rope_key == "rope_scaling":
            rope = config.pop("rope_parameters")
            config["rope_theta"] = rope.pop("rope_theta")
            config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
        if pack_experts:
            config["quantization_config"] = {"quant_method": "mxfp4"}
        (folder / "config.json").write_text(json.dumps(config))
        self.vocabulary.save(folder)

        tensors = {}
        for name, weight in self.model.named_parameters():
            if pack_experts and name.endswith(EXPERTS):
                tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = _hf_mxfp4(weight.mT.numpy())
            else:
                tensors[name] = weight.to(torch.bfloat16).contiguous()
        files = [f"model-{shard:05}-of-{shards - 1:05}.safetensors" for shard in range(shards)]
        files = files if shards > 1 else ["model.safetensors"]
        weight_map = {name: files[index % shards] for index, name in enumerate(tensors)}
        for file in files:
            held = {name: tensor for name, tensor in tensors.items() if weight_map[name] == file}
            save_file(held, folder / file, {"format": "pt"})
        if shards > 1:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
        return folder


def _hf_mxfp4(weights: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """GGUF pairs codes j and j + 16 in a byte; Hugging Face pairs 2j and 2j + 1, and keeps the scales apart."""
    blocks = quants.quantize(weights, Kind.MXFP4).reshape(*weights.shape[:-1], -1, 17)
    codes = np.concatenate([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], axis=-1)
    return torch.from_numpy(codes[..., 0::2] | codes[..., 1::2] << 4), torch.from_numpy(blocks[..., 0].copy())


def round_to_mxfp4(weights: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(quants.dequantize(quants.quantize(weights.numpy(), Kind.MXFP4), Kind.MXFP4))


def _draw(name: str, shape: torch.Size, generator: torch.Generator, mxfp4: bool) -> torch.Tensor:
    """Nothing is zero or one, so that an ignored bias, gain or sink shows; experts reach their clamps."""
    noise = torch.randn(shape, generator=generator)
    if name.endswith(EXPERTS) and mxfp4:
        gain = 3.0 if "gate_up" in name else 0.15
        return round_to_mxfp4(noise.mT * gain / shape[1] ** 0.5).mT
    if name.endswith("sinks"):
        return 2 + noise
    if "norm" in name:
        return 1 + 0.2 * noise
    if name.endswith("bias"):
        return 0.2 * noise
    return noise * (0.3 if "embed_tokens" in name else 1.3 / shape[-1] ** 0.5)


def build(config_class, vocabulary: Vocabulary, **fields) -> Tiny:
    ids = {"bos_token_id": vocabulary.id(vocabulary.bos), "eos_token_id": vocabulary.id(vocabulary.eos)}
    config = config_class(vocab_size=vocabulary.rows, pad_token_id=None, **ids, **fields)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32)
    model.eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(7)
    for name, weight in model.named_parameters():
        weight.copy_(_draw(name, weight.shape, generator, config.model_type == "gpt_oss").to(torch.bfloat16))
    return Tiny(model, vocabulary)


def shape(layers: int, hidden: int, intermediate: int, heads: int, kv_heads: int) -> dict:
    widths = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": intermediate}
    return widths | {"num_attention_heads": heads, "num_key_value_heads": kv_heads}


def gpt_oss(*, full_vocabulary: bool = False, yarn: dict = YARN) -> Tiny:
    """The real window, YaRN settings and head size, with experts that MXFP4 holds exactly."""
    sizes = shape(2, 32, 64, 2, 1) if full_vocabulary else shape(4, 96, 160, 4, 2)
    vocabulary = vocabularies.harmony(full_vocabulary)
    return build(transformers.GptOssConfig, vocabulary, **sizes, num_local_experts=8, rope_parameters=dict(yarn))


def llama(*, heads: int = 2, kv_heads: int = 1) -> Tiny:
    """ChatML with no tools in its template, and a head tied to the embedding."""
    fields = {"tie_word_embeddings": True, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5}
    return build(transformers.LlamaConfig, vocabularies.chatml(), **shape(6, 64, 96, heads, kv_heads), **fields)


def around(vocabulary: Vocabulary) -> Tiny:
    """The least Llama that can carry a large vocabulary."""
    return build(transformers.LlamaConfig, vocabulary, **shape(2, 32, 32, 1, 1), tie_word_embeddings=True)


def qwen2() -> Tiny:
    """Biases on queries, keys and values, and a template that knows tools."""
    fields = {"max_position_embeddings": 8192, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    return build(transformers.Qwen2Config, vocabularies.chatml("chatml-tools"), **shape(2, 192, 96, 3, 1), **fields)


def phi3() -> Tiny:
    """Fused projections, heads of size 96, and SentencePiece."""
    return build(transformers.Phi3Config, vocabularies.phi3(), **shape(2, 192, 128, 2, 2))
