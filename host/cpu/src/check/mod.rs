//! Holds callers to the [`ws_core::Backend`] contract, so that a mistake is an error that names
//! it, and not a panic or a quietly wrong answer.

use std::collections::HashSet;

use ws_core::{
    BackendError, BackendInfo, BackendOptions, BatchEntry, CacheKind, ModelSpec, PageId,
    SamplingMetadata, Token,
};

use crate::cache::{live_pages, page_table};

/// Returns an error with the message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(BackendError::Unsupported(format!($($message)+)));
        }
    };
}

// Declared after the macro, which it uses.
mod workspace;

pub(crate) fn options(spec: &ModelSpec, options: &BackendOptions) -> Result<(), BackendError> {
    let (sequences, tokens) = (options.max_sequences, options.max_step_tokens);
    require!(
        (1..=tokens).contains(&sequences),
        "expected 1 to {tokens} sequences in a step of {tokens} tokens, found {sequences}"
    );
    let (hooked, layers) = (&options.hooked_layers, spec.layers.len());
    require!(
        hooked.is_sorted_by(|a, b| a < b) && hooked.iter().all(|&layer| layer < layers),
        "expected ascending hooked layers below {layers}, found {hooked:?}"
    );
    let ratio = options.max_write_ratio;
    require!(ratio >= 0.0, "expected a write ratio of at least 0, found {ratio}");
    options.workspace.as_deref().map_or(Ok(()), |given| workspace::parameters(spec, hooked, given))
}

pub(crate) fn step(info: &BackendInfo, batch: &[BatchEntry<'_>]) -> Result<(), BackendError> {
    let tokens: usize = batch.iter().map(|seq| seq.tokens.len()).sum();
    let limit = info.options.max_step_tokens;
    require!(tokens <= limit, "expected at most {limit} tokens in a step, found {tokens}");
    let outputs: usize = batch.iter().map(count_outputs).sum();
    let limit = info.options.max_outputs();
    require!(outputs <= limit, "expected at most {limit} outputs in a step, found {outputs}");
    let mut slots = HashSet::new();
    let mut end = None;
    for seq in batch {
        index("slot", seq.slot, info.options.max_sequences)?;
        let carries_on = end == Some((seq.slot, seq.cache_index))
            && info.spec.student.is_none()
            && info.spec.delta.is_none();
        require!(slots.insert(seq.slot) || carries_on, "two rows have slot {}", seq.slot);
        end = Some((seq.slot, seq.cache_index + seq.tokens.len()));
        contents(&info.spec, seq)?;
        pages(info, seq)?;
        workspace::input(info, seq)?;
    }
    Ok(())
}

pub(crate) fn moves(
    info: &BackendInfo,
    kind: CacheKind,
    moves: &[(PageId, PageId)],
) -> Result<(), BackendError> {
    let mut targets = HashSet::new();
    for &(source, target) in moves {
        page(info, kind, source)?;
        page(info, kind, target)?;
        require!(targets.insert(target), "page {target} is the target of two moves");
    }
    for &(source, target) in moves {
        require!(
            source == target || !targets.contains(&source),
            "page {source} is both a source and another move's target"
        );
    }
    Ok(())
}

pub(crate) fn page(info: &BackendInfo, kind: CacheKind, page: PageId) -> Result<(), BackendError> {
    let what = ["a full-attention page", "a window page", "a state page"][kind as usize];
    index(what, page as usize, info.pools.of(kind))
}

pub(crate) fn index(what: &str, found: usize, count: usize) -> Result<(), BackendError> {
    require!(found < count, "expected {what} to be below {count}, found {found}");
    Ok(())
}

fn count_outputs(seq: &BatchEntry<'_>) -> usize {
    seq.targets.len() + usize::from(seq.samples)
}

fn token(spec: &ModelSpec, token: Token) -> Result<(), BackendError> {
    index("a token id", token as usize, spec.vocab_size)
}

fn contents(spec: &ModelSpec, seq: &BatchEntry<'_>) -> Result<(), BackendError> {
    let (tokens, outputs) = (seq.tokens.len(), count_outputs(seq));
    require!(tokens > 0, "a row has no tokens");
    require!(outputs <= tokens, "expected at most {tokens} outputs of a row, found {outputs}");
    index("a place or position", seq.cache_index.max(seq.position), u32::MAX as usize)?;
    seq.tokens.iter().chain(seq.targets).try_for_each(|&id| token(spec, id))?;
    index("the number of taps", seq.taps.len(), ws_core::MAX_TAPS + 1)?;
    require!(seq.depth.is_none() || outputs == 0, "a row that skips layers has outputs");
    let depth = seq.depth.unwrap_or(spec.layers.len());
    index("a depth", depth, spec.layers.len() + 1)?;
    for tap in seq.taps {
        index("a tap's layer", tap.point.layer, depth)?;
        index("the end of a tap's tokens", tap.tokens.end, tokens + 1)?;
    }
    let tapping = seq.taps.iter().flat_map(|tap| tap.op.vectors()).flatten();
    for direction in seq.steering.iter().flatten().chain(tapping) {
        let (width, found) = (spec.hidden_size, direction.len());
        require!(found == width, "expected a direction of {width} numbers, found {found}");
    }
    Ok(())
}

pub(crate) fn sampling(spec: &ModelSpec, sampling: &SamplingMetadata) -> Result<(), BackendError> {
    let logit_bias = sampling.logit_bias.as_deref().unwrap_or_default();
    let mut named = logit_bias.iter().map(|&(id, _)| id).chain(sampling.forced);
    named.try_for_each(|id| token(spec, id))?;
    for mask in sampling.mask.iter().chain(&sampling.seen) {
        let (words, found) = (spec.mask_words(), mask.len());
        require!(found == words, "expected a mask of {words} words, found {found}");
    }
    Ok(())
}

fn pages(info: &BackendInfo, seq: &BatchEntry<'_>) -> Result<(), BackendError> {
    for kind in [CacheKind::Full, CacheKind::Window] {
        if info.spec.count_layers(kind) == 0 {
            continue;
        }
        let (table, live) = (page_table(seq, kind), live_pages(&info.spec, seq, kind));
        let (needed, found) = (live.end, table.len());
        require!(
            found >= needed,
            "expected {needed} entries in a {kind:?} page table, found {found}"
        );
        table[live].iter().try_for_each(|&id| page(info, kind, id))?;
    }
    if info.spec.layers.contains(&CacheKind::State) {
        let (cache_index, found) = (seq.cache_index, seq.state);
        require!(
            found
                .is_some_and(|state| state.from != Some(state.to)
                    && state.from.is_none() == (cache_index == 0)),
            "expected a state page to write, and past place 0 another to read; found {found:?} at place {cache_index}"
        );
        let mut ids = found.iter().flat_map(|state| state.from.into_iter().chain([state.to]));
        ids.try_for_each(|id| page(info, CacheKind::State, id))?;
    }
    let hooked = info.options.hooked_mask();
    for shown in seq.virtual_pages() {
        index("a virtual page", shown.page as usize, info.pools.full)?;
    }
    require!(
        seq.synthesised.layers & !hooked == 0,
        "expected synthesised pages within the hooked layers {hooked:#b}, found {:#b}",
        seq.synthesised.layers
    );
    Ok(())
}
