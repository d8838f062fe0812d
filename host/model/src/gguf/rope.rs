//! RoPE, from GGUF metadata and the tensors that hold its divisors.

use ws_core::files::Fields;
use ws_core::{Family, QueryGrowth, Result, Rope, Yarn};

use crate::limits::{self, size};
use crate::loaded::{RopeSettings, Scaling};
use crate::tensors::Tensors;

/// Llama 3's and Gemma 4's divisor for each RoPE frequency.
const ROPE_DIVISORS: &str = "rope_freqs.weight";
/// The divisor of a pair that is not to rotate.
const UNROTATED: f32 = 1e30;
/// Longrope's.
const SHORT_DIVISORS: &str = "rope_factors_short.weight";
const LONG_DIVISORS: &str = "rope_factors_long.weight";
const ORIGINAL_CONTEXT: &str = "rope.scaling.original_context_length";

pub(super) fn rope(
    keys: &Fields,
    tensors: &mut Tensors,
    family: Family,
    head_dim: usize,
    context: usize,
) -> Result<(Rope, RopeSettings)> {
    let (rotary, pairing) = (rotary_dims(keys, family, head_dim)?, family.traits().gguf_pairing);
    let is_longrope = rotary > 1 && tensors.contains(LONG_DIVISORS);
    let theta = keys.positive("rope.freq_base", Some(family.default_rope_theta()))?;
    let scaling = keys.namespace("rope.scaling");
    // A factor of 0 stands for none.
    let factor = match scaling.get::<f64>("factor")?.or(keys.get::<f64>("rope.scale_linear")?) {
        Some(factor) if factor != 0.0 => scaling.positive("factor", Some(factor))?,
        _ => 1.0,
    };
    let mut rope = Rope::plain(rotary, theta, pairing);
    let stated = match scaling.get::<&str>("type")?.unwrap_or("linear") {
        "none" => Scaling::Linear(1.0),
        "longrope" if is_longrope => Scaling::Linear(1.0),
        "linear" => {
            rope.frequencies.iter_mut().for_each(|frequency| *frequency /= factor as f32);
            Scaling::Linear(factor)
        }
        "yarn" => {
            let yarn = Yarn {
                factor,
                original_context: scaling
                    .positive("original_context_length", Some(context as f64))?,
                beta_fast: scaling.positive("yarn_beta_fast", Some(32.0))?,
                beta_slow: scaling.positive("yarn_beta_slow", Some(1.0))?,
                // GGUF has no key for this, so it follows the families' own configurations.
                truncate: family != Family::GptOss,
            };
            rope = Rope::yarn(rotary, theta, pairing, yarn);
            // This is transformers' `mscale_all_dim`, under an `mscale` of 1.
            let multiplier = scaling.get::<f64>("yarn_log_multiplier")?.unwrap_or(0.0);
            rope.scale /= (0.1 * multiplier * factor.max(1.0).ln() + 1.0) as f32;
            rope.scale = scaling.positive("yarn_attn_factor", Some(f64::from(rope.scale)))? as f32;
            Scaling::Yarn(yarn)
        }
        _ => return Err(scaling.unsupported("type", "none, linear or yarn")),
    };
    rope.scale *= scaling.positive("attn_factor", Some(1.0))? as f32;
    if rotary > 1 && (family.traits().gemma4_layers || tensors.contains(ROPE_DIVISORS)) {
        let divisors = tensors.vector(ROPE_DIVISORS, &[rotary / 2])?;
        for (frequency, divisor) in rope.frequencies.iter_mut().zip(divisors) {
            // The quotient would lead to subnormal products, which are slow.
            *frequency = if divisor >= UNROTATED { 0.0 } else { *frequency / divisor };
        }
    }
    if is_longrope {
        let short = tensors.vector(SHORT_DIVISORS, &[rotary / 2])?;
        let long = tensors.vector(LONG_DIVISORS, &[rotary / 2])?;
        rope.stretch(size(keys, ORIGINAL_CONTEXT, limits::CONTEXT, None)?, &short, &long);
    }
    Ok((rope, RopeSettings { theta, scaling: stated }))
}

/// The RoPE of window layers, if the family gives them their own.
pub(super) fn window_rope(keys: &Fields, family: Family, head_dim: usize) -> Result<Option<Rope>> {
    let traits = family.traits();
    let Some(usual) = traits.window_rope_theta else { return Ok(None) };
    let theta = keys.positive("rope.freq_base_swa", Some(usual))?;
    Ok(Some(Rope::plain(head_dim, theta, traits.gguf_pairing)))
}

pub(super) fn query_growth(keys: &Fields) -> Result<Option<QueryGrowth>> {
    let beta = keys.get::<f64>("attention.temperature_scale")?;
    let Some(beta) = beta.filter(|&beta| beta != 0.0) else { return Ok(None) };
    let period = size(keys, ORIGINAL_CONTEXT, limits::CONTEXT, None)?;
    Ok(Some(QueryGrowth { beta: beta as f32, period }))
}

/// How many of a head's dimensions rotate.
fn rotary_dims(keys: &Fields, family: Family, head_dim: usize) -> Result<usize> {
    const KEY: &str = "rope.dimension_count";
    match keys.get::<usize>(KEY)?.filter(|&dims| dims != head_dim) {
        None => Ok(head_dim),
        Some(_) if !family.traits().partial_rotary => {
            let expected = format!("{head_dim}: RoPE over the whole head, not partial rotary");
            Err(keys.unsupported(KEY, expected))
        }
        Some(dims) if (2..head_dim).contains(&dims) && dims.is_multiple_of(2) => Ok(dims),
        Some(dims) => {
            Err(keys.invalid(KEY, format!("should be even, from 2 to {head_dim}, found {dims}")))
        }
    }
}
