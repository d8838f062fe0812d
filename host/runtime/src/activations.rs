//! A prompt's activations: how they are asked for, and the safetensors that hold them.

use std::collections::HashMap;
use std::path::Path;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensorError};
use serde::Serialize;
use ws_core::{ModelSpec, Point, Site, Token};
use ws_engine::{Pooling, Request};

/// What to keep of each prompt.
#[derive(Clone, Debug, Serialize)]
pub struct Selection {
    /// Ascending, and each once.
    layers: Vec<usize>,
    site: Site,
    positions: Pooling,
    hidden_size: usize,
}

/// One prompt's tokens, and its `[positions, hidden]` activations at each selected layer.
pub struct Captured {
    /// Its place among the inputs.
    pub index: usize,
    /// What the model read.
    pub tokens: Vec<Token>,
    /// From the engine's outcome.
    pub layers: Vec<Vec<f32>>,
}

impl Selection {
    /// The error is about `layers`.
    pub fn new(
        mut layers: Vec<usize>,
        site: Site,
        positions: Pooling,
        spec: &ModelSpec,
    ) -> Result<Self, String> {
        layers.sort_unstable();
        layers.dedup();
        match layers.last() {
            None => Err("expected at least one layer".into()),
            Some(&last) if last >= spec.layers.len() => {
                Err(format!("expected layers from 0 to {}, found {last}", spec.layers.len() - 1))
            }
            Some(_) => Ok(Self { layers, site, positions, hidden_size: spec.hidden_size }),
        }
    }

    /// The size of the activations of a prompt of so many tokens.
    pub fn bytes(&self, tokens: usize) -> usize {
        let rows = if self.positions == Pooling::All { tokens } else { 1 };
        rows * self.layers.len() * self.hidden_size * size_of::<f32>()
    }

    /// Has a request's outcome hold the activations.
    pub fn attach(&self, request: &Request) -> Result<(), String> {
        self.layers.iter().try_for_each(|&layer| {
            let point = Point { layer, site: self.site };
            request
                .control
                .capture(point, self.positions, request.prompt.len())
                .map_err(|fault| fault.0)
        })
    }

    /// `I.L` for input I at layer L, and `I.tokens`.
    fn tensors<'a>(
        &self,
        all: &'a [Captured],
    ) -> Result<Vec<(String, TensorView<'a>)>, SafeTensorError> {
        let mut tensors = Vec::new();
        for Captured { index, tokens, layers } in all {
            let ids =
                TensorView::new(Dtype::I32, vec![tokens.len()], bytemuck::cast_slice(tokens))?;
            tensors.push((format!("{index}.tokens"), ids));
            for (layer, values) in self.layers.iter().zip(layers) {
                let shape = vec![values.len() / self.hidden_size, self.hidden_size];
                let view = TensorView::new(Dtype::F32, shape, bytemuck::cast_slice(values))?;
                tensors.push((format!("{index}.{layer}"), view));
            }
        }
        Ok(tensors)
    }

    /// A safetensors file's bytes.
    pub fn serialize(
        &self,
        all: &[Captured],
        metadata: HashMap<String, String>,
    ) -> Result<Vec<u8>, SafeTensorError> {
        safetensors::serialize(self.tensors(all)?, Some(metadata))
    }

    /// Writes such a file.
    pub fn write(&self, all: &[Captured], path: &Path) -> Result<(), SafeTensorError> {
        safetensors::serialize_to_file(self.tensors(all)?, None, path)
    }
}
