//! libFuzzer on the target that `WS_FUZZ_TARGET` names. `scripts/fuzz.sh` builds and runs it.

#![no_main]

use std::sync::LazyLock;

use ws_fuzz::{Check, target};

static CHECK: LazyLock<Check> = LazyLock::new(|| {
    let name = std::env::var("WS_FUZZ_TARGET").unwrap_or_default();
    target(&name).expect("WS_FUZZ_TARGET should name a folder of host/fuzz/seeds")
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    CHECK(input);
});
