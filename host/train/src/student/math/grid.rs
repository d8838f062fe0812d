//! Activations and their gradients, a row for each token.

use rayon::prelude::*;

use super::{View, add_scaled, set_product, wide};

/// A batch's rows are `sequences` runs of `len` tokens.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub sequences: usize,
    pub len: usize,
}

impl Shape {
    pub fn tokens(self) -> usize {
        self.sequences * self.len
    }

    /// The rows of one sequence.
    pub fn rows(self, sequence: usize) -> std::ops::Range<usize> {
        sequence * self.len..(sequence + 1) * self.len
    }

    /// `work(sequence, head)` for each pair, in parallel. The heads of a sequence come together.
    pub fn each_head<T: Send>(
        self,
        heads: usize,
        work: impl Fn(usize, usize) -> T + Sync,
    ) -> Vec<T> {
        let pairs = (0..self.sequences * heads).into_par_iter();
        pairs.map(|index| work(index / heads, index % heads)).collect()
    }
}

/// A matrix that is stored row after row.
#[derive(Clone, Debug)]
pub struct Grid {
    pub values: Vec<f32>,
    pub cols: usize,
}

impl Grid {
    pub fn zeros(rows: usize, cols: usize) -> Self {
        Self { values: vec![0.0; rows * cols], cols }
    }

    /// Zeros, after `fill(index, row)` has run on each row in parallel.
    pub fn build(rows: usize, cols: usize, fill: impl Fn(usize, &mut [f32]) + Sync) -> Self {
        let mut grid = Self::zeros(rows, cols);
        grid.each_row(fill);
        grid
    }

    pub fn product(left: View<'_>, right: View<'_>) -> Self {
        let mut grid = Self::zeros(left.shape()[0], right.shape()[1]);
        set_product(&mut grid.values, left, right);
        grid
    }

    pub fn rows(&self) -> usize {
        self.values.len() / self.cols
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.cols..][..self.cols]
    }

    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.cols..][..self.cols]
    }

    pub fn view(&self) -> View<'_> {
        View::new(&self.values, self.cols)
    }

    /// Runs `change(index, row)` on each row, in parallel.
    pub fn each_row(&mut self, change: impl Fn(usize, &mut [f32]) + Sync) {
        let rows = self.values.par_chunks_mut(self.cols).with_min_len(8);
        rows.enumerate().for_each(|(index, row)| change(index, row));
    }

    /// Adds a grid of the same shape.
    pub fn add(&mut self, other: &Self) {
        wide!(add_scaled(&mut self.values, &other.values, 1.0));
    }

    /// Lays a `[len, size]` part of each of [`Shape::each_head`]'s results side by side, starting
    /// at column `first`.
    pub fn place_heads<T: Sync>(
        &mut self,
        first: usize,
        shape: Shape,
        results: &[T],
        part: impl Fn(&T) -> &Self + Sync,
    ) {
        let heads = results.len() / shape.sequences;
        self.each_row(|index, row| {
            let own = &results[index / shape.len * heads..][..heads];
            for (head, result) in own.iter().enumerate() {
                let values = part(result).row(index % shape.len);
                row[first + head * values.len()..][..values.len()].copy_from_slice(values);
            }
        });
    }
}
