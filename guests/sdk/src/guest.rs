//! The kinds of guest.

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::branches::Branch;
use crate::{Admission, Episode, Hit, Strength, Tick};

/// Why a guest will not start. Make one from a string with `.into()`, or from any error with `?`.
pub type Error = Box<dyn std::error::Error>;

/// What `start` returns. The client gets an error as an HTTP 400.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The options of a guest that has none.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NoOptions {}

/// Decides what happens around each token. Each sequence has its own instance.
pub trait Controller: Sized + 'static {
    /// Read from the request's `options`, which are `{}` if it gives none.
    type Options: DeserializeOwned;

    /// Runs before the first token. What it sets holds from the first step.
    fn start(options: Self::Options) -> Result<Self>;

    /// Handles a token before the client sees it. What it sets holds from the next step.
    fn step(&mut self, _now: Tick) {}

    /// The last call. The reason is OpenAI's `finish_reason`.
    fn finish(&mut self, _reason: &str) {}
}

/// A controller that forks the reply, through [`branches`](crate::branches). One instance drives
/// every branch, and each branch has its own copy of the request's other controllers.
pub trait Searcher: Sized + 'static {
    /// Read from the request's `options`, which are `{}` if it gives none.
    type Options: DeserializeOwned;

    /// Runs before the first token, and sets the [`width`](crate::branches::width).
    fn start(options: Self::Options) -> Result<Self>;

    /// Runs in each step, before the branches take the tokens that they drew, and once more when all
    /// have ended. The first branch that is then left is the reply.
    fn explore(&mut self, branches: &[Branch]);

    /// The last call, on the branch that is the reply. The reason is OpenAI's `finish_reason`.
    fn finish(&mut self, _reason: &str) {}
}

/// Answers each step with a strength. It can use [`request`](crate::request) and
/// [`observe`](crate::observe). Each sequence has its own instance.
pub trait Gate: Sized + 'static {
    /// Read from the request's `options`, which are `{}` if it gives none.
    type Options: DeserializeOwned;

    /// Runs before the first token.
    fn start(options: Self::Options) -> Result<Self>;

    /// Runs before the controller. The answer holds for the next step.
    fn open(&mut self, now: Tick) -> Strength;
}

/// Judges the episodes that it is lent. It can use [`request`](crate::request).
pub trait MemoryPolicy: Sized + 'static {
    /// Read from the request's `options`, which are `{}` if it gives none.
    type Options: DeserializeOwned;

    /// Runs before any other call.
    fn start(options: Self::Options) -> Result<Self>;

    /// How to store an episode, given the stored ones most like it; `None` drops it.
    fn admit(&mut self, proposed: &Episode, nearest: &[Hit]) -> Option<Admission>;

    /// How much a hit is wanted; 0 leaves it out.
    fn weigh(&mut self, found: &Hit) -> f32;

    /// How much a stored episode is worth keeping.
    fn worth(&mut self, stored: &Episode) -> f32;
}

/// Reads JSON; an error names the field at fault.
pub(crate) fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, String> {
    let mut reader = serde_json::Deserializer::from_slice(json);
    let value = serde_path_to_error::deserialize(&mut reader).map_err(|error| error.to_string())?;
    reader.end().map_err(|error| error.to_string())?;
    Ok(value)
}

/// Starts a guest of any kind from its options as JSON.
pub(crate) fn start<O: DeserializeOwned, G>(
    options: &str,
    start: impl FnOnce(O) -> Result<G>,
) -> Result<G, String> {
    let options = parse(options.as_bytes()).map_err(|error| format!("bad options: {error}"))?;
    start(options).map_err(|error| error.to_string())
}
