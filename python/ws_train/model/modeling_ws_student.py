"""The hybrid student as a transformers model, for `AutoModelForCausalLM` with `trust_remote_code=True`."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from .cache import HybridCache
from .decoder import Decoder
from .spec import STUDENT_TYPE, read_spec

# transformers is renaming the argument and the output that carry a cache.
CACHE_KEY = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"


class WsStudentConfig(PreTrainedConfig):
    """The teacher's configuration, with the keys that a student adds."""

    model_type = STUDENT_TYPE
    has_no_defaults_at_init = True

    def __init__(self, **fields: Any) -> None:
        # The model reads MXFP4 itself. transformers' quantiser, which this key would start, knows only gpt-oss.
        fields.setdefault("packed_experts", fields.pop("quantization_config", None) is not None)
        # The base class reads this while it checks the RoPE settings, before it has stored any field.
        self.max_position_embeddings = fields.get("max_position_embeddings")
        super().__init__(**fields)


class WsStudentForCausalLM(PreTrainedModel, GenerationMixin):
    """TPA and KDA layers between a teacher's embeddings, experts and head."""

    config_class = WsStudentConfig
    base_model_prefix = "model"
    _no_split_modules = ["Layer"]
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}
    # Rules out assisted generation, which would take tokens back from the cache.
    _is_stateful = True

    def __init__(self, config: WsStudentConfig) -> None:
        super().__init__(config)
        self.model: Decoder = Decoder(read_spec(config.to_dict(), config.packed_experts))
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()  # type: ignore[no-untyped-call]

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        """`forward` makes a `HybridCache` instead."""
        return False

    def get_input_embeddings(self) -> nn.Embedding:
        return self.model.embed_tokens

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: HybridCache | None = None,
        past_key_values: HybridCache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        logits_to_keep: int = 0,
        **_: Any,
    ) -> CausalLMOutputWithPast:
        """`attention_mask` is `[batch, all tokens so far]`, with zeros before or after a text but not within it."""
        cache = cache or past_key_values
        if cache is None and (not self.training if use_cache is None else use_cache):
            cache = HybridCache(len(self.model.layers))
        real = None if attention_mask is None or attention_mask.all() else attention_mask.bool()
        done = self.model(input_ids, cache, real, traced=bool(output_hidden_states))
        logits = self.lm_head(done.output[:, -logits_to_keep:])
        fields: dict[str, Any] = {"logits": logits, CACHE_KEY: cache}
        if labels is not None:
            fields["loss"] = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
        if output_hidden_states:
            fields["hidden_states"] = (self.model.embed(input_ids), *done.hidden[:-1], done.output)
        return CausalLMOutputWithPast(**fields)
