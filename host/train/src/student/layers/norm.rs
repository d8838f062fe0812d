//! RMSNorm, whose gains are never trained.

use crate::student::math::{Grid, dot, wide};

pub struct Norm {
    gains: Vec<f32>,
    epsilon: f32,
}

impl Norm {
    pub fn new(gains: &[f32], epsilon: f32) -> Self {
        Self { gains: gains.to_vec(), epsilon }
    }

    /// The gains' root mean square, which is about the size of the outputs.
    pub fn size(&self) -> f32 {
        (dot(&self.gains, &self.gains) / self.gains.len() as f32).sqrt()
    }

    #[inline(always)]
    fn scale(&self, row: &[f32]) -> f32 {
        (dot(row, row) / row.len() as f32 + self.epsilon).sqrt().recip()
    }

    pub fn forward(&self, input: &Grid) -> Grid {
        Grid::build(input.rows(), input.cols, |index, out| {
            wide!({
                let row = input.row(index);
                let scale = self.scale(row);
                for ((out, value), gain) in out.iter_mut().zip(row).zip(&self.gains) {
                    *out = value * scale * gain;
                }
            });
        })
    }

    /// Adds the input's gradient to `to_input`, which holds that of the residual path.
    pub fn backward(&self, input: &Grid, mut to_output: Grid, to_input: &mut Grid) {
        to_output.each_row(|index, pulls| {
            wide!({
                let row = input.row(index);
                let scale = self.scale(row);
                for (pull, gain) in pulls.iter_mut().zip(&self.gains) {
                    *pull *= scale * gain;
                }
                // The norm undoes any change along its input.
                let along = dot(pulls, row) * scale * scale / row.len() as f32;
                for (pull, value) in pulls.iter_mut().zip(row) {
                    *pull -= along * value;
                }
            });
        });
        to_input.add(&to_output);
    }
}
