//! Checks that a token's results have the same bits in any batch, chunk or run of guesses.

use anyhow::Result;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use ws_core::{Backend, BatchEntry, CacheKind, Output, PAGE_TOKENS, PageId, StatePages, Token};

/// Long enough for attention to split its pages several ways.
const PROMPT: usize = 1100;
const REPLY: usize = 24;
const PAGES: usize = (PROMPT + REPLY).div_ceil(PAGE_TOKENS);

/// One way to compute the same sequence.
struct Schedule {
    /// The most prompt tokens in a step.
    chunk: usize,
    /// The reply's tokens in a step.
    run: usize,
    /// Whether those are entries of their own.
    are_guesses: bool,
    /// How many other sequences decode beside it.
    others: usize,
}

/// The outputs of the reply's tokens.
fn run(backend: &mut dyn Backend, tokens: &[Token], schedule: &Schedule) -> Result<Vec<Output>> {
    let pages: Vec<PageId> = (0..(PAGES + schedule.others) as PageId).collect();
    let ends = (schedule.chunk..PROMPT).step_by(schedule.chunk);
    let ends = ends.chain((PROMPT..=PROMPT + REPLY).step_by(schedule.run));
    let (mut start, mut outputs) = (0, Vec::new());
    for (step, end) in (0..).zip(ends) {
        let own = |range: std::ops::Range<usize>| BatchEntry {
            tokens: &tokens[range.clone()],
            cache_index: range.start,
            position: range.start,
            full_pages: &pages[..PAGES],
            window_pages: &pages[..PAGES],
            state: Some(StatePages { from: (step > 0).then_some(1 - step % 2), to: step % 2 }),
            targets: if start < PROMPT { &[] } else { &tokens[range.start + 1..=range.end] },
            ..BatchEntry::default()
        };
        let other = |slot: usize| BatchEntry {
            slot,
            tokens: &tokens[slot..=slot],
            full_pages: &pages[PAGES + slot - 1..],
            window_pages: &pages[PAGES + slot - 1..],
            state: Some(StatePages { from: None, to: 1 + slot as PageId }),
            samples: true,
            ..BatchEntry::default()
        };
        let mut batch: Vec<_> = (1..=schedule.others).map(other).collect();
        match schedule.are_guesses && start >= PROMPT {
            true => batch.extend((start..end).map(|index| own(index..index + 1))),
            false => batch.push(own(start..end)),
        }
        outputs.extend(backend.step(&batch)?.into_iter().skip(schedule.others));
        start = end;
    }
    Ok(outputs)
}

/// Returns a fault for each schedule whose outputs differ from those of a lone sequence.
pub fn check(backend: &mut dyn Backend) -> Result<Vec<String>> {
    let (spec, mut random) = (backend.info().spec.clone(), StdRng::seed_from_u64(3));
    let tokens: Vec<Token> =
        (0..=PROMPT + REPLY).map(|_| random.random_range(0..spec.vocab_size as Token)).collect();
    let schedule = |(chunk, run, are_guesses, others)| Schedule { chunk, run, are_guesses, others };
    let expected = run(backend, &tokens, &schedule((PROMPT, 1, false, 0)))?;
    let mut faults = Vec::new();
    for (chunk, length, are_guesses, others) in [
        (300, 1, false, 1),
        (61, 1, false, 7),
        (512, 1, false, 20),
        (PROMPT, 1, false, 100),
        (PROMPT, 3, false, 0),
        (PROMPT, REPLY, false, 40),
        (PROMPT, 4, !spec.layers.contains(&CacheKind::State), 0),
        (PROMPT, 12, !spec.layers.contains(&CacheKind::State), 0),
    ] {
        let found = run(backend, &tokens, &schedule((chunk, length, are_guesses, others)))?;
        if found != expected {
            let gaps = found.iter().zip(&expected).map(|(a, b)| (a.logprob - b.logprob).abs());
            faults.push(format!(
                "in chunks of {chunk} and runs of {length}, beside {others} sequences: a logprob moved by {}",
                gaps.fold(0.0, f32::max)
            ));
        }
    }
    Ok(faults)
}
