//! Matrix products, straight from and into the buffers that hold them.

use std::ops::Range;
use std::sync::atomic::{AtomicPtr, Ordering};

use rayon::prelude::*;

/// A thread's share of a product is a multiple of this many rows or columns.
const BAND: usize = 32;

/// A matrix within a slice. Every element that the shape and steps reach lies inside it.
#[derive(Clone, Copy)]
pub struct View<'a> {
    values: &'a [f32],
    /// Rows and columns.
    shape: [usize; 2],
    /// The distances between rows and between columns.
    steps: [usize; 2],
}

impl<'a> View<'a> {
    /// Rows of `cols` values, one after another.
    pub fn new(values: &'a [f32], cols: usize) -> Self {
        Self { values, shape: [values.len() / cols, cols], steps: [cols, 1] }
    }

    pub fn shape(self) -> [usize; 2] {
        self.shape
    }

    /// The transpose.
    pub fn t(self) -> Self {
        let ([rows, cols], [row_step, col_step]) = (self.shape, self.steps);
        Self { shape: [cols, rows], steps: [col_step, row_step], ..self }
    }

    /// Some of the rows; at least one.
    pub fn rows(self, range: Range<usize>) -> Self {
        assert!(range.start < range.end && range.end <= self.shape[0]);
        let values = &self.values[range.start * self.steps[0]..];
        Self { values, shape: [range.len(), self.shape[1]], ..self }
    }

    /// `count` columns, from `first` on.
    pub fn cols(self, first: usize, count: usize) -> Self {
        self.t().rows(first..first + count).t()
    }
}

/// Writes or adds `left right` to the rows that start at `out`, which are `step` apart.
///
/// # Safety
/// Those rows must be allocated, and nothing else may touch them meanwhile.
unsafe fn multiply(out: *mut f32, step: usize, add: bool, left: View<'_>, right: View<'_>) {
    assert_eq!(left.shape[1], right.shape[0]);
    // SAFETY: a view stays within its slice, and the caller vouches for `out`.
    unsafe {
        gemm::gemm(
            left.shape[0],
            right.shape[1],
            left.shape[1],
            out,
            1,
            step as isize,
            add,
            left.values.as_ptr(),
            left.steps[1] as isize,
            left.steps[0] as isize,
            right.values.as_ptr(),
            right.steps[1] as isize,
            right.steps[0] as isize,
            1.0_f32,
            1.0_f32,
            false,
            false,
            false,
            gemm::Parallelism::None,
        );
    }
}

/// `out += left right`, on this thread.
pub fn add_product(out: &mut [f32], left: View<'_>, right: View<'_>) {
    assert_eq!(out.len(), left.shape[0] * right.shape[1]);
    // SAFETY: `out` has the product's size, and is borrowed mutably.
    unsafe { multiply(out.as_mut_ptr(), right.shape[1], true, left, right) }
}

/// `out = left right`, on all threads. Each takes a band of the longer side, and so packs its own
/// part of the larger operand; gemm's own threads would wait for one of them to pack it all.
pub fn set_product(out: &mut [f32], left: View<'_>, right: View<'_>) {
    let (rows, cols) = (left.shape[0], right.shape[1]);
    assert_eq!(out.len(), rows * cols);
    let side = rows.max(cols);
    let band = side.div_ceil(rayon::current_num_threads()).next_multiple_of(BAND);
    let start = AtomicPtr::new(out.as_mut_ptr());
    (0..side.div_ceil(band)).into_par_iter().for_each(|index| {
        let (first, count) = (index * band, band.min(side - index * band));
        let (offset, left, right) = if rows > cols {
            (first * cols, left.rows(first..first + count), right)
        } else {
            (first, left, right.cols(first, count))
        };
        // SAFETY: the bands lie within `out`, which is borrowed mutably, and do not overlap.
        unsafe { multiply(start.load(Ordering::Relaxed).add(offset), cols, false, left, right) }
    });
}
