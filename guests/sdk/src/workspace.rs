//! Power over the latent state. For controllers.

use crate::imports;

/// Adds a direction, as wide as the residual, to a hooked layer at each step until it is replaced;
/// `None` removes it. The host clips it to a share of the residual's norm.
pub fn steer(layer: u32, direction: Option<&[f32]>) {
    imports::steer(layer, direction);
}
