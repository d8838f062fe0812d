//! FP8 checkpoints: E4M3 weights, times a scale for each tile that a second tensor holds.

use rayon::prelude::*;
use ws_core::Result;
use ws_core::files::Fields;

use crate::tensors::{Encoding, Tensor, Tensors};
use crate::{DType, blocks};

const TILE_KEY: &str = "weight_block_size";
const USUAL_TILE: [usize; 2] = [128, 128];
const BLOCK: usize = DType::Fp8.block_len();
/// How the names of activations' scales end. Activations are never rounded to FP8 here.
const ACTIVATION_SCALES: [&str; 5] =
    ["activation_scale", ".input_scale", ".kv_scale", ".k_scale", ".v_scale"];

/// The rows and columns that share a scale; none unless `config.json` describes an FP8 checkpoint.
pub(super) fn tile(config: &Fields) -> Result<Option<[usize; 2]>> {
    let Some(quantization) = config.object("quantization_config")? else { return Ok(None) };
    if quantization.get::<&str>("quant_method")? != Some("fp8") {
        return Ok(None);
    }
    match quantization.list::<usize>(TILE_KEY)?.as_deref() {
        None => Ok(Some(USUAL_TILE)),
        Some(&[rows, cols]) if rows > 0 && cols > 0 && cols.is_multiple_of(BLOCK) => {
            Ok(Some([rows, cols]))
        }
        Some(_) => Err(quantization
            .unsupported(TILE_KEY, format!("rows and columns, the latter a multiple of {BLOCK}"))),
    }
}

/// Replaces each E4M3 tensor and its scales with one tensor of [`DType::Fp8`].
pub(super) fn join_scales(tensors: &mut Tensors, tile: [usize; 2]) -> Result<()> {
    let names = |wanted: fn(&Tensor) -> bool| -> Vec<String> {
        tensors.all().filter(|&tensor| wanted(tensor)).map(|tensor| tensor.name.clone()).collect()
    };
    let weights = names(|tensor| matches!(tensor.encoding, Encoding::E4m3));
    let unused = names(|tensor| ACTIVATION_SCALES.iter().any(|&end| tensor.name.ends_with(end)));
    for name in unused {
        tensors.remove(&name)?;
    }
    for name in weights {
        // Both names stand for a multiplier. The first is vLLM's, for a whole matrix.
        let plain = format!("{name}_scale");
        let scales = if tensors.contains(&plain) { plain } else { format!("{name}_scale_inv") };
        let (codes, scales) = (tensors.remove(&name)?, tensors.remove(&scales)?);
        let bytes = interleave(&codes, &scales, tile)?.into();
        codes.bytes.release_first(codes.bytes.len());
        tensors.insert(Tensor { encoding: Encoding::Weights(DType::Fp8), bytes, ..codes })?;
    }
    Ok(())
}

/// `codes` is `[..., rows, cols]`. `scales` has the same axes counted in tiles, or is one number.
fn interleave(codes: &Tensor, scales: &Tensor, tile: [usize; 2]) -> Result<Vec<u8>> {
    let (outer, rows, cols) = match codes.shape.as_slice() {
        [outer @ .., rows, cols] if !codes.bytes.is_empty() && cols.is_multiple_of(BLOCK) => {
            (outer, *rows, *cols)
        }
        shape => {
            let expected = format!("a matrix whose rows divide into blocks of {BLOCK}");
            return Err(
                codes.invalid(format!("is FP8, so it should be {expected}; found {shape:?}"))
            );
        }
    };
    if codes.bytes.par_chunks(cols).any(|row| row.iter().any(|&code| code & 0x7f == 0x7f)) {
        return Err(codes.invalid("should be finite, found NaN"));
    }
    let is_single = scales.shape.iter().all(|&axis| axis == 1);
    let (down, across) = (rows.div_ceil(tile[0]), cols.div_ceil(tile[1]));
    let expected = [outer, [down, across].as_slice()].concat();
    if !is_single && scales.shape != expected {
        let found = &scales.shape;
        return Err(scales.invalid(format!(
            "does not fit tiles of {tile:?}: expected shape {expected:?}, found {found:?}"
        )));
    }
    let values = numbers(scales)?;
    let block_bytes = DType::Fp8.block_bytes();
    let mut bytes = vec![0_u8; codes.bytes.len() / BLOCK * block_bytes];
    let targets = bytes.par_chunks_mut(cols / BLOCK * block_bytes);
    targets.zip(codes.bytes.par_chunks(cols)).enumerate().for_each(|(row, (target, source))| {
        let first = (row / rows * down + row % rows / tile[0]) * across;
        let pairs = target.chunks_exact_mut(block_bytes).zip(source.as_chunks::<BLOCK>().0);
        for (index, (block, source)) in pairs.enumerate() {
            let at = if is_single { 0 } else { first + index * BLOCK / tile[1] };
            block[..4].copy_from_slice(&values[at].to_le_bytes());
            block[4..].copy_from_slice(source);
        }
    });
    Ok(bytes)
}

/// Scales are floats, or E8M0 exponents.
fn numbers(scales: &Tensor) -> Result<Vec<f32>> {
    let mut values = vec![0.0_f32; scales.shape.iter().product()];
    match scales.encoding {
        Encoding::Weights(dtype) => blocks::dequantize(dtype, &scales.bytes, &[], &mut values),
        Encoding::Raw => {
            for (value, &exponent) in values.iter_mut().zip(scales.bytes.iter()) {
                *value = 2.0 * blocks::half_scale(exponent);
            }
        }
        _ => return Err(scales.invalid("should hold F32, F16, BF16 or E8M0")),
    }
    match values.iter().find(|value| !value.is_finite()) {
        Some(value) => Err(scales.invalid(format!("should be finite, found {value}"))),
        None => Ok(values),
    }
}
