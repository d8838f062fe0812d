//! One or more of a model's projections of the same input, as one product.

use ws_model::{Linear, Matrix};

use crate::student::math::{Grid, View, add_scaled, set_product};
use crate::student::parameter::{Kind, Parameter};

/// A matrix in F32.
pub fn dequantize(matrix: &Matrix) -> Grid {
    Grid::build(matrix.rows(), matrix.cols(), |row, out| matrix.dequantize_row(row, out))
}

pub struct Projection {
    /// `[outputs, inputs]`.
    weight: Parameter,
    /// `[outputs]`.
    bias: Option<Parameter>,
    inputs: usize,
}

impl Projection {
    /// Stacks the outputs of `linears`.
    pub fn new(name: &str, kind: Kind, linears: &[&Linear]) -> Self {
        let inputs = linears[0].weight.cols();
        let outputs: usize = linears.iter().map(|linear| linear.weight.rows()).sum();
        let (mut weight, mut bias) = (Vec::with_capacity(outputs * inputs), Vec::new());
        for linear in linears {
            weight.extend(dequantize(&linear.weight).values);
            bias.extend(linear.bias.clone().unwrap_or_else(|| vec![0.0; linear.weight.rows()]));
        }
        let biased = linears.iter().any(|linear| linear.bias.is_some());
        Self {
            weight: Parameter::new(format!("{name}.weight"), kind, weight),
            bias: biased.then(|| Parameter::new(format!("{name}.bias"), kind, bias)),
            inputs,
        }
    }

    /// Puts the values back where [`Projection::new`] found them, unless they are frozen.
    pub fn store<'a>(&self, linears: impl IntoIterator<Item = &'a mut Linear>) {
        let mut first = 0;
        for linear in linears.into_iter().filter(|_| self.weight.is_free()) {
            let rows = linear.weight.rows();
            let values = &self.weight.values[first * self.inputs..][..rows * self.inputs];
            linear.weight = Matrix::from_f32(rows, self.inputs, values);
            if let (Some(out), Some(bias)) = (&mut linear.bias, &self.bias) {
                out.copy_from_slice(&bias.values[first..][..rows]);
            }
            first += rows;
        }
    }

    pub fn parameters(&mut self) -> impl Iterator<Item = &mut Parameter> {
        std::iter::once(&mut self.weight).chain(&mut self.bias)
    }

    pub fn forward(&self, input: View<'_>) -> Grid {
        let mut output = Grid::product(input, View::new(&self.weight.values, self.inputs).t());
        if let Some(bias) = &self.bias {
            output.each_row(|_, row| add_scaled(row, &bias.values, 1.0));
        }
        output
    }

    pub fn backward(&mut self, input: View<'_>, to_output: &Grid) -> Grid {
        self.learn(input, to_output);
        self.pull(to_output)
    }

    /// The half of the backward pass that sets the parameters' gradients.
    pub fn learn(&mut self, input: View<'_>, to_output: &Grid) {
        if self.weight.is_free() {
            set_product(&mut self.weight.gradient, to_output.view().t(), input);
            if let Some(bias) = &mut self.bias {
                bias.gradient.fill(0.0);
                for row in 0..to_output.rows() {
                    add_scaled(&mut bias.gradient, to_output.row(row), 1.0);
                }
            }
        }
    }

    /// The other half.
    pub fn pull(&self, to_output: &Grid) -> Grid {
        Grid::product(to_output.view(), View::new(&self.weight.values, self.inputs))
    }
}
