//! The device's logprobs for a passage, against those of the CPU's exact arithmetic.

use anyhow::{Result, ensure};
use ws_chat::{Message, Role};
use ws_core::Token;
use ws_runtime::request::encode_prompt;

use super::report::Verdict;
use super::runner::{Runner, conversation};

/// Longer than gpt-oss's window, and short enough for a large model in F32 on a CPU.
const PASSAGE: &str = "The lighthouse keeper climbed the stairs at dusk, as he had done for thirty \
years. He lit the lamp, wrote the time in his book, and watched the fishing boats come home.

Water boils at 100 degrees Celsius at sea level, and at lower temperatures on a mountain, because \
the pressure of the air is lower there.

def mean(values):
    return sum(values) / len(values)

Paris est la capitale de la France. In 1969, two astronauts walked on the Moon while a third stayed \
in orbit. They brought back rocks, which scientists still study today.

To make bread, mix flour, water, salt and yeast. Knead the dough until it is smooth, let it rise for \
an hour in a warm place, and then bake it in a hot oven until the crust is brown.";

/// How many of its last tokens the device also decodes.
const DECODED: usize = 48;

/// The mean error allowed, in nats. SmolLM2-135M in BF16 has 0.0006 on the CPU.
const FLOAT_TOLERANCE: f32 = 0.05;
/// The same where activations may be rounded to 8 bits, or rounding may pick another expert.
/// SmolLM2-135M has 0.05 to 0.06 in Q8_0, Q4_K_M and Q4_0, and up to 0.4 at a single token.
const COARSE_TOLERANCE: f32 = 0.2;
/// A trained model's loss is well under this share of a uniform guess's.
const MAX_LOSS_SHARE: f32 = 0.7;

pub struct Reference {
    /// The passage, after whatever leads up to it.
    tokens: Vec<Token>,
    /// For the passage's tokens, but its first.
    logprobs: Vec<f32>,
}

impl Reference {
    pub fn of(exact: &Runner) -> Result<Self> {
        // Some chat models predict text badly outside a reply. A faulty template has its own check.
        let ask = conversation(vec![Message::new(Role::User, "Write a few short paragraphs.")]);
        let tokenizer = &exact.runtime.tokenizer;
        let mut tokens = match exact.prompt(&ask) {
            Ok(prompt) => [prompt, exact.runtime.chat.answer_prefix()?].concat(),
            Err(_) => encode_prompt(tokenizer, "Notes\n\n", &|_| true)?,
        };
        let lead = tokens.len();
        tokens.extend(tokenizer.encode(PASSAGE)?);
        let logprobs = exact.score(&tokens, 0)?.split_off(lead);
        Ok(Self { tokens, logprobs })
    }

    /// Weights that are misread mislead every backend alike, so only the loss shows it.
    pub fn fluency(&self, vocab_size: usize) -> Result<Verdict> {
        let loss = -self.logprobs.iter().sum::<f32>() / self.logprobs.len() as f32;
        let limit = MAX_LOSS_SHARE * (vocab_size as f32).ln();
        let detail = format!("loss {loss:.2} nats a token in F32 on the CPU, limit {limit:.2}");
        ensure!(loss <= limit, "{detail}; the weights are misread, damaged or untrained");
        Ok(Verdict::Passed(detail))
    }

    pub fn prefill(&self, device: &Runner) -> Result<Verdict> {
        self.compare(&device.score(&self.tokens, 0)?, self.logprobs.len(), tolerance(device))
    }

    pub fn decode(&self, device: &Runner) -> Result<Verdict> {
        self.compare(&device.score(&self.tokens, DECODED)?, DECODED, tolerance(device))
    }

    /// Compares the last `count` logprobs.
    fn compare(&self, found: &[f32], count: usize, limit: f32) -> Result<Verdict> {
        let pairs = self.logprobs.iter().rev().zip(found.iter().rev()).take(count);
        let errors: Vec<f32> = pairs.map(|(exact, found)| (exact - found).abs()).collect();
        let mean = errors.iter().sum::<f32>() / count as f32;
        let worst = errors.iter().copied().fold(0.0, f32::max);
        let detail =
            format!("mean error {mean:.4} nats in {count} tokens, limit {limit}; worst {worst:.4}");
        ensure!(mean <= limit, "{detail}");
        Ok(Verdict::Passed(detail))
    }
}

fn tolerance(device: &Runner) -> f32 {
    let is_float = matches!(device.runtime.quant_kind.as_str(), "F32" | "F16" | "BF16");
    let is_dense = device.runtime.engine.info().spec.experts <= 1;
    if is_float && is_dense { FLOAT_TOLERANCE } else { COARSE_TOLERANCE }
}

/// Judges all of the device's requests so far. Past F16's range, a GPU clamps a value and says so,
/// and the CPU's keys and values become infinite.
pub fn overflow(device: &Runner, is_reference_finite: bool) -> Result<Verdict> {
    let (all, clamped) = (device.requests.get(), device.clamped.get());
    let non_finite = device.non_finite.get();
    let advice = "model.precision: f32 avoids that";
    ensure!(clamped == 0, "values passed F16's range in {clamped} of {all} requests; {advice}");
    if !is_reference_finite {
        return Ok(Verdict::Unsure(
            "the reference, which has no F16, gave no result either".into(),
        ));
    }
    ensure!(
        non_finite == 0,
        "logits that are finite in F32 were not in {non_finite} of {all} requests; {advice}"
    );
    Ok(Verdict::Passed(format!("nothing was clamped or infinite in {all} requests")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steady_error_fails_where_one_stray_token_does_not() {
        let reference = Reference { tokens: Vec::new(), logprobs: vec![-2.0; 8] };
        let passes = |found: &[f32]| reference.compare(found, 8, COARSE_TOLERANCE).is_ok();
        assert!(passes(&[-9.0, -2.0, -2.0, -2.0, -3.0, -2.0, -2.0, -2.0, -2.0]));
        assert!(!passes(&[-1.7, -2.3, -1.7, -2.3, -1.7, -2.3, -1.7, -2.3]));
    }
}
