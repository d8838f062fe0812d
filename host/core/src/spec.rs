//! One description for every supported decoder. Backends branch on these fields, never on a
//! model's name.

use std::f64::consts::TAU;

use crate::Family;

/// What a layer keeps of the past. Each kind has a page pool of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheKind {
    /// Every earlier token.
    Full,
    /// The last [`ModelSpec::window`] tokens.
    Window,
    /// A recurrent state of one size, whatever came before.
    State,
}

impl CacheKind {
    /// Every kind, in the order of their numbers.
    pub const ALL: [Self; 3] = [Self::Full, Self::Window, Self::State];
}

/// How a feed-forward block joins its gate and up projections.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `silu(gate) * up`.
    SwiGlu,
    /// `gelu(gate) * up`, with GELU's tanh approximation.
    GeGlu,
    /// `g * sigmoid(alpha * g) * (u + 1)`, with `g = min(gate, limit)` and `u` = `up` clamped to
    /// `-limit..=limit`.
    ClampedSwiGlu {
        /// The sigmoid's slope.
        alpha: f32,
        /// The clamp.
        limit: f32,
    },
}

/// Which two dimensions of a head rotate together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// `i` with `i + pairs`.
    Halves,
    /// `2i` with `2i + 1`, as llama.cpp stores Llama.
    Adjacent,
}

/// Rotary position embedding, reduced to what a backend needs.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Radians per position for each pair. The angle is their F32 product. With fewer than
    /// `head_dim / 2`, the end of each head is neither rotated nor scaled. A frequency may be 0.
    pub frequencies: Vec<f32>,
    /// Multiplies cos and sin, for queries and keys alike.
    pub scale: f32,
    /// The order of the query and key rows in this checkpoint.
    pub pairing: Pairing,
    /// Under longrope, the original context, and the frequencies for a context no longer than that.
    pub short: Option<(usize, Vec<f32>)>,
}

/// Multiplies a query by `1 + beta * ln(1 + floor(position / period))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QueryGrowth {
    /// How fast queries grow.
    pub beta: f32,
    /// The positions between two steps. Above 0.
    pub period: usize,
}

impl QueryGrowth {
    /// The factor at a position.
    pub fn at(self, position: usize) -> f32 {
        1.0 + self.beta * ((position / self.period) as f32).ln_1p()
    }
}

/// YaRN's settings, under transformers' meanings.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Yarn {
    /// How far the context was stretched.
    pub factor: f64,
    /// The context before stretching.
    pub original_context: f64,
    /// Pairs that rotate more often than this within the original context are left alone.
    pub beta_fast: f64,
    /// Pairs that rotate less often than this are slowed by the whole factor.
    pub beta_slow: f64,
    /// Whether the ramp's bounds are rounded outward. gpt-oss does not round them.
    pub truncate: bool,
}

impl Rope {
    /// Unscaled RoPE.
    pub fn plain(head_dim: usize, theta: f64, pairing: Pairing) -> Self {
        let frequencies = (0..head_dim / 2)
            .map(|pair| theta.powf(-2.0 * pair as f64 / head_dim as f64) as f32)
            .collect();
        Self { frequencies, scale: 1.0, pairing, short: None }
    }

    /// Applies longrope, which has one divisor for each pair within the original context and
    /// another beyond it.
    pub fn stretch(&mut self, original_context: usize, short: &[f32], long: &[f32]) {
        let divided = |divisors: &[f32]| -> Vec<f32> {
            self.frequencies.iter().zip(divisors).map(|(own, divisor)| own / divisor).collect()
        };
        let (short, long) = (divided(short), divided(long));
        self.short = Some((original_context, short));
        self.frequencies = long;
    }

    /// RoPE under YaRN, which applies at every position.
    pub fn yarn(head_dim: usize, theta: f64, pairing: Pairing, yarn: Yarn) -> Self {
        let pair_turning = |turns: f64| {
            head_dim as f64 * (yarn.original_context / (turns * TAU)).ln() / (2.0 * theta.ln())
        };
        let (mut low, mut high) = (pair_turning(yarn.beta_fast), pair_turning(yarn.beta_slow));
        if yarn.truncate {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.0), high.min(head_dim as f64 - 1.0));
        let mut rope = Self::plain(head_dim, theta, pairing);
        for (pair, frequency) in rope.frequencies.iter_mut().enumerate() {
            let ramp = ((pair as f64 - low) / (high - low).max(0.001)).clamp(0.0, 1.0);
            *frequency = (f64::from(*frequency) * (1.0 - ramp + ramp / yarn.factor)) as f32;
        }
        rope.scale = (0.1 * yarn.factor.max(1.0).ln() + 1.0) as f32;
        rope
    }
}

/// The heads of one kind of attention layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeadShape {
    /// Key and value heads.
    pub kv_heads: usize,
    /// Width of one head, of queries too.
    pub head_dim: usize,
}

/// A decoder's shape and arithmetic.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelSpec {
    /// Where the checkpoint came from.
    pub family: Family,
    /// Rows of the embedding and the head. The tokenizer may know fewer ids.
    pub vocab_size: usize,
    /// Width of the residual stream.
    pub hidden_size: usize,
    /// Width inside one feed-forward block or expert.
    pub intermediate_size: usize,
    /// Query heads. Head `h` reads KV head `h / (heads / kv_heads)`.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Width of one head. Scores are divided by its square root.
    pub head_dim: usize,
    /// Replaces `kv_heads` and `head_dim` in window layers.
    pub window_heads: Option<HeadShape>,
    /// Each layer's cache.
    pub layers: Vec<CacheKind>,
    /// So many layers at the end make no keys or values. Each reads those of the last layer of its
    /// kind that does.
    pub shared_kv_layers: usize,
    /// Keys that a window layer sees, the query's own included; 0 if there is no such layer.
    pub window: usize,
    /// Experts in each layer; 1 in a dense model.
    pub experts: usize,
    /// Experts that each token visits; 1 in a dense model.
    pub active_experts: usize,
    /// The feed-forward nonlinearity.
    pub activation: Activation,
    /// RMSNorm's epsilon.
    pub norm_eps: f32,
    /// Position embedding.
    pub rope: Rope,
    /// Replaces `rope` in window layers.
    pub window_rope: Option<Rope>,
    /// Multiplies a token's embedding, but not a tied head.
    pub embedding_scale: f32,
    /// Whether the outputs of attention and of the feed-forward block go through an RMSNorm.
    pub post_norms: bool,
    /// Whether each query and key head goes through an RMSNorm before RoPE.
    pub head_norms: bool,
    /// Whether each value head goes through an RMSNorm that has no gains.
    pub value_norm: bool,
    /// Whether full-attention layers take their values from the key projection.
    pub keys_as_values: bool,
    /// None unless queries grow with their position.
    pub query_growth: Option<QueryGrowth>,
    /// Whether the query projection also gives each head a gate, whose sigmoid scales its output.
    pub attention_gate: bool,
    /// Width inside an expert that every token visits besides the routed ones; 0 if there is none.
    pub shared_expert_size: usize,
    /// Width inside a dense block that runs beside the experts, between norms of its own; 0 if
    /// there is none.
    pub dense_branch_size: usize,
    /// Whether the dense block is twice as wide in the layers that share KV.
    pub double_wide_mlp: bool,
    /// Width of the embedding that each layer has of a token; 0 if layers have none.
    pub layer_embedding_size: usize,
    /// Whether each layer multiplies the residual by a number of its own, at its end.
    pub layer_scalars: bool,
    /// Turns each logit into `cap * tanh(logit / cap)`.
    pub logit_cap: Option<f32>,
    /// None unless the [`CacheKind::State`] layers are gated delta layers.
    pub delta: Option<DeltaSpec>,
    /// The length that the model was trained for.
    pub context_length: usize,
    /// None unless this is a hybrid student.
    pub student: Option<StudentSpec>,
}

impl ModelSpec {
    /// Adapts the model to a context of at most `length` tokens.
    pub fn fit_context(&mut self, length: usize) {
        // transformers changes frequencies as a sequence grows, which would void its cached keys.
        if let Some((original, frequencies)) = &self.rope.short
            && length <= *original
        {
            self.rope.frequencies.clone_from(frequencies);
        }
        // Such a window hides nothing, and without it the layers can take virtual KV.
        let is_plain = self.student.is_none() && self.window_rope.is_none();
        if length <= self.window && is_plain && !self.has_virtual_kv() {
            self.layers.fill(CacheKind::Full);
            self.window = 0;
        }
    }

    /// The position embedding of layers of this kind.
    pub fn rope_of(&self, kind: CacheKind) -> &Rope {
        self.window_rope.as_ref().filter(|_| kind == CacheKind::Window).unwrap_or(&self.rope)
    }

    /// The heads of layers of this kind.
    pub fn heads_of(&self, kind: CacheKind) -> HeadShape {
        let usual = HeadShape { kv_heads: self.kv_heads, head_dim: self.head_dim };
        self.window_heads.filter(|_| kind == CacheKind::Window).unwrap_or(usual)
    }

    /// Whether a layer is one of [`Self::shared_kv_layers`].
    pub fn shares_kv(&self, layer: usize) -> bool {
        layer >= self.caching_layers().len()
    }

    /// Whether a layer is one of those that [`Self::keys_as_values`] applies to.
    pub fn has_keys_as_values(&self, layer: usize) -> bool {
        self.keys_as_values && self.layers[layer] == CacheKind::Full
    }

    /// Width inside a layer's dense feed-forward block, whether or not experts run beside it.
    pub fn dense_size(&self, layer: usize) -> usize {
        let usual = match self.dense_branch_size {
            0 => self.intermediate_size,
            size => size,
        };
        if self.double_wide_mlp && self.shares_kv(layer) { 2 * usual } else { usual }
    }

    /// Names a part of this model's arithmetic that only the CPU backend has.
    pub fn cpu_only_feature(&self) -> Option<&'static str> {
        let features = [
            (self.delta.is_some(), "gated delta layers"),
            (self.attention_gate, "a gate on attention's output"),
            (self.shared_expert_size > 0, "a shared expert"),
            (self.post_norms, "norms after attention and the feed-forward block"),
            (self.window_rope.is_some(), "a second RoPE for its window layers"),
            (self.activation == Activation::GeGlu, "a GELU gate"),
            (self.embedding_scale != 1.0, "scaled embeddings"),
            (self.window_heads.is_some(), "heads of another shape in its window layers"),
            (self.shared_kv_layers > 0, "layers that share keys and values"),
            (self.value_norm, "a norm on value heads"),
            (self.keys_as_values, "values from the key projection"),
            (self.dense_branch_size > 0, "a dense block beside its experts"),
            (self.layer_embedding_size > 0, "per-layer embeddings"),
            (self.layer_scalars, "a scale on each layer's output"),
            (self.logit_cap.is_some(), "soft-capped logits"),
        ];
        features.into_iter().find_map(|(is_used, name)| is_used.then_some(name))
    }

    /// Names a part of this model's arithmetic that the trainers lack.
    pub fn untrainable_feature(&self) -> Option<&'static str> {
        let features = [
            (self.head_norms, "norms on query and key heads"),
            (self.query_growth.is_some(), "queries that grow with position"),
            (2 * self.rope.frequencies.len() < self.head_dim, "partial rotary"),
        ];
        let found = features.into_iter().find_map(|(is_used, name)| is_used.then_some(name));
        found.or(self.cpu_only_feature())
    }

    /// The layers that write a cache, which are all but those that share KV.
    fn caching_layers(&self) -> &[CacheKind] {
        &self.layers[..self.layers.len().saturating_sub(self.shared_kv_layers)]
    }

    /// How many layers keep a cache of this kind. Those that share KV keep none.
    pub fn count_layers(&self, kind: CacheKind) -> usize {
        self.caching_layers().iter().filter(|&&layer| layer == kind).count()
    }

    /// Whether a layer can attend to virtual KV: it has full attention, over plain keys and values.
    pub fn takes_virtual_kv(&self, layer: usize) -> bool {
        self.layers[layer] == CacheKind::Full && self.student.is_none()
    }

    /// Whether any layer can.
    pub fn has_virtual_kv(&self) -> bool {
        (0..self.layers.len()).any(|layer| self.takes_virtual_kv(layer))
    }

    /// Whether every layer can, so that virtual KV equals the same text in the prompt.
    pub fn is_all_virtual_kv(&self) -> bool {
        (0..self.layers.len()).all(|layer| self.takes_virtual_kv(layer))
    }

    /// A layer's rank among those of its own kind, which is its index within a page. A layer that
    /// shares KV has the index of the one that it reads.
    pub fn layer_in_page(&self, layer: usize) -> usize {
        if self.shares_kv(layer) {
            return self.count_layers(self.layers[layer]) - 1;
        }
        self.layers[..layer].iter().filter(|&&kind| kind == self.layers[layer]).count()
    }

    /// The description of some consecutive layers on their own, in a model that shares no KV.
    pub fn with_layers(&self, layers: std::ops::Range<usize>) -> Self {
        Self { layers: self.layers[layers].to_vec(), ..self.clone() }
    }

    /// Words in a token mask.
    pub fn mask_words(&self) -> usize {
        self.vocab_size.div_ceil(32)
    }
}

/// The sizes of gated delta layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaSpec {
    /// Query and key heads.
    pub key_heads: usize,
    /// Value heads, each with a state of its own. A multiple of `key_heads`.
    pub heads: usize,
    /// Width of any head.
    pub head_dim: usize,
    /// Tokens that the convolution spans, the newest included.
    pub taps: usize,
    /// Whether value heads take the key heads in turn, as in GGUF. Otherwise neighbours share one.
    pub is_tiled: bool,
}

impl DeltaSpec {
    /// Width of all queries, keys and values together.
    pub fn channels(&self) -> usize {
        (2 * self.key_heads + self.heads) * self.head_dim
    }

    /// The channels of the queries (0), keys (1) or values (2) that a value head reads.
    pub fn channels_of(&self, part: usize, head: usize) -> std::ops::Range<usize> {
        let own = match (part, self.is_tiled) {
            (2, _) => head,
            (_, true) => head % self.key_heads,
            (_, false) => head / (self.heads / self.key_heads),
        };
        let first = (part * self.key_heads + own) * self.head_dim;
        first..first + self.head_dim
    }

    /// Numbers that a layer keeps for a sequence, laid out as [`StudentSpec::state_values`] says.
    pub fn state_values(&self) -> usize {
        self.heads * self.head_dim * (self.head_dim + 3 * (self.taps - 1))
    }
}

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
pub const STUDENT_WINDOW: usize = 128;

impl StudentSpec {
    /// The student of a teacher: TPA with a window, then three KDA layers, and so on.
    pub fn of(self, teacher: &ModelSpec) -> ModelSpec {
        let cache = |layer| if layer % 4 == 0 { CacheKind::Window } else { CacheKind::State };
        ModelSpec {
            layers: (0..teacher.layers.len()).map(cache).collect(),
            window: if teacher.window == 0 {
                STUDENT_WINDOW
            } else {
                teacher.window.min(STUDENT_WINDOW)
            },
            rope: Rope { pairing: Pairing::Halves, ..teacher.rope.clone() },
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn yarn_gives_gpt_oss_its_unrounded_frequencies() {
        let rope = Rope::yarn(64, 150_000.0, Pairing::Halves, Yarn::GPT_OSS);
        for (pair, expected) in
            [(9, 0.031_705_696), (12, 0.006_794_959_5), (17, 1.293_187e-4), (31, 3.023_511_4e-7)]
        {
            assert!((rope.frequencies[pair] / expected - 1.0).abs() < 1e-5, "pair {pair}");
        }
        assert!((rope.scale - 1.346_573_6).abs() < 1e-6);
    }
}
