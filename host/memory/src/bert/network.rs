//! BERT's forward pass.

use tokenizers::Encoding;

use super::ops::{LayerNorm, Linear, View, add_product, gelu, softmax};

/// Which hidden state stands for a text.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pooling {
    /// The sum over its tokens, which points the same way as their mean.
    Sum,
    /// Its first token's.
    First,
}

pub(super) struct Layer {
    pub query: Linear,
    pub key: Linear,
    pub value: Linear,
    pub output: Linear,
    pub attention_norm: LayerNorm,
    pub up: Linear,
    pub down: Linear,
    pub norm: LayerNorm,
}

pub(super) struct Network {
    pub width: usize,
    pub heads: usize,
    /// These three are `[count, width]`.
    pub words: Vec<f32>,
    pub positions: Vec<f32>,
    pub segments: Vec<f32>,
    pub norm: LayerNorm,
    pub layers: Vec<Layer>,
}

impl Network {
    /// One pooled state for each text. No text may be empty.
    pub fn forward(&self, texts: &[&Encoding], pooling: Pooling) -> Vec<Vec<f32>> {
        let width = self.width;
        let mut lengths: Vec<usize> = texts.iter().map(|text| text.len()).collect();
        // [tokens, width], one text after another
        let mut hidden = self.embed(texts);
        for (index, layer) in self.layers.iter().enumerate() {
            let (keys, values) = (layer.key.apply(&hidden), layer.value.apply(&hidden));
            let key_lengths = lengths.clone();
            if pooling == Pooling::First && index + 1 == self.layers.len() {
                let firsts = self.split(&hidden, &lengths).flat_map(|text| &text[..width]);
                (hidden, lengths) = (firsts.copied().collect(), vec![1; texts.len()]);
            }
            let queries = layer.query.apply(&hidden);
            let memories = self.split(&keys, &key_lengths).zip(self.split(&values, &key_lengths));
            let attended: Vec<f32> = (self.split(&queries, &lengths).zip(memories))
                .flat_map(|(queries, (keys, values))| self.attend(queries, keys, values))
                .collect();
            hidden = layer.attention_norm.apply(layer.output.apply(&attended), &hidden);
            let mut inner = layer.up.apply(&hidden);
            gelu(&mut inner);
            hidden = layer.norm.apply(layer.down.apply(&inner), &hidden);
        }
        let sum =
            |text: &[f32]| (0..width).map(|at| text[at..].iter().step_by(width).sum()).collect();
        self.split(&hidden, &lengths).map(sum).collect()
    }

    fn embed(&self, texts: &[&Encoding]) -> Vec<f32> {
        let row = |table: &'_ [f32], index: u32| {
            table[index as usize * self.width..][..self.width].to_vec()
        };
        let (mut words, mut places) = (Vec::new(), Vec::new());
        for text in texts {
            for (position, (&id, &segment)) in
                (0..).zip(text.get_ids().iter().zip(text.get_type_ids()))
            {
                words.extend(row(&self.words, id));
                let place =
                    row(&self.positions, position).into_iter().zip(row(&self.segments, segment));
                places.extend(place.map(|(position, segment)| position + segment));
            }
        }
        self.norm.apply(words, &places)
    }

    /// Each text's rows of a `[tokens, width]` matrix.
    fn split<'a>(
        &self,
        mut rows: &'a [f32],
        lengths: &'a [usize],
    ) -> impl Iterator<Item = &'a [f32]> {
        let width = self.width;
        lengths.iter().filter_map(move |length| rows.split_off(..length * width))
    }

    /// Attention within one text. Every token sees every other.
    fn attend(&self, queries: &[f32], keys: &[f32], values: &[f32]) -> Vec<f32> {
        let (width, size) = (self.width, self.width / self.heads);
        let (rows, length) = (queries.len() / width, keys.len() / width);
        let (mut out, mut scores) = (vec![0.0; queries.len()], vec![0.0; rows * length]);
        for start in (0..width).step_by(size) {
            let queries = View::rows(&queries[start..], [rows, size], width);
            let [keys, values] =
                [keys, values].map(|all| View::rows(&all[start..], [length, size], width));
            scores.fill(0.0);
            add_product(
                &mut scores,
                length,
                queries,
                keys.transposed(),
                (size as f32).sqrt().recip(),
            );
            scores.chunks_exact_mut(length).for_each(softmax);
            add_product(
                &mut out[start..],
                width,
                View::rows(&scores, [rows, length], length),
                values,
                1.0,
            );
        }
        out
    }
}
