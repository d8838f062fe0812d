//! Export and import.

use std::collections::{HashMap, HashSet};
use std::io::{BufRead, Write};

use rusqlite::Connection;

use super::{Imported, Store};
use crate::database::keys::{self, KeyStatus};
use crate::database::{episodes, namespaces};
use crate::embed::unit_vectors;
use crate::index::IndexSlot;
use crate::jsonl::{ImportEntry, Record, read_all};
use crate::{Error, Scope};

/// Episodes embedded between two reports of progress.
const BATCH: usize = 256;

impl Store {
    /// Writes each episode as a line of JSON, and returns how many.
    pub fn export(&self, scope: &Scope, out: &mut dyn Write) -> Result<usize, Error> {
        let connection = self.database.connect()?;
        let Some(ns) = namespaces::find(&connection, scope)? else { return Ok(0) };
        let mut count = 0;
        episodes::each(&connection, ns.id, |mut episode| {
            // It may have been forgotten since its page was read.
            let Some(key) = episodes::key(&connection, ns.id, episode.id)? else { return Ok(()) };
            episode.snapshot = episodes::snapshot(&connection, episode.id)?;
            let line = Record::new(scope, episode, key);
            serde_json::to_writer(&mut *out, &line).map_err(std::io::Error::from)?;
            out.write_all(b"\n")?;
            count += 1;
            Ok(())
        })?;
        out.flush()?;
        Ok(count)
    }

    /// Reads lines of JSON, all or none, into `namespace` or else the one that each line names.
    /// `progress` is told how many episodes have been embedded, and of how many.
    pub fn import(
        &self,
        owner: &str,
        namespace: Option<&str>,
        lines: &mut dyn BufRead,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Imported, Error> {
        if let Some(namespace) = namespace {
            Scope::new(owner, namespace)?;
        }
        let entries = read_all(lines, owner, namespace)?;
        let vectors = embed_new(self, &entries, progress)?;
        let Some(width) = vectors.values().next().map(Vec::len) else {
            return Ok(Imported { added: 0, repeated: entries.len() });
        };
        let embedder = self.embedder_info(width)?;

        let added = self.database.write(|transaction| {
            let mut added = 0;
            // Maps a namespace and an id in the file to the id in this database.
            let mut ids = HashMap::new();
            let mut superseded = Vec::new();
            for (at, entry) in entries.iter().enumerate() {
                let ImportEntry { scope, key, episode } = entry;
                let id = match (stored_id(transaction, entry)?, vectors.get(&at)) {
                    (Some(id), _) => id,
                    (None, Some(vector)) => {
                        let ns = namespaces::find_or_create(transaction, scope, &embedder)?;
                        added += 1;
                        episodes::insert(transaction, ns.id, episode, Some(*key), vector)?
                    }
                    // It was forgotten while the others were embedded.
                    (None, None) => continue,
                };
                if episode.id != 0 {
                    ids.insert((scope, episode.id), id);
                }
                superseded.extend(episode.superseded_by.map(|by| (id, (scope, by))));
            }
            for (id, by) in superseded {
                // No episode has the id 0, which stands for one that is not in the file.
                episodes::supersede(transaction, id, ids.get(&by).copied().unwrap_or(0))?;
            }
            Ok(added)
        })?;
        for scope in entries.iter().map(|entry| &entry.scope).collect::<HashSet<_>>() {
            self.refresh_index(scope, IndexSlot::complete);
        }
        Ok(Imported { added, repeated: entries.len() - added })
    }
}

/// Embeds the entries that are not stored yet. The result is keyed by their index in `entries`.
fn embed_new(
    store: &Store,
    entries: &[ImportEntry],
    progress: &mut dyn FnMut(usize, usize),
) -> Result<HashMap<usize, Vec<f32>>, Error> {
    let connection = store.database.connect()?;
    let mut new = Vec::new();
    for (at, entry) in entries.iter().enumerate() {
        if stored_id(&connection, entry)?.is_none() {
            new.push(at);
        }
    }
    let mut vectors = HashMap::new();
    for batch in new.chunks(BATCH) {
        progress(vectors.len(), new.len());
        let texts: Vec<String> = batch.iter().map(|&at| entries[at].episode.text()).collect();
        vectors.extend(batch.iter().copied().zip(unit_vectors(&*store.embedder, &texts)?));
    }
    progress(vectors.len(), new.len());
    Ok(vectors)
}

/// The id that the entry was once stored with. One that was dropped or forgotten has none, so an
/// import brings it back.
fn stored_id(connection: &Connection, entry: &ImportEntry) -> Result<Option<i64>, Error> {
    let Some(ns) = namespaces::find(connection, &entry.scope)? else { return Ok(None) };
    Ok(match keys::find(connection, ns.id, entry.key)? {
        Some(KeyStatus::Stored(id)) => Some(id),
        Some(KeyStatus::Rejected) | None => None,
    })
}
