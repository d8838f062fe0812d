use std::fs;
use std::sync::Arc;

use tempfile::TempDir;
use ws_wasm::{Error, GuestStatus, Kind, Limits, Registry, Source};

use crate::support::{asset_reader, gate, reporting, reports};

fn registry() -> (TempDir, Arc<Registry>) {
    let dir = tempfile::tempdir().unwrap();
    let registry = Registry::open(dir.path(), Limits::default());
    (dir, registry)
}

fn current(registry: &Registry, name: &str) -> Vec<u64> {
    reports(&registry.get(Kind::Controller, name).unwrap(), 0)
}

fn row(registry: &Registry, name: &str) -> GuestStatus {
    registry.list().into_iter().find(|guest| guest.name == name).unwrap()
}

#[test]
fn a_guest_in_hand_keeps_its_code_and_assets_through_a_reload() {
    let (dir, registry) = registry();
    let asset = dir.path().join("mine.assets/weights");
    fs::create_dir(asset.parent().unwrap()).unwrap();
    fs::write(&asset, "abc").unwrap();
    registry.put("mine", &asset_reader()).unwrap();
    let held = registry.get(Kind::Controller, "mine").unwrap();

    fs::write(&asset, "abcde").unwrap();
    registry.rescan();
    assert_eq!(current(&registry, "mine"), [5]);
    registry.put("mine", &reporting(9)).unwrap();
    assert_eq!(current(&registry, "mine"), [9]);
    assert_eq!(reports(&held, 0), [3]);
}

#[test]
fn a_broken_file_keeps_the_last_good_version_until_it_is_mended() {
    let (dir, registry) = registry();
    let path = dir.path().join("mine.wasm");
    for (bytes, serving, broken) in [
        (reporting(1), 1, false),
        (reporting(2)[..40].to_vec(), 1, true),
        (reporting(1), 1, false),
        (reporting(2), 2, false),
    ] {
        fs::write(&path, bytes).unwrap();
        registry.rescan();
        assert_eq!(current(&registry, "mine"), [serving]);
        assert_eq!(row(&registry, "mine").error.is_some(), broken);
    }
}

#[test]
fn a_file_shadows_only_the_built_in_of_its_own_kind() {
    let (_dir, registry) = registry();
    let sources = || {
        let defaults = registry.list().into_iter().filter(|guest| guest.name == "default");
        defaults.map(|guest| guest.source).collect::<Vec<_>>()
    };
    registry.put("default", &gate("1")).unwrap();
    assert_eq!(sources(), [Source::BuiltIn, Source::File, Source::BuiltIn]);
    registry.delete("default").unwrap();
    assert_eq!(sources(), [Source::BuiltIn; 3]);
    assert!(matches!(registry.delete("default"), Err(Error::NoFile(_))));
}

#[test]
fn a_name_is_never_a_path() {
    let (_dir, registry) = registry();
    for name in ["../up", "a/b", ".hidden", ""] {
        assert!(matches!(registry.get(Kind::Controller, name), Err(Error::BadName(_))));
        assert!(matches!(registry.put(name, &reporting(1)), Err(Error::BadName(_))));
        assert!(matches!(registry.delete(name), Err(Error::BadName(_))));
    }
}

#[test]
fn an_unknown_name_lists_the_known_ones_of_its_kind() {
    let error = registry().1.get(Kind::Gate, "steer").err().unwrap();
    assert_eq!(error.to_string(), "there is no gate named `steer`; the known ones are default");
}

#[test]
fn raising_a_limit_loads_what_it_had_refused() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("mine.wasm"), reporting(1)).unwrap();
    let registry = Registry::open(dir.path(), Limits { memory_mib: 0, ..Limits::default() });
    assert!(row(&registry, "mine").error.unwrap().contains("memory_mib"));
    registry.reconfigure(dir.path(), Limits::default());
    assert_eq!(current(&registry, "mine"), [1]);
}
