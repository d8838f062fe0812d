//! What a checkpoint must share with the run that resumes it.

use rayon::prelude::*;
use serde_json::{Map, Value};
use ws_core::Token;
use ws_model::{Layer, Linear, Matrix, Mixer, Weights};

use super::{Data, Settings};

/// Each flag that decides the results, with its value or a digest of what it names.
pub fn identity(
    teacher: &Weights,
    student: &Weights,
    data: &Data,
    settings: &Settings,
) -> Map<String, Value> {
    let describe = |tokens: &[Token]| {
        let mut digest = Digest::default();
        tokens.iter().chain([&data.lead]).for_each(|&token| digest.word(token.into()));
        format!("{} tokens with digest {:016x}", tokens.len(), digest.0)
    };
    let mut identity = Map::new();
    // By way of text, in which an F32 has its shortest spelling.
    let text = serde_json::to_string(settings).unwrap_or_default();
    for (name, value) in serde_json::from_str::<Map<String, Value>>(&text).unwrap_or_default() {
        let value = match value {
            Value::Null => "unset".to_owned(),
            Value::String(word) => word,
            other => other.to_string(),
        };
        identity.insert(format!("--{}", name.replace('_', "-")), value.into());
    }
    for (flag, weights) in [("--teacher", teacher), ("--student", student)] {
        identity.insert(
            flag.to_owned(),
            format!("a model with digest {:016x}", digest(weights)).into(),
        );
    }
    identity.insert("--data".to_owned(), describe(&data.training).into());
    identity.insert("--held-out".to_owned(), describe(&data.held_out).into());
    identity
}

/// Tells apart files that differ by accident. It is fast, and no defence against forgery.
#[derive(Default)]
struct Digest(u64);

impl Digest {
    fn word(&mut self, word: u64) {
        self.0 =
            (self.0.rotate_left(23) ^ word).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    fn bytes(&mut self, bytes: &[u8]) {
        let (words, rest) = bytes.as_chunks::<8>();
        words.iter().for_each(|&word| self.word(u64::from_le_bytes(word)));
        rest.iter().for_each(|&byte| self.word(byte.into()));
    }

    fn floats(&mut self, values: &[f32]) {
        values.iter().for_each(|value| self.word(value.to_bits().into()));
    }

    fn matrix(&mut self, matrix: &Matrix) {
        for row in 0..matrix.rows() {
            self.bytes(matrix.row(row));
            self.bytes(matrix.row_scales(row));
        }
    }
}

fn digest_layer(layer: &Layer) -> u64 {
    let mut digest = Digest::default();
    let mut linears: Vec<&Linear> = layer.mixer.inputs();
    linears.extend(layer.router.iter().chain([&layer.output]));
    linears
        .extend(layer.experts.iter().flat_map(|expert| [&expert.gate, &expert.up, &expert.down]));
    let mut vectors = vec![&layer.attention_norm, &layer.expert_norm];
    vectors.extend(&layer.sinks);
    if let Mixer::Kda(kda) = &layer.mixer {
        linears.extend([&kda.forget_out, &kda.gate_out]);
        vectors.extend([&kda.convolution, &kda.forget_bias, &kda.log_rates, &kda.norm]);
    }
    for linear in linears {
        digest.matrix(&linear.weight);
        vectors.extend(&linear.bias);
    }
    vectors.into_iter().for_each(|vector| digest.floats(vector));
    digest.0
}

fn digest(weights: &Weights) -> u64 {
    let (spec, mut digest) = (&weights.spec, Digest::default());
    let layers: Vec<u64> = weights.layers.par_iter().map(digest_layer).collect();
    layers.into_iter().for_each(|layer| digest.word(layer));
    weights.head.iter().chain([&weights.embedding]).for_each(|matrix| digest.matrix(matrix));
    digest.floats(&weights.output_norm);
    digest.floats(&spec.rope.frequencies);
    digest.floats(&[
        spec.rope.scale,
        spec.norm_eps,
        spec.window as f32,
        spec.active_experts as f32,
    ]);
    spec.layers.iter().for_each(|&cache| digest.word(cache as u64));
    digest.0
}
