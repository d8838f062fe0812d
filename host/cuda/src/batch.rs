//! Writes a step's rows as the description that kernels read. The structs mirror the kernels' own.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable, cast_slice};
use ws_core::{
    BackendInfo, BatchEntry, CacheKind, PAGE_TOKENS, SamplingMetadata, Token, WorkspaceInput,
};

use crate::driver::{Address, Gpu, Result};
use crate::pass::{PREFILL_SPAN_QUERIES, decode_spans};
use crate::slots::Slot;
use crate::student::RowInfo;
use crate::workspace::work_words;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct TokenInfo {
    steering: Address,
    token: Token,
    position: u32,
    entry: [i32; 2],
    output: i32,
    row: u32,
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

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct DrawInfo {
    offsets: Address,
    mask: Address,
    noise: u64,
    offset_count: u32,
    forced: i32,
    temperature: f32,
    top_p: f32,
    min_p: f32,
    top_k: u32,
}

/// All that a step's launches depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub tokens: usize,
    /// For a student, one for each row, however long.
    pub decode_spans: usize,
    pub prefill_spans: usize,
    pub outputs: usize,
    /// Whether any row has a workspace. What each does with it is data.
    pub workspace: bool,
}

/// Where each part of a description lies.
pub struct Layout {
    pub tokens: Address,
    pub decode_spans: Address,
    pub prefill_spans: Address,
    pub work: Address,
    pub draws: Address,
    pub sources: Address,
    /// Last, because only its length is not fixed by the shape.
    pub lists: Address,
}

impl Shape {
    /// The graph that serves this many one-token rows.
    pub fn decode(info: &BackendInfo, rows: usize) -> Self {
        let size = if rows <= 16 { rows.next_power_of_two() } else { rows.next_multiple_of(16) };
        let size = size.min(info.options.max_sequences);
        Self {
            tokens: size,
            decode_spans: size * decode_spans(&info.spec),
            prefill_spans: 0,
            outputs: size,
            workspace: false,
        }
    }

    /// A bound on every step.
    pub fn largest(info: &BackendInfo) -> Self {
        let (spec, options) = (&info.spec, &info.options);
        let queries = options.max_step_tokens * spec.heads / spec.kv_heads;
        Self {
            tokens: options.max_step_tokens,
            decode_spans: options.max_sequences * decode_spans(spec),
            prefill_spans: queries / PREFILL_SPAN_QUERIES + options.max_sequences,
            outputs: options.max_outputs(),
            workspace: options.workspace.is_some(),
        }
    }

    fn work_words(&self, info: &BackendInfo) -> usize {
        info.options.workspace.as_deref().filter(|_| self.workspace).map_or(0, work_words)
            * self.outputs
    }

    pub fn layout(&self, info: &BackendInfo, tokens: Address) -> Layout {
        let decode_spans = tokens + (self.tokens * size_of::<TokenInfo>()) as u64;
        let prefill_spans = decode_spans + (self.decode_spans * size_of::<Span>()) as u64;
        let work = prefill_spans + (self.prefill_spans * size_of::<Span>()) as u64;
        let draws = work + 4 * self.work_words(info) as u64;
        let sources = draws + (self.outputs * size_of::<DrawInfo>()) as u64;
        Layout {
            tokens,
            decode_spans,
            prefill_spans,
            work,
            draws,
            sources,
            lists: sources + 4 * self.outputs as u64,
        }
    }
}

/// A step's description, rebuilt in place for each step.
#[derive(Default)]
pub struct Batch {
    tokens: Vec<TokenInfo>,
    decode_spans: Vec<Span>,
    prefill_spans: Vec<Span>,
    work: Vec<u32>,
    draws: Vec<DrawInfo>,
    sources: Vec<u32>,
    lists: Vec<u32>,
    slots: Vec<Slot>,
    /// How many outputs are not padding.
    pub outputs: usize,
}

fn forced(token: Token) -> DrawInfo {
    DrawInfo { forced: token as i32, ..DrawInfo::zeroed() }
}

impl Batch {
    /// Describes the rows, and sends the settings that have changed.
    pub fn build(
        &mut self,
        gpu: &Arc<Gpu>,
        info: &BackendInfo,
        rows: &[BatchEntry<'_>],
    ) -> Result<Shape> {
        self.slots.resize_with(info.options.max_sequences, Slot::default);
        self.tokens.clear();
        self.decode_spans.clear();
        self.prefill_spans.clear();
        self.work.clear();
        self.draws.clear();
        self.sources.clear();
        self.lists.clear();
        for (number, row) in rows.iter().enumerate() {
            self.add_spans(info, row);
            self.add_tokens(gpu, info, row, number)?;
            row.workspace.iter().for_each(|workspace| self.add_work(info, workspace));
        }
        self.outputs = self.draws.len();
        let workspace = !self.work.is_empty();
        let shape = match self.tokens.len() == rows.len() {
            true => Shape { workspace, ..Shape::decode(info, rows.len()) },
            false => Shape {
                tokens: self.tokens.len(),
                decode_spans: self.decode_spans.len(),
                prefill_spans: self.prefill_spans.len(),
                outputs: self.outputs,
                workspace,
            },
        };
        self.work.resize(shape.work_words(info), 0);
        self.tokens
            .resize(shape.tokens, TokenInfo { entry: [-1; 2], output: -1, ..TokenInfo::zeroed() });
        self.decode_spans.resize(shape.decode_spans, Span::zeroed());
        self.draws.resize(shape.outputs, forced(0));
        self.sources.resize(shape.outputs, 0);
        Ok(shape)
    }

    /// The index of the row that a token of the step belongs to; none for padding.
    pub fn row_of(&self, token: usize) -> Option<usize> {
        (self.tokens.get(token)?.row as usize).checked_sub(1)
    }

    /// The description's parts, in the order of [`Layout`].
    pub fn parts(&self) -> [&[u8]; 7] {
        [
            cast_slice(&self.tokens),
            cast_slice(&self.decode_spans),
            cast_slice(&self.prefill_spans),
            cast_slice(&self.work),
            cast_slice(&self.draws),
            cast_slice(&self.sources),
            cast_slice(&self.lists),
        ]
    }

    /// Writes the `WorkInfo` of the newest output. Those of outputs without one are zero.
    fn add_work(&mut self, info: &BackendInfo, row: &WorkspaceInput<'_>) {
        let Some(workspace) = &info.options.workspace else { return };
        self.work.resize((self.draws.len() - 1) * work_words(workspace), 0);
        let (entry, count) = row.entries.map_or((0, 0), |entries| {
            (entries.page as usize * PAGE_TOKENS + entries.first, entries.count)
        });
        self.work.extend(
            [1, entry, count, row.offers.len() / workspace.shape.probe_dim, self.lists.len()]
                .map(|word| word as u32),
        );
        self.lists.extend_from_slice(cast_slice(row.offers));
        let hooks = 0..workspace.layers.len();
        let of_hook = |strengths: &[f32], hook: usize| strengths.get(hook).copied().unwrap_or(0.0);
        self.work.extend(hooks.clone().map(|hook| of_hook(row.kv_strength, hook).ln().to_bits()));
        self.work.extend(hooks.map(|hook| of_hook(row.delta_strength, hook).to_bits()));
        self.work.extend_from_slice(cast_slice(row.slots));
    }

    fn add_spans(&mut self, info: &BackendInfo, row: &BatchEntry<'_>) {
        let spec = &info.spec;
        let end = (row.cache_index + row.tokens.len()).div_ceil(PAGE_TOKENS);
        let window_start = (row.cache_index + 1).saturating_sub(spec.window) / PAGE_TOKENS;
        let tables = [
            (CacheKind::Full, row.full_pages, 0),
            (CacheKind::Window, row.window_pages, window_start),
        ];
        let pages = tables.map(|(kind, table, first)| {
            let origin = self.lists.len() as i32 - first as i32;
            if spec.layers.contains(&kind) {
                self.lists.extend(&table[first..end]);
            }
            origin
        });
        if spec.student.is_some() {
            let described = RowInfo::new(row, self.tokens.len(), pages);
            return self.decode_spans.push(bytemuck::cast(described));
        }
        let virtual_first = self.lists.len() as u32;
        for page in row.virtual_pages {
            self.lists.extend([page.page, page.entries, page.synthesised.into()]);
            self.lists.extend([0, 32, 64, 96].map(|shift| (page.layers >> shift) as u32));
        }

        let queries = row.tokens.len() * spec.heads / spec.kv_heads;
        let (spans, step) = match row.tokens.len() {
            1 => (&mut self.decode_spans, 16),
            _ => (&mut self.prefill_spans, PREFILL_SPAN_QUERIES),
        };
        spans.extend((0..queries).step_by(step).map(|first| Span {
            first_token: self.tokens.len() as u32,
            first_query: first as u32,
            query_end: queries.min(first + step) as u32,
            cache_index: row.cache_index as u32,
            pages,
            virtual_first,
            virtual_count: row.virtual_pages.len() as u32,
        }));
    }

    fn add_tokens(
        &mut self,
        gpu: &Arc<Gpu>,
        info: &BackendInfo,
        row: &BatchEntry<'_>,
        number: usize,
    ) -> Result<()> {
        let slot = &mut self.slots[row.slot];
        let steering = match row.steering.iter().any(Option::is_some) {
            true => slot.steering(
                gpu,
                row.steering,
                info.options.hooked_layers.len(),
                info.spec.hidden_size,
            )?,
            false => 0,
        };
        let last_draw =
            row.sampling.as_ref().map(|sampling| describe_draw(gpu, slot, sampling)).transpose()?;
        for (index, &token) in row.tokens.iter().enumerate() {
            let cache_index = row.cache_index + index;
            let entry = |table: &[u32]| {
                table.get(cache_index / PAGE_TOKENS).map_or(-1, |&page| {
                    (page as usize * PAGE_TOKENS + cache_index % PAGE_TOKENS) as i32
                })
            };
            let sampling = row
                .targets
                .get(index)
                .copied()
                .map(forced)
                .or(last_draw.filter(|_| index + 1 == row.tokens.len()));
            let output = sampling.map_or(-1, |sampling| {
                self.draws.push(sampling);
                self.sources.push(self.tokens.len() as u32);
                self.draws.len() as i32 - 1
            });
            self.tokens.push(TokenInfo {
                steering: if index >= row.steered_from { steering } else { 0 },
                token,
                position: (row.position + index) as u32,
                entry: [entry(row.full_pages), entry(row.window_pages)],
                output,
                row: number as u32 + 1,
            });
        }
        Ok(())
    }
}

fn describe_draw(gpu: &Arc<Gpu>, slot: &mut Slot, sampling: &SamplingMetadata) -> Result<DrawInfo> {
    if let Some(token) = sampling.forced {
        return Ok(forced(token));
    }
    Ok(DrawInfo {
        offsets: sampling
            .logit_bias
            .as_ref()
            .map_or(Ok(0), |offsets| slot.offsets(gpu, offsets))?,
        mask: sampling.mask.as_ref().map_or(Ok(0), |mask| slot.mask(gpu, mask))?,
        noise: sampling.noise,
        offset_count: sampling.logit_bias.as_ref().map_or(0, |offsets| offsets.len() as u32),
        forced: -1,
        temperature: sampling.temperature,
        top_p: sampling.top_p,
        min_p: sampling.min_p,
        top_k: sampling.top_k,
    })
}
