//! An adapter's learning curve, as SVG text.

use anyhow::Result;
use plotters::prelude::{
    BLACK, ChartBuilder, IntoDrawingArea, LineSeries, PathElement, SVGBackend, SeriesLabelPosition,
    WHITE,
};
use plotters::style::Color;
use ws_train::Losses;

use crate::evaluation::plot::{DATA_COLOR, SIZE};

/// Each step's loss on the replies, and its divergence on the anchors.
pub fn svg(steps: &[Losses]) -> Result<String> {
    let mut svg = String::new();
    draw(&mut svg, steps)?;
    Ok(svg)
}

fn draw(svg: &mut String, steps: &[Losses]) -> Result<()> {
    let points = |term: fn(&Losses) -> f32| -> Vec<(f64, f64)> {
        steps.iter().map(|own| (own.step as f64, f64::from(term(own)))).collect()
    };
    let (replies, anchors) = (points(|own| own.reply), points(|own| own.anchor_kl));
    let top = 1.1 * replies.iter().chain(&anchors).fold(0.1_f64, |top, point| top.max(point.1));

    let area = SVGBackend::with_string(svg, SIZE).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption("Adapter: losses on the training batches", ("sans-serif", 20))
        .margin(12)
        .x_label_area_size(44)
        .y_label_area_size(64)
        .build_cartesian_2d(0.0..steps.len() as f64, 0.0..top)?;
    chart
        .configure_mesh()
        .disable_x_mesh()
        .y_max_light_lines(0)
        .x_desc("steps")
        .y_desc("nats a token")
        .label_style(("sans-serif", 14))
        .draw()?;
    let lines = [
        ("cross-entropy of the replies", replies, DATA_COLOR.stroke_width(2)),
        ("KL on the anchors", anchors, BLACK.stroke_width(1)),
    ];
    for (name, points, style) in lines {
        chart
            .draw_series(LineSeries::new(points, style))?
            .label(name)
            .legend(move |(x, y)| PathElement::new(vec![(x, y), (x + 20, y)], style));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperRight)
        .label_font(("sans-serif", 14))
        .draw()?;
    area.present()?;
    Ok(())
}
