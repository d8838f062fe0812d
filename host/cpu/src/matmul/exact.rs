//! The exact product: dequantise a band of rows, and multiply in F32.

use ws_model::{DType, Matrix};

use super::{STRIP_STEP, Strip, float};
use crate::simd::{Isa, LANES};

/// `[tokens, width]`, with zeros after each token up to a whole vector.
pub(super) fn pad(input: &[f32], width: usize) -> Vec<f32> {
    let zeros = &[0.0; LANES][..width.next_multiple_of(LANES) - width];
    input.chunks_exact(width).flat_map(|token| [token, zeros]).flatten().copied().collect()
}

/// `input` is padded.
pub(super) fn multiply(isa: Isa, mut strip: Strip<'_>, input: &[f32]) {
    let (width, cols) = (strip.width(), strip.matrix.cols());
    let padded = cols.next_multiple_of(LANES);
    let mut weights = vec![0.0f32; STRIP_STEP * padded];
    for first in (0..width).step_by(STRIP_STEP) {
        let height = STRIP_STEP.min(width - first);
        let weights = &mut weights[..height * padded];
        for (row, out) in weights.chunks_exact_mut(padded).enumerate() {
            strip.matrix.dequantize_row(strip.first_row + first + row, &mut out[..cols]);
        }
        let bytes = bytemuck::cast_slice(weights).to_vec();
        let band = Matrix::from_bytes(DType::F32, height, padded, bytes).expect("the sizes agree");
        let out = strip.out.iter_mut().map(|token| &mut token[first..first + height]).collect();
        float::multiply(isa, Strip { matrix: &band, first_row: 0, out }, input);
    }
}
