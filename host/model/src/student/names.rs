//! The configuration keys and tensor names that a student adds to its teacher's.
//!
//! Tensor names follow `model.layers.N.`, and a projection's takes `.weight`. KDA's query, key and
//! value projections, and every layer's output and sinks, keep the names that attention has.

/// A student's `model_type`. Its teacher's is in `teacher_model_type`.
pub(crate) const MODEL_TYPE: &str = "ws_student";
pub(crate) const VERSION_KEY: &str = "student_format_version";
/// The version that is written, and the newest that is read.
pub(crate) const VERSION: usize = 1;
/// A list with [`TPA`] or [`KDA`] for each layer.
pub(crate) const MECHANISMS_KEY: &str = "layer_mechanisms";
pub(crate) const TPA: &str = "tpa";
pub(crate) const KDA: &str = "kda";
pub(crate) const RANK_KEYS: [&str; 3] = ["tpa_q_rank", "tpa_k_rank", "tpa_v_rank"];
pub(crate) const TAPS_KEY: &str = "linear_conv_kernel_dim";

/// The factors over heads and over dimensions, for queries, keys and values.
pub(crate) const FACTORS: [[&str; 2]; 3] = [
    ["self_attn.W_A_q", "self_attn.W_B_q"],
    ["self_attn.W_A_k", "self_attn.W_B_k"],
    ["self_attn.W_A_v", "self_attn.W_B_v"],
];

pub(crate) const CONVOLUTION: &str = "self_attn.conv1d.weight";
pub(crate) const FORGET_IN: &str = "self_attn.forget_gate.f_a_proj";
pub(crate) const FORGET_OUT: &str = "self_attn.forget_gate.f_b_proj";
pub(crate) const FORGET_BIAS: &str = "self_attn.forget_gate.dt_bias";
pub(crate) const LOG_RATES: &str = "self_attn.forget_gate.A_log";
pub(crate) const STRENGTH: &str = "self_attn.b_proj";
pub(crate) const GATE_IN: &str = "self_attn.g_a_proj";
pub(crate) const GATE_OUT: &str = "self_attn.g_b_proj";
pub(crate) const NORM: &str = "self_attn.o_norm.weight";
