//! The imports of `activations`: as data, and as a running sequence answers them.

use serde::{Deserialize, Serialize};
use ws_core::policy::Fault;
use ws_core::{Clamp, Op, Point, Vector};
use ws_engine::Positions;

use crate::call::Value;
use crate::exact::Float;
use crate::live::LiveImports;

/// What a row of the head or of an SAE's encoder costs, in bytes of host data.
const ROW_COST: usize = 64 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Change {
    Add(Vec<Float>),
    Clamp(Vec<Float>, Float),
    Replace(Vec<Float>),
    Features(String, Vec<(u32, Float)>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Edit {
    pub at: Point,
    pub positions: Positions,
    pub change: Change,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum ActivationCall {
    Layers,
    SetEdits(Vec<Edit>),
    Watch { at: Point, direction: Option<Vec<Float>>, prompt: bool },
    Reading(u32),
    PromptReading { readout: u32, first: u32, count: u32 },
    PromptTokens,
    Lens(Vec<u32>, u8),
    OpenSae(String),
    Features { asset: String, readout: u32, prompt: bool, count: u8 },
    ControlVector(String),
}

impl ActivationCall {
    pub fn is_constant(&self) -> bool {
        matches!(self, Self::Layers | Self::OpenSae(_) | Self::ControlVector(_))
    }

    /// `watch` counts as one, since it changes nothing but what can be read.
    pub fn is_observation(&self) -> bool {
        !self.is_constant() && !matches!(self, Self::SetEdits(_))
    }

    pub fn cost(&self, hidden: usize) -> usize {
        let of_edit = |edit: &Edit| match &edit.change {
            Change::Add(vector) | Change::Clamp(vector, _) | Change::Replace(vector) => {
                4 * vector.len()
            }
            Change::Features(_, values) => 8 * hidden * values.len(),
        };
        match self {
            Self::SetEdits(edits) => edits.iter().map(of_edit).sum(),
            Self::Watch { .. } => 4 * hidden,
            Self::Lens(readouts, _) => ROW_COST * readouts.len(),
            // The limit on what is kept of a prompt bounds one call.
            Self::Features { prompt: true, .. } => 8 << 20,
            Self::Features { .. } => ROW_COST,
            Self::OpenSae(_) | Self::ControlVector(_) => 1 << 20,
            Self::Layers | Self::Reading(_) | Self::PromptReading { .. } | Self::PromptTokens => 0,
        }
    }
}

fn vector(values: Vec<Float>) -> Vector {
    values.into_iter().map(|value| value.0).collect()
}

fn projection_clamp(direction: &[Float], value: f32) -> Result<Op, Fault> {
    let norm = direction.iter().map(|value| f64::from(value.0).powi(2)).sum::<f64>().sqrt();
    if !norm.is_normal() {
        return Err(Fault(format!(
            "set-edits: a clamp needs a direction, and this one's length is {norm}"
        )));
    }
    let unit: Vector = direction.iter().map(|value| (f64::from(value.0) / norm) as f32).collect();
    let (read, write, floor) = (unit.clone(), unit, f32::NEG_INFINITY);
    Ok(Op::Clamp(Clamp { read, bias: 0.0, floor, write, value, is_joint: false, top_k: None }))
}

fn ranked(lists: Vec<Vec<(u32, f32)>>) -> Value {
    let exact =
        |list: Vec<(u32, f32)>| list.into_iter().map(|(at, value)| (at, Float(value))).collect();
    Value::Ranked(lists.into_iter().map(exact).collect())
}

impl LiveImports {
    fn operations(&self, change: Change) -> Result<Vec<Op>, Fault> {
        Ok(match change {
            Change::Add(values) => vec![Op::Add(vector(values))],
            Change::Replace(values) => vec![Op::Replace(vector(values))],
            Change::Clamp(direction, value) => vec![projection_clamp(&direction, value.0)?],
            Change::Features(asset, values) => {
                let sae = self.saes.get("set-edits", &asset)?;
                let values: Vec<_> = values.into_iter().map(|(at, value)| (at, value.0)).collect();
                let clamps =
                    sae.clamps(&values).map_err(|cause| Fault(format!("set-edits: {cause}")))?;
                clamps.into_iter().map(Op::Clamp).collect()
            }
        })
    }

    pub fn answer_activations(&self, call: ActivationCall) -> Result<Value, Fault> {
        let (control, floats) = (&self.control, |values| Value::Floats(Float::wrap_all(values)));
        match call {
            ActivationCall::Layers => Ok(Value::Count(control.layers())),
            ActivationCall::SetEdits(edits) => {
                let mut all = Vec::new();
                for Edit { at: point, positions, change } in edits {
                    let edit = |op| ws_engine::Edit { point, positions: positions.clone(), op };
                    all.extend(self.operations(change)?.into_iter().map(edit));
                }
                control.edit(all).map(|()| Value::Nothing)
            }
            ActivationCall::Watch { at, direction, prompt } => {
                control.watch(at, direction.map(vector), prompt).map(Value::Count)
            }
            ActivationCall::Reading(readout) => control.reading(readout).map(floats),
            ActivationCall::PromptReading { readout, first, count } => {
                let first = first as usize;
                control.prompt_reading(readout, first..first + count as usize).map(floats)
            }
            ActivationCall::PromptTokens => Ok(Value::Tokens(control.prompt_tokens())),
            ActivationCall::Lens(readouts, count) => control.lens(&readouts, count).map(ranked),
            ActivationCall::OpenSae(asset) => {
                let sae = self.saes.open(&asset, control.hidden_size() as usize);
                Ok(Value::Sae(sae.map(|sae| (sae.point, sae.floors.len() as u32))))
            }
            ActivationCall::Features { asset, readout, prompt, count } => {
                let sae = self.saes.get("features", &asset)?;
                control.features(&sae, readout, prompt, count).map(ranked)
            }
            ActivationCall::ControlVector(asset) => {
                let missing = || format!("this guest has no asset `{asset:.128}`");
                let read = self.assets.get(&asset).ok_or_else(missing).and_then(|bytes| {
                    let file = format!("asset `{asset}`");
                    ws_model::control_vector::read(&bytes, &file).map_err(|error| error.to_string())
                });
                let exact = |(layer, values): (usize, _)| (layer as u32, Float::wrap_all(values));
                Ok(Value::Directions(read.map(|layers| layers.into_iter().map(exact).collect())))
            }
        }
    }
}
