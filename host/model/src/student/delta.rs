//! The gated delta rule at the heart of KDA, for one head, in two forms that agree.
//!
//! With a state `S` of `[D keys, D values]`, each token does
//! `S = decay * S; S += key (strength * (value - S^T key))^T; output = S^T query`.
//! Both forms are inlined, so that they take the vector instructions of their caller.

/// Tokens that [`chunked`] takes at once.
pub const CHUNK: usize = 16;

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
    pub fn part(&self, tokens: std::ops::Range<usize>) -> Self {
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

/// `out += rows^T weights`, where `rows` is `[weights, out]`.
#[inline(always)]
fn add_rows(out: &mut [f32], rows: &[f32], weights: &[f32]) {
    for (row, &weight) in rows.chunks_exact(out.len()).zip(weights) {
        add_scaled(out, row, weight);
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

/// [`CHUNK`] tokens at a time. Within a chunk the state is only read: tokens reach each other
/// through a triangle of inner products, and the state takes all of their writes at the end.
#[inline(always)]
pub fn chunked(steps: Steps<'_>, state: &mut [f32], out: &mut [f32]) {
    let width = steps.width();
    // For each token of the chunk: its key, decayed up to the current token, and what it writes.
    let (mut carried, mut writes) = (vec![0.0; CHUNK * width], vec![0.0; CHUNK * width]);
    // What is left of the chunk's first state, by row.
    let (mut left, mut weights) = (vec![0.0; width], vec![0.0; width.max(CHUNK)]);
    for (chunk, out) in out.chunks_mut(CHUNK * width).enumerate() {
        left.fill(1.0);
        for (index, out) in out.chunks_exact_mut(width).enumerate() {
            let token = chunk * CHUNK + index;
            let Steps { queries, keys, values, decays, strengths } = steps.part(token..token + 1);
            let (earlier, own) = (..index * width, index * width..(index + 1) * width);
            for row in carried[earlier].chunks_exact_mut(width).chain([&mut left[..]]) {
                row.iter_mut().zip(decays).for_each(|(value, &by)| *value = decayed(*value, by));
            }

            let view = View { state, left: &left, carried: &carried, writes: &writes };
            view.read(index, keys, &mut weights, out);
            for ((write, value), held) in writes[own.clone()].iter_mut().zip(values).zip(&*out) {
                *write = strengths[0] * (value - held);
            }
            carried[own].copy_from_slice(keys);
            let view = View { state, left: &left, carried: &carried, writes: &writes };
            view.read(index + 1, queries, &mut weights, out);
        }
        for (key, row) in state.chunks_exact_mut(width).enumerate() {
            row.iter_mut().for_each(|value| *value = decayed(*value, left[key]));
            for (carried, write) in
                carried.chunks_exact(width).zip(writes[..out.len()].chunks_exact(width))
            {
                add_scaled(row, write, carried[key]);
            }
        }
    }
}

/// The state partway through a chunk, in factored form.
struct View<'a> {
    state: &'a [f32],
    left: &'a [f32],
    carried: &'a [f32],
    writes: &'a [f32],
}

impl View<'_> {
    /// `out = S^T probe`, after `count` tokens have written. `weights` is scratch space.
    #[inline(always)]
    fn read(&self, count: usize, probe: &[f32], weights: &mut [f32], out: &mut [f32]) {
        let width = probe.len();
        out.fill(0.0);
        for ((weight, probe), left) in weights.iter_mut().zip(probe).zip(self.left) {
            *weight = probe * left;
        }
        add_rows(out, self.state, &weights[..width]);
        for (weight, key) in weights[..count].iter_mut().zip(self.carried.chunks_exact(width)) {
            *weight = dot(key, probe);
        }
        add_rows(out, self.writes, &weights[..count]);
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn the_chunked_form_equals_the_recurrent_one_however_fast_the_decay() {
        let mut random = SmallRng::seed_from_u64(0);
        for (width, tokens, slowest) in [(64, 50, 0.9), (12, CHUNK, 0.0), (20, 1, 0.5)] {
            let mut random_values = |count: usize, range: std::ops::Range<f32>| -> Vec<f32> {
                (0..count).map(|_| random.random_range(range.clone())).collect()
            };
            let [queries, keys, values] =
                [(); 3].map(|()| random_values(tokens * width, -0.2..0.2));
            let (mut decays, strengths) =
                (random_values(tokens * width, slowest..1.0), random_values(tokens, 0.0..1.0));
            decays[3] = 0.0;
            let steps = Steps {
                queries: &queries,
                keys: &keys,
                values: &values,
                decays: &decays,
                strengths: &strengths,
            };
            let start = (random_values(width * width, -1.0..1.0), vec![f32::NAN; tokens * width]);
            let (mut one, mut other) = (start.clone(), start);
            recurrent(steps, &mut one.0, &mut one.1);
            chunked(steps, &mut other.0, &mut other.1);
            for (a, b) in one.0.iter().zip(&other.0).chain(one.1.iter().zip(&other.1)) {
                assert!((a - b).abs() < 1e-5, "{a} and {b}, at a width of {width}");
            }
        }
    }
}
