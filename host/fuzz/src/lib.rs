//! Checks that must hold for any input. `make fuzz` drives them with libFuzzer, and this crate's
//! tests with seeded mutations. Both start from `seeds/NAME` and the words in `seeds/NAME.dict`.

mod chat;
mod gguf;
mod harmony;
mod import;
mod recording;
mod reply;
mod schema;

/// Panics if the input shows a fault. True if the input was accepted, and so checked in depth.
pub type Check = fn(&[u8]) -> bool;

/// The check of this name.
pub fn target(name: &str) -> Option<Check> {
    Some(match name {
        "gguf" => gguf::check,
        "harmony" => harmony::check,
        "import" => import::check,
        "recording" => recording::check,
        "reply" => reply::check,
        "schema" => schema::check,
        _ => return None,
    })
}
