//! The start of phase A, in which each layer learns on its own.
//!
//! A fresh student's mixers add almost nothing to the residual. In SmolLM2 the frozen MLPs then take
//! every token for a text's first, and give it that token's outsized residual. Little gradient gets
//! through such a residual, so training from end to end stalls. Here each mixer instead reads the
//! teacher's residual, and is fitted to what the teacher's attention makes of it.

use ws_core::Token;

use super::layers::Frame;
use super::math::{Shape, add_scaled, dot};
use super::network::Network;

/// Keeps the error finite where the teacher's attention adds nothing.
const LEAST_SQUARE: f32 = 1e-12;

/// The mixers' squared error as a share of their targets' square, averaged over the layers. It sets
/// the mixers' gradients.
pub fn align(student: &mut Network, teacher: &Network, shape: Shape, tokens: &[Token]) -> f64 {
    let frame = Frame::new(&student.source.spec, shape);
    let teacher_frame = Frame::new(&teacher.source.spec, shape);
    let (count, mut loss) = (teacher.layers.len() as f32, 0.0_f64);
    let mut residual = teacher.embed(tokens);
    for (own, theirs) in student.layers.iter_mut().zip(&teacher.layers) {
        let (target, _) =
            theirs.mixer.forward(&teacher_frame, theirs.mixer_norm.forward(&residual));
        let (mut error, trace) = own.mixer.forward(&frame, own.mixer_norm.forward(&residual));
        add_scaled(&mut error.values, &target.values, -1.0);
        let weight = (count * dot(&target.values, &target.values).max(LEAST_SQUARE)).recip();
        loss += f64::from(weight * dot(&error.values, &error.values));
        error.values.iter_mut().for_each(|value| *value *= 2.0 * weight);
        own.mixer.learn(&frame, trace, &error);

        residual.add(&target);
        let (update, _) = theirs.experts.forward(theirs.expert_norm.forward(&residual));
        residual.add(&update);
    }
    loss
}
