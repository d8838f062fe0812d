//! The exact product: dequantise a panel of rows, and let candle multiply in F32.

use candle_core::{Device, Result, Tensor};
use rayon::prelude::*;
use ws_model::Matrix;

use crate::ops;

/// Weights that exist as F32 at one time.
const PANEL_WEIGHTS: usize = 1 << 20;

/// Adds `input · matrixᵀ` to `output`.
pub(super) fn multiply(matrix: &Matrix, input: &[f32], output: &mut [f32]) -> Result<()> {
    let (rows, cols) = (matrix.rows(), matrix.cols());
    let input = Tensor::from_slice(input, (input.len() / cols, cols), &Device::Cpu)?;
    let panel_rows = PANEL_WEIGHTS.div_ceil(cols);
    for first in (0..rows).step_by(panel_rows) {
        let height = panel_rows.min(rows - first);
        let mut panel = vec![0.0f32; height * cols];
        panel
            .par_chunks_mut(cols)
            .enumerate()
            .for_each(|(row, weights)| matrix.dequantize_row(first + row, weights));
        let panel = Tensor::from_vec(panel, (height, cols), &Device::Cpu)?;
        let product = input.matmul(&panel.t()?)?.flatten_all()?.to_vec1::<f32>()?;
        for (out, part) in output.chunks_exact_mut(rows).zip(product.chunks_exact(height)) {
            ops::add_scaled(&mut out[first..first + height], part, 1.0);
        }
    }
    Ok(())
}
