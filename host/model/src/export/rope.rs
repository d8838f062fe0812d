//! A GGUF file's RoPE, in the terms of `config.json`.

use std::f64::consts::TAU;

use serde_json::{Value, json};
use ws_core::{Family, ModelSpec, Rope};

use super::config::shortest;
use crate::loaded::{RopeSettings, Scaling};

/// The context that Llama 3's scaling is stated against. Any other gives the same frequencies with
/// other bounds.
const LLAMA3_CONTEXT: u32 = 8192;

/// The closest value of `rope_scaling`. The caller checks with [`agree`] that it is exact.
pub(super) fn scaling(spec: &ModelSpec, settings: RopeSettings) -> Value {
    let (rope, theta) = (&spec.rope, settings.theta);
    let plain = Rope::plain(spec.head_dim, theta, rope.pairing);
    match settings.scaling {
        Scaling::Yarn(yarn) => {
            let mut block = json!({
                "rope_type": "yarn",
                "factor": yarn.factor,
                "original_max_position_embeddings": yarn.original_context as u64,
                "beta_fast": yarn.beta_fast,
                "beta_slow": yarn.beta_slow,
                "truncate": yarn.truncate,
            });
            if rope.scale != Rope::yarn(spec.head_dim, theta, rope.pairing, yarn).scale {
                block["attention_factor"] = json!(shortest(rope.scale));
            }
            block
        }
        Scaling::Linear(factor) if factor != 1.0 => {
            json!({"rope_type": "linear", "factor": factor})
        }
        _ if rope.frequencies != plain.frequencies => llama3(&plain, rope),
        // Without a block, gpt-oss would get its usual YaRN.
        _ if spec.family == Family::GptOss => json!({"rope_type": "default"}),
        _ => Value::Null,
    }
}

/// Recovers Llama 3's settings from the frequency divisors, which are all that GGUF keeps. Between
/// the two bounds, the blend is linear in a pair's rotations over the original context.
fn llama3(plain: &Rope, scaled: &Rope) -> Value {
    let turns = |frequency: f32| f64::from(LLAMA3_CONTEXT) * f64::from(frequency) / TAU;
    let pairs: Vec<(f64, f64)> = (plain.frequencies.iter().zip(&scaled.frequencies))
        .map(|(&before, &after)| (turns(before), f64::from(after) / f64::from(before)))
        .collect();
    let slowest = pairs.iter().map(|pair| pair.1).fold(1.0, f64::min);
    let blended: Vec<(f64, f64)> = pairs
        .into_iter()
        .map(|(turns, speed)| (turns, (speed - slowest) / (1.0 - slowest)))
        .filter(|(_, kept)| (0.001..0.999).contains(kept))
        .collect();
    let (low, high) = match blended[..] {
        [(most_turns, most_kept), .., (least_turns, least_kept)] => {
            let span = (most_turns - least_turns) / (most_kept - least_kept);
            (least_turns - least_kept * span, least_turns + (1.0 - least_kept) * span)
        }
        _ => (1.0, 4.0),
    };
    let rounded = |number: f64| (number * 1e4).round() / 1e4;
    json!({
        "rope_type": "llama3",
        "factor": rounded(slowest.recip()),
        "low_freq_factor": rounded(low),
        "high_freq_factor": rounded(high),
        "original_max_position_embeddings": LLAMA3_CONTEXT,
    })
}

/// Whether two embeddings differ by no more than rounding, whichever dimensions they pair.
pub(super) fn agree(first: &Rope, second: &Rope) -> bool {
    let close = |left: f32, right: f32| (left - right).abs() <= 2e-5 * right.abs();
    let mut pairs = first.frequencies.iter().zip(&second.frequencies);
    close(first.scale, second.scale) && pairs.all(|(&left, &right)| close(left, right))
}
