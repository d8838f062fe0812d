//! Builds the metadata that kernels read about a batch. The structs mirror the kernels' own.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable, cast_slice};
use ws_core::{BackendInfo, BatchEntry, CacheKind, ModelSpec, PAGE_TOKENS, Token, step_depth};

use crate::driver::{Address, Gpu, Result};
use crate::loras::DeviceLoras;
use crate::pass::Planner;
use crate::sizes::{recurrence, span_group};
use crate::steering::DeviceSteering;
use crate::workspace::work_words;
use crate::workspace_outputs::WorkspaceOutputs;

const PREFILL_WARPS: usize = 4;
pub const PREFILL_QUERY_TILES: usize = 2;
/// Queries that one block of the prefill kernel takes.
pub const PREFILL_SPAN_QUERIES: usize = PREFILL_WARPS * PREFILL_QUERY_TILES * 16;

/// Spans that a one-token batch entry needs.
pub fn decode_spans(spec: &ModelSpec) -> usize {
    span_group(spec).div_ceil(16)
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct TokenInfo {
    steering: Address,
    token: Token,
    position: u32,
    entry: [i32; 2],
    output: i32,
    seq: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Span {
    first_token: u32,
    first_query: u32,
    query_end: u32,
    cache_index: u32,
    pages: [i32; 2],
    virtual_first: u32,
    virtual_count: u32,
}

/// Recurrent layers take one of these for each batch entry.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct SeqInfo {
    first_token: u32,
    tokens: u32,
    state_from: i32,
    state_to: u32,
}

/// All that a step's launches depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub tokens: usize,
    /// Batch entries, if the model has recurrent layers.
    pub seqs: usize,
    pub decode_spans: usize,
    pub prefill_spans: usize,
    pub outputs: usize,
    /// Whether any batch entry has a workspace. What each does with it is in the metadata.
    pub workspace: bool,
    /// Whether any has a tap on this device. Which, and where, is in their table.
    pub taps: bool,
    /// Whether any has a LoRA.
    pub loras: bool,
    /// How many of the model's layers run.
    pub depth: usize,
}

/// The address of each part of the metadata.
pub struct Layout {
    pub tokens: Address,
    pub decode_spans: Address,
    pub prefill_spans: Address,
    pub seqs: Address,
    pub loras: Address,
    pub work: Address,
    pub output_tokens: Address,
    /// Page tables, virtual pages, slots and offers. They come last, because the shape does not fix their
    /// length.
    pub lists: Address,
}

impl Shape {
    /// The shape of the CUDA graph that serves a decode batch of this size.
    pub fn decode(info: &BackendInfo, seqs: usize) -> Self {
        let size = if seqs <= 16 { seqs.next_power_of_two() } else { seqs.next_multiple_of(16) };
        let size = size.min(info.options.max_outputs());
        Self {
            tokens: size,
            seqs: recurrence(&info.spec).map_or(0, |_| size),
            decode_spans: size * decode_spans(&info.spec),
            prefill_spans: 0,
            outputs: size,
            workspace: false,
            taps: false,
            loras: false,
            depth: info.spec.layers.len(),
        }
    }

    /// An upper bound on every step's shape.
    pub fn largest(info: &BackendInfo) -> Self {
        let (spec, options) = (&info.spec, &info.options);
        let queries = options.max_step_tokens * span_group(spec);
        let decoded =
            if options.deterministic { options.max_step_tokens } else { options.max_outputs() };
        Self {
            tokens: options.max_step_tokens,
            seqs: recurrence(spec).map_or(0, |_| options.max_outputs()),
            decode_spans: decoded * decode_spans(spec),
            prefill_spans: queries / PREFILL_SPAN_QUERIES + options.max_sequences,
            outputs: options.max_outputs(),
            workspace: options.workspace.is_some(),
            taps: true,
            loras: true,
            depth: spec.layers.len(),
        }
    }

    /// Whether a CUDA graph can serve steps of this shape.
    pub fn only_decodes(self, info: &BackendInfo) -> bool {
        let Self { workspace, taps, loras, .. } = self;
        self == Self { workspace, taps, loras, ..Self::decode(info, self.tokens) }
    }

    /// An even number, so that what follows their addresses stays aligned to 16 bytes.
    fn lora_tokens(&self) -> usize {
        if self.loras { self.tokens.next_multiple_of(2) } else { 0 }
    }

    fn work_words(&self, info: &BackendInfo) -> usize {
        info.options.workspace.as_deref().filter(|_| self.workspace).map_or(0, work_words)
            * self.outputs
    }

    pub fn layout(&self, info: &BackendInfo, tokens: Address) -> Layout {
        let decode_spans = tokens + (self.tokens * size_of::<TokenInfo>()) as u64;
        let prefill_spans = decode_spans + (self.decode_spans * size_of::<Span>()) as u64;
        let seqs = prefill_spans + (self.prefill_spans * size_of::<Span>()) as u64;
        let loras = seqs + (self.seqs * size_of::<SeqInfo>()) as u64;
        let work = loras + (self.lora_tokens() * size_of::<Address>()) as u64;
        let output_tokens = work + 4 * self.work_words(info) as u64;
        Layout {
            tokens,
            decode_spans,
            prefill_spans,
            seqs,
            loras,
            work,
            output_tokens,
            lists: output_tokens + 4 * self.outputs as u64,
        }
    }
}

/// A step's metadata, rebuilt in place for each step.
#[derive(Default)]
pub struct BatchMetadata {
    tokens: Vec<TokenInfo>,
    decode_spans: Vec<Span>,
    prefill_spans: Vec<Span>,
    seqs: Vec<SeqInfo>,
    /// For each token.
    loras: Vec<Address>,
    work: Vec<u32>,
    output_tokens: Vec<u32>,
    lists: Vec<u32>,
    /// By slot.
    steering: Vec<DeviceSteering>,
    /// For each output that is not padding, as [`BatchEntry::outputs`] gives them.
    pub targets: Vec<Option<Token>>,
    /// The outputs that have a workspace.
    pub workspace_outputs: Vec<usize>,
}

impl BatchMetadata {
    /// Builds the batch's metadata, and uploads the directions that have changed.
    pub fn build(
        &mut self,
        gpu: &Arc<Gpu>,
        planner: &Planner,
        batch: &[BatchEntry<'_>],
        loras: &DeviceLoras,
        slots: &WorkspaceOutputs,
    ) -> Result<Shape> {
        let info = &planner.info;
        self.steering.resize_with(info.options.max_sequences, DeviceSteering::default);
        self.tokens.clear();
        self.decode_spans.clear();
        self.prefill_spans.clear();
        self.seqs.clear();
        self.loras.clear();
        self.work.clear();
        self.targets.clear();
        self.workspace_outputs.clear();
        self.output_tokens.clear();
        self.lists.clear();
        for (number, seq) in batch.iter().enumerate() {
            self.add_spans(info, seq);
            self.add_tokens(gpu, info, seq, number)?;
            self.loras.resize(self.tokens.len(), seq.lora.map_or(0, |own| loras.address(own)));
            self.workspace_outputs.extend(seq.workspace.as_ref().map(|_| self.targets.len() - 1));
        }
        let workspace = info.options.workspace.is_some() && !self.workspace_outputs.is_empty();
        let loras = batch.iter().any(|seq| seq.lora.is_some());
        let shape = match self.tokens.len() == batch.len() {
            true => Shape { workspace, loras, ..Shape::decode(info, batch.len()) },
            false => Shape {
                tokens: self.tokens.len(),
                seqs: self.seqs.len(),
                decode_spans: self.decode_spans.len(),
                prefill_spans: self.prefill_spans.len(),
                outputs: self.targets.len(),
                workspace,
                taps: false,
                loras,
                depth: step_depth(batch, info.spec.layers.len()),
            },
        };
        if workspace {
            self.add_work(planner, shape, batch, slots);
        }
        self.tokens
            .resize(shape.tokens, TokenInfo { entry: [-1; 2], output: -1, ..TokenInfo::zeroed() });
        self.decode_spans.resize(shape.decode_spans, Span::zeroed());
        self.seqs.resize(shape.seqs, SeqInfo::zeroed());
        self.loras.resize(shape.lora_tokens(), 0);
        self.output_tokens.resize(shape.outputs, 0);
        Ok(shape)
    }

    /// The index of the batch entry that a token of the step belongs to; none for padding.
    pub fn seq_of(&self, token: usize) -> Option<usize> {
        (self.tokens.get(token)?.seq as usize).checked_sub(1)
    }

    /// How many of the step's first tokens are not padding.
    pub fn live_tokens(&self) -> usize {
        self.tokens.partition_point(|token| token.seq > 0)
    }

    /// The metadata's parts, in the order of [`Layout`].
    pub fn parts(&self) -> [&[u8]; 8] {
        [
            cast_slice(&self.tokens),
            cast_slice(&self.decode_spans),
            cast_slice(&self.prefill_spans),
            cast_slice(&self.seqs),
            cast_slice(&self.loras),
            cast_slice(&self.work),
            cast_slice(&self.output_tokens),
            cast_slice(&self.lists),
        ]
    }

    /// Writes each output's `WorkInfo`. One without a workspace has valid slots, and zeros.
    fn add_work(
        &mut self,
        planner: &Planner,
        shape: Shape,
        batch: &[BatchEntry<'_>],
        slots: &WorkspaceOutputs,
    ) {
        let (info, lists) = (&planner.info, shape.layout(&planner.info, planner.metadata).lists);
        let Some((workspace, device)) =
            info.options.workspace.as_ref().zip(planner.workspace.as_ref())
        else {
            return;
        };
        let (words, hooks) = (work_words(workspace), workspace.layers.len());
        self.work.resize(shape.work_words(info), 0);
        for work in self.work.chunks_mut(words) {
            work[..2].copy_from_slice(cast_slice(&[device.initial]));
        }
        let inputs = batch.iter().filter_map(|seq| seq.workspace.as_ref());
        for (&output, input) in self.workspace_outputs.iter().zip(inputs) {
            let mut send = |values: &[f32]| {
                self.lists.extend_from_slice(cast_slice(values));
                self.lists.len() - values.len()
            };
            let offers = send(input.offers);
            let before =
                slots.kept(input.slots).unwrap_or_else(|| lists + 4 * send(input.slots) as u64);
            let (entry, count) = input.entries.map_or((0, 0), |entries| {
                (entries.page as usize * PAGE_TOKENS + entries.first, entries.count)
            });
            let counts = [entry, count, input.offers.len() / workspace.shape.probe_dim, offers];
            let work = &mut self.work[output * words..][..words];
            work[..4].copy_from_slice(cast_slice(&[before, slots.destination(output)]));
            work[4..8].copy_from_slice(&counts.map(|word| word as u32));
            for hook in 0..hooks {
                let of_hook = |strengths: &[f32]| strengths.get(hook).copied().unwrap_or(0.0);
                work[8 + hook] = of_hook(input.kv_strength).ln().to_bits();
                work[8 + hooks + hook] = of_hook(input.delta_strength).to_bits();
            }
        }
    }

    fn add_spans(&mut self, info: &BackendInfo, seq: &BatchEntry<'_>) {
        let spec = &info.spec;
        let end = (seq.cache_index + seq.tokens.len()).div_ceil(PAGE_TOKENS);
        let window_start = (seq.cache_index + 1).saturating_sub(spec.window) / PAGE_TOKENS;
        let tables = [
            (CacheKind::Full, seq.full_pages, 0),
            (CacheKind::Window, seq.window_pages, window_start),
        ];
        let pages = tables.map(|(kind, table, first)| {
            let origin = self.lists.len() as i32 - first as i32;
            if spec.layers.contains(&kind) {
                self.lists.extend(&table[first..end]);
            }
            origin
        });
        self.seqs.extend(recurrence(spec).map(|_| SeqInfo {
            first_token: self.tokens.len() as u32,
            tokens: seq.tokens.len() as u32,
            state_from: seq.state.and_then(|state| state.from).map_or(-1, |page| page as i32),
            state_to: seq.state.map_or(0, |state| state.to),
        }));
        let virtual_first = self.lists.len() as u32;
        let virtual_count = (seq.recalled.pages.len() + seq.synthesised.pages.len()) as u32;
        if virtual_count > 0 {
            self.lists.extend(cast_slice::<_, u32>(&[seq.recalled.layers, seq.synthesised.layers]));
            self.lists.push(seq.recalled.pages.len() as u32);
            for kind in [seq.recalled, seq.synthesised] {
                self.lists.extend(kind.pages.iter().flat_map(|page| [page.page, page.entries]));
            }
        }

        // The prefill kernel sums in another order, so a deterministic step decodes each token.
        let run = if info.options.deterministic { 1 } else { seq.tokens.len() };
        let queries = run * span_group(spec);
        let (spans, step) = match run {
            1 => (&mut self.decode_spans, 16),
            _ => (&mut self.prefill_spans, PREFILL_SPAN_QUERIES),
        };
        for token in (0..seq.tokens.len()).step_by(run) {
            spans.extend((0..queries).step_by(step).map(|first| Span {
                first_token: (self.tokens.len() + token) as u32,
                first_query: first as u32,
                query_end: queries.min(first + step) as u32,
                cache_index: (seq.cache_index + token) as u32,
                pages,
                virtual_first,
                virtual_count,
            }));
        }
    }

    fn add_tokens(
        &mut self,
        gpu: &Arc<Gpu>,
        info: &BackendInfo,
        seq: &BatchEntry<'_>,
        number: usize,
    ) -> Result<()> {
        let slot = &mut self.steering[seq.slot];
        let (hooks, hidden) = (info.options.hooked_layers.len(), info.spec.hidden_size);
        let steered = seq.steering.iter().any(Option::is_some);
        let steering = if steered { slot.sync(gpu, seq.steering, hooks, hidden)? } else { 0 };
        self.targets.extend(seq.outputs());
        for (index, &token) in seq.tokens.iter().enumerate() {
            let cache_index = seq.cache_index + index;
            let entry = |table: &[u32]| {
                table.get(cache_index / PAGE_TOKENS).map_or(-1, |&page| {
                    (page as usize * PAGE_TOKENS + cache_index % PAGE_TOKENS) as i32
                })
            };
            let mut output = -1;
            if index < seq.targets.len() || (seq.samples && index + 1 == seq.tokens.len()) {
                output = self.output_tokens.len() as i32;
                self.output_tokens.push(self.tokens.len() as u32);
            }
            self.tokens.push(TokenInfo {
                steering: if index >= seq.steered_from { steering } else { 0 },
                token,
                position: (seq.position + index) as u32,
                entry: [entry(seq.full_pages), entry(seq.window_pages)],
                output,
                seq: number as u32 + 1,
            });
        }
        Ok(())
    }
}
