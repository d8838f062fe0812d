//! Random token mixers.

use ws_core::{CacheKind, DeltaSpec, Family, HeadShape, ModelSpec, StudentSpec};

use super::Generator;
use crate::student::{Factors, Kda, Tpa};
use crate::{DType, Delta, Linear, Mixer};

impl Generator {
    pub(super) fn mixer(&mut self, spec: &ModelSpec, index: usize, dtype: DType) -> Mixer {
        let cache = spec.layers[index];
        if let Some(student) = spec.student {
            return self.student_mixer(spec, student, cache, dtype);
        }
        if let (Some(sizes), CacheKind::State) = (spec.delta, cache) {
            return self.delta(spec.hidden_size, sizes, dtype);
        }
        let HeadShape { kv_heads, head_dim } = spec.heads_of(cache);
        let queries = spec.heads * (1 + usize::from(spec.attention_gate));
        let biased = [Family::GptOss, Family::Qwen2].contains(&spec.family);
        let mut linear = |heads| self.linear(dtype, heads * head_dim, spec.hidden_size, biased);
        if spec.shares_kv(index) {
            Mixer::SharedKv(Box::new(linear(queries)))
        } else if spec.has_keys_as_values(index) {
            Mixer::KeysAsValues(Box::new([queries, kv_heads].map(linear)))
        } else {
            Mixer::Attention(Box::new([queries, kv_heads, kv_heads].map(linear)))
        }
    }

    fn delta(&mut self, hidden: usize, sizes: DeltaSpec, dtype: DType) -> Mixer {
        let DeltaSpec { heads, head_dim, taps, .. } = sizes;
        let rows = [sizes.channels(), heads * head_dim, heads, heads];
        let stored = self.vector(sizes.channels() * taps, 0.0, 0.8);
        let channels = (0..3 * heads).flat_map(|at| sizes.channels_of(at / heads, at % heads));
        Mixer::Delta(Box::new(Delta {
            inputs: rows.map(|rows| self.linear(dtype, rows, hidden, false)),
            convolution: channels.flat_map(|at| &stored[at * taps..][..taps]).copied().collect(),
            rates: self.vector(heads, 2.0, 1.5),
            forget_bias: self.vector(heads, -4.0, 3.0),
            norm: self.vector(head_dim, 1.0, 0.2),
        }))
    }

    fn student_mixer(
        &mut self,
        spec: &ModelSpec,
        student: StudentSpec,
        cache: CacheKind,
        dtype: DType,
    ) -> Mixer {
        let ModelSpec { hidden_size: hidden, heads, head_dim, .. } = *spec;
        let width = heads * head_dim;
        if cache != CacheKind::State {
            let factors = student.ranks.map(|rank| {
                // Makes up for the division by the rank, so that heads are of unit size.
                let std = (rank as f32 / hidden as f32).sqrt();
                let weight = self.matrix(dtype, heads * rank, hidden, std);
                let dims = self.linear(dtype, rank * head_dim, hidden, false);
                Factors { heads: Linear { weight, bias: None }, dims }
            });
            return Mixer::Tpa(Box::new(Tpa { factors }));
        }
        Mixer::Kda(Box::new(Kda {
            query_key_value: [(); 3].map(|()| self.linear(dtype, width, hidden, false)),
            convolution: self.vector(3 * width * student.taps, 0.0, 0.8),
            forget_in: self.linear(dtype, head_dim, hidden, false),
            forget_out: self.linear(dtype, width, head_dim, false),
            // Memories then last from about one token to some hundreds.
            forget_bias: self.vector(width, -4.0, 3.0),
            log_rates: self.vector(heads, 0.5, 1.0),
            strength: self.linear(dtype, heads, hidden, false),
            gate_in: self.linear(dtype, head_dim, hidden, false),
            gate_out: self.linear(dtype, width, head_dim, false),
            norm: self.vector(head_dim, 1.0, 0.2),
        }))
    }
}
