//! The hybrid student: a teacher's embeddings and experts, with TPA and KDA layers in place of
//! attention. `docs/training.md` gives the formulas.
//!
//! A layer whose cache is [`ws_core::CacheKind::State`] is KDA, and any other is TPA. Below, `H` is
//! the number of heads, `D` the head size and `W` is `H * D`.

mod code;
pub mod delta;
mod init;
mod load;
pub(crate) mod names;

pub use self::code::MODEL_CODE;
pub use self::init::init;
pub(crate) use self::load::{describe, read_mixer};
pub(crate) use self::names::MODEL_TYPE;
use crate::Linear;

/// Added to a query's or key's sum of squares before KDA scales it to unit length.
pub const UNIT_EPS: f32 = 1e-6;

/// Two projections whose product, divided by the rank, gives every head's query, key or value.
#[derive(Clone, Debug)]
pub struct Factors {
    /// `[H * rank, hidden]`, the ranks of one head together.
    pub heads: Linear,
    /// `[rank * D, hidden]`. For queries and keys, RoPE turns each `D` of its output.
    pub dims: Linear,
}

/// Tensor product attention.
#[derive(Clone, Debug)]
pub struct Tpa {
    /// For queries, keys and values.
    pub factors: [Factors; 3],
}

/// Kimi delta attention. The names in brackets are those of transformers' `kimi_linear`.
#[derive(Clone, Debug)]
pub struct Kda {
    /// `[W, hidden]` each (`q_proj`, `k_proj`, `v_proj`).
    pub query_key_value: [Linear; 3],
    /// `[3 W, taps]`, the newest token's tap last (`conv1d`).
    pub convolution: Vec<f32>,
    /// `[D, hidden]` (`f_a_proj`).
    pub forget_in: Linear,
    /// `[W, D]` (`f_b_proj`).
    pub forget_out: Linear,
    /// `[W]` (`dt_bias`).
    pub forget_bias: Vec<f32>,
    /// `[H]` (`A_log`).
    pub log_rates: Vec<f32>,
    /// `[H, hidden]` (`b_proj`).
    pub strength: Linear,
    /// `[D, hidden]` (`g_a_proj`).
    pub gate_in: Linear,
    /// `[W, D]` (`g_b_proj`).
    pub gate_out: Linear,
    /// `[D]` (`o_norm`).
    pub norm: Vec<f32>,
}

impl Tpa {
    /// The projections of the layer's input: the two factors of queries, of keys, then of values.
    pub fn inputs(&self) -> [&Linear; 6] {
        let [query, key, value] = &self.factors;
        [&query.heads, &query.dims, &key.heads, &key.dims, &value.heads, &value.dims]
    }
}

impl Kda {
    /// The projections of the layer's input: query, key, value, forget, gate and strength.
    pub fn inputs(&self) -> [&Linear; 6] {
        let [query, key, value] = &self.query_key_value;
        [query, key, value, &self.forget_in, &self.gate_in, &self.strength]
    }
}
