//! What the engine asks of a device: run one step, and answer questions about it afterwards.
//!
//! A backend keeps KV pages and nothing else about a sequence. All that a guest decides reaches it
//! as data in a [`BatchEntry`].

use std::sync::Arc;

use crate::{CacheKind, Encoder, Lora, ModelSpec, PoolSizes, Tap, Token, Workspace};

/// Tokens in a KV page. A page holds those tokens for every layer of its [`CacheKind`]; a page of
/// [`CacheKind::State`] holds those layers' states at one cache index instead.
pub const PAGE_TOKENS: usize = 32;

/// An index into one of the page pools.
pub type PageId = u32;

/// A direction for each hooked layer, in the order of [`BackendOptions::hooked_layers`]; each is
/// `[hidden]`. Missing entries mean none.
pub type Steering = Vec<Option<Arc<[f32]>>>;

/// Runs a model on one device.
pub trait Backend: Send {
    /// The model, the options and the pools. They never change.
    fn info(&self) -> &BackendInfo;

    /// Begins a step with a forward pass over the batch. A GPU is still at work when this returns.
    fn forward(&mut self, batch: &[BatchEntry<'_>]) -> Result<(), BackendError>;

    /// Ends the step, given rules for each entry that `samples`. For each entry in order, returns one
    /// output for each of its `targets`, then its sample. Those make up the step's *outputs*.
    fn sample(&mut self, rules: &[SamplingMetadata]) -> Result<Vec<Output>, BackendError>;

    /// A whole step that samples greedily.
    fn step(&mut self, batch: &[BatchEntry<'_>]) -> Result<Vec<Output>, BackendError> {
        self.forward(batch)?;
        let samples = batch.iter().filter(|entry| entry.samples);
        self.sample(&vec![SamplingMetadata::default(); samples.count()])
    }

    /// The `count` likeliest tokens behind one of the last step's outputs, with the model's own
    /// logprobs. Best first; among equals, the lowest id first.
    fn top(&mut self, output: usize, count: usize) -> Result<Vec<(Token, f32)>, BackendError>;

    /// The post-attention residual, before steering, behind one of the last step's outputs.
    /// `hook` indexes [`BackendOptions::hooked_layers`].
    fn residual(&mut self, output: usize, hook: usize) -> Result<Vec<f32>, BackendError>;

    /// What the workspace did for one of the last step's outputs: the sampled token of a batch
    /// entry that had a [`BatchEntry::workspace`]. Ask only once for each.
    fn workspace_output(&mut self, output: usize) -> Result<WorkspaceOutput, BackendError>;

    /// What one of the last step's taps read, token after token. `index` counts the taps that read,
    /// over the whole batch.
    fn reading(&mut self, index: usize) -> Result<&[f32], BackendError>;

    /// The logits that the final norm and the head make of `[rows, hidden]` activations. There are at
    /// most [`crate::MAX_ROWS`] rows, and no more than a step's outputs. The last step's outputs stay.
    fn unembed(&mut self, rows: &[f32]) -> Result<Vec<f32>, BackendError>;

    /// An encoder's `[rows, features]` for such rows. A backend may keep its copy of the encoder for
    /// as long as the `Arc` lives.
    fn encode(&mut self, encoder: &Arc<Encoder>, rows: &[f32]) -> Result<Vec<f32>, BackendError>;

    /// The indexes of the last step's batch entries in which a value was too large for the type
    /// that the device keeps it in, and was clamped.
    fn clamped_entries(&mut self) -> Vec<usize> {
        Vec::new()
    }

    /// Copies each source page to its target, which may be the same page, and rotates its keys by
    /// `shift` positions without applying [`crate::Rope::scale`] again. No page is both a source
    /// and another's target.
    fn move_pages(
        &mut self,
        pool: CacheKind,
        moves: &[(PageId, PageId)],
        shift: i32,
    ) -> Result<(), BackendError>;

    /// Copies a page to host memory, which is pinned on a GPU.
    fn spill(&mut self, pool: CacheKind, page: PageId) -> Result<SpilledPage, BackendError>;

    /// Copies a page that this backend spilled back into the pool that it came from.
    fn restore(&mut self, spilled: &SpilledPage, page: PageId) -> Result<(), BackendError>;
}

/// A page in host memory, with its entries' biases. Dropping it frees that memory.
pub struct SpilledPage {
    /// Where it came from.
    pub pool: CacheKind,
    /// Its size.
    pub bytes: usize,
    /// Known only to its backend.
    pub contents: Box<dyn std::any::Any + Send>,
}

/// The workspace's part in the pass of a batch entry's last token. The entry must sample.
#[derive(Clone, Debug, Default)]
pub struct WorkspaceInput<'a> {
    /// `[S, D]`: the slots before this step.
    pub slots: &'a [f32],
    /// `[offers, P]`: at most [`crate::MAX_OFFERS`] candidates that follow the probes.
    pub offers: &'a [f32],
    /// Where the adapter's first `count` entries go before the pass, rotated to the token's
    /// position. The batch entry has one token, which attends to them through its `synthesised`.
    /// Hooked window layers get none.
    pub entries: Option<Entries>,
    /// For each hook, from 0 to 1. An entry's own bias is the adapter's plus this one's logarithm.
    pub kv_strength: &'a [f32],
    /// For each hook, what multiplies the adapter's delta; empty for none. The delta and the
    /// steering direction are summed, then clipped together.
    pub delta_strength: &'a [f32],
}

/// Consecutive entries of one page of the full-attention pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entries {
    /// The page.
    pub page: PageId,
    /// The first entry.
    pub first: usize,
    /// From 1 to the adapter's `nvirt`.
    pub count: usize,
}

/// What a step's workspace computed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct WorkspaceOutput {
    /// `[hooks, P]`.
    pub probes: Vec<f32>,
    /// `[S, D]`, after this step. A device that is given these very slots in its next step uses its
    /// own copy.
    pub slots: Arc<[f32]>,
    /// For each hook, the norm of what was added to the residual, after clipping.
    pub write_norms: Vec<f32>,
    /// For each hook, the share of the write that clipping left; 1 if it was not clipped.
    pub write_shares: Vec<f32>,
    /// For each hook, the norm of all keys and values synthesised in this step, before RoPE.
    pub kv_norms: Vec<f32>,
}

/// One sequence's part in a step: a chunk of its prompt, or its newest token.
///
/// Without recurrent layers, more entries of one token may carry the sequence on. They have its
/// slot and its pages, and read the KV that the entries before them write.
#[derive(Clone, Debug, Default)]
pub struct BatchEntry<'a> {
    /// Below [`BackendOptions::max_sequences`], a sequence's own, and stable while it
    /// runs. A backend may keep its copy of an `Arc` here for as long as the pointer is the same.
    pub slot: usize,
    /// Updates the model's matrices for all of `tokens`. It was fitted to this backend's model.
    pub lora: Option<&'a Arc<Lora>>,
    /// At least one token.
    pub tokens: &'a [Token],
    /// The first token's index in the KV cache. The tokens before it are already computed.
    pub cache_index: usize,
    /// The first token's RoPE position, which need not equal its cache index.
    pub position: usize,
    /// Cache index `p` of the full-attention layers is in `full_pages[p / PAGE_TOKENS]`.
    pub full_pages: &'a [PageId],
    /// The same for window layers. Entries wholly before the first token's window are stale.
    pub window_pages: &'a [PageId],
    /// Needed if the model has recurrent layers.
    pub state: Option<StatePages>,
    /// Recalled text, which all of `tokens` attend to.
    pub recalled: VirtualPages<'a>,
    /// The same for an adapter's entries, which only hooked layers may see. Each one's score gets the
    /// bias that it was synthesised with, which may be minus infinity.
    pub synthesised: VirtualPages<'a>,
    /// Added to the post-attention residual of every token from `steered_from` on, each direction
    /// scaled down to at most [`BackendOptions::max_write_ratio`] of that residual's norm.
    pub steering: &'a [Option<Arc<[f32]>>],
    /// An index into `tokens`.
    pub steered_from: usize,
    /// Those of one point run in this order, and at `resid_mid` before the hook.
    pub taps: &'a [Tap],
    /// If set, the entry has no outputs and needs only this many layers. The KV of the others is then
    /// undefined.
    pub depth: Option<usize>,
    /// `targets[i]` is scored as the successor of `tokens[i]`. If the entry samples, it is shorter
    /// than `tokens`.
    pub targets: &'a [Token],
    /// Whether a token is sampled after the last one.
    pub samples: bool,
    /// Runs the workspace on the last token. It needs [`BackendOptions::workspace`].
    pub workspace: Option<WorkspaceInput<'a>>,
}

impl BatchEntry<'_> {
    /// Those of both kinds.
    pub fn virtual_pages(&self) -> impl Iterator<Item = &VirtualPage> {
        self.recalled.pages.iter().chain(self.synthesised.pages)
    }

    /// For each of its outputs: the target, or none for the sample.
    pub fn outputs(&self) -> impl Iterator<Item = Option<Token>> {
        self.targets.iter().copied().map(Some).chain(self.samples.then_some(None))
    }
}

/// Rules for all of a step's outputs, given its [`BatchEntry::outputs`] and rules for the samples.
pub fn output_rules(
    targets: &[Option<Token>],
    rules: &[SamplingMetadata],
) -> Result<Vec<SamplingMetadata>, BackendError> {
    let (expected, found) = (targets.iter().filter(|it| it.is_none()).count(), rules.len());
    if expected != found {
        let message = format!("expected rules for {expected} samples, found {found}");
        return Err(BackendError::Unsupported(message));
    }
    let mut rules = rules.iter().cloned();
    let of_output = |target: &Option<Token>| target.map(SamplingMetadata::forced);
    Ok(targets.iter().filter_map(|target| of_output(target).or_else(|| rules.next())).collect())
}

/// The layers that a step must run, of a model that has `layers`.
pub fn step_depth(batch: &[BatchEntry<'_>], layers: usize) -> usize {
    batch.iter().map(|entry| entry.depth.unwrap_or(layers)).max().unwrap_or(layers)
}

/// The recurrent states before and after a batch entry. The first is not overwritten, so a rewind
/// can return to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StatePages {
    /// The state after all earlier tokens; none at cache index 0.
    pub from: Option<PageId>,
    /// Another page, which gets the state after the entry's tokens.
    pub to: PageId,
}

/// A page of the full-attention pool that is read beside a sequence's own, in the same softmax.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct VirtualPage {
    /// The page.
    pub page: PageId,
    /// Bit `i` shows the page's entry `i`.
    pub entries: u32,
}

/// Virtual pages of one kind.
#[derive(Clone, Copy, Debug, Default)]
pub struct VirtualPages<'a> {
    /// In any order.
    pub pages: &'a [VirtualPage],
    /// Bit `l` shows them to layer `l`, if it has full attention.
    pub layers: u128,
}

/// How to sample a token.
///
/// The logit bias is added, masked tokens are dropped, and the rest are divided by the temperature.
/// Top-k, top-p and min-p are each applied to that distribution. The result is the remaining token
/// with the highest tempered logit plus [`gumbel`] noise, so all backends agree for one `noise`,
/// rounding aside.
#[derive(Clone, Debug, PartialEq)]
pub struct SamplingMetadata {
    /// Skips sampling: this token is the result.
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
    /// Divides the positive logits of the tokens in [`Self::seen`], and multiplies their others.
    /// It comes before the offsets.
    pub repetition_penalty: f32,
    /// A set of tokens, laid out as [`Self::mask`] is.
    pub seen: Option<Arc<[u32]>>,
    /// Finite logit offsets, sorted by token, each token once.
    pub logit_bias: Option<Arc<[(Token, f32)]>>,
    /// [`ModelSpec::mask_words`] words; token `i` may be picked if bit `i % 32` of word `i / 32` is
    /// set. At least one token is allowed.
    pub mask: Option<Arc<[u32]>>,
}

impl SamplingMetadata {
    /// The rules that give this token.
    pub fn forced(token: Token) -> Self {
        Self { forced: Some(token), ..Self::default() }
    }
}

impl Default for SamplingMetadata {
    fn default() -> Self {
        Self {
            forced: None,
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            noise: 0,
            repetition_penalty: 1.0,
            seen: None,
            logit_bias: None,
            mask: None,
        }
    }
}

/// The hash behind [`gumbel`]. A smaller hash gives larger Gumbel noise.
#[inline]
pub fn noise_bits(noise: u64, token: Token) -> u32 {
    fn mix(mut bits: u32) -> u32 {
        bits = (bits ^ (bits >> 16)).wrapping_mul(0x7feb_352d);
        bits = (bits ^ (bits >> 15)).wrapping_mul(0x846c_a68b);
        bits ^ (bits >> 16)
    }
    mix(mix(token.wrapping_add(noise as u32)) ^ (noise >> 32) as u32)
}

/// The Gumbel noise that sampling adds to a token's logit. `kernels/sample.cuh` computes the same.
pub fn gumbel(noise: u64, token: Token) -> f32 {
    let bits = noise_bits(noise, token);
    // The winning token has a small uniform, and near zero an F32 keeps all 32 bits of the hash.
    let uniform = ((bits as f32 + 0.5) / 4_294_967_296.0).min(0.999_999_94);
    -(-(-uniform).ln_1p()).ln()
}

/// A token with its logprob and the step's entropy, before logit bias, mask and temperature. If the
/// logits were not finite, neither is `logprob`, and the token is some valid id.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Output {
    /// The sampled token, or the target.
    pub token: Token,
    /// In nats.
    pub logprob: f32,
    /// In nats.
    pub entropy: f32,
}

/// The limits that a backend sizes its buffers by.
#[derive(Clone, Debug, PartialEq)]
pub struct BackendOptions {
    /// The most sequences in a batch.
    pub max_sequences: usize,
    /// The most tokens in a step; at least `max_sequences`.
    pub max_step_tokens: usize,
    /// Bytes for all the pools. None leaves it to the backend.
    pub kv_bytes: Option<u64>,
    /// Bytes that a GPU keeps free for LoRAs.
    pub lora_bytes: u64,
    /// The layers that can be read and steered, ascending.
    pub hooked_layers: Vec<usize>,
    /// The largest write to a residual, as a share of its norm.
    pub max_write_ratio: f32,
    /// Its layers are `hooked_layers`.
    pub workspace: Option<Arc<Workspace>>,
    /// Whether a token's results must have the same bits in any batch and chunk. The CPU's always do.
    pub deterministic: bool,
}

impl Default for BackendOptions {
    fn default() -> Self {
        Self {
            max_sequences: 16,
            max_step_tokens: 512,
            kv_bytes: None,
            lora_bytes: 0,
            hooked_layers: Vec::new(),
            max_write_ratio: 0.5,
            workspace: None,
            deterministic: false,
        }
    }
}

impl BackendOptions {
    /// Bit `l` is set if layer `l` is hooked.
    pub fn hooked_mask(&self) -> u128 {
        self.hooked_layers.iter().filter_map(|&layer| 1u128.checked_shl(layer as u32)).sum()
    }

    /// The most outputs in a step, and the most entries. Those beyond one for each sequence score
    /// prompts and verify drafts.
    pub fn max_outputs(&self) -> usize {
        (self.max_sequences + 64).min(self.max_step_tokens)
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
    /// How many layers keep their experts in host memory.
    pub cpu_experts: usize,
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
    /// The device or its driver failed. After a step that gives this, no other can be trusted.
    #[error("device failure: {0}")]
    Device(String),
}
