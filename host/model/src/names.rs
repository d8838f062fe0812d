//! What each format calls a decoder's tensors.

/// Tensor names. Those after `layer` are prefixed with it and the layer's number. A projection's
/// name gets the suffixes `.weight` and `.bias`.
pub(crate) struct TensorNames {
    pub(crate) embedding: &'static str,
    pub(crate) output_norm: &'static str,
    pub(crate) head: &'static str,
    /// The table, projection and norm of per-layer embeddings.
    pub(crate) layer_embeddings: [&'static str; 3],
    pub(crate) layer: &'static str,
    pub(crate) attention_norm: &'static str,
    pub(crate) query_key_value: [&'static str; 3],
    /// All query rows, then the key rows, then the value rows.
    pub(crate) fused_query_key_value: &'static str,
    /// For queries and for keys.
    pub(crate) head_norms: [&'static str; 2],
    pub(crate) output: &'static str,
    pub(crate) sinks: &'static str,
    pub(crate) dense_norm: &'static str,
    /// After attention and after the feed-forward block.
    pub(crate) post_norms: [&'static str; 2],
    /// Replaces `dense_norm` in a model that has `post_norms`.
    pub(crate) norm_between: &'static str,
    pub(crate) gate: &'static str,
    pub(crate) up: &'static str,
    /// All gate rows, then the up rows.
    pub(crate) fused_gate_up: &'static str,
    pub(crate) down: &'static str,
    /// This and the next two are for experts with biases.
    pub(crate) routed_norm: &'static str,
    pub(crate) router: &'static str,
    pub(crate) experts: Experts,
    pub(crate) unbiased_router: &'static str,
    pub(crate) unbiased_experts: Experts,
    /// Whole names that may replace `unbiased_experts`: each expert's gate rows and then its up
    /// rows, `[experts, 2 * inner, hidden]`; and `[experts, hidden, inner]`.
    pub(crate) fused_experts: [&'static str; 2],
    /// Gate, up and down projections, and the one that gives its share.
    pub(crate) shared_expert: [&'static str; 4],
    pub(crate) dense_branch: DenseBranchNames,
    /// The gate, the projection and the norm through which a layer takes in its embedding.
    pub(crate) embedding_block: [&'static str; 3],
    pub(crate) scalar: &'static str,
    pub(crate) delta: DeltaNames,
}

/// The tensors of a layer that has a dense block beside its experts. The block and its first norm
/// are named as in a layer without experts.
pub(crate) struct DenseBranchNames {
    pub(crate) router: &'static str,
    pub(crate) router_norm: &'static str,
    pub(crate) expert_norm: &'static str,
    pub(crate) experts: Experts,
    /// As [`TensorNames::fused_experts`].
    pub(crate) fused_experts: [&'static str; 2],
    pub(crate) expert_scales: &'static str,
    /// After the dense block and after the experts.
    pub(crate) post_norms: [&'static str; 2],
}

/// The tensors of a gated delta layer.
pub(crate) struct DeltaNames {
    /// In the order of [`crate::Delta::inputs`].
    pub(crate) inputs: [&'static str; 4],
    /// Pairs of `inputs` that may be stored as one projection.
    pub(crate) joined_inputs: Option<[&'static str; 2]>,
    pub(crate) convolution: &'static str,
    /// The axes between the convolution's channels and its taps.
    pub(crate) convolution_axes: &'static [usize],
    pub(crate) rates: &'static str,
    /// Turns a stored number into a rate.
    pub(crate) rate: fn(f32) -> f32,
    pub(crate) forget_bias: &'static str,
    pub(crate) norm: &'static str,
    pub(crate) output: &'static str,
}

/// The tensors that hold a layer's experts.
#[derive(Clone, Copy)]
pub(crate) enum Experts {
    /// Each is a projection of shape `[experts, outputs, inputs]`.
    Separate { gate: &'static str, up: &'static str, down: &'static str },
    /// Gate and up rows alternate. Each name takes `_bias`, and either `_blocks` and `_scales` for
    /// MXFP4, or nothing for floats, which are transposed: `[experts, inputs, outputs]`.
    Interleaved { gate_up: &'static str, down: &'static str },
    /// Each expert has its own gate, up and down projections, after `stem` and its number.
    Numbered { stem: &'static str, parts: [&'static str; 3] },
}

const GGUF_EXPERTS: Experts =
    Experts::Separate { gate: "ffn_gate_exps", up: "ffn_up_exps", down: "ffn_down_exps" };
const GGUF_FUSED_EXPERTS: [&str; 2] = ["ffn_gate_up_exps.weight", "ffn_down_exps.weight"];

pub(crate) const GGUF: TensorNames = TensorNames {
    embedding: "token_embd.weight",
    output_norm: "output_norm.weight",
    head: "output.weight",
    layer_embeddings: [
        "per_layer_token_embd.weight",
        "per_layer_model_proj.weight",
        "per_layer_proj_norm.weight",
    ],
    layer: "blk",
    attention_norm: "attn_norm.weight",
    query_key_value: ["attn_q", "attn_k", "attn_v"],
    fused_query_key_value: "attn_qkv",
    head_norms: ["attn_q_norm.weight", "attn_k_norm.weight"],
    output: "attn_output",
    sinks: "attn_sinks.weight",
    dense_norm: "ffn_norm.weight",
    post_norms: ["post_attention_norm.weight", "post_ffw_norm.weight"],
    norm_between: "ffn_norm.weight",
    gate: "ffn_gate",
    up: "ffn_up",
    fused_gate_up: "ffn_up",
    down: "ffn_down",
    routed_norm: "post_attention_norm.weight",
    router: "ffn_gate_inp",
    experts: GGUF_EXPERTS,
    unbiased_router: "ffn_gate_inp",
    unbiased_experts: GGUF_EXPERTS,
    fused_experts: GGUF_FUSED_EXPERTS,
    shared_expert: ["ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp", "ffn_gate_inp_shexp"],
    dense_branch: DenseBranchNames {
        router: "ffn_gate_inp",
        router_norm: "ffn_gate_inp.scale",
        expert_norm: "pre_ffw_norm_2.weight",
        experts: GGUF_EXPERTS,
        fused_experts: GGUF_FUSED_EXPERTS,
        expert_scales: "ffn_down_exps.scale",
        post_norms: ["post_ffw_norm_1.weight", "post_ffw_norm_2.weight"],
    },
    embedding_block: ["inp_gate", "proj", "post_norm.weight"],
    scalar: "layer_output_scale.weight",
    delta: DeltaNames {
        inputs: ["attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"],
        joined_inputs: Some(["attn_qkv_gate", "ssm_beta_alpha"]),
        convolution: "ssm_conv1d.weight",
        convolution_axes: &[],
        rates: "ssm_a",
        rate: |negated| -negated,
        forget_bias: "ssm_dt.bias",
        norm: "ssm_norm.weight",
        output: "ssm_out",
    },
};

pub(crate) const HF: TensorNames = TensorNames {
    embedding: "model.embed_tokens.weight",
    output_norm: "model.norm.weight",
    head: "lm_head.weight",
    layer_embeddings: [
        "model.embed_tokens_per_layer.weight",
        "model.per_layer_model_projection.weight",
        "model.per_layer_projection_norm.weight",
    ],
    layer: "model.layers",
    attention_norm: "input_layernorm.weight",
    query_key_value: ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    fused_query_key_value: "self_attn.qkv_proj",
    head_norms: ["self_attn.q_norm.weight", "self_attn.k_norm.weight"],
    output: "self_attn.o_proj",
    sinks: "self_attn.sinks",
    dense_norm: "post_attention_layernorm.weight",
    post_norms: ["post_attention_layernorm.weight", "post_feedforward_layernorm.weight"],
    norm_between: "pre_feedforward_layernorm.weight",
    gate: "mlp.gate_proj",
    up: "mlp.up_proj",
    fused_gate_up: "mlp.gate_up_proj",
    down: "mlp.down_proj",
    routed_norm: "post_attention_layernorm.weight",
    router: "mlp.router",
    experts: Experts::Interleaved {
        gate_up: "mlp.experts.gate_up_proj",
        down: "mlp.experts.down_proj",
    },
    unbiased_router: "mlp.gate",
    unbiased_experts: Experts::Numbered {
        stem: "mlp.experts",
        parts: ["gate_proj", "up_proj", "down_proj"],
    },
    fused_experts: ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
    shared_expert: [
        "mlp.shared_expert.gate_proj",
        "mlp.shared_expert.up_proj",
        "mlp.shared_expert.down_proj",
        "mlp.shared_expert_gate",
    ],
    dense_branch: DenseBranchNames {
        router: "router.proj",
        router_norm: "router.scale",
        expert_norm: "pre_feedforward_layernorm_2.weight",
        experts: Experts::Numbered {
            stem: "experts",
            parts: ["gate_proj", "up_proj", "down_proj"],
        },
        fused_experts: ["experts.gate_up_proj", "experts.down_proj"],
        expert_scales: "router.per_expert_scale",
        post_norms: ["post_feedforward_layernorm_1.weight", "post_feedforward_layernorm_2.weight"],
    },
    embedding_block: [
        "per_layer_input_gate",
        "per_layer_projection",
        "post_per_layer_input_norm.weight",
    ],
    scalar: "layer_scalar",
    delta: DeltaNames {
        inputs: [
            "linear_attn.in_proj_qkv",
            "linear_attn.in_proj_z",
            "linear_attn.in_proj_b",
            "linear_attn.in_proj_a",
        ],
        joined_inputs: None,
        convolution: "linear_attn.conv1d.weight",
        convolution_axes: &[1],
        rates: "linear_attn.A_log",
        rate: f32::exp,
        forget_bias: "linear_attn.dt_bias",
        norm: "linear_attn.norm.weight",
        output: "linear_attn.out_proj",
    },
};
