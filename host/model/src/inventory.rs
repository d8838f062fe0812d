//! Operations on all of a model's matrices: total size, quantisation and the dominant type.

use crate::quantize::Encoder;
use crate::{DType, Layer, Linear, Matrix, Weights};

/// The quantisation that a checkpoint claims. It is checked against the tensors.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QuantLabel {
    pub(crate) name: &'static str,
    /// The type that the name promises.
    pub(crate) base: DType,
    /// The type used instead where rows do not divide into the base type's blocks.
    pub(crate) fallback: DType,
}

impl QuantLabel {
    pub(crate) fn uniform(dtype: DType) -> Self {
        Self { name: dtype.name(), base: dtype, fallback: dtype }
    }
}

/// Every projection but the router.
fn projections(layer: &Layer) -> impl Iterator<Item = &Linear> {
    let shared = layer.shared_expert.iter().map(|shared| &shared.expert);
    let dense = layer.dense_branch.iter().map(|branch| &branch.expert);
    let experts = layer.experts.iter().chain(shared).chain(dense);
    let experts = experts.flat_map(|expert| [&expert.gate, &expert.up, &expert.down]);
    let embedding = layer.embedding_block.iter().flat_map(|block| [&block.gate, &block.down]);
    layer.mixer.inputs().into_iter().chain([&layer.output]).chain(experts).chain(embedding)
}

/// The type with the greatest total `measure`.
fn dominant(matrices: &[&Matrix], measure: fn(&Matrix) -> usize) -> DType {
    let total = |dtype: &DType| -> usize {
        matrices
            .iter()
            .filter(|matrix| matrix.dtype() == *dtype)
            .map(|&matrix| measure(matrix))
            .sum()
    };
    DType::ALL.into_iter().max_by_key(total).unwrap_or(DType::F32)
}

impl Weights {
    /// Bytes in all matrices, as stored, and in all vectors.
    pub fn size_bytes(&self) -> u64 {
        let mut bytes =
            self.embedding.size_bytes() + self.head.as_ref().map_or(0, Matrix::size_bytes);
        let mut floats = self.output_norm.len();
        if let Some(own) = &self.layer_embeddings {
            bytes += own.table.size_bytes() + own.projection.weight.size_bytes();
            floats += own.norm.len();
        }
        for layer in &self.layers {
            floats += layer.attention_norm.len() + layer.expert_norm.len();
            floats += layer.sinks.as_ref().map_or(0, Vec::len);
            for linear in projections(layer).chain(&layer.router) {
                bytes += linear.weight.size_bytes();
                floats += linear.bias.as_ref().map_or(0, Vec::len);
            }
        }
        (bytes + floats * size_of::<f32>()) as u64
    }

    /// Converts the matrices that the encoder applies to, and counts them.
    pub(crate) fn quantize(&mut self, encoder: Encoder) -> usize {
        let mut matrices = vec![&mut self.embedding];
        matrices.extend(self.head.as_mut());
        if let Some(own) = &mut self.layer_embeddings {
            matrices.extend([&mut own.table, &mut own.projection.weight]);
        }
        for layer in &mut self.layers {
            let attention = layer.mixer.inputs_mut().into_iter().chain([&mut layer.output]);
            let shared = layer.shared_expert.iter_mut().map(|shared| &mut shared.expert);
            let dense = layer.dense_branch.iter_mut().map(|branch| &mut branch.expert);
            let experts = layer.experts.iter_mut().chain(shared).chain(dense);
            let experts =
                experts.flat_map(|expert| [&mut expert.gate, &mut expert.up, &mut expert.down]);
            matrices.extend(attention.chain(experts).map(|linear| &mut linear.weight));
            if let Some(block) = &mut layer.embedding_block {
                matrices.extend([&mut block.gate.weight, &mut block.down.weight]);
            }
        }
        matrices.retain(|matrix| encoder.applies_to(matrix));
        let count = matrices.len();
        for matrix in matrices {
            *matrix = encoder.convert(matrix);
        }
        count
    }

    /// The quantisation's name: MXFP4 if the experts have that type, else the label if the layers
    /// match it, else the type that holds the most bytes.
    pub(crate) fn quant_kind(&self, label: Option<QuantLabel>) -> &'static str {
        let mut experts = self.layers.iter().flat_map(|layer| &layer.experts);
        if experts.all(|expert| expert.up.weight.dtype().is_mxfp4()) {
            return DType::Mxfp4.name();
        }
        let mut matrices: Vec<&Matrix> =
            self.layers.iter().flat_map(projections).map(|linear| &linear.weight).collect();
        let usual = dominant(&matrices, |matrix| matrix.rows() * matrix.cols());
        if let Some(label) = label
            && (usual == label.base || usual == label.fallback)
            && matrices.iter().any(|matrix| matrix.dtype() == label.base)
        {
            return label.name;
        }
        matrices.push(&self.embedding);
        matrices.extend(&self.head);
        dominant(&matrices, Matrix::size_bytes).name()
    }
}
