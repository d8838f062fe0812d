//! Estimates with 95% intervals.

use std::fmt;

use serde::Serialize;

/// The standard normal's 97.5th percentile.
const Z: f64 = 1.959_964;

/// A measured value and its 95% interval. It displays with a sign under `{:+}`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Estimate {
    pub value: f64,
    pub low: f64,
    pub high: f64,
}

impl Estimate {
    /// The percentage of outcomes that are true, with Wilson's interval.
    pub fn proportion(outcomes: &[bool]) -> Self {
        let count = outcomes.len() as f64;
        let p = outcomes.iter().filter(|&&outcome| outcome).count() as f64 / count;
        let shrink = Z * Z / count;
        let centre = (p + shrink / 2.0) / (1.0 + shrink);
        let margin = Z * ((p * (1.0 - p) + shrink / 4.0) / count).sqrt() / (1.0 + shrink);
        let (low, high) = ((centre - margin).clamp(0.0, p), (centre + margin).clamp(p, 1.0));
        Self { value: p, low, high }.map(|p| 100.0 * p)
    }

    /// The points that `outcomes` gain over `baseline` on the same items, with Agresti and Min's
    /// interval: half an item is added to each cell, so that it never has no width.
    pub fn gain(outcomes: &[bool], baseline: &[bool]) -> Self {
        let pairs = || outcomes.iter().zip(baseline);
        let won = pairs().filter(|(ours, theirs)| **ours && !**theirs).count() as f64;
        let lost = pairs().filter(|(ours, theirs)| !**ours && **theirs).count() as f64;
        let (count, padded) = (outcomes.len() as f64, outcomes.len() as f64 + 2.0);
        let centre = (won - lost) / padded;
        let margin = Z * (won + lost + 1.0 - (won - lost) * centre).sqrt() / padded;
        let value = 100.0 * (won - lost) / count;
        let (low, high) = (100.0 * (centre - margin), 100.0 * (centre + margin));
        Self { value, low: low.clamp(-100.0, value), high: high.clamp(value, 100.0) }
    }

    /// The mean of independent values, with the normal interval. One value has none.
    pub fn mean(values: &[f64]) -> Self {
        let (value, count) = (mean(values.iter().copied()), values.len() as f64);
        let squares: f64 = values.iter().map(|each| (each - value).powi(2)).sum();
        let margin = Z * (squares / (count - 1.0).max(1.0) / count).sqrt();
        Self { value, low: value - margin, high: value + margin }
    }

    /// Applies an increasing function to the value and its bounds.
    pub fn map(self, function: impl Fn(f64) -> f64) -> Self {
        Self { value: function(self.value), low: function(self.low), high: function(self.high) }
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { value, low, high } = self;
        if out.sign_plus() {
            write!(out, "{value:+.1} ({low:+.1} to {high:+.1})")
        } else {
            write!(out, "{value:.1} ({low:.1} to {high:.1})")
        }
    }
}

/// The mean; 0 of no values.
pub fn mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let (sum, count) =
        values.into_iter().fold((0.0, 0.0_f64), |(sum, count), value| (sum + value, count + 1.0));
    sum / count.max(1.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first(right: usize, count: usize) -> Vec<bool> {
        (0..count).map(|index| index < right).collect()
    }

    #[test]
    fn wilson_intervals_have_width_even_at_the_ends() {
        assert_eq!(Estimate::proportion(&first(50, 100)).to_string(), "50.0 (40.4 to 59.6)");
        assert_eq!(Estimate::proportion(&first(0, 10)).to_string(), "0.0 (0.0 to 27.8)");
        assert_eq!(Estimate::proportion(&first(10, 10)).to_string(), "100.0 (72.2 to 100.0)");
    }

    #[test]
    fn a_gain_is_surer_when_the_same_items_succeed() {
        let (ours, mut theirs) = (first(60, 100), first(50, 100));
        let alike = Estimate::gain(&ours, &theirs);
        theirs.reverse();
        let unlike = Estimate::gain(&ours, &theirs);
        assert_eq!((alike.value, unlike.value), (10.0, 10.0));
        assert!(alike.low > 0.0 && unlike.low < 0.0, "{alike}; {unlike}");
    }

    #[test]
    fn a_mean_reaches_about_two_standard_errors_each_way() {
        assert_eq!(format!("{:+}", Estimate::mean(&[1.0, 3.0])), "+2.0 (+0.0 to +4.0)");
    }
}
