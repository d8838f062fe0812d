//! A recurrent layer's small tensors on the device. Neighbouring threads take neighbouring channels,
//! so channels are the last dimension.

use ws_core::DeltaSpec;
use ws_model::Mixer;

use super::dequantized;
use crate::arena::Arena;
use crate::driver::{Address, Result};

/// In F32, in the order of `RecurrentArgs`; none for a layer of another kind.
pub fn upload(arena: &mut Arena, sizes: DeltaSpec, mixer: &Mixer) -> Result<Option<Vec<Address>>> {
    let width = sizes.heads * sizes.head_dim;
    let tensors = match mixer {
        Mixer::Kda(kda) => [
            transposed(&kda.convolution, 3 * width),
            transposed(&dequantized(&kda.forget_out.weight), width),
            transposed(&dequantized(&kda.gate_out.weight), width),
            kda.forget_bias.clone(),
            kda.log_rates.iter().map(|rate| rate.exp()).collect(),
            kda.norm.clone(),
        ],
        Mixer::Delta(delta) => [
            transposed(&delta.convolution, 3 * width),
            Vec::new(),
            Vec::new(),
            delta.forget_bias.clone(),
            delta.rates.clone(),
            delta.norm.clone(),
        ],
        _ => return Ok(None),
    };
    tensors.iter().map(|tensor| arena.copy_of(tensor)).collect::<Result<_>>().map(Some)
}

fn transposed(values: &[f32], rows: usize) -> Vec<f32> {
    let cols = values.len() / rows;
    (0..cols).flat_map(|col| values[col..].iter().step_by(cols)).copied().collect()
}
