//! The steps that both backends run: every batch size that picks different kernels, and every kind
//! of setting that a batch entry can carry.

use std::collections::HashMap;
use std::sync::Arc;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use ws_core::{
    Backend, BackendError, BatchEntry, CacheKind, Entries, Lora, LoraTarget, MAX_OFFERS, ModelSpec,
    PAGE_TOKENS, PageId, SamplingMetadata, StatePages, Steering, Tap, Token, VirtualPage,
    VirtualPages, Workspace, WorkspaceInput,
};
use ws_model::{Weights, synth};

pub const MAX_SEQUENCES: usize = 256;
pub const MAX_TOKENS: usize = 2048;
pub const NVIRT: usize = 4;

/// Sequence 0 is long, and sequence 1 crosses the window's edge. The others stay within a page.
const LONG_TOKENS: usize = 2400;
const LONG_SEQUENCES: usize = 2;
const BATCHED: &str = "batched decode";
const SHUFFLED: &str = "after spilling and moving pages";

/// An owned [`BatchEntry`].
#[derive(Clone)]
pub struct OwnedEntry {
    slot: usize,
    cache_index: usize,
    /// The entry's tokens, and the one after them.
    tokens: Vec<Token>,
    targets: usize,
    lora: Option<Arc<Lora>>,
    pages: Vec<PageId>,
    state: StatePages,
    /// Each with the layers that see them.
    recalled: (Vec<VirtualPage>, u128),
    synthesised: (Vec<VirtualPage>, u128),
    steering: Steering,
    pub taps: Vec<Tap>,
    /// Set for an entry that only reads its first layers.
    pub depth: Option<usize>,
    pub sampling: SamplingMetadata,
    pub latent: Option<OwnedWorkspaceInput>,
}

/// An owned [`WorkspaceInput`].
#[derive(Clone)]
pub struct OwnedWorkspaceInput {
    slots: Vec<f32>,
    offers: Vec<f32>,
    entries: Option<Entries>,
    kv_strength: Vec<f32>,
    delta_strength: Vec<f32>,
}

impl OwnedEntry {
    pub fn outputs(&self) -> usize {
        self.targets + 1
    }

    pub fn as_batch_entry(&self) -> BatchEntry<'_> {
        let length = self.tokens.len() - 1;
        BatchEntry {
            slot: self.slot,
            tokens: &self.tokens[..length],
            lora: self.lora.as_ref(),
            cache_index: self.cache_index,
            // Odd sequences get large positions, at which RoPE needs its full precision.
            position: self.cache_index + self.slot % 2 * 100_000,
            full_pages: &self.pages,
            window_pages: &self.pages,
            state: Some(self.state),
            recalled: VirtualPages { pages: &self.recalled.0, layers: self.recalled.1 },
            synthesised: VirtualPages { pages: &self.synthesised.0, layers: self.synthesised.1 },
            steering: &self.steering,
            steered_from: length / 2,
            taps: &self.taps,
            depth: self.depth,
            targets: &self.tokens[1..][..self.targets],
            samples: self.depth.is_none(),
            workspace: self.latent.as_ref().map(|latent| WorkspaceInput {
                slots: &latent.slots,
                offers: &latent.offers,
                entries: latent.entries,
                kv_strength: &latent.kv_strength,
                delta_strength: &latent.delta_strength,
            }),
        }
    }
}

pub struct Step {
    pub name: String,
    pub batch: Vec<OwnedEntry>,
    /// The earlier step that this one repeats after a rewind, and must equal exactly.
    pub repeats: Option<usize>,
    /// Whether [`shuffle_pages`] comes first.
    pub shuffles: bool,
    /// Whether its last entries take the slots that the step before left, in place of their own.
    pub carries_slots: bool,
}

/// Spills some pages of sequence 1, overwrites them, restores them elsewhere, and moves them back
/// with their keys rotated.
pub fn shuffle_pages(backend: &mut dyn Backend, entry: &OwnedEntry) -> Result<(), BackendError> {
    let (own, spare) = (pages_of(1), synthesised_page(MAX_SEQUENCES));
    let trips = [
        (CacheKind::Full, own[0]),
        (CacheKind::Full, synthesised_page(1)),
        (CacheKind::Window, own[9]),
    ];
    let state = entry.state.from.map(|page| (CacheKind::State, page));
    for (kind, page) in trips.into_iter().chain(state) {
        if backend.info().spec.layers.contains(&kind) {
            let spilled = backend.spill(kind, page)?;
            backend.move_pages(kind, &[(own[1], page)], 0)?;
            backend.restore(&spilled, spare)?;
            backend.move_pages(kind, &[(spare, page)], -1000)?;
            backend.move_pages(kind, &[(page, page)], 37)?;
        }
    }
    Ok(())
}

struct ScriptBuilder<'a> {
    spec: &'a ModelSpec,
    workspace: &'a Workspace,
    random: StdRng,
    /// Entries synthesised so far, for each sequence.
    synthesised: Vec<usize>,
    lengths: Vec<usize>,
    /// The state page after each (slot, cache index), and how many have been allocated.
    states: HashMap<(usize, usize), PageId>,
    state_count: PageId,
    steps: Vec<Step>,
}

/// The long sequences' pages are interleaved and run backward, so that no table is the identity.
fn pages_of(slot: usize) -> Vec<PageId> {
    let long_pages = LONG_TOKENS / PAGE_TOKENS;
    match slot < LONG_SEQUENCES {
        true => {
            (0..long_pages).rev().map(|page| (page * LONG_SEQUENCES + slot) as PageId).collect()
        }
        false => vec![(long_pages * LONG_SEQUENCES + slot) as PageId],
    }
}

fn synthesised_page(slot: usize) -> PageId {
    pages_of(MAX_SEQUENCES + slot)[0]
}

impl ScriptBuilder<'_> {
    fn values(&mut self, count: usize, range: std::ops::Range<f32>) -> Vec<f32> {
        (0..count).map(|_| self.random.random_range(range.clone())).collect()
    }

    fn latent(&mut self, slot: usize, length: usize) -> OwnedWorkspaceInput {
        let (workspace, first) = (self.workspace, self.synthesised[slot]);
        let (hooks, count) = (workspace.layers.len(), self.random.random_range(1..=NVIRT));
        let entries = (length == 1 && first + count < PAGE_TOKENS && self.spec.student.is_none())
            .then(|| Entries { page: synthesised_page(slot), first, count });
        self.synthesised[slot] += entries.map_or(0, |entries| entries.count);
        let offers =
            [0, 0, 1, MAX_OFFERS][self.random.random_range(0..4)] * workspace.shape.probe_dim;
        let mut strengths = || {
            self.values(hooks, -0.2..1.0)
                .into_iter()
                .map(|strength| strength.max(0.0))
                .collect::<Vec<_>>()
        };
        let (kv_strength, mut delta_strength) = (strengths(), strengths());
        // The last layer's router must see the residual that is captured there.
        delta_strength[hooks - 1] = 0.0;
        OwnedWorkspaceInput {
            slots: self.values(workspace.initial.len(), -1.0..1.0),
            offers: self.values(offers, -2.0..2.0),
            entries,
            kv_strength,
            delta_strength,
        }
    }

    fn sampling(&mut self) -> SamplingMetadata {
        let (spec, random) = (self.spec, &mut self.random);
        let logit_bias = (0..spec.vocab_size as Token).step_by(random.random_range(2..50));
        let logit_bias: Arc<[_]> =
            logit_bias.map(|token| (token, random.random_range(-5.0..5.0))).collect();
        let mask: Arc<[u32]> = (0..spec.mask_words())
            .map(|_| random.random::<u32>() & random.random::<u32>())
            .collect();
        SamplingMetadata {
            forced: random
                .random_bool(0.1)
                .then(|| random.random_range(0..spec.vocab_size as Token)),
            temperature: [0.0, 0.6, 1.0, 1.7][random.random_range(0..4)],
            top_k: [0, 0, 0, 1, 40][random.random_range(0..5)],
            top_p: [1.0, 1.0, 0.9, 0.3][random.random_range(0..4)],
            min_p: [0.0, 0.0, 0.05][random.random_range(0..3)],
            noise: random.random(),
            logit_bias: random.random_bool(0.5).then_some(logit_bias),
            mask: random.random_bool(0.5).then_some(mask),
            ..SamplingMetadata::default()
        }
    }

    fn entry(&mut self, slot: usize, length: usize, targets: usize) -> OwnedEntry {
        let (spec, cache_index) = (self.spec, self.lengths[slot]);
        self.lengths[slot] += length;
        let state = StatePages {
            from: self.states.get(&(slot, cache_index)).copied(),
            to: self.state_count,
        };
        self.states.insert((slot, cache_index + length), state.to);
        self.state_count += 1;
        // One direction in three is small, and one is large enough to be clipped.
        let size = [0.0, 0.2, 10.0][self.random.random_range(0..3)];
        let direction = (size > 0.0).then(|| {
            (0..spec.hidden_size).map(|_| self.random.random_range(-size..size)).collect()
        });
        // Once the long sequence is computed, some entries read its first pages as virtual KV.
        let shown = if self.lengths[0] >= 1024 && self.random.random_bool(0.4) { 3 } else { 0 };
        let recalled = pages_of(0).into_iter().take(if slot > 0 { shown } else { 0 });
        let recalled =
            recalled.map(|page| VirtualPage { page, entries: self.random.random() }).collect();
        let latent = self.random.random_bool(0.7).then(|| self.latent(slot, length));
        let entries = (1 << self.synthesised[slot]) - 1;
        let synthesised = vec![VirtualPage { page: synthesised_page(slot), entries }];
        let [recalled, synthesised] = [recalled, synthesised].map(|mut pages| {
            pages.retain(|page| page.entries != 0 && spec.student.is_none());
            pages
        });
        OwnedEntry {
            slot,
            cache_index,
            recalled: (recalled, self.random.random()),
            synthesised: (synthesised, self.workspace.layers.iter().map(|layer| 1 << layer).sum()),
            latent,
            tokens: (0..=length)
                .map(|_| self.random.random_range(0..spec.vocab_size as Token))
                .collect(),
            targets: targets.min(length - 1),
            lora: None,
            pages: pages_of(slot),
            state,
            steering: vec![direction],
            taps: Vec::new(),
            depth: None,
            sampling: self.sampling(),
        }
    }

    /// Adds a step with an entry for each (slot, token count), and as many targets as fit.
    fn step(&mut self, name: &str, shapes: impl IntoIterator<Item = (usize, usize)>) {
        let shapes: Vec<_> = shapes.into_iter().collect();
        let targets = 128 / shapes.iter().filter(|shape| shape.1 > 1).count().max(1);
        let batch =
            shapes.iter().map(|&(slot, length)| self.entry(slot, length, targets)).collect();
        let tokens: usize = shapes.iter().map(|shape| shape.1).sum();
        self.steps.push(Step {
            name: format!("{name} ({} rows, {tokens} tokens)", shapes.len()),
            batch,
            repeats: None,
            shuffles: name == SHUFFLED,
            carries_slots: name == BATCHED,
        });
    }

    /// Adds a step in which entries carry one sequence on. Those share its directions, and have no
    /// adapter.
    fn guessed(&mut self, shapes: impl IntoIterator<Item = (usize, usize)>) {
        let synthesised = self.synthesised.clone();
        self.step("guesses", shapes);
        self.synthesised = synthesised;
        let batch = self.steps.last_mut().map(|step| &mut step.batch[..]).unwrap_or_default();
        for entries in batch.chunk_by_mut(|a, b| a.slot == b.slot) {
            let steering = entries[0].steering.clone();
            for entry in entries {
                (entry.steering, entry.latent) = (steering.clone(), None);
                entry.synthesised.0.clear();
            }
        }
    }

    /// Adds a step whose entries take each of the LoRAs in turn, and then none.
    fn adapted(&mut self, loras: &[Arc<Lora>], shapes: impl IntoIterator<Item = (usize, usize)>) {
        self.step("LoRAs", shapes);
        let batch = self.steps.last_mut().map(|step| &mut step.batch[..]).unwrap_or_default();
        for (number, entry) in batch.iter_mut().enumerate() {
            entry.lora = loras.get(number % (loras.len() + 1)).cloned();
        }
    }

    /// Adds a step in which three entries of four have taps, and returns its entries.
    fn tapped(
        &mut self,
        name: &str,
        shapes: impl IntoIterator<Item = (usize, usize)>,
    ) -> &mut [OwnedEntry] {
        self.step(name, shapes);
        let batch = self.steps.last_mut().map(|step| &mut step.batch[..]).unwrap_or_default();
        for (_, entry) in batch.iter_mut().enumerate().filter(|(number, _)| number % 4 != 3) {
            let (tokens, clamps_top_k) = (entry.tokens.len() - 1, name == TOP_K);
            entry.taps = super::taps::random(&mut self.random, self.spec, tokens, clamps_top_k);
        }
        batch
    }
}

const TOP_K: &str = "clamps of top-k SAEs";

pub fn build(weights: &Weights, workspace: &Workspace) -> Vec<Step> {
    let spec = &weights.spec;
    let mut builder = ScriptBuilder {
        spec,
        random: StdRng::seed_from_u64(1),
        workspace,
        synthesised: vec![0; MAX_SEQUENCES],
        lengths: vec![0; MAX_SEQUENCES],
        states: HashMap::new(),
        state_count: 0,
        steps: Vec::new(),
    };
    for length in [1, 2, 3, 7, 14, 30, 60, 9] {
        builder.step("first chunks", [(1, length)]);
    }
    let before_edge = builder.steps.len();
    for _ in 0..4 {
        builder.step("decode across the window's edge", [(1, 1)]);
    }
    let batch = builder.steps[before_edge].batch.clone();
    builder.steps.push(Step {
        name: "rewind".into(),
        batch,
        repeats: Some(before_edge),
        shuffles: false,
        carries_slots: false,
    });
    builder.lengths[1] -= 3;
    builder.step("prefill after a rewind", [(1, 200)]);

    builder.step(SHUFFLED, [(1, 1)]);
    builder.step("long prefill", [(0, 1100)]);
    builder.step("mixed", [(2, 1), (0, 1000), (1, 1), (3, 5)]);
    builder.step("many prompts", (4..100).map(|slot| (slot, 2 + slot % 5)));
    builder.step("deep decode", [(0, 1)]);
    for size in [2, 3, 8, 13, 32, 50, 100, MAX_SEQUENCES] {
        builder.step(BATCHED, (0..size).map(|slot| (slot, 1)));
    }

    if !spec.layers.contains(&CacheKind::State) {
        builder.guessed([(0, 1); 6].into_iter().chain([(1, 1); 2]));
        builder.guessed([(1, 20)].into_iter().chain([(1, 1); 40]));
    }

    let sparse = |target| if matches!(target, LoraTarget::Value | LoraTarget::Up) { 33 } else { 0 };
    let loras =
        [synth::lora(weights, |target| 3 + target as usize, 0), synth::lora(weights, sparse, 1)];
    let loras = loras.map(Arc::new);
    builder.adapted(&loras, [(103, 9), (1, 150), (104, 3)]);
    for size in [1, 5, 20] {
        builder.adapted(&loras, (0..size).map(|slot| (103 + slot, 1)));
    }

    builder.tapped("tapped prompts", [(0, 200), (2, 1), (100, 9), (101, 3)]);
    for size in [1, 5, 8, 20, 64] {
        builder.tapped("tapped decode", (0..size).map(|slot| (slot, 1)));
    }
    builder.tapped(TOP_K, [(0, 30), (2, 1), (100, 9)]);
    builder.tapped(TOP_K, (0..8).map(|slot| (slot, 1)));
    // This comes last, since it leaves the later layers' KV undefined.
    for entry in builder.tapped("the first layer alone", [(1, 40), (102, 5)]) {
        (entry.depth, entry.targets, entry.latent) = (Some(1), 0, None);
        entry.taps.iter_mut().for_each(|tap| tap.point.layer = 0);
    }
    builder.steps
}
