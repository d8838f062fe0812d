//! RoPE, from `config.json`.

use std::f64::consts::TAU;

use ws_core::files::Fields;
use ws_core::{Family, Pairing, Result, Rope, Yarn};

pub(super) fn rope(
    config: &Fields,
    family: Family,
    head_dim: usize,
    context: usize,
) -> Result<Rope> {
    // transformers 5 renamed the block, and moved the base and the rotary share into it.
    let block = config.object("rope_scaling")?.or(config.object("rope_parameters")?);
    let mut theta = family.default_rope_theta();
    for fields in [config].into_iter().chain(&block) {
        theta = fields.positive("rope_theta", Some(theta))?;
        if fields.get::<f64>("partial_rotary_factor")?.is_some_and(|share| share != 1.0) {
            return Err(fields.unsupported("partial_rotary_factor", "1: RoPE over the whole head"));
        }
    }
    let mut rope = Rope::plain(head_dim, theta, Pairing::Halves);
    let Some(block) = block else {
        let routed = family == Family::GptOss;
        return Ok(if routed {
            Rope::yarn(head_dim, theta, Pairing::Halves, Yarn::GPT_OSS)
        } else {
            rope
        });
    };
    let original_context =
        || block.positive("original_max_position_embeddings", Some(context as f64));
    let type_key = if block.value("rope_type").is_some() { "rope_type" } else { "type" };
    match block.get::<&str>(type_key)?.unwrap_or("default") {
        "default" => {}
        "linear" => {
            let factor = block.positive("factor", None)? as f32;
            rope.frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
        }
        "llama3" => apply_llama3_scaling(&mut rope, &block, original_context()?)?,
        // Early Phi-3 configurations call longrope `yarn`.
        "yarn" if block.value("long_factor").is_some() => {
            return Err(block.unsupported("long_factor", "none: longrope cannot be run exactly"));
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
            rope = Rope::yarn(head_dim, theta, Pairing::Halves, yarn);
            if let Some(scale) = stated_scale(&block, yarn.factor)? {
                rope.scale = scale as f32;
            }
        }
        _ => return Err(block.unsupported(type_key, "default, linear, llama3 or yarn")),
    }
    Ok(rope)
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
