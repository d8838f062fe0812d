//! A difference of means, and logistic regression.

/// One example's residuals at one layer: `[tokens][hidden]`.
pub type Vectors = [Vec<f32>];

/// The L2 penalty, on inputs that are standardised and then scaled to a mean square norm of 1.
const PENALTY: f32 = 1e-4;
/// With that scaling and a bias, a bound on the loss's curvature.
const CURVATURE: f32 = 0.5 + PENALTY;
/// Each step shrinks the error by about `sqrt(PENALTY / CURVATURE)`; these leave a thousandth.
const STEPS: usize = 500;
/// One example in this many is held out.
const FOLDS: usize = 5;

fn dot(a: &[f32], b: &[f32]) -> f32 {
    // Separate running sums let the compiler vectorise.
    let mut sums = [0.0f32; 16];
    for (a, b) in a.chunks(16).zip(b.chunks(16)) {
        for ((sum, a), b) in sums.iter_mut().zip(a).zip(b) {
            *sum += a * b;
        }
    }
    sums.iter().sum()
}

/// The Euclidean norm.
pub fn norm(vector: &[f32]) -> f32 {
    dot(vector, vector).sqrt()
}

/// The mean of vectors of one length.
pub fn mean(vectors: impl IntoIterator<Item = impl AsRef<[f32]>>) -> Vec<f32> {
    let (mut sums, mut count) = (Vec::<f64>::new(), 0.0f64);
    for vector in vectors {
        let vector = vector.as_ref();
        sums.resize(vector.len(), 0.0);
        sums.iter_mut().zip(vector).for_each(|(sum, &value)| *sum += f64::from(value));
        count += 1.0;
    }
    sums.iter().map(|sum| (sum / count) as f32).collect()
}

fn minus(a: &[f32], b: &[f32]) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| a - b).collect()
}

fn times(a: &[f32], b: &[f32]) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| a * b).collect()
}

/// The positive examples' mean less the negative ones'.
pub fn difference_of_means(positive: &[&Vectors], negative: &[&Vectors]) -> Vec<f32> {
    minus(&mean(positive.iter().copied().flatten()), &mean(negative.iter().copied().flatten()))
}

/// `sigmoid(vector · residual + bias)` is the probability that a residual is positive.
pub struct Probe {
    /// `[hidden]`.
    pub vector: Vec<f32>,
    /// The intercept.
    pub bias: f32,
}

/// A standardised residual, with a last input of 1 for the bias.
struct Sample {
    inputs: Vec<f32>,
    label: f32,
    weight: f32,
}

impl Probe {
    /// Fits L2-regularised logistic regression. The two sides count equally, whatever their sizes.
    pub fn fit(positive: &[&Vectors], negative: &[&Vectors]) -> Self {
        let all = || positive.iter().chain(negative).copied().flatten();
        let centre = mean(all());
        let variances = mean(all().map(|x| minus(x, &centre)).map(|x| times(&x, &x)));
        let width = centre.len() as f32;
        // Without a floor, a dimension that barely varies would have its rounding amplified.
        let floor = 1e-3 * variances.iter().sum::<f32>() / width + 1e-20;
        let scales: Vec<f32> =
            variances.iter().map(|variance| ((variance + floor) * width).sqrt().recip()).collect();

        let mut samples = Vec::new();
        for (side, label) in [(positive, 1.0), (negative, 0.0)] {
            let weight = 0.5 / side.iter().map(|example| example.len()).sum::<usize>() as f32;
            for residual in side.iter().copied().flatten() {
                let mut inputs = times(&minus(residual, &centre), &scales);
                inputs.push(1.0);
                samples.push(Sample { inputs, label, weight });
            }
        }
        let weights = descend(&samples, centre.len() + 1);
        let vector = times(&weights, &scales);
        Self { bias: weights[centre.len()] - dot(&vector, &centre), vector }
    }

    fn is_positive(&self, residual: &[f32]) -> bool {
        dot(&self.vector, residual) + self.bias > 0.0
    }
}

/// Nesterov's accelerated gradient descent on the penalised log loss.
fn descend(samples: &[Sample], width: usize) -> Vec<f32> {
    let rate = (PENALTY / CURVATURE).sqrt();
    let momentum = (1.0 - rate) / (1.0 + rate);
    let (mut weights, mut ahead) = (vec![0.0f32; width], vec![0.0f32; width]);
    for _ in 0..STEPS {
        let mut gradient: Vec<f32> = ahead.iter().map(|weight| PENALTY * weight).collect();
        for Sample { inputs, label, weight } in samples {
            let error = weight * (1.0 / (1.0 + (-dot(&ahead, inputs)).exp()) - label);
            gradient.iter_mut().zip(inputs).for_each(|(slope, input)| *slope += error * input);
        }
        for ((weight, ahead), slope) in weights.iter_mut().zip(&mut ahead).zip(gradient) {
            let next = *ahead - slope / CURVATURE;
            *ahead = next + momentum * (next - *weight);
            *weight = next;
        }
    }
    weights
}

/// Splits into training and held-out examples by line number, so contrastive pairs stay together.
fn split<'a>(side: &[&'a Vectors]) -> (Vec<&'a Vectors>, Vec<&'a Vectors>) {
    let (mut kept, mut held) = (Vec::new(), Vec::new());
    for (index, &example) in side.iter().enumerate() {
        let part = if index % FOLDS == 1 { &mut held } else { &mut kept };
        part.push(example);
    }
    (kept, held)
}

/// How many held-out residuals a probe fitted to the other examples gets right, and out of how
/// many. Each side needs two examples.
pub fn held_out_score(positive: &[&Vectors], negative: &[&Vectors]) -> (usize, usize) {
    let ((positive, held_positive), (negative, held_negative)) = (split(positive), split(negative));
    let probe = Probe::fit(&positive, &negative);
    let (mut right, mut total) = (0, 0);
    for (held, truth) in [(held_positive, true), (held_negative, false)] {
        for residual in held.into_iter().flatten() {
            right += usize::from(probe.is_positive(residual) == truth);
            total += 1;
        }
    }
    (right, total)
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    /// Noise around 1000 in 20 dimensions: wide in the first, and shifted in the second.
    fn cloud(count: usize, shift: f32, seed: u64) -> Vec<Vec<f32>> {
        let mut random = StdRng::seed_from_u64(seed);
        let point = |_| {
            let mut point: Vec<f32> = (0..20).map(|_| random.random_range(-1.0f32..1.0)).collect();
            point[0] *= 500.0;
            point[1] += shift;
            point.iter().map(|value| value + 1000.0).collect::<Vec<f32>>()
        };
        (0..count).map(point).collect()
    }

    fn examples(cloud: &[Vec<f32>]) -> Vec<&Vectors> {
        cloud.chunks(1).collect()
    }

    #[test]
    fn a_direction_points_from_the_negative_mean_to_the_positive_one() {
        let (positive, negative) = ([vec![1.0, 4.0], vec![3.0, 0.0]], [vec![1.0, 5.0]]);
        assert_eq!(difference_of_means(&examples(&positive), &examples(&negative)), [1.0, -3.0]);
    }

    #[test]
    fn a_probe_finds_a_small_signal_beside_an_offset_and_loud_noise() {
        let (positive, negative) = (cloud(50, 4.0, 1), cloud(100, -4.0, 2));
        assert_eq!(held_out_score(&examples(&positive), &examples(&negative)), (30, 30));
    }

    #[test]
    fn a_probe_of_noise_does_no_better_than_chance_on_held_out_examples() {
        let (positive, negative) = (cloud(250, 0.0, 3), cloud(250, 0.0, 4));
        let (right, total) = held_out_score(&examples(&positive), &examples(&negative));
        assert_eq!(total, 100);
        assert!((30..=70).contains(&right), "{right}");
    }
}
