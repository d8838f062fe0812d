//! Random taps for the script's batch entries, and a random SAE encoder.

use std::sync::Arc;

use rand::Rng;
use rand::rngs::StdRng;
use ws_core::{Clamp, Encoder, ModelSpec, Op, Point, Site, Tap, Vector};

fn vector(random: &mut StdRng, width: usize, norm: f32) -> Vector {
    let size = norm * (3.0 / width as f32).sqrt();
    (0..width).map(|_| random.random_range(-size..size)).collect()
}

/// Every operation, on runs of an entry's tokens. They crowd a few points, so that their order counts.
pub fn random(random: &mut StdRng, spec: &ModelSpec, tokens: usize) -> Vec<Tap> {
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
                is_joint: random.random_bool(0.7),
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
    (0..8).map(tap).collect()
}

/// Its features fill no whole block, and its weights are too small for F16 without their scales.
pub fn encoder(random: &mut StdRng, hidden: usize) -> Arc<Encoder> {
    let features = 1003;
    let weights = (0..features).flat_map(|_| vector(random, hidden, 1e-6).to_vec()).collect();
    Arc::new(Encoder { weights, bias: vector(random, features, 1e-5).to_vec() })
}
