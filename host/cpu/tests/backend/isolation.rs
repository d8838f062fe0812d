//! Seeded properties: a token sees neither its future nor another batch entry's pages. Each backend
//! is kept from case to case, so its pages are full of what earlier cases left.

use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use ws_core::{
    Backend, BatchEntry, Entries, Output, PageId, Token, VirtualPage, VirtualPages, Workspace,
    WorkspaceInput,
};
use ws_cpu::{CpuBackend, Precision};
use ws_model::synth;

use crate::support::{
    ENTRIES, adapted, assert_same, exact, gpt_oss, seq, shown, start_with, synthesis, to_hooked,
};

const CASES: u64 = 8;

fn random_tokens(random: &mut StdRng, len: usize) -> Vec<Token> {
    (0..len).map(|_| random.random_range(0..1000)).collect()
}

fn shuffled_pages(random: &mut StdRng) -> Vec<PageId> {
    let mut pages: Vec<PageId> = (0..12).collect();
    pages.shuffle(random);
    pages
}

#[test]
fn no_token_attends_to_its_future() {
    for spec in [gpt_oss(), synth::tiny_llama()] {
        let mut backend = exact(&spec);
        for seed in 0..CASES {
            let mut random = StdRng::seed_from_u64(seed);
            let (known, later) = (random.random_range(1..60), random.random_range(1..30));
            let (past, targets) =
                (random_tokens(&mut random, known), random_tokens(&mut random, known));
            let mut score = |future: usize| {
                let tokens = [past.clone(), random_tokens(&mut random, future)].concat();
                let pages = shuffled_pages(&mut random);
                let scored = BatchEntry {
                    full_pages: &pages,
                    window_pages: &pages,
                    targets: &targets,
                    samples: false,
                    ..seq(&tokens, 0)
                };
                backend.step(&[scored]).unwrap()
            };
            assert_same(&score(later), &score(0));
        }
    }
}

/// A prompt and a recalled text, in four pages of which the last is for synthesised entries.
struct Sequence {
    tokens: Vec<Token>,
    recalled: Vec<Token>,
    pages: Vec<PageId>,
    virtual_pages: [VirtualPage; 2],
    slots: Vec<f32>,
}

impl Sequence {
    fn new(random: &mut StdRng, workspace: &Workspace, pages: &[PageId]) -> Self {
        let (len, recalled): (usize, usize) =
            (random.random_range(2..64), random.random_range(1..32));
        let entries = random.random::<u32>() & ((1u32 << recalled) - 1);
        let text = VirtualPage { page: pages[2], entries };
        Self {
            tokens: random_tokens(random, len),
            recalled: random_tokens(random, recalled),
            pages: pages.to_vec(),
            virtual_pages: [text, shown(pages[3])[0]],
            slots: workspace.initial.iter().map(|_| random.random_range(-1.0..1.0)).collect(),
        }
    }

    /// The batch entries that encode the recalled text, read the prompt, and run the last token
    /// hooked.
    fn entries<'a>(&'a self, slot: usize, workspace: &'a Workspace) -> [BatchEntry<'a>; 3] {
        let last = self.tokens.len() - 1;
        let (own, text) = (&self.pages[..2], &self.pages[2..3]);
        let recalled = VirtualPages { pages: &self.virtual_pages[..1], layers: u128::MAX };
        let plain =
            BatchEntry { slot, full_pages: own, window_pages: own, ..seq(&self.tokens[..last], 0) };
        let inputs = WorkspaceInput {
            slots: &self.slots,
            entries: Some(Entries { page: self.pages[3], ..ENTRIES }),
            delta_strength: &[1.0, 1.0],
            ..synthesis(workspace, &[1.0, 1.0])
        };
        [
            BatchEntry {
                tokens: &self.recalled,
                full_pages: text,
                window_pages: text,
                ..plain.clone()
            },
            BatchEntry { recalled, ..plain.clone() },
            BatchEntry {
                tokens: &self.tokens[last..],
                cache_index: last,
                position: last,
                recalled,
                synthesised: to_hooked(&self.virtual_pages[1..]),
                workspace: Some(inputs),
                ..plain
            },
        ]
    }
}

/// Runs the sequences side by side, and returns each one's outputs.
fn run(
    backend: &mut CpuBackend,
    workspace: &Workspace,
    sequences: &[Sequence],
) -> Vec<Vec<Output>> {
    let steps: Vec<Vec<Output>> = (0..3)
        .map(|step: usize| {
            let batch: Vec<BatchEntry<'_>> = sequences
                .iter()
                .enumerate()
                .map(|(slot, sequence)| sequence.entries(slot, workspace)[step].clone())
                .collect();
            backend.step(&batch).unwrap()
        })
        .collect();
    (0..sequences.len()).map(|index| steps.iter().map(|outputs| outputs[index]).collect()).collect()
}

#[test]
fn no_sequence_attends_to_the_real_recalled_or_synthesised_pages_of_another() {
    for spec in [gpt_oss(), synth::tiny_llama()] {
        let workspace = adapted(&spec);
        let mut shared = start_with(&spec, Precision::F32, &workspace);
        let mut private = start_with(&spec, Precision::F32, &workspace);
        for seed in 0..CASES {
            let mut random = StdRng::seed_from_u64(seed);
            let pages = shuffled_pages(&mut random);
            let sequences: Vec<Sequence> = pages
                .chunks(4)
                .map(|pages| Sequence::new(&mut random, &workspace, pages))
                .collect();
            let watched = random.random_range(0..sequences.len());
            let together = run(&mut shared, &workspace, &sequences);
            let alone = run(&mut private, &workspace, &sequences[watched..=watched]);
            assert_same(&together[watched], &alone[0]);
        }
    }
}
