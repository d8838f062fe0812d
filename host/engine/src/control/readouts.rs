//! The imports that read activations at any point, and that pass them through the head or an SAE.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use ws_core::policy::Fault;
use ws_core::{Backend, BackendError, MAX_ROWS, Op, Point, Sae, Token, Vector, largest};

use super::{ControlHandle, ControlState, fault};
use crate::Error;

/// The most readouts of one sequence.
const MAX_READOUTS: usize = 256;
/// The most numbers that a sequence's guests keep of its prompt.
const MAX_PROMPT_VALUES: usize = 16 << 20;

/// What is kept of a prompt's activations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Pooling {
    /// Each token's.
    #[default]
    All,
    /// The last token's.
    Last,
    /// Their mean.
    Mean,
}

/// Something that is read in a sequence's passes.
#[derive(Clone)]
pub(crate) struct Readout {
    /// The host's own, of member 0, read only the prompt and go into the outcome.
    pub member: usize,
    /// A required guest's also reads the recalled text in the prompt.
    pub is_required: bool,
    pub point: Point,
    pub op: Op,
    pub pooling: Option<Pooling>,
    /// Branches share it.
    pub prompt: Arc<Vec<f32>>,
    /// In the pass that chose the newest token.
    pub step: Vec<f32>,
}

impl ControlState {
    /// Whether a required guest reads the prompt, and so must be shown any other text that the model is.
    pub(crate) fn is_prompt_guarded(&self) -> bool {
        self.readouts.iter().any(|readout| readout.is_required && readout.pooling.is_some())
    }

    fn readout(&self, import: &str, member: usize, id: u32) -> Result<&Readout, Fault> {
        let mut own = self.readouts.iter().filter(|readout| readout.member == member);
        own.nth(id as usize).ok_or_else(|| Fault(format!("{import}: there is no readout {id}")))
    }

    fn activations(&self, import: &str, member: usize, id: u32) -> Result<&Readout, Fault> {
        let readout = self.readout(import, member, id)?;
        if readout.op == Op::Capture {
            return Ok(readout);
        }
        fault(format!("{import}: readout {id} is a projection, and not a whole activation"))
    }

    fn step_of<'a>(&self, readout: &'a Readout) -> &'a [f32] {
        if self.current.is_some() { &readout.step } else { &[] }
    }
}

impl ControlHandle {
    /// Has each step read an activation, or its dot product with `direction`; with `prompt`, each of
    /// the prompt's tokens too. Returns the readout's id, which counts this guest's from 0.
    pub fn watch(
        &self,
        point: Point,
        direction: Option<Vector>,
        prompt: bool,
    ) -> Result<u32, Fault> {
        direction.iter().try_for_each(|direction| self.check_vector("watch", direction))?;
        let op = direction.map_or(Op::Capture, Op::Project);
        self.add_readout(point, op, prompt.then_some(Pooling::All), Vec::new())
    }

    /// Has the outcome hold activations of the prompt, which has this many tokens.
    pub fn capture(&self, point: Point, pooling: Pooling, tokens: usize) -> Result<(), Fault> {
        let rows = if pooling == Pooling::All { tokens } else { 0 };
        // Writing to the memory here spares the engine's thread its page faults.
        let mut room = vec![f32::NAN; rows * self.hidden_size() as usize];
        std::hint::black_box(&mut room).clear();
        self.add_readout(point, Op::Capture, Some(pooling), room).map(drop)
    }

    fn add_readout(
        &self,
        point: Point,
        op: Op,
        pooling: Option<Pooling>,
        room: Vec<f32>,
    ) -> Result<u32, Fault> {
        self.check_point("watch", point)?;
        let is_required = self.is_required();
        let (mut state, member) = (self.state(), self.member);
        if state.started {
            return fault("watch: it can only be called in `start`".into());
        }
        if state.readouts.len() == MAX_READOUTS {
            return fault(format!("watch: expected at most {MAX_READOUTS} readouts in a request"));
        }
        let id = state.readouts.iter().filter(|readout| readout.member == member).count();
        state.readouts.push(Readout {
            member,
            is_required,
            point,
            op,
            pooling,
            prompt: room.into(),
            step: Vec::new(),
        });
        Ok(id as u32)
    }

    /// Refuses what the guests asked for in `start`, if it does not suit the request's length.
    pub(crate) fn check_taps(&self, prompt: usize, max_tokens: Option<usize>) -> Result<(), Error> {
        let (state, hidden) = (self.state(), self.hidden_size() as usize);
        let invalid = |message| Err(Error::Invalid { field: "extra.controller", message });
        // The reply's last token has no pass.
        let end = max_tokens.map_or(i64::MAX, |most| (prompt + most.saturating_sub(1)) as i64);
        let own = state.chain.members.iter().filter(|member| !member.is_required);
        let edits = own.flat_map(|member| member.settings.edits.iter());
        let mut positions = edits.flat_map(|edit| edit.positions.listed(prompt));
        if let Some(outside) = positions.find(|position| !(0..end).contains(position)) {
            let found = if outside < 0 { outside - prompt as i64 } else { outside };
            return invalid(format!(
                "an edit names position {found}, which the model never reads: the prompt has {prompt} tokens"
            ));
        }
        let of_guests = state.readouts.iter().filter(|it| it.member > 0 && it.pooling.is_some());
        let values = prompt * of_guests.map(|it| it.op.reading_width(hidden)).sum::<usize>();
        if values > MAX_PROMPT_VALUES {
            return invalid(format!(
                "the guests would read {values} numbers from the prompt, and may read {MAX_PROMPT_VALUES}"
            ));
        }
        Ok(())
    }

    /// A readout's values in the pass that chose the token; empty outside a step.
    pub fn reading(&self, id: u32) -> Result<Vec<f32>, Fault> {
        let state = self.state();
        Ok(state.step_of(state.readout("reading", self.member, id)?).to_vec())
    }

    /// Its values for those of the prompt's tokens that it has, one token after another.
    pub fn prompt_reading(&self, id: u32, tokens: Range<usize>) -> Result<Vec<f32>, Fault> {
        let state = self.state();
        let readout = state.readout("prompt-reading", self.member, id)?;
        let width = readout.op.reading_width(self.hidden_size() as usize);
        let [first, end] =
            [tokens.start, tokens.end].map(|at| (at * width).min(readout.prompt.len()));
        Ok(readout.prompt[first..end].to_vec())
    }

    /// The prompt's tokens that the model has read; empty in `start`. Only a required guest gets
    /// recalled text among them.
    pub fn prompt_tokens(&self) -> Vec<Token> {
        let is_required = self.is_required();
        self.state().tokens.prompt(is_required).collect()
    }

    /// The likeliest tokens and their logprobs, if each of these activations were the model's last.
    pub fn lens(&self, ids: &[u32], count: u8) -> Result<Vec<Vec<(Token, f32)>>, Fault> {
        let (state, mut rows) = (self.state(), Vec::new());
        for &id in ids {
            rows.extend_from_slice(state.step_of(state.activations("lens", self.member, id)?));
        }
        let step = state.current.as_ref().map_or(0, |now| now.step as usize);
        let taken_back =
            state.taken_back.iter().filter(|entry| entry.0 == step && !self.is_required());
        let hidden: Vec<Token> = taken_back.map(|entry| entry.1).collect();
        drop(state);
        let best = |logits: &[f32]| {
            let peak = logits.iter().copied().fold(f32::MIN, f32::max);
            let total =
                logits.iter().map(|logit| f64::from((logit - peak).exp())).sum::<f64>().ln();
            let all = (0..).zip(logits.iter().map(|logit| logit - peak - total as f32));
            largest(all.filter(|(token, _)| !hidden.contains(token)), count.into())
        };
        self.map_rows("lens", &rows, |backend, rows| backend.unembed(rows), best)
    }

    /// An SAE's largest active features: in this step, or at each token of the prompt.
    pub fn features(
        &self,
        sae: &Sae,
        id: u32,
        of_prompt: bool,
        count: u8,
    ) -> Result<Vec<Vec<(u32, f32)>>, Fault> {
        let state = self.state();
        let readout = state.activations("features", self.member, id)?;
        let rows =
            if of_prompt { readout.prompt.clone() } else { state.step_of(readout).to_vec().into() };
        drop(state);
        let inputs: Vec<f32> =
            rows.chunks_exact(sae.hidden_size()).flat_map(|row| sae.input(row)).collect();
        let active = |encoded: &[f32]| sae.active(encoded, count.into());
        self.map_rows(
            "features",
            &inputs,
            |backend, rows| backend.encode(&sae.encoder, rows),
            active,
        )
    }

    /// Has the device work on a few activations at a time, so that steps run in between.
    fn map_rows<T>(
        &self,
        import: &str,
        rows: &[f32],
        work: impl Fn(&mut dyn Backend, &[f32]) -> Result<Vec<f32>, BackendError>,
        reduce: impl Fn(&[f32]) -> T,
    ) -> Result<Vec<T>, Fault> {
        let (hidden, most) = (self.hidden_size() as usize, self.info.options.max_outputs());
        let mut reduced = Vec::new();
        for rows in rows.chunks(MAX_ROWS.min(most) * hidden) {
            let outputs = work(&mut **self.device.backend(), rows);
            let outputs = outputs.map_err(|error| Fault(format!("{import}: {error}")))?;
            reduced.extend(outputs.chunks(outputs.len() * hidden / rows.len()).map(&reduce));
        }
        Ok(reduced)
    }
}
