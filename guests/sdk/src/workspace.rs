//! Power over the latent state. For controllers.

use crate::imports;

/// Adds a direction, as wide as the residual, to a hooked layer at each step until it is replaced;
/// `None` removes it. The host clips it to a share of the residual's norm.
pub fn steer(layer: u32, direction: Option<&[f32]>) {
    imports::steer(layer, direction);
}

/// Offers slot attention one more candidate, as wide as a [`probe`](crate::observe::probe), for
/// the next step only.
pub fn offer(features: &[f32]) {
    imports::offer(features);
}

/// Scales what the gate lets the adapter write to a hooked layer, by 0 to 1. It holds until it is
/// replaced.
pub fn gain(layer: u32, value: f32) {
    imports::gain(layer, value);
}

/// Lets the model read `text` as virtual KV from the next step on, at no cost in prompt tokens.
/// Special-token markup in it stays plain text.
pub fn broadcast(text: &str) {
    imports::broadcast(text);
}

/// Sets for how many steps the virtual KV appended from now on stays visible, up to the
/// host's own limit.
pub fn retain(steps: u32) {
    imports::retain(steps);
}
