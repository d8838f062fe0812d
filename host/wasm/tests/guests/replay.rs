use std::fs;

use ws_wasm::{Kind, Limits, Recording, Registry, Replay, Verdict};

use crate::support::{asset_reader, controller, import, install, record, reporting};

fn replay(recording: &Recording, code: &[u8], limits: Limits) -> Replay {
    let empty = tempfile::tempdir().unwrap();
    Registry::open(empty.path(), limits).replay(recording, Some(code)).unwrap()
}

fn replayed(recorded: &[u8], changed: &[u8]) -> Replay {
    let recording = record(&install(recorded, Limits::default()).unwrap(), 0, 5);
    replay(&recording, changed, Limits::default())
}

#[test]
fn a_replay_needs_no_assets_folder() {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir(dir.path().join("mine.assets")).unwrap();
    fs::write(dir.path().join("mine.assets/weights"), [0, 255, 7]).unwrap();
    let registry = Registry::open(dir.path(), Limits::default());
    registry.put("mine", &asset_reader()).unwrap();
    let recording = record(&registry.get(Kind::Controller, "mine").unwrap(), 0, 5);
    drop((registry, dir));

    let found = replay(&recording, &asset_reader(), Limits::default());
    assert_eq!((found.verdict, found.matched, found.same_code), (Verdict::Same, 6, true));
}

#[test]
fn the_first_decision_that_differs_is_shown() {
    let changed = controller("", "(call $report (i32.ge_u (local.get $now) (i32.const 3)))");
    let report = replayed(&reporting(0), &changed).to_string();
    assert_eq!(report, "differs at step 3\n  recorded: rewind 0\n  found:    rewind 1");
}

#[test]
fn a_changed_guest_may_read_what_follows_from_the_recording() {
    let changed = controller(
        &import("request", "spell", "(param i32 i32 i32)"),
        "(i32.store (i32.const 32) (local.get $token))
         (call $call (i32.const 32) (i32.const 1) (i32.const 16))
         (call $report (i32.load8_u (i32.const 4096)))",
    );
    let found = replayed(&controller("", "(call $report (local.get $token))"), &changed);
    assert_eq!((found.verdict, found.same_code), (Verdict::Same, false));
}

#[test]
fn a_read_that_the_recording_cannot_answer_is_named() {
    let report = replayed(&reporting(0), &asset_reader()).to_string();
    assert_eq!(report, "stopped at step 0: the recording cannot answer asset \"weights\"");
}

#[test]
fn a_long_run_is_cut_short_and_still_replays() {
    let limits = Limits { recording_mib: 1, ..Limits::default() };
    let code = controller("", &"(call $report (i32.const 0))".repeat(500));
    let recording = record(&install(&code, limits).unwrap(), 0, 100);
    assert!(serde_json::to_string(&recording).unwrap().len() < (1 << 20) + (64 << 10));
    let found = replay(&recording, &code, limits);
    assert!(found.truncated && found.verdict == Verdict::Same && found.matched > 1, "{found:?}");
}

#[test]
fn another_version_of_the_format_is_named() {
    let error = Recording::parse(r#"{"version": 2}"#).unwrap_err();
    assert_eq!(error.to_string(), "expected a recording of version 1, found version 2");
}
