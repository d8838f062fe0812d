//! The gated delta rule at the heart of KDA, for one head.
//!
//! With a state `S` of `[D keys, D values]`, each token does
//! `S = decay * S; S += key (strength * (value - S^T key))^T; output = S^T query`.
//! It is inlined, so that it takes the vector instructions of its caller.

/// Consecutive tokens of one head. All but `strengths` are `[tokens, D]`.
#[derive(Clone, Copy)]
pub struct Steps<'a> {
    /// Scaled to a length of `1 / sqrt(D)`.
    pub queries: &'a [f32],
    /// Scaled to unit length.
    pub keys: &'a [f32],
    /// The values to store under the keys.
    pub values: &'a [f32],
    /// From 0 to 1: the fraction of each row of the state that is kept.
    pub decays: &'a [f32],
    /// `[tokens]`, from 0 to 1.
    pub strengths: &'a [f32],
}

impl Steps<'_> {
    /// `D`. There must be a token.
    #[inline(always)]
    fn width(&self) -> usize {
        self.keys.len() / self.strengths.len()
    }

    /// A range of the tokens.
    #[inline(always)]
    fn part(&self, tokens: std::ops::Range<usize>) -> Self {
        let span = tokens.start * self.width()..tokens.end * self.width();
        Self {
            queries: &self.queries[span.clone()],
            keys: &self.keys[span.clone()],
            values: &self.values[span.clone()],
            decays: &self.decays[span],
            strengths: &self.strengths[tokens],
        }
    }
}

/// The inner product.
#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    // Separate sums let the compiler vectorise.
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let mut sums = [0.0_f32; 8];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..8 {
            sums[lane] += a[lane] * b[lane];
        }
    }
    sums.iter().sum::<f32>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}

/// `out += scale * values`.
#[inline(always)]
pub fn add_scaled(out: &mut [f32], values: &[f32], scale: f32) {
    for (out, value) in out.iter_mut().zip(values) {
        *out += scale * value;
    }
}

/// Flushes tiny results to zero, because subnormal arithmetic is very slow.
#[inline(always)]
fn decayed(value: f32, decay: f32) -> f32 {
    if (value * decay).abs() < 1e-18 { 0.0 } else { value * decay }
}

/// One token at a time. `out` is `[tokens, D]`.
#[inline(always)]
pub fn recurrent(steps: Steps<'_>, state: &mut [f32], out: &mut [f32]) {
    let width = steps.width();
    let mut error = vec![0.0; width];
    for (token, out) in out.chunks_exact_mut(width).enumerate() {
        let Steps { queries, keys, values, decays, strengths } = steps.part(token..token + 1);
        error.copy_from_slice(values);
        for ((row, &decay), &key) in state.chunks_exact_mut(width).zip(decays).zip(keys) {
            row.iter_mut().for_each(|value| *value = decayed(*value, decay));
            add_scaled(&mut error, row, -key);
        }
        out.fill(0.0);
        for ((row, &key), &query) in state.chunks_exact_mut(width).zip(keys).zip(queries) {
            add_scaled(row, &error, key * strengths[0]);
            add_scaled(out, row, query);
        }
    }
}
