//! A tensor that may be trained, with what the optimiser keeps for it.

use super::Phase;

/// What decides a parameter's learning rate, and the phase that frees it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// A mixer's projection of its layer's input, whose norm has gains of this root mean square.
    Input(f32),
    /// A mixer's other projections.
    Output,
    /// Sinks, and KDA's convolution, rates, biases and gains.
    Vector,
    Expert,
    Router,
}

impl Kind {
    pub fn phase(self) -> Phase {
        match self {
            Self::Input(_) | Self::Output | Self::Vector => Phase::A,
            Self::Expert => Phase::B,
            Self::Router => Phase::C,
        }
    }
}

/// While it is frozen, all but its values are empty.
pub struct Parameter {
    pub name: String,
    pub kind: Kind,
    pub values: Vec<f32>,
    pub gradient: Vec<f32>,
    /// Running means of the gradient and of its square.
    pub moments: [Vec<f32>; 2],
}

impl Parameter {
    /// A frozen one.
    pub fn new(name: String, kind: Kind, values: Vec<f32>) -> Self {
        Self { name, kind, values, gradient: Vec::new(), moments: Default::default() }
    }

    pub fn is_free(&self) -> bool {
        !self.gradient.is_empty()
    }

    /// Lets it be trained from now on.
    pub fn free(&mut self) {
        let len = self.values.len();
        self.gradient.resize(len, 0.0);
        self.moments.iter_mut().for_each(|moment| moment.resize(len, 0.0));
    }
}
