//! The learning curve, as SVG text.

use anyhow::Result;
use plotters::prelude::{
    BLACK, ChartBuilder, IntoDrawingArea, LineSeries, PathElement, SVGBackend, SeriesLabelPosition,
    Text, WHITE,
};
use plotters::style::{Color, RGBColor};
use serde::Deserialize;
use ws_train::student::Settings;

use crate::evaluation::plot::{DATA_COLOR, SIZE};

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
    let mut svg = String::new();
    draw(&mut svg, log, settings)?;
    Ok(svg)
}

fn draw(svg: &mut String, log: &Log, settings: &Settings) -> Result<()> {
    let kilotokens = |steps: usize| settings.tokens_in(steps) as f64 / 1000.0;
    let batches: Vec<(f64, f64)> = log
        .steps
        .iter()
        .filter_map(|own| Some((kilotokens(own.step - 1), f64::from(own.terms?.kl))))
        .collect();
    let held_out: Vec<(f64, f64)> =
        log.curve.iter().map(|own| (kilotokens(own.step), own.kl.into())).collect();
    let top = 1.1 * batches.iter().chain(&held_out).fold(0.1_f64, |top, point| top.max(point.1));
    let title = if settings.cut_mixing { "Control, with token mixing cut" } else { "Student" };

    let area = SVGBackend::with_string(svg, SIZE).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(format!("{title}: divergence from the teacher"), ("sans-serif", 20))
        .margin(12)
        .x_label_area_size(44)
        .y_label_area_size(64)
        .build_cartesian_2d(0.0..kilotokens(settings.steps()), 0.0..top)?;
    chart
        .configure_mesh()
        .disable_x_mesh()
        .y_max_light_lines(0)
        .x_desc("thousands of tokens trained on")
        .y_desc("KL, in nats a token")
        .label_style(("sans-serif", 14))
        .draw()?;
    for phase in settings.phases() {
        let start = kilotokens(settings.span(phase).start);
        chart.draw_series(LineSeries::new([(start, 0.0), (start, top)], BLACK))?;
        let label = Text::new(format!("\u{a0}Phase {phase}"), (start, top), ("sans-serif", 14));
        chart.draw_series([label])?;
    }
    let lines = [
        ("training batches", batches, FAINT.stroke_width(1)),
        ("held out", held_out, DATA_COLOR.stroke_width(2)),
    ];
    for (name, points, style) in lines {
        chart
            .draw_series(LineSeries::new(points, style))?
            .label(name)
            .legend(move |(x, y)| PathElement::new(vec![(x, y), (x + 20, y)], style));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::LowerLeft)
        .label_font(("sans-serif", 14))
        .draw()?;
    area.present()?;
    Ok(())
}
