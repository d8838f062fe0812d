//! RoPE, from `config.json`.

use std::f64::consts::TAU;

use ws_core::files::Fields;
use ws_core::{Family, Pairing, QueryGrowth, Result, Rope, Yarn};

use crate::limits::{self, size};

const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";

pub(super) fn rope(
    config: &Fields,
    family: Family,
    head_dim: usize,
    context: usize,
) -> Result<Rope> {
    let block = rope_block(config)?;
    if family.traits().gemma4_layers
        && let Some(rope) = proportional(block.as_ref(), family, head_dim)?
    {
        return Ok(rope);
    }
    let usual_rotary = ((family.traits().rotary_share * head_dim as f64) as usize).max(2);
    let (mut theta, mut rotary) = (family.default_rope_theta(), usual_rotary);
    for fields in [config].into_iter().chain(&block) {
        theta = fields.positive("rope_theta", Some(theta))?;
        rotary = rotary_dims(fields, family, head_dim)?.unwrap_or(rotary);
    }
    let mut rope = Rope::plain(rotary, theta, Pairing::Halves);
    let Some(block) = block else {
        let routed = family == Family::GptOss;
        return Ok(if routed {
            Rope::yarn(head_dim, theta, Pairing::Halves, Yarn::GPT_OSS)
        } else {
            rope
        });
    };
    let original_context = || block.positive(ORIGINAL_CONTEXT, Some(context as f64));
    let type_key = if block.value("rope_type").is_some() { "rope_type" } else { "type" };
    match block.get::<&str>(type_key)?.unwrap_or("default") {
        "default" => {}
        "linear" => {
            let factor = block.positive("factor", None)? as f32;
            rope.frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
        }
        "llama3" => apply_llama3_scaling(&mut rope, &block, original_context()?)?,
        "longrope" | "su" => apply_longrope(&mut rope, config, &block, context)?,
        // Early Phi-3 configurations call longrope `yarn`.
        "yarn" if block.value("long_factor").is_some() => {
            apply_longrope(&mut rope, config, &block, context)?;
        }
        "yarn" => {
            let original_context = original_context()?;
            let yarn = Yarn {
                factor: block.positive("factor", Some(context as f64 / original_context))?,
                original_context,
                beta_fast: block.positive("beta_fast", Some(32.0))?,
                beta_slow: block.positive("beta_slow", Some(1.0))?,
                truncate: block.get::<bool>("truncate")?.unwrap_or(true),
            };
            rope = Rope::yarn(rotary, theta, Pairing::Halves, yarn);
            if let Some(scale) = stated_scale(&block, yarn.factor)? {
                rope.scale = scale as f32;
            }
        }
        _ => return Err(block.unsupported(type_key, "default, linear, llama3, longrope or yarn")),
    }
    Ok(rope)
}

/// Gemma 4's RoPE, unless the block names another type. The pairs and frequencies are those of
/// RoPE over the whole head, but only the first pairs rotate.
fn proportional(block: Option<&Fields>, family: Family, head_dim: usize) -> Result<Option<Rope>> {
    const SHARE: &str = "partial_rotary_factor";
    let (mut theta, mut share, mut factor) = (family.default_rope_theta(), 0.25, 1.0);
    if let Some(block) = block {
        if block.get::<&str>("rope_type")? != Some("proportional") {
            return Ok(None);
        }
        theta = block.positive("rope_theta", Some(theta))?;
        share = block.positive(SHARE, Some(1.0))?;
        factor = block.positive("factor", Some(1.0))?;
        if share > 1.0 {
            return Err(block.invalid(SHARE, format!("should be at most 1, found {share}")));
        }
    }
    let mut rope = Rope::plain(head_dim, theta, Pairing::Halves);
    rope.frequencies.iter_mut().for_each(|frequency| *frequency /= factor as f32);
    rope.frequencies[(share * head_dim as f64) as usize / 2..].fill(0.0);
    Ok(Some(rope))
}

/// Ministral 3 states this among RoPE's settings.
pub(super) fn query_growth(config: &Fields) -> Result<Option<QueryGrowth>> {
    let Some(block) = rope_block(config)? else { return Ok(None) };
    let Some(beta) = block.get::<f64>("llama_4_scaling_beta")? else { return Ok(None) };
    let period = size(&block, ORIGINAL_CONTEXT, limits::CONTEXT, None)?;
    Ok(Some(QueryGrowth { beta: beta as f32, period }))
}

/// transformers 5 renamed the block, and moved the base and the rotary share into it.
fn rope_block(config: &Fields) -> Result<Option<Fields>> {
    let block = config.object("rope_scaling")?.or(config.object("rope_parameters")?);
    let Some(block) = block else { return Ok(None) };
    // A model with two RoPEs has a block for each type of layer.
    Ok(Some(block.object("full_attention")?.unwrap_or(block)))
}

/// The RoPE of window layers, if the family gives them their own.
pub(super) fn window_rope(
    config: &Fields,
    family: Family,
    head_dim: usize,
) -> Result<Option<Rope>> {
    let Some(usual) = family.traits().window_rope_theta else { return Ok(None) };
    let mut theta = config.positive("rope_local_base_freq", Some(usual))?;
    if let Some(blocks) = config.object("rope_parameters")?
        && let Some(block) = blocks.object("sliding_attention")?
    {
        if !matches!(block.get::<&str>("rope_type")?, None | Some("default")) {
            return Err(block.unsupported("rope_type", "default"));
        }
        theta = block.positive("rope_theta", Some(theta))?;
    }
    Ok(Some(Rope::plain(head_dim, theta, Pairing::Halves)))
}

/// How many of a head's dimensions rotate, if these fields say.
fn rotary_dims(fields: &Fields, family: Family, head_dim: usize) -> Result<Option<usize>> {
    const KEY: &str = "partial_rotary_factor";
    let Some(share) = fields.get::<f64>(KEY)? else { return Ok(None) };
    let dims = (share * head_dim as f64) as usize;
    if share != 1.0 && !family.traits().partial_rotary {
        return Err(fields.unsupported(KEY, "1: RoPE over the whole head"));
    }
    if !(2..=head_dim).contains(&dims) || !dims.is_multiple_of(2) {
        let complaint =
            format!("should pick an even number of {head_dim} dimensions, found {share}");
        return Err(fields.invalid(KEY, complaint));
    }
    Ok(Some(dims))
}

fn apply_longrope(rope: &mut Rope, config: &Fields, block: &Fields, context: usize) -> Result<()> {
    let pairs = rope.frequencies.len();
    let divisors = |key: &str| -> Result<Vec<f32>> {
        let listed = block.list::<f64>(key)?.unwrap_or_default();
        if listed.len() != pairs || listed.iter().any(|&divisor| divisor <= 0.0) {
            return Err(
                block.invalid(key, format!("should list {pairs} numbers above 0 for longrope"))
            );
        }
        Ok(listed.into_iter().map(|divisor| divisor as f32).collect())
    };
    let (short, long) = (divisors("short_factor")?, divisors("long_factor")?);
    // Phi-3 states the original context outside the block, and that wins.
    let holder = if config.value(ORIGINAL_CONTEXT).is_some() { config } else { block };
    let original = size(holder, ORIGINAL_CONTEXT, limits::CONTEXT, None)?;
    rope.stretch(original, &short, &long);
    let factor = block.positive("factor", Some(context as f64 / original as f64))?;
    let usual_scale = (1.0 + factor.max(1.0).ln() / (original as f64).ln()).sqrt();
    rope.scale = block.positive("attention_factor", Some(usual_scale))? as f32;
    Ok(())
}

/// YaRN's scale, where the configuration overrides the usual one.
fn stated_scale(block: &Fields, factor: f64) -> Result<Option<f64>> {
    let scale = |key: &str| -> Result<Option<f64>> {
        let weight = block.get::<f64>(key)?.filter(|&weight| weight != 0.0);
        Ok(weight.map(|weight| 0.1 * weight * factor.max(1.0).ln() + 1.0))
    };
    let ratio = scale("mscale")?.zip(scale("mscale_all_dim")?).map(|(above, below)| above / below);
    Ok(block.get::<f64>("attention_factor")?.or(ratio))
}

/// Divides low frequencies by the factor, keeps high ones, and blends those in between.
fn apply_llama3_scaling(rope: &mut Rope, block: &Fields, original_context: f64) -> Result<()> {
    let factor = block.positive("factor", None)?;
    let (low, high) =
        (block.positive("low_freq_factor", None)?, block.positive("high_freq_factor", None)?);
    if high < low {
        return Err(
            block.invalid("high_freq_factor", format!("should be at least {low}, found {high}"))
        );
    }
    for frequency in &mut rope.frequencies {
        let turns = original_context * f64::from(*frequency) / TAU;
        let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
        *frequency *= (kept + (1.0 - kept) / factor) as f32;
    }
    Ok(())
}
