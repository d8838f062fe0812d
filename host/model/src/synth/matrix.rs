//! A random matrix of any type. Nothing is quantised: the codes are random bytes, under scales
//! chosen to give the wanted spread.

use half::{bf16, f16};
use rand::rngs::SmallRng;
use rand::{Rng, RngCore, SeedableRng};
use rayon::prelude::*;

use crate::{DType, Matrix};

/// A matrix whose weights have a mean near 0 and a standard deviation near `std`. Scales vary from
/// block to block.
///
/// # Panics
/// Unless `cols` is a positive multiple of the type's block length.
pub fn matrix(dtype: DType, rows: usize, cols: usize, std: f32, seed: u64) -> Matrix {
    let row_bytes = dtype.row_bytes(cols).filter(|&bytes| bytes > 0);
    let row_bytes =
        row_bytes.unwrap_or_else(|| panic!("rows of {cols} do not divide into {dtype} blocks"));
    let seed = SmallRng::seed_from_u64(seed).next_u64();
    let blocks = random_rows(rows, row_bytes, seed, |row, rng| {
        rng.fill_bytes(row);
        if dtype != DType::Mxfp4Hf {
            row.chunks_exact_mut(dtype.block_bytes())
                .for_each(|block| shape_block(dtype, block, std, rng));
        }
    });
    if dtype != DType::Mxfp4Hf {
        return Matrix::packed(dtype, rows, cols, blocks.into());
    }
    let scales =
        random_rows(rows, cols / 32, !seed, |row, rng| row.fill_with(|| exponent(std, rng)));
    Matrix::mxfp4_hf(rows, cols, blocks.into(), scales.into())
}

fn random_rows(
    rows: usize,
    row_bytes: usize,
    seed: u64,
    fill: impl Fn(&mut [u8], &mut SmallRng) + Sync,
) -> Vec<u8> {
    let mut bytes = vec![0_u8; rows * row_bytes];
    bytes.par_chunks_mut(row_bytes).enumerate().for_each(|(index, row)| {
        fill(row, &mut SmallRng::seed_from_u64(seed.wrapping_add(index as u64)));
    });
    bytes
}

/// Overwrites the scales in a block of random bytes. Each divisor is the root mean square of the
/// type's codes, times that of its sub-scales if it has any.
fn shape_block(dtype: DType, block: &mut [u8], std: f32, rng: &mut SmallRng) {
    match dtype {
        DType::F32 => block.copy_from_slice(&uniform(std, rng).to_le_bytes()),
        DType::F16 => put_half(block, uniform(std, rng)),
        DType::BF16 => block.copy_from_slice(&bf16::from_f32(uniform(std, rng)).to_le_bytes()),
        DType::Q8_0 => {
            // Quantisers never write -128, and kernels may rely on that.
            block.iter_mut().for_each(|code| *code = (*code as i8).max(-127) as u8);
            put_half(block, varied(std / 73.9, rng));
        }
        // These codes lean negative, which the scale's sign evens out.
        DType::Q4_0 => put_half(block, signed(std / 4.64, rng)),
        DType::Q5_0 => put_half(block, signed(std / 9.25, rng)),
        DType::Q4_1 => put_scale_and_min(block, varied(std / 4.61, rng), -7.5),
        DType::Q5_1 => put_scale_and_min(block, varied(std / 9.23, rng), -15.5),
        DType::Q4K => shape_k_block(block, varied(std / (4.61 * 40.6), rng), 7.5),
        DType::Q5K => shape_k_block(block, varied(std / (9.23 * 40.6), rng), 15.5),
        DType::Q6K => put_half(&mut block[208..], varied(std / (18.5 * 73.9), rng)),
        DType::Q2K => {
            // Each minimum equals its scale, which keeps the codes centred.
            block[..16].iter_mut().for_each(|pair| *pair = (*pair & 15) * 17);
            put_scale_and_min(&mut block[80..], varied(std / (1.118 * 8.8), rng), 1.5);
        }
        DType::Q3K => put_half(&mut block[108..], signed(std / (2.35 * 18.5), rng)),
        DType::Iq4Nl => put_half(block, signed(std / 67.4, rng)),
        DType::Iq4Xs => put_half(block, signed(std / (67.4 * 18.5), rng)),
        DType::Iq3S => put_half(block, varied(std / (7.59 * 18.5), rng)),
        DType::Iq3Xxs => put_half(block, varied(std / (7.71 * 18.5), rng)),
        DType::Fp8 => {
            // Magnitudes from 32 to 120.
            block.iter_mut().for_each(|code| *code = (*code & 0x8f) | 0x60);
            block[..4].copy_from_slice(&varied(std / 74.2, rng).to_le_bytes());
        }
        DType::Mxfp4 | DType::Mxfp4Hf => block[0] = exponent(std, rng),
    }
}

/// Sub-scales from 24 to 55, each with a minimum close enough to keep its codes centred.
fn shape_k_block(block: &mut [u8], scale: f32, middle_code: f32) {
    let scales: [u8; 8] = std::array::from_fn(|run| 24 + (block[4 + run] & 31));
    let mins: [u8; 8] = std::array::from_fn(|run| scales[run] + (block[4 + run] >> 5) % 7 - 3);
    put_scale_and_min(block, scale, middle_code);
    for j in 0..4 {
        block[4 + j] = scales[j] | ((scales[j + 4] >> 4) << 6);
        block[8 + j] = mins[j] | ((mins[j + 4] >> 4) << 6);
        block[12 + j] = (scales[j + 4] & 15) | (mins[j + 4] << 4);
    }
}

fn put_half(bytes: &mut [u8], value: f32) {
    bytes[..2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
}

fn put_scale_and_min(block: &mut [u8], scale: f32, min_per_scale: f32) {
    put_half(block, scale);
    put_half(&mut block[2..], scale * min_per_scale);
}

fn uniform(std: f32, rng: &mut SmallRng) -> f32 {
    (rng.random::<f32>() - 0.5) * 12.0_f32.sqrt() * std
}

/// From about half of `scale` to one and a half times it, with `scale` as the root mean square.
fn varied(scale: f32, rng: &mut SmallRng) -> f32 {
    scale * 0.96 * (0.5 + rng.random::<f32>())
}

fn signed(scale: f32, rng: &mut SmallRng) -> f32 {
    let scale = varied(scale, rng);
    if rng.random::<bool>() { scale } else { -scale }
}

/// An E8M0 byte is an F32's exponent. Dropping the mantissa leaves 0.735 of the scale on average.
fn exponent(std: f32, rng: &mut SmallRng) -> u8 {
    (varied(std / (2.93 * 0.735), rng).to_bits() >> 23) as u8
}
