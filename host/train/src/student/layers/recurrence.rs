//! The gated delta rule for one head of one sequence, and its gradient.
//!
//! The forward pass keeps only the state at each chunk's start. The backward pass replays a chunk
//! from there, and then walks it in reverse. It holds states as `[values, keys]`, so that most sums
//! run along rows.

use ws_model::student::delta::{self, CHUNK, Steps};

use crate::student::math::{Grid, add_scaled, dot, flushed, wide};

/// The outputs, `[len, D]`, and a row of `[D keys, D values]` for each chunk's first state.
pub fn forward(steps: Steps<'_>) -> (Grid, Grid) {
    let len = steps.strengths.len();
    let size = steps.keys.len() / len;
    let mut outputs = Grid::zeros(len, size);
    let mut starts = Vec::with_capacity(len.div_ceil(CHUNK) * size * size);
    let mut state = vec![0.0_f32; size * size];
    for (chunk, out) in outputs.values.chunks_mut(CHUNK * size).enumerate() {
        starts.extend_from_slice(&state);
        let part = steps.part(chunk * CHUNK..len.min((chunk + 1) * CHUNK));
        wide!(delta::chunked(part, &mut state, out));
    }
    (outputs, Grid { values: starts, cols: size * size })
}

/// The gradients of [`Steps`].
pub struct Pulls {
    /// Queries, keys and values: `[len, D]` each.
    pub parts: [Grid; 3],
    /// With respect to the decays' logarithms: `[len, D]`.
    pub log_decays: Grid,
    /// `[len, 1]`.
    pub strengths: Grid,
}

/// A chunk's states, token by token.
struct Replay {
    /// For each token, the state after its decay and before its write.
    held: Grid,
    /// For each token, its value less what that state gives for its key.
    errors: Grid,
    state: Vec<f32>,
}

impl Replay {
    #[inline(always)]
    fn run(&mut self, steps: Steps<'_>, start: &[f32]) {
        let size = self.errors.cols;
        for (value, row) in self.state.chunks_exact_mut(size).enumerate() {
            for (key, out) in row.iter_mut().enumerate() {
                *out = start[key * size + value];
            }
        }
        for token in 0..steps.strengths.len() {
            let Steps { keys, values, decays, strengths, .. } = steps.part(token..token + 1);
            let (held, errors) = (self.held.row_mut(token), self.errors.row_mut(token));
            for (out, row) in held.chunks_exact_mut(size).zip(self.state.chunks_exact(size)) {
                for ((out, value), decay) in out.iter_mut().zip(row).zip(decays) {
                    *out = flushed(value * decay);
                }
            }
            for ((error, value), row) in errors.iter_mut().zip(values).zip(held.chunks_exact(size))
            {
                *error = value - dot(row, keys);
            }
            let rows = self.state.chunks_exact_mut(size).zip(held.chunks_exact(size));
            for ((out, row), error) in rows.zip(&*errors) {
                let write = strengths[0] * error;
                for ((out, value), key) in out.iter_mut().zip(row).zip(keys) {
                    *out = value + write * key;
                }
            }
        }
    }

    /// Takes `to_state` from after a token to before it. `at` is the token's index in the
    /// sequence, and `step` its inputs.
    #[inline(always)]
    fn undo(
        &self,
        at: usize,
        step: Steps<'_>,
        to_output: &[f32],
        to_state: &mut [f32],
        pulls: &mut Pulls,
    ) {
        let Steps { queries, keys, decays, strengths, .. } = step;
        let (size, strength) = (keys.len(), strengths[0]);
        let (held, errors) = (self.held.row(at % CHUNK), self.errors.row(at % CHUNK));
        let [to_query, to_key, to_value] = pulls.parts.each_mut().map(|part| part.row_mut(at));
        let to_log_decay = pulls.log_decays.row_mut(at);

        for (row, &pull) in to_state.chunks_exact_mut(size).zip(to_output) {
            add_scaled(row, queries, pull);
        }
        // Until it is scaled by the strength, this is the gradient of what the token writes.
        for (out, row) in to_value.iter_mut().zip(to_state.chunks_exact(size)) {
            *out = dot(row, keys);
        }
        pulls.strengths.values[at] = dot(to_value, errors);
        add_scaled(to_query, keys, strength * dot(to_output, errors));
        let rows = to_state.chunks_exact_mut(size).zip(held.chunks_exact(size));
        for (index, (to_row, row)) in rows.enumerate() {
            to_value[index] *= strength;
            let (write, to_error) = (strength * errors[index], to_value[index]);
            add_scaled(to_query, row, to_output[index]);
            for ((out, pull), value) in to_key.iter_mut().zip(&*to_row).zip(row) {
                *out += write * pull - to_error * value;
            }
            let inputs = row.iter().zip(keys).zip(decays);
            for ((out, pull), ((value, key), decay)) in
                to_log_decay.iter_mut().zip(to_row).zip(inputs)
            {
                let to_held = *pull - to_error * key;
                *out += to_held * value;
                *pull = flushed(to_held * decay);
            }
        }
    }
}

pub fn backward(steps: Steps<'_>, starts: &Grid, to_outputs: &Grid) -> Pulls {
    let (len, size) = (to_outputs.rows(), to_outputs.cols);
    let mut pulls = Pulls {
        parts: [(); 3].map(|()| Grid::zeros(len, size)),
        log_decays: Grid::zeros(len, size),
        strengths: Grid::zeros(len, 1),
    };
    let mut replay = Replay {
        held: Grid::zeros(CHUNK, size * size),
        errors: Grid::zeros(CHUNK, size),
        state: vec![0.0; size * size],
    };
    let mut to_state = vec![0.0_f32; size * size];
    for chunk in (0..starts.rows()).rev() {
        let tokens = chunk * CHUNK..len.min((chunk + 1) * CHUNK);
        wide!(replay.run(steps.part(tokens.clone()), starts.row(chunk)));
        for at in tokens.rev() {
            let step = steps.part(at..at + 1);
            wide!(replay.undo(at, step, to_outputs.row(at), &mut to_state, &mut pulls));
        }
    }
    pulls
}
