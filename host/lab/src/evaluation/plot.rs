//! Plots, as SVG text.

use anyhow::Result;
use plotters::prelude::{
    BLACK, ChartBuilder, Color, ErrorBar, IntoDrawingArea, LineSeries, RED, RGBColor, SVGBackend,
    WHITE,
};

use super::statistics::Estimate;

/// The size of every plot, in pixels.
pub const SIZE: (u32, u32) = (820, 380);
/// The colour of the data.
pub const DATA_COLOR: RGBColor = RGBColor(31, 90, 160);

/// Labelled estimates side by side.
pub struct Plot {
    /// Shown above.
    pub title: String,
    /// What the vertical axis counts.
    pub unit: &'static str,
    /// From left to right.
    pub points: Vec<(String, Estimate)>,
    /// Drawn as a red line.
    pub limit: Option<f64>,
}

impl Plot {
    /// The whole file.
    pub fn svg(&self) -> Result<String> {
        let mut svg = String::new();
        self.draw(&mut svg)?;
        Ok(svg)
    }

    fn draw(&self, svg: &mut String) -> Result<()> {
        let heights = self.points.iter().flat_map(|(_, point)| [point.low, point.high]);
        let (low, high) = heights
            .chain(self.limit)
            .filter(|height| height.is_finite())
            .fold((0.0_f64, 0.0_f64), |(low, high), height| (low.min(height), high.max(height)));
        let margin = 0.05 * (high - low).max(0.1);
        let count = self.points.len() as i32;
        let label = |x: &i32| {
            let point = usize::try_from(*x).ok().and_then(|x| self.points.get(x));
            point.map_or_else(String::new, |(label, _)| label.clone())
        };

        let area = SVGBackend::with_string(svg, SIZE).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .caption(&self.title, ("sans-serif", 20))
            .margin(12)
            .x_label_area_size(32)
            .y_label_area_size(64)
            .build_cartesian_2d(-1..count, (low - margin)..(high + margin))?;
        chart
            .configure_mesh()
            .disable_x_mesh()
            .y_max_light_lines(0)
            .x_labels(self.points.len() + 2)
            .x_label_formatter(&label)
            .y_desc(self.unit)
            .label_style(("sans-serif", 14))
            .draw()?;
        chart.draw_series(LineSeries::new([(-1, 0.0), (count, 0.0)], BLACK))?;
        if let Some(limit) = self.limit {
            chart.draw_series(LineSeries::new([(-1, limit), (count, limit)], RED))?;
        }
        chart.draw_series((0..count).zip(&self.points).map(|(x, (_, point))| {
            ErrorBar::new_vertical(x, point.low, point.value, point.high, DATA_COLOR.filled(), 10)
        }))?;
        area.present()?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_point_is_drawn_and_labelled() {
        let point = |label: &str| (label.to_owned(), Estimate { value: 2.0, low: 1.0, high: 4.0 });
        let points = vec![point("first"), point("second")];
        let svg = Plot { title: "Both".into(), unit: "%", points, limit: Some(3.0) }.svg().unwrap();
        assert_eq!(svg.matches("<circle").count(), 2);
        assert!(svg.contains("first") && svg.contains("second"), "{svg}");
    }
}
