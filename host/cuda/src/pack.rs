//! Rearranges matrix rows into the order in which tensor cores take them. `kernels/codec.cuh`
//! describes the layout and decodes it.
//!
//! Quantised values are kept as they are. Each row's scales are divided by a power of two that
//! brings them into F16's range, and the product is multiplied by it again in F32.

use half::f16;
use ws_model::{DType, Matrix};

/// Rows in a tile.
pub const TILE: usize = 16;
/// Inputs in a chunk.
pub const CHUNK: usize = 64;

/// A device format. The numbers are those of `codec.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    F16 = 0,
    Q8 = 1,
    Mxfp4 = 2,
    Q4 = 4,
    Q5 = 5,
    Q6 = 6,
}

impl Codec {
    pub fn of(dtype: DType) -> Self {
        match dtype {
            DType::F32 | DType::F16 | DType::BF16 => Self::F16,
            // No narrower codec has a minimum for each 16 inputs, or 8-bit floats.
            DType::Q2K | DType::Fp8 => Self::F16,
            DType::Q8_0 | DType::Iq4Nl | DType::Iq4Xs => Self::Q8,
            DType::Mxfp4 | DType::Mxfp4Hf => Self::Mxfp4,
            DType::Q4_0 | DType::Q4_1 | DType::Q4K | DType::Iq3S => Self::Q4,
            DType::Q5_0 | DType::Q5_1 | DType::Q5K => Self::Q5,
            DType::Q6K | DType::Q3K | DType::Iq3Xxs => Self::Q6,
        }
    }

    /// Planes of low bits; words of high bits for each lane; words of scales for each four lanes.
    fn parts(self) -> (usize, usize, usize) {
        match self {
            Self::F16 => (4, 0, 0),
            Self::Q8 => (2, 0, 2),
            Self::Mxfp4 => (1, 0, 1),
            Self::Q4 => (1, 0, 4),
            Self::Q5 => (1, 1, 4),
            Self::Q6 => (1, 2, 4),
        }
    }

    pub fn chunk_bytes(self) -> usize {
        let (planes, high_words, scale_words) = self.parts();
        planes * 512 + high_words * 128 + scale_words * 32
    }

    /// About what a chunk takes of a warp's registers. Four lanes each hold a copy of its scales.
    pub fn held_bytes(self) -> usize {
        match self {
            Self::Q4 | Self::Q5 | Self::Q6 => self.chunk_bytes() + 3 * 32 * self.parts().2,
            _ => self.chunk_bytes(),
        }
    }
}

/// Packs rows of one width, reusing its buffers. Inputs past that width stay zero.
pub struct Packer {
    codec: Codec,
    floats: Vec<f32>,
    codes: Vec<u8>,
    /// For each 16 inputs.
    scales: Vec<f32>,
    mins: Vec<f32>,
    /// For each 32 inputs.
    exponents: Vec<u8>,
}

/// One row's view of a chunk.
struct RowChunk<'a> {
    bytes: &'a mut [u8],
    /// The first of the four lanes that hold the row.
    lane: usize,
    /// Whether it is the second row of its pair.
    odd: usize,
    high_at: usize,
    scales_at: usize,
}

impl RowChunk<'_> {
    fn put_f16(&mut self, at: usize, value: f32) {
        self.bytes[at..at + 2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
    }

    /// Visits each input's (index, step, lane, register, half of the register).
    #[inline(always)]
    fn each_input(&mut self, mut visit: impl FnMut(&mut Self, usize, usize, usize, usize, usize)) {
        for input in 0..CHUNK {
            let (lane, register) = (self.lane + input % 8 / 2, input % 16 / 8 * 2 + self.odd);
            visit(self, input, input / 16, lane, register, input % 2);
        }
    }
}

/// The power of two that brings `largest` to between 256 and 512.
fn row_scale(largest: f32) -> f32 {
    f32::from_bits((largest.to_bits() >> 23).clamp(9, 254).saturating_sub(8) << 23)
}

/// The [`row_scale`] of a row of floats.
pub fn float_row_scale(values: &[f32]) -> f32 {
    row_scale(values.iter().fold(0.0, |largest, value| value.abs().max(largest)))
}

impl Packer {
    pub fn new(codec: Codec, cols: usize) -> Self {
        let cols = cols.next_multiple_of(CHUNK);
        Self {
            codec,
            floats: vec![0.0; cols],
            codes: vec![0; cols],
            scales: vec![0.0; cols / 16],
            mins: vec![0.0; cols / 16],
            exponents: vec![0; cols / 32],
        }
    }

    /// Writes a matrix's row as row `tile_row` of a zeroed tile, and returns its scale.
    pub fn pack(&mut self, matrix: &Matrix, row: usize, tile: &mut [u8], tile_row: usize) -> f32 {
        let (planes, high_words, scale_words) = self.codec.parts();
        let high_at = planes * 512;
        let scales_at = high_at + high_words * 128 + tile_row / 2 * scale_words * 4;
        let cells = tile.chunks_exact_mut(self.codec.chunk_bytes());
        let cells = cells.map(|bytes| RowChunk {
            bytes,
            lane: tile_row / 2 * 4,
            odd: tile_row % 2,
            high_at,
            scales_at,
        });
        let cols = matrix.cols();
        match self.codec {
            Codec::F16 => {
                matrix.dequantize_row(row, &mut self.floats[..cols]);
                self.pack_floats(cells)
            }
            Codec::Mxfp4 => {
                matrix.mxfp4_row(row, &mut self.codes[..cols], &mut self.exponents[..cols / 32]);
                self.pack_mxfp4(cells)
            }
            _ => {
                let quants = bytemuck::cast_slice_mut(&mut self.codes[..cols]);
                matrix.integer_row(
                    row,
                    quants,
                    &mut self.scales[..cols / 16],
                    &mut self.mins[..cols / 16],
                );
                self.pack_integers(cells)
            }
        }
    }

    fn pack_floats<'a>(&self, cells: impl Iterator<Item = RowChunk<'a>>) -> f32 {
        let scale = float_row_scale(&self.floats);
        let inverse = scale.recip();
        for (mut cell, values) in cells.zip(self.floats.as_chunks::<CHUNK>().0) {
            cell.each_input(|cell, input, step, lane, register, half| {
                cell.put_f16(
                    step * 512 + lane * 16 + register * 4 + half * 2,
                    values[input] * inverse,
                );
            });
        }
        scale
    }

    fn pack_mxfp4<'a>(&self, cells: impl Iterator<Item = RowChunk<'a>>) -> f32 {
        let largest = self.exponents.iter().copied().max().unwrap_or(0);
        let chunks =
            self.codes.as_chunks::<CHUNK>().0.iter().zip(self.exponents.as_chunks::<2>().0);
        for (cell, (codes, exponents)) in cells.zip(chunks) {
            let lanes = &mut cell.bytes[cell.lane * 16..][..64];
            for step in 0..4 {
                for input in 0..8 {
                    let (direct, in_gaps) =
                        (codes[step * 16 + input], codes[step * 16 + 8 + input]);
                    lanes[input / 2 * 16 + step * 4 + input % 2 * 2 + 1 - cell.odd] =
                        (direct & 8) << 4 | (direct & 7) << 1 | (in_gaps & 7) << 4 | in_gaps >> 3;
                }
            }
            for (block, exponent) in exponents.iter().enumerate() {
                // The largest block gets 2^15. A block over 2^29 times smaller becomes zero, as it
                // would in an F32 sum.
                cell.bytes[cell.scales_at + 2 * block + cell.odd] =
                    30u8.saturating_sub(largest - exponent) << 2;
            }
        }
        // Decoded codes are 2^-14 of their value, so with 2^15 they are doubled.
        2f64.powi(i32::from(largest) - 128) as f32
    }

    fn pack_integers<'a>(&self, cells: impl Iterator<Item = RowChunk<'a>>) -> f32 {
        let (codec, high_words) = (self.codec, self.codec.parts().1);
        let bounds =
            self.scales.iter().zip(&self.mins).map(|(scale, min)| scale.abs() * 128.0 + min.abs());
        let scale = row_scale(bounds.fold(0.0, f32::max));
        let (inverse, centre) = (scale.recip(), f32::from(8u8 << high_words));
        for (index, (mut cell, codes)) in cells.zip(self.codes.as_chunks::<CHUNK>().0).enumerate() {
            if codec == Codec::Q8 {
                cell.each_input(|cell, input, step, lane, register, half| {
                    cell.bytes[step / 2 * 512 + lane * 16 + step % 2 * 8 + register * 2 + half] =
                        codes[input] ^ 0x80;
                });
            } else {
                cell.each_input(|cell, input, step, lane, register, half| {
                    cell.bytes[lane * 16 + step * 4 + half * 2 + register / 2] |=
                        (codes[input] & 15) << (register % 2 * 4);
                    // High bits fill each 16-bit half of a lane's words by (step, register).
                    let bit = (step * 4 + register) * high_words;
                    let at =
                        cell.high_at + (lane * high_words + bit / 16) * 4 + half * 2 + bit % 16 / 8;
                    cell.bytes[at] |= (codes[input] >> 4) << (bit % 8);
                });
            }
            for step in 0..4 {
                let (step_scale, min) = (
                    self.scales[index * 4 + step] * inverse,
                    self.mins[index * 4 + step] * inverse,
                );
                match codec {
                    Codec::Q6 => cell.put_f16(cell.scales_at + step * 4 + cell.odd * 2, step_scale),
                    _ if step % 2 == 1 => {}
                    Codec::Q8 => cell.put_f16(cell.scales_at + step * 2 + cell.odd * 2, step_scale),
                    _ => {
                        let at = cell.scales_at + (step + cell.odd) * 4;
                        cell.put_f16(at, step_scale);
                        cell.put_f16(at + 2, min + centre * step_scale);
                    }
                }
            }
        }
        scale
    }
}
