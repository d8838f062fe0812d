//! The guests inside the binary.

use std::sync::{Arc, LazyLock};

use crate::Kind;
use crate::program::Program;

macro_rules! embed {
    ($kind:ident, $folder:literal, $name:literal) => {
        (
            Kind::$kind,
            $name,
            include_bytes!(concat!("../../../guests/built/", $folder, "/", $name, ".wasm")),
        )
    };
}

static FILES: [(Kind, &str, &[u8]); 15] = [
    embed!(Controller, "controller", "beam"),
    embed!(Controller, "controller", "best-of"),
    embed!(Controller, "controller", "call-guard"),
    embed!(Controller, "controller", "default"),
    embed!(Controller, "controller", "features"),
    embed!(Controller, "controller", "follow-up"),
    embed!(Controller, "controller", "lens"),
    embed!(Controller, "controller", "loop-breaker"),
    embed!(Controller, "controller", "mlp"),
    embed!(Controller, "controller", "phrase-ban"),
    embed!(Controller, "controller", "reasoning-budget"),
    embed!(Controller, "controller", "steer"),
    embed!(Controller, "controller", "tripwire"),
    embed!(Gate, "gate", "default"),
    embed!(MemoryPolicy, "memory-policy", "default"),
];

static PROGRAMS: LazyLock<Vec<(&str, Arc<Program>)>> = LazyLock::new(|| {
    FILES
        .iter()
        .map(|&(kind, name, bytes)| (name, Arc::new(Program::embedded(kind, bytes))))
        .collect()
});

/// The file of a built-in guest.
pub fn built_in_bytes(kind: Kind, name: &str) -> Option<&'static [u8]> {
    FILES.iter().find(|file| file.0 == kind && file.1 == name).map(|file| file.2)
}

pub(crate) fn all() -> impl Iterator<Item = &'static (&'static str, Arc<Program>)> {
    PROGRAMS.iter()
}

pub(crate) fn find(kind: Kind, name: &str) -> Option<&'static Arc<Program>> {
    all().find(|entry| entry.0 == name && entry.1.kind == kind).map(|entry| &entry.1)
}

/// Compiles, in the background, the two guests that a plain request uses. Each of the others is
/// compiled by the first request that starts it.
pub(crate) fn warm_up() {
    let compile = || {
        for kind in [Kind::Controller, Kind::Gate] {
            if let Some(Err(error)) = find(kind, "default").map(|program| program.linked()) {
                tracing::error!("the default {kind} did not load: {error}");
            }
        }
    };
    if let Err(error) = std::thread::Builder::new().name("guest-warm-up".into()).spawn(compile) {
        tracing::debug!("the first request will compile the default guests: {error}");
    }
}
