//! A student's layers on the device, and the sizes that its kernels imply.

use ws_core::ModelSpec;
use ws_model::student::Kda;
use ws_model::{Linear, Mixer};

use super::{DeviceMatrix, upload_stack};
use crate::arena::Arena;
use crate::driver::{Address, Result};
use crate::source::output_stride;

/// A TPA or KDA layer, without its output projection.
pub struct DeviceMixer {
    /// All of [`Mixer::inputs`].
    pub inputs: DeviceMatrix,
    /// KDA's small tensors in F32, in the order of `KdaArgs`; none for TPA.
    pub kda: Option<[Address; 6]>,
}

impl DeviceMixer {
    /// None for plain attention.
    pub fn upload(arena: &mut Arena, mixer: &Mixer) -> Result<Option<Self>> {
        let kda = match mixer {
            // `cpu_only_feature` has refused all but the first of these.
            Mixer::Attention(_) | Mixer::KeysAsValues(_) | Mixer::SharedKv(_) | Mixer::Delta(_) => {
                return Ok(None);
            }
            Mixer::Tpa(_) => None,
            Mixer::Kda(kda) => Some(upload_kda(arena, kda)?),
        };
        Ok(Some(Self { inputs: upload_stack(arena, &mixer.inputs())?, kda }))
    }
}

/// Neighbouring threads take neighbouring channels, so channels are the last dimension.
fn upload_kda(arena: &mut Arena, kda: &Kda) -> Result<[Address; 6]> {
    let width = kda.forget_bias.len();
    let dequantized = |Linear { weight, .. }: &Linear| {
        let mut values = vec![0.0; weight.rows() * weight.cols()];
        let rows = values.chunks_exact_mut(weight.cols()).enumerate();
        rows.for_each(|(row, out)| weight.dequantize_row(row, out));
        transposed(&values, width)
    };
    let rates: Vec<f32> = kda.log_rates.iter().map(|rate| rate.exp()).collect();
    Ok([
        arena.copy_of(&transposed(&kda.convolution, 3 * width))?,
        arena.copy_of(&dequantized(&kda.forget_out))?,
        arena.copy_of(&dequantized(&kda.gate_out))?,
        arena.copy_of(&kda.forget_bias)?,
        arena.copy_of(&rates)?,
        arena.copy_of(&kda.norm)?,
    ])
}

fn transposed(values: &[f32], rows: usize) -> Vec<f32> {
    let cols = values.len() / rows;
    (0..cols).flat_map(|col| values[col..].iter().step_by(cols)).copied().collect()
}

/// Room for one token's input projections, in either kind of layer.
pub fn mixed_floats(spec: &ModelSpec) -> usize {
    let ModelSpec { heads, head_dim, .. } = *spec;
    spec.student.map_or(0, |student| {
        let tpa = student.ranks.iter().sum::<usize>() * (heads + head_dim);
        output_stride(tpa.max(3 * heads * head_dim + 2 * head_dim + heads))
    })
}

/// Floats in one token's `HeadStep`s.
pub fn step_floats(spec: &ModelSpec) -> usize {
    spec.student.map_or(0, |_| spec.heads * (5 * spec.head_dim + 4))
}
