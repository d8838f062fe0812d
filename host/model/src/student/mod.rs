//! The hybrid student: a teacher's embeddings and experts, with TPA and KDA layers in place of
//! attention. `docs/student.md` gives the formulas.
//!
//! A layer whose cache is [`CacheKind::State`] is KDA, and any other is TPA. Below, `H` is the
//! heads, `D` the head size and `W` is `H * D`.

pub mod delta;
mod init;
mod load;
pub(crate) mod names;

pub use self::init::init;
pub(crate) use self::load::{describe, read_mixer};
pub(crate) use self::names::MODEL_TYPE;
use crate::{CacheKind, Linear, ModelSpec};

/// Added to a query's or key's sum of squares before KDA scales it to unit length.
pub const UNIT_EPS: f32 = 1e-6;

/// The sizes that only a student has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StudentSpec {
    /// TPA's ranks for queries, keys and values.
    pub ranks: [usize; 3],
    /// Tokens that KDA's convolution spans, the newest included.
    pub taps: usize,
}

impl Default for StudentSpec {
    fn default() -> Self {
        Self { ranks: [32, 4, 4], taps: 4 }
    }
}

/// The window of a student whose teacher has none.
pub const WINDOW: usize = 128;

impl StudentSpec {
    /// The student of a teacher: TPA with a window, then three KDA layers, and so on.
    pub fn of(self, teacher: &ModelSpec) -> ModelSpec {
        let cache = |layer| if layer % 4 == 0 { CacheKind::Window } else { CacheKind::State };
        ModelSpec {
            layers: (0..teacher.layers.len()).map(cache).collect(),
            window: if teacher.window == 0 { WINDOW } else { teacher.window.min(WINDOW) },
            rope: crate::Rope { pairing: crate::Pairing::Halves, ..teacher.rope.clone() },
            student: Some(self),
            ..teacher.clone()
        }
    }

    /// Numbers that a TPA layer keeps for each token: the factors of its keys and values.
    pub fn factor_values(&self, spec: &ModelSpec) -> usize {
        (self.ranks[1] + self.ranks[2]) * (spec.heads + spec.head_dim)
    }

    /// Numbers that a KDA layer keeps for a sequence: for each head, `[D, D]` of state and the
    /// convolution's last inputs, `[3, taps - 1, D]`.
    pub fn state_values(&self, spec: &ModelSpec) -> usize {
        spec.heads * spec.head_dim * (spec.head_dim + 3 * (self.taps - 1))
    }
}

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
