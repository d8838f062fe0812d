//! A small controller that says its version, then its asset `suffix`, `repeats` times over.
//!
//! Tests make new versions by overwriting the digits in the built file.

use ws_guest::{Controller, Result, Tick, decode, request};

static VERSION: [u8; 12] = *b"VERSION=0000";

#[derive(serde::Deserialize)]
struct Stamp {
    repeats: u32,
    #[serde(skip)]
    queued: usize,
}

impl Stamp {
    /// Reads both parts anew, so that a swap in mid-request would show.
    fn say(&mut self) {
        let mut text = std::hint::black_box(&VERSION)[8..].to_vec();
        text.extend(request::asset("suffix").unwrap_or_default());
        let tokens = request::encode(&String::from_utf8_lossy(&text));
        decode::force(&tokens);
        self.queued = tokens.len();
        self.repeats -= 1;
    }
}

impl Controller for Stamp {
    type Options = Self;

    fn start(mut stamp: Self) -> Result<Self> {
        stamp.say();
        Ok(stamp)
    }

    fn step(&mut self, _now: Tick) {
        self.queued -= 1;
        match (self.queued, self.repeats) {
            (0, 0) => decode::halt("said"),
            (0, _) => self.say(),
            _ => {}
        }
    }
}

ws_guest::export!(controller: Stamp);
