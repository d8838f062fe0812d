//! The half of a layer in which tokens read each other.

use ws_core::{CacheKind, ModelSpec};
use ws_model::{Layer, Linear, Matrix};

use super::attention::Attention;
use super::kda::{Kda, KdaTrace};
use super::{Frame, Projection, tpa};
use crate::ops::stored_row;
use crate::student::math::Grid;
use crate::student::parameter::{Kind, Parameter};

enum Core {
    /// A teacher's, which has no backward pass.
    Attention(Attention),
    /// With its ranks.
    Tpa(Attention, [usize; 3]),
    Kda(Box<Kda>),
}

pub struct Mixer {
    /// All of [`ws_model::Mixer::inputs`].
    input: Projection,
    core: Core,
    output: Projection,
}

enum CoreTrace {
    Attention,
    /// The queries, keys and values.
    Tpa(Grid),
    Kda(KdaTrace),
}

pub struct MixerTrace {
    input: Grid,
    projected: Grid,
    core: CoreTrace,
    mixed: Grid,
}

/// A query or key projection, with its rotary pairs in halves.
fn in_halves(spec: &ModelSpec, linear: &Linear) -> Linear {
    let (rows, cols) = (linear.weight.rows(), linear.weight.cols());
    let weight = Grid::build(rows, cols, |row, out| {
        linear.weight.dequantize_row(stored_row(spec, row), out);
    });
    let bias = linear.bias.as_deref();
    Linear {
        weight: Matrix::from_f32(rows, cols, &weight.values),
        bias: bias.map(|bias| (0..rows).map(|row| bias[stored_row(spec, row)]).collect()),
    }
}

impl Mixer {
    /// `input_size` is the root mean square of the gains of the norm before it.
    pub fn new(
        name: &str,
        spec: &ModelSpec,
        cache: CacheKind,
        layer: &Layer,
        input_size: f32,
    ) -> Self {
        let attention = |kv_heads: usize| Attention {
            kv_heads,
            window: if cache == CacheKind::Window { spec.window } else { usize::MAX },
            sinks: layer
                .sinks
                .clone()
                .map(|sinks| Parameter::new(format!("{name}.sinks"), Kind::Vector, sinks)),
        };
        let project = |linears: &[&Linear]| {
            Projection::new(&format!("{name}.inputs"), Kind::Input(input_size), linears)
        };
        let (input, core) = match &layer.mixer {
            ws_model::Mixer::Attention(projections) => {
                let [query, key, value] = &**projections;
                let input = project(&[&in_halves(spec, query), &in_halves(spec, key), value]);
                (input, Core::Attention(attention(spec.kv_heads)))
            }
            ws_model::Mixer::Tpa(tpa) => {
                let ranks = spec.student.unwrap_or_default().ranks;
                (project(&tpa.inputs()), Core::Tpa(attention(spec.heads), ranks))
            }
            ws_model::Mixer::Kda(kda) => {
                (project(&kda.inputs()), Core::Kda(Box::new(Kda::new(name, kda))))
            }
        };
        let output = Projection::new(&format!("{name}.output"), Kind::Output, &[&layer.output]);
        Self { input, core, output }
    }

    pub fn store(&self, layer: &mut Layer) {
        self.input.store(layer.mixer.inputs_mut());
        self.output.store([&mut layer.output]);
        match (&self.core, &mut layer.mixer) {
            (Core::Tpa(attention, _), _) => {
                layer.sinks = attention.sinks.as_ref().map(|sinks| sinks.values.clone());
            }
            (Core::Kda(kda), ws_model::Mixer::Kda(out)) => kda.store(out),
            _ => {}
        }
    }

    pub fn parameters(&mut self) -> impl Iterator<Item = &mut Parameter> {
        let own: Vec<&mut Parameter> = match &mut self.core {
            Core::Attention(attention) | Core::Tpa(attention, _) => {
                attention.sinks.iter_mut().collect()
            }
            Core::Kda(kda) => kda.parameters().collect(),
        };
        self.input.parameters().chain(own).chain(self.output.parameters())
    }

    pub fn forward(&self, frame: &Frame<'_>, input: Grid) -> (Grid, MixerTrace) {
        let mut projected = self.input.forward(input.view());
        let (mixed, core) = match &self.core {
            Core::Attention(attention) => {
                (attention.forward(frame, &mut projected), CoreTrace::Attention)
            }
            Core::Tpa(attention, ranks) => {
                let mut heads = tpa::forward(frame.spec, *ranks, &projected);
                (attention.forward(frame, &mut heads), CoreTrace::Tpa(heads))
            }
            Core::Kda(kda) => {
                let (mixed, trace) = kda.forward(frame, &projected);
                (mixed, CoreTrace::Kda(trace))
            }
        };
        (self.output.forward(mixed.view()), MixerTrace { input, projected, core, mixed })
    }

    pub fn backward(&mut self, frame: &Frame<'_>, trace: MixerTrace, to_output: &Grid) -> Grid {
        let to_projected = self.learn(frame, trace, to_output);
        self.input.pull(&to_projected)
    }

    /// The backward pass as far as the parameters. It gives the input projection's output's gradient.
    pub fn learn(&mut self, frame: &Frame<'_>, trace: MixerTrace, to_output: &Grid) -> Grid {
        let MixerTrace { input, projected, core, mixed } = trace;
        let to_mixed = self.output.backward(mixed.view(), to_output);
        let to_projected = match (&mut self.core, core) {
            (Core::Tpa(attention, ranks), CoreTrace::Tpa(heads)) => {
                let to_heads = attention.backward(frame, &heads, &to_mixed);
                tpa::backward(frame.spec, *ranks, &projected, &to_heads)
            }
            (Core::Kda(kda), CoreTrace::Kda(trace)) => {
                kda.backward(frame, &projected, trace, &to_mixed)
            }
            _ => unreachable!("only a student is trained"),
        };
        self.input.learn(input.view(), &to_projected);
        to_projected
    }
}
