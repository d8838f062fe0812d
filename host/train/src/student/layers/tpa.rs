//! TPA's queries, keys and values, from their factors.
//!
//! A row of factors is `[H, rank]` and then `[rank, D]`, for each of the three. RoPE is linear, so
//! attention may turn the heads in place of the second factors.

use ws_core::ModelSpec;

use crate::student::math::{Grid, add_scaled, dot, wide};

/// `[tokens, 3 W]`.
pub fn forward(spec: &ModelSpec, ranks: [usize; 3], factors: &Grid) -> Grid {
    let (heads, size) = (spec.heads, spec.head_dim);
    Grid::build(factors.rows(), 3 * heads * size, |index, row| {
        wide!({
            let mut first = 0;
            for (rank, part) in ranks.into_iter().zip(row.chunks_exact_mut(heads * size)) {
                let span = first..first + rank * (heads + size);
                first = span.end;
                let (weights, dims) = factors.row(index)[span].split_at(heads * rank);
                for (out, weights) in part.chunks_exact_mut(size).zip(weights.chunks_exact(rank)) {
                    for (weight, dim) in weights.iter().zip(dims.chunks_exact(size)) {
                        add_scaled(out, dim, weight / rank as f32);
                    }
                }
            }
        });
    })
}

pub fn backward(spec: &ModelSpec, ranks: [usize; 3], factors: &Grid, to_output: &Grid) -> Grid {
    let (heads, size) = (spec.heads, spec.head_dim);
    Grid::build(factors.rows(), factors.cols, |index, row| {
        wide!({
            let mut first = 0;
            let parts = to_output.row(index).chunks_exact(heads * size);
            for (rank, part) in ranks.into_iter().zip(parts) {
                let span = first..first + rank * (heads + size);
                first = span.end;
                let (weights, dims) = factors.row(index)[span.clone()].split_at(heads * rank);
                let (to_weights, to_dims) = row[span].split_at_mut(heads * rank);
                for (head, pull) in part.chunks_exact(size).enumerate() {
                    let pairs = dims.chunks_exact(size).zip(to_dims.chunks_exact_mut(size));
                    for (at, (dim, to_dim)) in (head * rank..).zip(pairs) {
                        to_weights[at] = dot(pull, dim) / rank as f32;
                        add_scaled(to_dim, pull, weights[at] / rank as f32);
                    }
                }
            }
        });
    })
}
