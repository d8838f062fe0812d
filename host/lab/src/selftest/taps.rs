//! Random taps for the script's batch entries, and a random SAE encoder.

use std::ops::Range;
use std::sync::Arc;

use rand::Rng;
use rand::rngs::StdRng;
use ws_core::{Clamp, Encoder, InputScaling, ModelSpec, Op, Point, Sae, Site, Tap, Vector};

fn vector(random: &mut StdRng, width: usize, norm: f32) -> Vector {
    let size = norm * (3.0 / width as f32).sqrt();
    (0..width).map(|_| random.random_range(-size..size)).collect()
}

/// Every operation, on runs of an entry's tokens. They crowd a few points, so that their order counts.
pub fn random(
    random: &mut StdRng,
    spec: &ModelSpec,
    tokens: usize,
    clamps_top_k: bool,
) -> Vec<Tap> {
    let hidden = spec.hidden_size;
    let points = [(); 3].map(|()| Point {
        layer: random.random_range(0..spec.layers.len()),
        site: Site::ALL[random.random_range(0..4)],
    });
    let tap = |_| {
        let size = (hidden as f32).sqrt();
        let op = match random.random_range(0..8) {
            0 => Op::Add(vector(random, hidden, size / 2.0)),
            1 => Op::Replace(vector(random, hidden, size)),
            2 => Op::Project(vector(random, hidden, 1.0)),
            3 | 4 => Op::Capture,
            // The feature has no jump at these floors, so rounding cannot tip it far.
            _ => Op::Clamp(Clamp {
                read: vector(random, hidden, 1.0),
                bias: random.random_range(-1.0..1.0),
                floor: if random.random() { 0.0 } else { f32::NEG_INFINITY },
                write: vector(random, hidden, size / 8.0),
                value: random.random_range(-2.0..2.0),
                is_joint: false,
                top_k: None,
            }),
        };
        let mut point = points[random.random_range(0..points.len())];
        // The last layer's routing may tie, which is told from the residual at its hook.
        if point.layer + 1 == spec.layers.len() && op.reading_width(hidden) > 0 {
            point.site = point.site.min(Site::ResidMid);
        }
        let first = random.random_range(0..tokens);
        Tap { point, tokens: first..random.random_range(first..tokens) + 1, op }
    };
    let mut taps: Vec<Tap> = (0..8).map(tap).collect();
    if clamps_top_k {
        let first = random.random_range(0..tokens);
        for _ in 0..2 {
            taps.extend(top_k_clamps(random, points[0], hidden, first..tokens.min(first + 11)));
        }
    }
    taps
}

/// Clamps of a top-k SAE, on activations that are set so that rounding cannot change the top k.
fn top_k_clamps(
    random: &mut StdRng,
    point: Point,
    hidden: usize,
    tokens: Range<usize>,
) -> Vec<Tap> {
    let (features, size) = (6, (hidden as f32).sqrt());
    let mut rows =
        |norm| (0..features).flat_map(|_| vector(random, hidden, norm).to_vec()).collect();
    let sae = Arc::new(Sae {
        point: None,
        scaling: InputScaling::None,
        centre: vec![0.0; hidden],
        encoder: Encoder { weights: rows(1.0), bias: vec![1.0; features] }.into(),
        floors: vec![0.0; features],
        top_k: 2,
        decoder: rows(size / 4.0),
    });
    let is_clear = |x: &Vector| {
        let level = |row: &[f32]| row.iter().zip(&**x).map(|(a, b)| a * b).sum();
        let levels: Vec<f32> = sae.encoder.weights.chunks(hidden).map(level).collect();
        let floor = sae.top_k_floor(&levels);
        levels.iter().all(|level| (level - floor).abs() > 0.02)
    };
    let vectors = std::iter::repeat_with(|| vector(random, hidden, size)).filter(is_clear);
    let replace = |(at, x)| Tap { point, tokens: at..at + 1, op: Op::Replace(x) };
    let clamps = sae.clamps(&[(0, 0.0), (3, 1.5), (4, 0.0)]).into_iter().flatten();
    let clamps = clamps.map(|clamp| Tap { point, tokens: tokens.clone(), op: Op::Clamp(clamp) });
    tokens.clone().zip(vectors).map(replace).chain(clamps).collect()
}

/// Its features fill no whole block, and its weights are too small for F16 without their scales.
pub fn encoder(random: &mut StdRng, hidden: usize) -> Arc<Encoder> {
    let features = 1003;
    let weights = (0..features).flat_map(|_| vector(random, hidden, 1e-6).to_vec()).collect();
    Arc::new(Encoder { weights, bias: vector(random, features, 1e-5).to_vec() })
}
