//! An adapter's learning curve, as SVG text.

use anyhow::Result;
use plotters::prelude::{BLACK, SeriesLabelPosition};
use plotters::style::Color;
use ws_train::Losses;

use crate::curve::Curve;
use crate::evaluation::plot::DATA_COLOR;

/// Each step's loss on the replies, and its divergence on the anchors.
pub fn svg(steps: &[Losses]) -> Result<String> {
    let points = |term: fn(&Losses) -> f32| -> Vec<(f64, f64)> {
        steps.iter().map(|own| (own.step as f64, f64::from(term(own)))).collect()
    };
    let (replies, anchors) = (points(|own| own.reply), points(|own| own.anchor_kl));
    let curve = Curve {
        title: "Adapter: losses on the training batches".into(),
        axes: ["steps", "nats a token"],
        end: steps.len() as f64,
        marks: Vec::new(),
        lines: [
            ("cross-entropy of the replies", replies, DATA_COLOR.stroke_width(2)),
            ("KL on the anchors", anchors, BLACK.stroke_width(1)),
        ],
        legend: SeriesLabelPosition::UpperRight,
    };
    curve.svg()
}
