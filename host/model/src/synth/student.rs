//! Random TPA and KDA layers.

use ws_core::{CacheKind, ModelSpec, StudentSpec};

use super::Generator;
use crate::student::{Factors, Kda, Tpa};
use crate::{DType, Linear, Mixer};

impl Generator {
    pub(super) fn student_mixer(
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
