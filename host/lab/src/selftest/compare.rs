//! Runs the script on two backends, and judges the differences.

use std::sync::Arc;

use anyhow::{Context, Result};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use ws_core::{Backend, MAX_ROWS, Op, Output};
use ws_model::Weights;

use super::script::{self, OwnedEntry, Step};
use super::{oracle, taps};

/// Samples in each step that are checked against the sampling rule, which needs all of the logits.
const CHECKED_SAMPLES: usize = 8;
/// The fewest projections in a step that are compared.
const MIN_PROJECTIONS: usize = 8;

#[derive(Clone, Copy)]
pub struct Tolerance {
    /// For logprobs and entropies, in nats.
    pub logprob: f32,
    /// For a residual's error, as a share of its norm.
    pub residual: f32,
    /// Under this margin, a routing decision may go either way.
    routing_margin: f32,
}

impl Tolerance {
    /// F16 operands carry 11 bits.
    pub const GPU: Self = Self { logprob: 0.02, residual: 0.004, routing_margin: 0.01 };
    /// The fast CPU kernels round activations to 8 bits.
    pub const CPU: Self = Self { logprob: 0.3, residual: 0.05, routing_margin: 0.12 };
}

/// The largest errors, and what was out of tolerance.
#[derive(Default)]
pub struct Report {
    pub logprob: f32,
    pub residual: f32,
    pub outputs: usize,
    /// Outputs whose logits were not compared, though their residuals were.
    pub ties: usize,
    pub samples: usize,
    pub faults: Vec<String>,
}

struct Comparison<'a> {
    weights: &'a Weights,
    device: &'a mut dyn Backend,
    reference: &'a mut dyn Backend,
    tolerance: Tolerance,
    report: Report,
    /// The slots that the device gave in the last step.
    slots: Vec<Arc<[f32]>>,
}

fn relative_error(found: &[f32], expected: &[f32]) -> f32 {
    let error: f32 =
        found.iter().zip(expected).map(|(found, expected)| (found - expected).powi(2)).sum();
    if found.len() != expected.len() {
        return f32::INFINITY;
    }
    (error / expected.iter().map(|value| value * value).sum::<f32>().max(f32::MIN_POSITIVE)).sqrt()
}

impl Comparison<'_> {
    fn fail(&mut self, fault: String) {
        self.report.faults.push(fault);
    }

    fn check_error(&mut self, error: f32, limit: f32, what: impl FnOnce() -> String) {
        if error.is_nan() || error > limit {
            self.fail(format!("{} is off by {error}", what()));
        }
    }

    fn output(&mut self, step: &str, index: usize, found: Output, expected: Output) -> Result<()> {
        self.report.outputs += 1;
        let mut last_residual = Vec::new();
        for hook in 0..self.reference.info().options.hooked_layers.len() {
            last_residual = self.reference.residual(index, hook)?;
            let error = relative_error(&self.device.residual(index, hook)?, &last_residual);
            self.report.residual = self.report.residual.max(error);
            self.check_error(error, self.tolerance.residual, || {
                format!("{step}, output {index}: hook {hook}'s residual")
            });
        }
        if oracle::routing_margin(self.weights, &last_residual) < self.tolerance.routing_margin {
            self.report.ties += 1;
            return Ok(());
        }
        let mut errors = vec![("the entropy", found.entropy - expected.entropy)];
        if found.token == expected.token {
            errors.push(("the logprob", found.logprob - expected.logprob));
        }
        let tops = self.device.top(index, 5)?.into_iter().zip(self.reference.top(index, 5)?);
        errors.extend(tops.map(|(found, expected)| ("a top logprob", found.1 - expected.1)));
        for (what, error) in errors {
            self.report.logprob = self.report.logprob.max(error.abs());
            self.check_error(error.abs(), self.tolerance.logprob, || {
                format!("{step}, output {index}: {what}")
            });
        }
        Ok(())
    }

    /// Returns the norms of the writes and entries, as found and as expected.
    fn workspace_output(&mut self, step: &str, index: usize) -> Result<[Vec<f32>; 2]> {
        let found = self.device.workspace_output(index)?;
        let expected = self.reference.workspace_output(index)?;
        for (what, found, expected) in [
            ("probes", &found.probes[..], &expected.probes[..]),
            ("slots", &found.slots, &expected.slots),
            ("clipping", &found.write_shares, &expected.write_shares),
        ] {
            self.check_error(relative_error(found, expected), self.tolerance.residual, || {
                format!("{step}, output {index}: the reading of {what}")
            });
        }
        self.slots.push(found.slots);
        Ok([
            [found.write_norms, found.kv_norms].concat(),
            [expected.write_norms, expected.kv_norms].concat(),
        ])
    }

    fn readings(&mut self, step: &Step) -> Result<()> {
        let hidden = self.weights.spec.hidden_size;
        let taps = step.batch.iter().flat_map(|entry| &entry.taps);
        let (mut projected, mut expected_projections) = (Vec::new(), Vec::new());
        for (index, tap) in taps.filter(|tap| tap.op.reading_width(hidden) > 0).enumerate() {
            let (found, expected) = (self.device.reading(index)?, self.reference.reading(index)?);
            if matches!(tap.op, Op::Project(_)) {
                projected.extend_from_slice(found);
                expected_projections.extend_from_slice(expected);
                continue;
            }
            let error = relative_error(found, expected);
            self.check_error(error, self.tolerance.residual, || {
                format!("{}: {}", step.name, tap.point)
            });
        }
        // One projection can be near 0, where its relative error means nothing.
        if projected.len() >= MIN_PROJECTIONS {
            let error = relative_error(&projected, &expected_projections);
            self.check_error(error, self.tolerance.residual, || {
                format!("{}: a projection", step.name)
            });
        }
        Ok(())
    }

    /// The logit lens and an SAE's encoder, which must leave the last step's outputs alone.
    fn between_steps(&mut self) -> Result<()> {
        let (mut random, hidden) = (StdRng::seed_from_u64(2), self.weights.spec.hidden_size);
        let (encoder, top) = (taps::encoder(&mut random, hidden), self.device.top(0, 100)?);
        for count in [1, 3, MAX_ROWS] {
            let rows: Vec<f32> =
                (0..count * hidden).map(|_| random.random_range(-9.0..9.0)).collect();
            let lens = (self.device.unembed(&rows)?, self.reference.unembed(&rows)?);
            let encoded =
                (self.device.encode(&encoder, &rows)?, self.reference.encode(&encoder, &rows)?);
            for (what, (found, expected)) in [("lens", lens), ("encoder", encoded)] {
                self.check_error(
                    relative_error(&found, &expected),
                    self.tolerance.residual,
                    || format!("the {what} on {count} rows"),
                );
            }
        }
        if !self.device.top(0, 200)?.starts_with(&top) {
            self.fail("the lens changed the last step's logits".into());
        }
        Ok(())
    }

    /// Rounding may change the sampled token, so the rule is checked on the device's own logits.
    fn sampling(
        &mut self,
        step: &str,
        index: usize,
        entry: &OwnedEntry,
        found: Output,
    ) -> Result<()> {
        self.report.samples += 1;
        let best = self.device.top(index, 40)?;
        let all = self.device.top(index, self.weights.spec.vocab_size)?;
        if !oracle::allows(&entry.sampling, &all, found.token) {
            let expected = oracle::pick(&entry.sampling, &all);
            self.fail(format!(
                "{step}, output {index}: drew {}, expected {expected:?}",
                found.token
            ));
        }
        if !all.starts_with(&best) || best.len() != 40 {
            self.fail(format!("{step}, output {index}: the top tokens are not the likeliest"));
        }
        let own = all.iter().find(|top| top.0 == found.token).map_or(f32::NAN, |top| top.1);
        self.check_error((own - found.logprob).abs(), 1e-4, || {
            format!("{step}, output {index}: the drawn token's logprob")
        });
        Ok(())
    }

    fn step(&mut self, step: &Step) -> Result<Vec<Output>> {
        if step.shuffles {
            script::shuffle_pages(self.device, &step.batch[0])?;
            script::shuffle_pages(self.reference, &step.batch[0])?;
        }
        let slots = std::mem::take(&mut self.slots);
        let mut batch: Vec<_> = step.batch.iter().map(OwnedEntry::as_batch_entry).collect();
        let inputs = batch.iter_mut().filter_map(|entry| entry.workspace.as_mut());
        for (input, slots) in inputs.rev().zip(&slots).filter(|_| step.carries_slots) {
            input.slots = slots;
        }
        let sampled = step.batch.iter().filter(|entry| entry.depth.is_none());
        let rules: Vec<_> = sampled.map(|entry| entry.sampling.clone()).collect();
        self.device.forward(&batch)?;
        self.reference.forward(&batch)?;
        let (found, expected) = (self.device.sample(&rules)?, self.reference.sample(&rules)?);
        anyhow::ensure!(
            found.len() == expected.len(),
            "{}: expected {} outputs, found {}",
            step.name,
            expected.len(),
            found.len()
        );
        for (index, (&found, &expected)) in found.iter().zip(&expected).enumerate() {
            self.output(&step.name, index, found, expected)?;
        }
        self.readings(step)?;
        let (mut first, mut norms, mut expected_norms) = (0, Vec::new(), Vec::new());
        for (number, entry) in step.batch.iter().filter(|entry| entry.depth.is_none()).enumerate() {
            let last = first + entry.outputs() - 1;
            if (first..last).any(|index| found[index].token != expected[index].token) {
                let name = &step.name;
                self.fail(format!(
                    "{name}, row {number}: other tokens were scored than its targets"
                ));
            }
            if number.is_multiple_of(step.batch.len().div_ceil(CHECKED_SAMPLES)) {
                self.sampling(&step.name, last, entry, found[last])?;
            }
            if entry.latent.is_some() {
                let [found, expected] = self.workspace_output(&step.name, last)?;
                norms.extend(found);
                expected_norms.extend(expected);
            }
            first = last + 1;
        }
        // A delta of low rank is a few projections, so among many outputs one can be near 0.
        self.check_error(relative_error(&norms, &expected_norms), self.tolerance.residual, || {
            format!("{}: the reading of norms", step.name)
        });
        Ok(found)
    }
}

pub fn compare(
    weights: &Weights,
    device: &mut dyn Backend,
    reference: &mut dyn Backend,
    tolerance: Tolerance,
) -> Result<Report> {
    let workspace =
        reference.info().options.workspace.clone().context("the reference has no workspace")?;
    let mut comparison = Comparison {
        weights,
        device,
        reference,
        tolerance,
        report: Report::default(),
        slots: Vec::new(),
    };
    let mut history = Vec::new();
    for step in script::build(weights, &workspace) {
        let outputs = comparison.step(&step)?;
        if step.repeats.is_some_and(|earlier| history[earlier] != outputs) {
            comparison.fail(format!("{}: the outputs differ from the first time", step.name));
        }
        if history.is_empty() {
            comparison.between_steps()?;
        }
        history.push(outputs);
    }
    Ok(comparison.report)
}

#[cfg(test)]
mod tests {
    use ws_core::ModelSpec;
    use ws_cpu::Precision;
    use ws_model::DType;
    use ws_model::synth::{self, SynthOptions};

    use super::super::cases::Case;
    use super::super::cpu;
    use super::*;

    #[test]
    fn a_window_that_is_one_token_short_fails_and_the_right_one_passes() {
        let spec = ModelSpec { intermediate_size: 64, ..synth::tiny_gpt_oss() };
        let case = Case::new("", spec.clone(), SynthOptions::uniform(DType::F32));
        let weights = case.weights();
        let options = case.options(&weights);
        let faults = |window| {
            let tested = Weights { spec: ModelSpec { window, ..spec.clone() }, ..weights.clone() };
            let [mut device, mut reference] =
                [&tested, &weights].map(|weights| cpu(weights, &options, Precision::F32).unwrap());
            compare(&weights, device.as_mut(), reference.as_mut(), Tolerance::GPU).unwrap().faults
        };
        assert_eq!(faults(128), [""; 0]);
        assert!(faults(127)[0].contains("window's edge"));
    }
}
