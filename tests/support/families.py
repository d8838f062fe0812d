"""Tiny random checkpoints of the families whose folders transformers writes, and whose GGUF llama.cpp does."""

import json
from functools import cache
from pathlib import Path

import torch
import transformers

from . import vocabulary as vocabularies
from .tiny import Tiny, build, shape
from .vocabulary import SentencePiece

CONTEXT = {"max_position_embeddings": 2048}
WINDOW = 48
# The context before RoPE's stretching.
ORIGINAL = 128
VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
VISION |= {"image_size": 28, "patch_size": 14}


@cache
def source(name: str) -> Tiny:
    """The checkpoint that a function here makes, built once."""
    return globals()[name]()


def save(source: Tiny, folder: Path) -> Path:
    source.model.save_pretrained(folder)
    source.vocabulary.save(folder)
    # llama.cpp's converter picks Phi's kind of vocabulary by the class, and wants SentencePiece's own file.
    path = folder / "tokenizer_config.json"
    config = json.loads(path.read_text())
    if isinstance(source.vocabulary, SentencePiece):
        (folder / "tokenizer.model").write_bytes(source.vocabulary.trained.serialized_model_proto())
        added = {source.vocabulary.id(name): {"content": name, "special": True} for name in source.vocabulary.specials}
        config["added_tokens_decoder"] = added
    elif source.model.config.model_type == "phi3":
        config["tokenizer_class"] = "GPT2Tokenizer"
    path.write_text(json.dumps(config))
    return folder


def qwen3(**fields) -> Tiny:
    """Heads that are wider together than the residual."""
    fields = CONTEXT | {"head_dim": 64, "tie_word_embeddings": True} | fields
    return build(transformers.Qwen3Config, vocabularies.chatml(), **shape(2, 64, 96, 4, 2), **fields)


def qwen3_windowed() -> Tiny:
    return qwen3(use_sliding_window=True, sliding_window=WINDOW, max_window_layers=1)


def qwen3_moe() -> Tiny:
    fields = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": True}
    return build(transformers.Qwen3MoeConfig, vocabularies.chatml(), **shape(2, 64, 96, 2, 1), **fields, **CONTEXT)


def qwen35(config_class=transformers.Qwen3_5TextConfig, **fields) -> Tiny:
    """Three value heads to a key head, and a delta layer last, whose output is not as wide as attention's."""
    fields |= CONTEXT | {"head_dim": 32, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
    fields |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "mtp_num_hidden_layers": 1}
    source = build(config_class, vocabularies.chatml(pre="qwen35"), **shape(5, 64, 96, 4, 2), **fields)
    for name, weight in source.model.named_parameters():
        if "norm" in name and "linear_attn" not in name:
            weight -= 1  # Qwen3.5 adds it back.
        elif name.endswith("A_log"):
            weight.copy_(torch.linspace(-5, 0, len(weight)))  # Some heads remember across chunks.
    # Real checkpoints hold a predictor of further tokens, which is to be skipped.
    source.model.mtp = torch.nn.ModuleDict({"fc": torch.nn.Linear(128, 64, bias=False)})
    return source


def qwen35_moe() -> Tiny:
    experts = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    return qwen35(transformers.Qwen3_5MoeTextConfig, **experts, shared_expert_intermediate_size=64)


def _tekken():
    return vocabularies.chatml(pre="tekken")


def mistral(window: int | None = WINDOW) -> Tiny:
    return build(transformers.MistralConfig, _tekken(), **shape(2, 64, 96, 2, 1), sliding_window=window, **CONTEXT)


def mistral_unwindowed() -> Tiny:
    return mistral(None)


def ministral() -> Tiny:
    """Only the first layer has full attention."""
    fields = {"sliding_window": WINDOW, "layer_types": ["full_attention", "sliding_attention"], "head_dim": 32}
    return build(transformers.MinistralConfig, _tekken(), **shape(2, 64, 96, 2, 1), **fields, **CONTEXT)


def ministral3() -> Tiny:
    """YaRN without its scale, and queries that grow."""
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": ORIGINAL}
    rope |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
    fields = CONTEXT | {"head_dim": 32, "rope_parameters": rope}
    return build(transformers.Ministral3Config, _tekken(), **shape(2, 64, 96, 2, 1), **fields)


def _longrope(pairs: int, **rope) -> dict:
    short, long = ([1 + step * pair for pair in range(pairs)] for step in (0.05, 0.9))
    rope |= {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": short, "long_factor": long}
    return CONTEXT | {"rope_parameters": rope, "original_max_position_embeddings": ORIGINAL, "sliding_window": 262_144}


def phi3_windowed() -> Tiny:
    return build(transformers.Phi3Config, vocabularies.phi3(), **shape(2, 64, 96, 2, 2), sliding_window=WINDOW)


def phi35() -> Tiny:
    return build(transformers.Phi3Config, vocabularies.phi3(), **shape(2, 64, 96, 2, 2), **_longrope(16))


def phi4_mini() -> Tiny:
    """Longrope over three quarters of each head."""
    fields = _longrope(12, partial_rotary_factor=0.75) | {"tie_word_embeddings": True}
    return build(transformers.Phi3Config, vocabularies.chatml(pre="gpt-4o"), **shape(2, 128, 96, 4, 2), **fields)


def gemma3(score_width: int = 256, vocabulary=vocabularies.phi3) -> Tiny:
    """The real head size, and five window layers before a full one whose RoPE is scaled."""
    full = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
    rope = {"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
    fields = {"head_dim": 256, "query_pre_attn_scalar": score_width, "sliding_window": WINDOW, "rope_parameters": rope}
    source = build(transformers.Gemma3TextConfig, vocabulary(), **shape(6, 64, 96, 2, 1), **fields, **CONTEXT)
    for name, weight in source.model.named_parameters():
        if "norm" in name:
            weight -= 1  # Gemma adds it back.
    # Gemma scales the embedding up, and through the tied head each token would only predict itself.
    source.model.get_input_embeddings().weight.mul_(0.5)
    return source


def gemma3_unspaced() -> Tiny:
    """Like the real tokenizer, and unlike the one that its converter needs here, this adds no space to a text."""
    return gemma3(vocabulary=vocabularies.chatml)


def _gemma4(layers: int, config_class=transformers.Gemma4TextConfig, **fields) -> Tiny:
    """A cap on logits that is low enough to matter."""
    fields = CONTEXT | {"head_dim": 32, "global_head_dim": 64, "sliding_window": WINDOW} | fields
    sizes = shape(layers, 64, 96, 4, 2)
    source = build(config_class, vocabularies.gemma4(), **sizes, **fields, final_logit_softcapping=5.0)
    for name, weight in source.model.state_dict().items():
        if name.endswith("q_norm.weight"):
            weight /= len(weight) ** 0.5  # Gemma 4 leaves the scale of scores to these gains.
        elif name.endswith(("router.scale", "per_expert_scale")):
            weight.mul_(0.3 * len(weight) ** 0.5).add_(1)
            weight *= 8 if name.endswith("router.scale") else 1  # The router divides by the root of its width.
        elif name.endswith("layer_scalar"):
            weight.fill_(0.6 + 0.1 * int(name.split(".")[2]))
    source.model.get_input_embeddings().weight.mul_(0.5)
    source.model.config.pad_token_id = 0  # A multimodal model puts it in place of an image's tokens.
    return source


def gemma4(**fields) -> Tiny:
    """As the 31B model: the real head sizes, and full layers with fewer KV heads and no value projection."""
    fields |= {"head_dim": 256, "global_head_dim": 512, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    return _gemma4(6, hidden_size_per_layer_input=0, **fields)


def gemma4_moe() -> Tiny:
    """As 26B-A4B."""
    return gemma4(enable_moe_block=True, num_experts=6, top_k_experts=2, moe_intermediate_size=32)


def gemma4_edge() -> Tiny:
    """As E2B: per-layer embeddings, and later layers that share KV and have twice the width."""
    fields = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": vocabularies.gemma4().rows}
    fields |= {"layer_types": ["sliding_attention", "full_attention"] * 4, "num_kv_shared_layers": 4}
    return _gemma4(8, use_double_wide_mlp=True, **fields)


def _with_vision(source: Tiny, config) -> Tiny:
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    model.model.language_model.load_state_dict(source.model.model.state_dict())
    model.lm_head.load_state_dict(source.model.lm_head.state_dict())
    return Tiny(model.eval().requires_grad_(False), source.vocabulary)


def ministral3_multimodal() -> Tiny:
    source, vision = ministral3(), transformers.PixtralVisionConfig(**VISION)
    parts = {"text_config": source.model.config, "vision_config": vision}
    return _with_vision(source, transformers.Mistral3Config(**parts, tie_word_embeddings=False))


def gemma3_multimodal() -> Tiny:
    """As in the 27B model, scores are not scaled by the head size."""
    source = gemma3(score_width=168)
    parts = {"text_config": source.model.config, "vision_config": VISION}
    return _with_vision(source, transformers.Gemma3Config(**parts, mm_tokens_per_image=4))


def qwen35_multimodal() -> Tiny:
    source = qwen35()
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
    return _with_vision(source, transformers.Qwen3_5Config(text_config=source.model.config, vision_config=vision))


def gemma4_multimodal() -> Tiny:
    source = gemma4_edge()
    tower = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 1}
    vision = tower | {"intermediate_size": 16, "num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 4}
    audio = tower | {"output_proj_dims": 16, "subsampling_conv_channels": [4, 4]}
    config = transformers.Gemma4Config(text_config=source.model.config, vision_config=vision, audio_config=audio)
    return _with_vision(source, config)


def gemma4_unified() -> Tiny:
    """Multimodal too. Its images see both ways, which leaves text alone."""
    source = _gemma4(6, transformers.Gemma4UnifiedTextConfig, attention_k_eq_v=True, num_global_key_value_heads=1)
    vision = {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16}
    parts = {"text_config": source.model.config, "vision_config": vision, "audio_config": {}}
    return _with_vision(source, transformers.Gemma4UnifiedConfig(**parts))
