//! A whole decoder in F32, be it the teacher or the student.

use ws_core::Token;
use ws_model::Weights;

use super::Phase;
use super::layers::{Experts, ExpertsTrace, Frame, Mixer, MixerTrace, Norm, dequantize};
use super::math::{Grid, View};
use super::parameter::Parameter;

pub struct Layer {
    pub mixer_norm: Norm,
    pub mixer: Mixer,
    pub expert_norm: Norm,
    pub experts: Experts,
}

/// What a layer's backward pass needs, beside its input.
struct LayerTrace {
    mixer: MixerTrace,
    /// The residual between its halves.
    middle: Grid,
    experts: ExpertsTrace,
}

/// A forward pass.
pub struct Pass {
    /// The embeddings, and then the residual after each layer.
    pub hidden: Vec<Grid>,
    /// Each layer's router's logits, where it has a router.
    pub routes: Vec<Option<Grid>>,
    /// What the head reads.
    pub output: Grid,
    /// Empty unless they were asked for.
    traces: Vec<LayerTrace>,
}

/// A loss's gradients with respect to the fields of a [`Pass`].
pub struct Pulls {
    /// For the residual after each layer.
    pub hidden: Vec<Grid>,
    pub routes: Vec<Option<Grid>>,
    pub output: Grid,
}

pub struct Network {
    /// What it was made from.
    pub source: Weights,
    pub layers: Vec<Layer>,
    output_norm: Norm,
    /// `[vocab, hidden]`.
    head: Grid,
}

impl Network {
    /// With every parameter frozen.
    pub fn new(source: Weights) -> Self {
        let spec = &source.spec;
        let layer = |(index, layer): (usize, &ws_model::Layer)| {
            let name = format!("layers.{index}");
            let mixer_norm = Norm::new(&layer.attention_norm, spec.norm_eps);
            Layer {
                mixer: Mixer::new(&name, spec, spec.layers[index], layer, mixer_norm.size()),
                mixer_norm,
                expert_norm: Norm::new(&layer.expert_norm, spec.norm_eps),
                experts: Experts::new(&name, spec, layer),
            }
        };
        let layers = source.layers.iter().enumerate().map(layer).collect();
        let output_norm = Norm::new(&source.output_norm, spec.norm_eps);
        let head = dequantize(source.head.as_ref().unwrap_or(&source.embedding));
        Self { source, layers, output_norm, head }
    }

    /// The source, with the free parameters as they are now.
    pub fn weights(&self) -> Weights {
        let mut weights = self.source.clone();
        for (layer, out) in self.layers.iter().zip(&mut weights.layers) {
            layer.mixer.store(out);
            layer.experts.store(out);
        }
        weights
    }

    /// Everything that some phase can train, always in the same order.
    pub fn parameters(&mut self) -> impl Iterator<Item = &mut Parameter> {
        self.layers
            .iter_mut()
            .flat_map(|layer| layer.mixer.parameters().chain(layer.experts.parameters()))
    }

    pub fn free_parameters(&mut self) -> Vec<&mut Parameter> {
        self.parameters().filter(|parameter| parameter.is_free()).collect()
    }

    /// Frees what this phase and those before it train.
    pub fn free(&mut self, phase: Phase) {
        self.parameters()
            .filter(|parameter| parameter.kind.phase() <= phase)
            .for_each(Parameter::free);
    }

    /// `[vocab, hidden]`.
    pub fn head(&self) -> View<'_> {
        self.head.view()
    }

    pub fn embed(&self, tokens: &[Token]) -> Grid {
        let embedding = &self.source.embedding;
        Grid::build(tokens.len(), embedding.cols(), |index, row| {
            embedding.dequantize_row(tokens[index] as usize, row);
        })
    }

    /// A pass must be `traced` for [`Network::backward`] to take it.
    pub fn forward(&self, frame: &Frame<'_>, tokens: &[Token], traced: bool) -> Pass {
        let mut residual = self.embed(tokens);
        let (mut hidden, mut routes, mut traces) = (Vec::new(), Vec::new(), Vec::new());
        for layer in &self.layers {
            let (mut middle, mixer) =
                layer.mixer.forward(frame, layer.mixer_norm.forward(&residual));
            middle.add(&residual);
            let (mut next, experts) = layer.experts.forward(layer.expert_norm.forward(&middle));
            next.add(&middle);
            hidden.push(std::mem::replace(&mut residual, next));
            routes.push(experts.logits().cloned());
            if traced {
                traces.push(LayerTrace { mixer, middle, experts });
            }
        }
        let output = self.output_norm.forward(&residual);
        hidden.push(residual);
        Pass { hidden, routes, output, traces }
    }

    /// Sets the gradient of every free parameter.
    pub fn backward(&mut self, frame: &Frame<'_>, pass: Pass, mut pulls: Pulls) {
        let mut to_residual = Grid::zeros(pass.output.rows(), pass.output.cols);
        self.output_norm.backward(&pass.hidden[self.layers.len()], pulls.output, &mut to_residual);
        for (index, (layer, trace)) in self.layers.iter_mut().zip(pass.traces).enumerate().rev() {
            to_residual.add(&pulls.hidden[index]);
            let to_input =
                layer.experts.backward(trace.experts, &to_residual, pulls.routes[index].take());
            layer.expert_norm.backward(&trace.middle, to_input, &mut to_residual);
            let to_input = layer.mixer.backward(frame, trace.mixer, &to_residual);
            layer.mixer_norm.backward(&pass.hidden[index], to_input, &mut to_residual);
        }
    }
}
