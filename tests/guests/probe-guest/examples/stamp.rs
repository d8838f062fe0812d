//! A controller that says its version, then its asset `suffix`, `repeats` times over.
//!
//! Tests make new versions by overwriting the digits in the built file. The host compiles hundreds
//! of them, so this one uses the bindings directly and leaves the JSON parser out.
#![cfg(target_arch = "wasm32")]

use std::hint::black_box;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ws_guest::wasm::base::exports::ws::host::lifecycle;
use ws_guest::wasm::controller::exports::ws::host::control;
use ws_guest::{decode, request};

static VERSION: [u8; 12] = *b"VERSION=0000";
/// Costs no time to compile, and shows in the host's memory if old versions are kept.
static BALLAST: [u8; 256 << 10] = [0x5a; 256 << 10];

static REPEATS: AtomicUsize = AtomicUsize::new(0);
static QUEUED: AtomicUsize = AtomicUsize::new(0);

/// Reads both parts anew, so that a swap in mid-request would show.
fn say() {
    let mut text = black_box(&VERSION)[8..].to_vec();
    text.extend(request::asset("suffix").unwrap_or_default());
    let tokens = request::encode(&String::from_utf8_lossy(&text));
    decode::force(&tokens);
    QUEUED.store(tokens.len(), Relaxed);
    REPEATS.fetch_sub(1, Relaxed);
}

struct Stamp;

impl lifecycle::Guest for Stamp {
    /// The options are `{"repeats": N}`.
    fn start(options: String) -> Result<(), String> {
        black_box(&BALLAST);
        let digits = options.bytes().filter(u8::is_ascii_digit);
        REPEATS.store(digits.fold(0, |sum, digit| 10 * sum + usize::from(digit - b'0')), Relaxed);
        say();
        Ok(())
    }
}

impl control::Guest for Stamp {
    fn step(_now: control::Tick) {
        match (QUEUED.fetch_sub(1, Relaxed) - 1, REPEATS.load(Relaxed)) {
            (0, 0) => decode::halt("said"),
            (0, _) => say(),
            _ => {}
        }
    }

    fn finish(_reason: String) {}
}

ws_guest::wasm::controller::export!(Stamp with_types_in ws_guest::wasm::controller);
ws_guest::wasm::base::export!(Stamp with_types_in ws_guest::wasm::base);
