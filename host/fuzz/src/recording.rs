//! Recordings. One that parses must survive being saved again, and a built-in guest's replay of it.

use std::sync::{Arc, LazyLock};

use ws_wasm::{Limits, Recording, Registry};

static BUILT_INS: LazyLock<Arc<Registry>> =
    LazyLock::new(|| Registry::open(tempfile::tempdir().unwrap().path(), Limits::default()));

pub fn check(input: &[u8]) -> bool {
    let Ok(recordings) = Recording::parse(&String::from_utf8_lossy(input)) else { return false };
    let saved = serde_json::to_string(&recordings).unwrap();
    assert_eq!(serde_json::to_string(&Recording::parse(&saved).unwrap()).unwrap(), saved);

    let replays = recordings.iter().filter_map(|recording| BUILT_INS.replay(recording, None).ok());
    replays.inspect(|replay| assert!(!replay.to_string().is_empty())).count() > 0
}
