//! `memory import`. A file is taken whole or not at all, and what it stored survives an export.

use std::cell::RefCell;
use std::sync::Arc;

use tempfile::TempDir;
use ws_memory::{Embed, Error, Imported, Scope, Settings, Store};

struct ByLength;

impl Embed for ByLength {
    fn identity(&self) -> Result<String, Error> {
        Ok("length".into())
    }

    fn embed(&self, texts: &[&str]) -> Result<Vec<Vec<f32>>, Error> {
        Ok(texts.iter().map(|text| vec![1.0, text.len() as f32]).collect())
    }
}

thread_local! {
    /// Opening a store is slow, so one that is still empty serves the next input too.
    static EMPTY: RefCell<Option<(Store, TempDir)>> = const { RefCell::new(None) };
}

fn open() -> (Store, TempDir) {
    let folder = TempDir::new().unwrap();
    let store = Store::open(&folder.path().join("m.db"), Settings::default(), Arc::new(ByLength));
    (store.unwrap(), folder)
}

pub fn check(input: &[u8]) -> bool {
    let (store, folder) = EMPTY.take().unwrap_or_else(open);
    let import = |owner, mut file: &[u8]| store.import(owner, None, &mut file, &mut |_, _| ());
    let added = match import("first", input) {
        Ok(Imported { added, .. }) if added > 0 => added,
        outcome => {
            assert!(matches!(outcome, Ok(_) | Err(Error::Import { .. })), "{outcome:?}");
            assert!(store.owners().unwrap().is_empty());
            EMPTY.set(Some((store, folder)));
            return false;
        }
    };
    assert_eq!(import("first", input).unwrap().added, 0);

    let scopes = |owner| -> Vec<Scope> {
        let namespaces = store.namespaces(owner).unwrap();
        namespaces.iter().map(|held| Scope::new(owner, &held.name).unwrap()).collect()
    };
    let mut exported = Vec::new();
    for scope in scopes("first") {
        store.export(&scope, &mut exported).unwrap();
    }
    assert_eq!(import("second", &exported).unwrap().added, added);
    let contents = |owner| -> Vec<_> {
        let all = scopes(owner).into_iter().flat_map(|it| store.list(&it, 0, usize::MAX).unwrap());
        all.map(|it| (it.text(), it.time, it.importance, it.superseded_by.is_some(), it.tags))
            .collect()
    };
    assert_eq!(contents("first"), contents("second"));
    true
}
