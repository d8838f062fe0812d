//! The learning curve, as SVG text.

use anyhow::Result;
use plotters::prelude::SeriesLabelPosition;
use plotters::style::{Color, RGBColor};
use serde::Deserialize;
use ws_train::student::Settings;

use crate::curve::Curve;
use crate::evaluation::plot::DATA_COLOR;

const FAINT: RGBColor = RGBColor(190, 190, 190);

/// The part of `report.json` that is drawn.
#[derive(Deserialize)]
pub struct Log {
    steps: Vec<Step>,
    curve: Vec<Point>,
}

#[derive(Deserialize)]
struct Step {
    /// Counts from 1.
    step: usize,
    /// None while layers are aligned.
    terms: Option<Terms>,
}

#[derive(Clone, Copy, Deserialize)]
struct Terms {
    kl: f32,
}

/// A held-out score.
#[derive(Deserialize)]
struct Point {
    step: usize,
    kl: f32,
}

/// The divergence from the teacher against the tokens trained on, with each phase's start marked.
pub fn svg(log: &Log, settings: &Settings) -> Result<String> {
    let kilotokens = |steps: usize| settings.tokens_in(steps) as f64 / 1000.0;
    let batches: Vec<(f64, f64)> = log
        .steps
        .iter()
        .filter_map(|own| Some((kilotokens(own.step - 1), f64::from(own.terms?.kl))))
        .collect();
    let held_out: Vec<(f64, f64)> =
        log.curve.iter().map(|own| (kilotokens(own.step), own.kl.into())).collect();
    let title = if settings.cut_mixing { "Control, with token mixing cut" } else { "Student" };
    let mark = |phase| (kilotokens(settings.span(phase).start), format!("Phase {phase}"));
    let curve = Curve {
        title: format!("{title}: divergence from the teacher"),
        axes: ["thousands of tokens trained on", "KL, in nats a token"],
        end: kilotokens(settings.steps()),
        marks: settings.phases().map(mark).collect(),
        lines: [
            ("training batches", batches, FAINT.stroke_width(1)),
            ("held out", held_out, DATA_COLOR.stroke_width(2)),
        ],
        legend: SeriesLabelPosition::LowerLeft,
    };
    curve.svg()
}
