//! A learning curve, as SVG text.

use anyhow::Result;
use plotters::prelude::{
    BLACK, ChartBuilder, IntoDrawingArea, LineSeries, PathElement, SVGBackend, SeriesLabelPosition,
    ShapeStyle, Text, WHITE,
};

use crate::evaluation::plot::SIZE;

/// A name, its points, and how they are joined.
pub type Line = (&'static str, Vec<(f64, f64)>, ShapeStyle);

/// Two losses against a run's progress.
pub struct Curve {
    pub title: String,
    /// The names of the horizontal axis and of the vertical one.
    pub axes: [&'static str; 2],
    /// Where the horizontal axis ends.
    pub end: f64,
    /// Vertical lines, each with its place and its label.
    pub marks: Vec<(f64, String)>,
    pub lines: [Line; 2],
    pub legend: SeriesLabelPosition,
}

impl Curve {
    pub fn svg(self) -> Result<String> {
        let mut svg = String::new();
        self.draw(&mut svg)?;
        Ok(svg)
    }

    fn draw(self, svg: &mut String) -> Result<()> {
        let points = self.lines.iter().flat_map(|line| &line.1);
        let top = 1.1 * points.fold(0.1_f64, |top, point| top.max(point.1));

        let area = SVGBackend::with_string(svg, SIZE).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .caption(self.title, ("sans-serif", 20))
            .margin(12)
            .x_label_area_size(44)
            .y_label_area_size(64)
            .build_cartesian_2d(0.0..self.end, 0.0..top)?;
        chart
            .configure_mesh()
            .disable_x_mesh()
            .y_max_light_lines(0)
            .x_desc(self.axes[0])
            .y_desc(self.axes[1])
            .label_style(("sans-serif", 14))
            .draw()?;
        for (place, label) in self.marks {
            chart.draw_series(LineSeries::new([(place, 0.0), (place, top)], BLACK))?;
            let label = Text::new(format!("\u{a0}{label}"), (place, top), ("sans-serif", 14));
            chart.draw_series([label])?;
        }
        for (name, points, style) in self.lines {
            chart
                .draw_series(LineSeries::new(points, style))?
                .label(name)
                .legend(move |(x, y)| PathElement::new(vec![(x, y), (x + 20, y)], style));
        }
        chart
            .configure_series_labels()
            .position(self.legend)
            .label_font(("sans-serif", 14))
            .draw()?;
        area.present()?;
        Ok(())
    }
}
