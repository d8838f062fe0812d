//! What every guest has: the conversation, the tokenizer, its assets and the trace.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Message, Result, Token, guest, imports};

/// The conversation; in `finish`, with the reply. A plain completion is one `user` message.
pub fn messages() -> Vec<Message> {
    imports::messages()
}

/// Every token is below this.
pub fn vocab_size() -> u32 {
    imports::vocab_size()
}

/// The tokens of `text`. Special-token markup in it stays plain text.
pub fn encode(text: &str) -> Vec<Token> {
    imports::encode(text)
}

/// The special token with this name, such as `<|end|>`.
pub fn special(name: &str) -> Option<Token> {
    imports::special(name)
}

/// The text of `tokens`, as bytes because a token may end inside a character. A special token
/// spells its name.
pub fn spell(tokens: &[Token]) -> Vec<u8> {
    imports::spell(tokens)
}

/// The request's seed, which is a guest's only source of chance.
pub fn seed() -> u64 {
    imports::seed()
}

/// The file `GUEST.assets/NAME` in the guests folder.
pub fn asset(name: &str) -> Option<Vec<u8>> {
    imports::asset(name)
}

/// An [`asset`] read as JSON. The error says which is missing, or where it is malformed.
pub fn json_asset<T: DeserializeOwned>(name: &str) -> Result<T> {
    let bytes = asset(name).ok_or_else(|| format!("this guest has no asset `{name}`"))?;
    guest::parse(&bytes).map_err(|error| format!("asset `{name}`: {error}").into())
}

/// Adds a value to the request's trace.
///
/// # Panics
///
/// If the value has no JSON form, as with a map whose keys are lists.
pub fn note(key: &str, value: impl Serialize) {
    imports::note(key, &serde_json::to_string(&value).expect("a note must have a JSON form"));
}
