//! What the engine asks of a device: run one step, and answer questions about it afterwards.
//!
//! A backend keeps KV pages and nothing else about a sequence. All that a guest decides reaches it
//! as data in a [`Row`].

use std::sync::Arc;

use crate::{CacheKind, ModelSpec, Token};

/// Tokens in a KV page. A page holds those tokens for every layer of its [`CacheKind`].
pub const PAGE_TOKENS: usize = 32;

/// An index into one of the two page pools.
pub type PageId = u32;

/// A direction for each hooked layer, in the order of [`BackendOptions::hooked_layers`]; each is
/// `[hidden]`. Missing entries mean none.
pub type Steering = Vec<Option<Arc<[f32]>>>;

/// Runs a model on one device.
pub trait Backend: Send {
    /// What was set up. It never changes.
    fn info(&self) -> &BackendInfo;

    /// Runs the rows as one batch. For each row in order, returns one output for each of its
    /// `targets`, then one for its `draw`. Those make up the step's *outputs*.
    fn step(&mut self, rows: &[Row<'_>]) -> Result<Vec<Output>, BackendError>;

    /// The `count` likeliest tokens behind one of the last step's outputs, with the model's own
    /// logprobs. Best first; among equals, the lowest id first.
    fn top(&mut self, output: usize, count: usize) -> Result<Vec<(Token, f32)>, BackendError>;

    /// The post-attention residual, before steering, behind one of the last step's outputs.
    /// `hook` indexes [`BackendOptions::hooked_layers`].
    fn residual(&mut self, output: usize, hook: usize) -> Result<Vec<f32>, BackendError>;
}

/// One sequence's part in a step: a chunk of its prompt, or its newest token.
#[derive(Clone, Debug, Default)]
pub struct Row<'a> {
    /// Below [`BackendOptions::max_sequences`], unique within a step, and stable while a sequence
    /// runs. A backend may keep its copy of an `Arc` here for as long as the pointer is the same.
    pub slot: usize,
    /// At least one token.
    pub tokens: &'a [Token],
    /// The first token's place in the cache. Places before it are already written.
    pub place: usize,
    /// The first token's RoPE position, which need not be its place.
    pub position: usize,
    /// Place `p` of the full-attention layers is in `full_pages[p / PAGE_TOKENS]`.
    pub full_pages: &'a [PageId],
    /// The same for window layers. Entries wholly before the first token's window are stale.
    pub window_pages: &'a [PageId],
    /// Further keys that every token of this row sees in full-attention layers.
    pub virtual_pages: &'a [VirtualPage],
    /// Added to the post-attention residual of every token from `steered_from` on, each direction
    /// scaled down to at most [`BackendOptions::max_write_ratio`] of that residual's norm.
    pub steering: &'a [Option<Arc<[f32]>>],
    /// An index into `tokens`.
    pub steered_from: usize,
    /// `targets[i]` is scored as the successor of `tokens[i]`. With a `draw`, it is shorter than
    /// `tokens`.
    pub targets: &'a [Token],
    /// Picks a successor for the last token.
    pub draw: Option<Draw>,
}

/// A page of the full-attention pool that is read beside a row's own, in the same softmax.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct VirtualPage {
    /// The page.
    pub page: PageId,
    /// Bit `i` shows the page's entry `i`.
    pub entries: u32,
    /// Bit `l` shows the page to layer `l`.
    pub layers: u128,
    /// Added to each entry's scaled score.
    pub bias: f32,
}

/// How to pick a token.
///
/// Offsets are added, masked tokens dropped, and the rest divided by the temperature. The three
/// cuts are each judged on that distribution. The pick is the survivor with the highest tempered
/// logit plus [`gumbel`] noise, so all backends agree for one `noise`, rounding aside.
#[derive(Clone, Debug, PartialEq)]
pub struct Draw {
    /// Skips sampling: this token is the pick.
    pub forced: Option<Token>,
    /// 0 picks the best token, the lowest id among equals.
    pub temperature: f32,
    /// Keeps a token if fewer than this many are strictly likelier; 0 keeps all.
    pub top_k: u32,
    /// Keeps the likeliest token, and those whose strictly likelier tokens hold less than this.
    pub top_p: f32,
    /// Keeps a token that is at least this share as likely as the best.
    pub min_p: f32,
    /// Fresh random bits.
    pub noise: u64,
    /// Finite logit offsets, sorted by token, each token once.
    pub offsets: Option<Arc<[(Token, f32)]>>,
    /// [`ModelSpec::mask_words`] words; token `i` may be picked if bit `i % 32` of word `i / 32` is
    /// set. At least one token is allowed.
    pub mask: Option<Arc<[u32]>>,
}

impl Default for Draw {
    fn default() -> Self {
        Self {
            forced: None,
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            noise: 0,
            offsets: None,
            mask: None,
        }
    }
}

/// The Gumbel noise that a draw gives to a token. `kernels/sample.cu` computes the same.
pub fn gumbel(noise: u64, token: Token) -> f32 {
    fn mix(mut bits: u32) -> u32 {
        bits = (bits ^ (bits >> 16)).wrapping_mul(0x7feb_352d);
        bits = (bits ^ (bits >> 15)).wrapping_mul(0x846c_a68b);
        bits ^ (bits >> 16)
    }
    let bits = mix(mix(token.wrapping_add(noise as u32)) ^ (noise >> 32) as u32);
    // Small uniforms make the winners, and there an F32 keeps all 32 bits' worth of resolution.
    let uniform = ((bits as f32 + 0.5) / 4_294_967_296.0).min(0.999_999_94);
    -(-(-uniform).ln_1p()).ln()
}

/// A token and the model's own view of it, before offsets, mask and temperature. If the logits
/// were not finite, neither is `logprob`, and the token is some valid id.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Output {
    /// The pick or the target.
    pub token: Token,
    /// In nats.
    pub logprob: f32,
    /// In nats.
    pub entropy: f32,
}

/// The limits that a backend sizes its buffers by.
#[derive(Clone, Debug, PartialEq)]
pub struct BackendOptions {
    /// The most rows in a step.
    pub max_sequences: usize,
    /// The most tokens in a step; at least `max_sequences`.
    pub max_step_tokens: usize,
    /// Bytes for both KV pools. None leaves it to the backend.
    pub kv_bytes: Option<u64>,
    /// The layers that can be read and steered, ascending.
    pub hooked_layers: Vec<usize>,
    /// The largest write to a residual, as a share of its norm.
    pub max_write_ratio: f32,
}

impl Default for BackendOptions {
    fn default() -> Self {
        Self {
            max_sequences: 16,
            max_step_tokens: 512,
            kv_bytes: None,
            hooked_layers: Vec::new(),
            max_write_ratio: 0.5,
        }
    }
}

impl BackendOptions {
    /// The most outputs in a step. Scoring a prompt needs several even with one sequence.
    pub fn max_outputs(&self) -> usize {
        self.max_sequences.max(64).min(self.max_step_tokens)
    }
}

/// The sizes of the two page pools. A pool that no layer uses has no pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PoolSizes {
    /// Pages for full-attention layers.
    pub full: usize,
    /// Pages for window layers.
    pub window: usize,
}

impl PoolSizes {
    /// Bytes in one page of a pool, at `value_bytes` for each number.
    pub fn page_bytes(spec: &ModelSpec, kind: CacheKind, value_bytes: usize) -> u64 {
        (spec.count_layers(kind) * 2 * spec.kv_heads * spec.head_dim * PAGE_TOKENS * value_bytes)
            as u64
    }

    /// Splits `budget` bytes between the pools.
    ///
    /// The window pool gets twice what the running sequences can hold, the spare half serving the
    /// prefix cache, but beside a full pool never over half of the budget. Neither pool is larger
    /// than every sequence at its full context, twice over, could fill.
    pub fn plan(
        spec: &ModelSpec,
        options: &BackendOptions,
        budget: u64,
        value_bytes: usize,
    ) -> Self {
        let full_bytes = Self::page_bytes(spec, CacheKind::Full, value_bytes);
        let window_bytes = Self::page_bytes(spec, CacheKind::Window, value_bytes);
        let ceiling = 2 * options.max_sequences * spec.context_length.div_ceil(PAGE_TOKENS);
        let held = options.max_sequences * (spec.window.div_ceil(PAGE_TOKENS) + 2)
            + options.max_step_tokens.div_ceil(PAGE_TOKENS);
        let window_budget = if full_bytes == 0 { budget } else { budget / 2 };
        let window =
            window_budget.checked_div(window_bytes).map_or(0, |fit| (fit as usize).min(2 * held));
        let rest = budget - window as u64 * window_bytes;
        let full = rest.checked_div(full_bytes).map_or(0, |fit| (fit as usize).min(ceiling));
        Self { full, window }
    }

    /// Bytes in both pools.
    pub fn bytes(&self, spec: &ModelSpec, value_bytes: usize) -> u64 {
        self.full as u64 * Self::page_bytes(spec, CacheKind::Full, value_bytes)
            + self.window as u64 * Self::page_bytes(spec, CacheKind::Window, value_bytes)
    }
}

/// What a backend runs, and on what.
#[derive(Clone, Debug)]
pub struct BackendInfo {
    /// The model.
    pub spec: ModelSpec,
    /// The limits that it was given.
    pub options: BackendOptions,
    /// The pools that it made.
    pub pools: PoolSizes,
    /// The device, for people: `cpu (avx2)`, `NVIDIA H100 80GB HBM3`.
    pub device: String,
    /// None on the CPU.
    pub gpu: Option<GpuInfo>,
}

/// The state of a GPU once the model is on it.
#[derive(Clone, Debug)]
pub struct GpuInfo {
    /// Compute capability, as in 90.
    pub sm: u32,
    /// The CUDA version that the driver offers, as in `13.0`.
    pub cuda_version: String,
    /// Bytes taken by weights, pools and buffers.
    pub bytes_used: u64,
    /// Bytes on the card.
    pub bytes_total: u64,
}

/// Why a backend could not start or step.
#[derive(Clone, Debug, thiserror::Error)]
pub enum BackendError {
    /// The device's memory is too small.
    #[error("VRAM_OOM: {what} need {} MiB of device memory, and {} MiB are available", .needed >> 20, .available >> 20)]
    OutOfMemory {
        /// What was to be placed, in the plural.
        what: String,
        /// Bytes.
        needed: u64,
        /// Bytes.
        available: u64,
    },
    /// There is no such device, or its libraries are missing.
    #[error("{0}")]
    Unavailable(String),
    /// This backend cannot run this model or these options.
    #[error("{0}")]
    Unsupported(String),
    /// The device or its driver failed.
    #[error("device failure: {0}")]
    Device(String),
}
