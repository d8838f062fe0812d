//! The control: a student in which each token is a sequence of its own.
//!
//! The cut is made in the weights, so the engine runs the control just as it is trained.

use ws_core::CacheKind;
use ws_model::{Mixer, Weights};

/// A forget gate with this bias keeps exactly nothing, and so has no gradient to reopen it.
const FORGET_ALL: f32 = 1e4;

/// Leaves TPA a window of one token, the convolution its newest tap, and KDA's state no memory.
pub fn cut_mixing(mut student: Weights) -> Weights {
    let spec = &mut student.spec;
    spec.window = 1;
    for cache in spec.layers.iter_mut().filter(|cache| **cache == CacheKind::Full) {
        *cache = CacheKind::Window;
    }
    let taps = spec.student.as_mut().map_or(1, |sizes| std::mem::replace(&mut sizes.taps, 1));
    for layer in &mut student.layers {
        if let Mixer::Kda(kda) = &mut layer.mixer {
            kda.convolution = kda.convolution.chunks_exact(taps).map(|own| own[taps - 1]).collect();
            kda.forget_bias.fill(FORGET_ALL);
            kda.log_rates.fill(0.0);
        }
    }
    student
}
