//! What a distillation is asked to do, and the checks that come before it. The training itself is
//! in `python/ws_train/distill`, and `docs/training.md` describes the method.

mod identity;
mod preflight;
mod settings;

use ws_core::Token;

pub use self::identity::identity;
pub use self::preflight::{check_data, check_models};
pub use self::settings::{Phase, Settings, Start};

/// What a student is trained and judged on. Each stream is documents, one after another.
#[derive(Clone, Debug)]
pub struct Data {
    /// The stream to learn from.
    pub training: Vec<Token>,
    /// The stream to score on.
    pub held_out: Vec<Token>,
    /// The token that starts every passage that is cut from them.
    pub lead: Token,
}
