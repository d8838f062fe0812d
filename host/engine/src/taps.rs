//! Turns a sequence's edits and readouts into the taps of each chunk, and files what those read.

use std::ops::Range;
use std::sync::Arc;

use ws_core::{Backend, BackendError, Op, Tap};

use crate::control::Readout;
use crate::tokens::SequenceTokens;
use crate::{Edit, Pooling, Positions};

/// The taps of one chunk.
#[derive(Default)]
pub(crate) struct TapPlan {
    pub taps: Vec<Tap>,
    /// For each tap that reads: its readout's index, and whether it reads the prompt.
    readings: Vec<(usize, bool)>,
    /// The ordinal after the chunk's last.
    read_until: usize,
}

#[derive(Clone)]
pub(crate) struct SequenceTaps {
    edits: Arc<[Edit]>,
    /// The first position whose pass has had an edit.
    first_edited: usize,
    /// Whether the edits have changed since the first pass, which then cannot be repeated.
    pub have_changed: bool,
    /// The first ordinal that the readouts lack.
    read_until: usize,
}

/// The runs of a chunk's tokens that are wanted.
fn runs(length: usize, is_wanted: impl Fn(usize) -> bool) -> impl Iterator<Item = Range<usize>> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    for index in (0..length).filter(|&index| is_wanted(index)) {
        match runs.last_mut().filter(|run| run.end == index) {
            Some(run) => run.end += 1,
            None => runs.push(index..index + 1),
        }
    }
    runs.into_iter()
}

impl SequenceTaps {
    pub fn new() -> Self {
        Self { edits: Arc::default(), first_edited: usize::MAX, have_changed: false, read_until: 0 }
    }

    /// Replaces the edits, for the passes from position `from` on. True if that is a change.
    pub fn set_edits(&mut self, edits: Vec<Edit>, from: usize, prompt: usize) -> bool {
        if *self.edits == *edits {
            return false;
        }
        let first_of = |edit: &Edit| match &edit.positions {
            Positions::All => Some(0),
            Positions::Reply => Some(prompt - 1),
            listed => listed.listed(prompt).min().map(|first| first.max(0) as usize),
        };
        let first = edits.iter().filter_map(first_of).min().unwrap_or(usize::MAX);
        self.first_edited = self.first_edited.min(first.max(from));
        self.have_changed |= from > 0;
        self.edits = edits.into();
        true
    }

    /// Whether some edit leaves out the prompt without naming its positions.
    pub fn spares_prompt(&self) -> bool {
        self.edits.iter().any(|edit| edit.positions == Positions::Reply)
    }

    /// How many tokens from the start are sure to have had no edit.
    pub fn unedited_len(&self, tokens: &SequenceTokens) -> usize {
        match self.first_edited {
            usize::MAX => usize::MAX,
            first => first.saturating_sub(tokens.num_evicted()),
        }
    }

    /// How many tokens from the start can be skipped without a readout's missing them.
    pub fn read_len(&self, readouts: &[Readout], tokens: &SequenceTokens) -> usize {
        let reads_all = |it: &Readout| matches!(it.pooling, Some(Pooling::All | Pooling::Mean));
        match self.read_until < tokens.prompt_end() && readouts.iter().any(reads_all) {
            true => 0,
            false => usize::MAX,
        }
    }

    /// The taps for the tokens at these cache indexes, or for so many tokens of recalled text.
    pub fn plan(
        &self,
        readouts: &[Readout],
        tokens: &SequenceTokens,
        range: Range<usize>,
        is_recall: bool,
        samples: bool,
    ) -> TapPlan {
        let mut plan = TapPlan { read_until: self.read_until, ..TapPlan::default() };
        if self.edits.is_empty() && readouts.is_empty() {
            return plan;
        }
        let prompt = tokens.real_prompt_length();
        let positions: Vec<_> =
            range.clone().map(|index| tokens.position(index).filter(|_| !is_recall)).collect();
        for Edit { point, positions: wanted, op } in self.edits.iter() {
            let is_wanted = |position: Option<usize>| match wanted {
                Positions::All => true,
                Positions::Reply => position >= Some(prompt - 1),
                listed => listed
                    .listed(prompt)
                    .any(|at| usize::try_from(at).ok().is_some_and(|at| Some(at) == position)),
            };
            let runs = runs(positions.len(), |index| is_wanted(positions[index]));
            plan.taps.extend(runs.map(|tokens| Tap { point: *point, tokens, op: op.clone() }));
        }
        let unread = if is_recall { 0..0 } else { self.read_until..tokens.prompt_end() };
        for (index, readout) in readouts.iter().enumerate() {
            let Readout { member, is_required, point, op, pooling, .. } = readout;
            let of_prompt = runs(positions.len(), |at| {
                let is_wanted = match pooling {
                    None => false,
                    Some(Pooling::Last) => positions[at] == Some(prompt - 1),
                    Some(_) => *is_required || positions[at].is_some(),
                };
                is_wanted && unread.contains(&tokens.ordinal(range.start + at))
            });
            let of_step = (samples && *member > 0).then(|| positions.len() - 1..positions.len());
            for (tokens, is_prompt) in
                of_prompt.map(|run| (run, true)).chain(of_step.map(|run| (run, false)))
            {
                plan.taps.push(Tap { point: *point, tokens, op: Op::clone(op) });
                plan.readings.push((index, is_prompt));
            }
        }
        if !is_recall {
            plan.read_until = self.read_until.max(tokens.ordinal(range.end - 1) + 1);
        }
        plan
    }

    /// Files what a chunk's taps read. `first` counts the readings of the batch's earlier entries.
    pub fn take_readings(
        &mut self,
        plan: &TapPlan,
        readouts: &mut [Readout],
        backend: &mut dyn Backend,
        first: usize,
        prompt: usize,
    ) -> Result<(), BackendError> {
        let hidden = backend.info().spec.hidden_size;
        for (number, &(index, is_prompt)) in plan.readings.iter().enumerate() {
            let (values, readout) = (backend.reading(first + number)?, &mut readouts[index]);
            if !is_prompt {
                values.clone_into(&mut readout.step);
            } else if readout.pooling == Some(Pooling::Mean) {
                let mean = Arc::make_mut(&mut readout.prompt);
                mean.resize(hidden, 0.0);
                for row in values.chunks_exact(hidden) {
                    mean.iter_mut()
                        .zip(row)
                        .for_each(|(mean, value)| *mean += value / prompt as f32);
                }
            } else {
                Arc::make_mut(&mut readout.prompt).extend_from_slice(values);
            }
        }
        self.read_until = plan.read_until;
        Ok(())
    }
}

impl TapPlan {
    pub fn num_readings(&self) -> usize {
        self.readings.len()
    }

    /// Files what the taps of a reply's token read.
    pub fn file(&self, values: Vec<Vec<f32>>, readouts: &mut [Readout]) {
        self.readings.iter().zip(values).for_each(|(it, values)| readouts[it.0].step = values);
    }
}
