//! Export and import.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{BufRead, Write};

use super::{Imported, Store};
use crate::database::{Connection, Lock, episodes, keys, namespaces, turns};
use crate::embed::unit_vectors;
use crate::jsonl::{ImportEntry, Record, read_all};
use crate::{Episode, Error, Scope};

/// Episodes embedded between two reports of progress.
const BATCH: usize = 256;

impl Store {
    /// Writes each episode as a line of JSON, and returns how many.
    pub fn export(&self, scope: &Scope, out: &mut dyn Write) -> Result<usize, Error> {
        let connection = self.database.connect()?;
        let Some(ns) = namespaces::find(&**connection, scope)? else { return Ok(0) };
        let mut count = 0;
        episodes::each(&**connection, ns.id, |mut episode| {
            // It may have been forgotten since its page was read.
            let Some(key) = episodes::key(&**connection, ns.id, episode.id)? else { return Ok(()) };
            episode.snapshot = episodes::snapshot(&**connection, episode.id)?;
            let sources = turns::sources(&**connection, &episode)?;
            let line = Record::new(scope, episode, key, sources);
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

        let scopes: HashSet<&Scope> = entries.iter().map(|entry| &entry.scope).collect();
        let lock =
            if scopes.len() == 1 { Lock::Namespace(&entries[0].scope) } else { Lock::Everybody };
        let added = self.database.write(lock, |transaction| {
            let mut added = 0;
            let mut renumbered: HashMap<&Scope, Renumbering> = HashMap::new();
            let mut stored = Vec::new();
            for (at, entry) in entries.iter().enumerate() {
                let ImportEntry { scope, key, episode, .. } = entry;
                let numbers = renumbered.entry(scope).or_default();
                let episode = match (stored_id(transaction, entry)?, vectors.get(&at)) {
                    (Some(id), _) => {
                        let ns = namespaces::find_or_create(transaction, scope, &embedder)?;
                        episodes::get(transaction, ns.id, id)?
                            .unwrap_or(Episode { id, ..Episode::default() })
                    }
                    (None, Some(vector)) => {
                        let ns = namespaces::find_or_create(transaction, scope, &embedder)?;
                        let episode = numbers.translate(episode, transaction.next_id()?);
                        episodes::insert(transaction, ns.id, &episode, Some(*key), vector)?;
                        added += 1;
                        episode
                    }
                    // It was forgotten while the others were embedded.
                    (None, None) => continue,
                };
                numbers.learn(&entry.episode, &episode);
                stored.push((entry, episode.id, episode.turn));
            }
            for (ImportEntry { scope, episode, sources, .. }, id, turn) in stored {
                let ids = &renumbered[scope].ids;
                if let Some(by) = episode.superseded_by {
                    // No episode has the id 0, which stands for one that is not in the file.
                    episodes::supersede(
                        transaction,
                        id,
                        ids.get(&by).copied().filter(|&by| by != id).unwrap_or(0),
                    )?;
                }
                for (turn, source) in sources.iter().filter_map(|source| turn.zip(ids.get(source)))
                {
                    turns::add_source(transaction, turn, *source)?;
                }
            }
            Ok(added)
        })?;
        scopes.into_iter().for_each(|scope| self.refresh_index(scope, true));
        Ok(Imported { added, repeated: entries.len() - added })
    }
}

/// Maps the numbers of one namespace in a file to those in this database.
#[derive(Default)]
struct Renumbering {
    ids: BTreeMap<i64, i64>,
    turns: HashMap<i64, i64>,
    threads: HashMap<i64, i64>,
}

impl Renumbering {
    /// An episode of the file, as it is stored under `id`.
    fn translate(&self, episode: &Episode, id: i64) -> Episode {
        let group = |known: &HashMap<i64, i64>, number| known.get(&number).copied().unwrap_or(id);
        let mut stored = Episode {
            id,
            turn: episode.turn.map(|turn| group(&self.turns, turn)),
            thread: episode.thread.map(|thread| group(&self.threads, thread)),
            ..episode.clone()
        };
        // A line sorts just after the episode whose id it has.
        for line in &mut stored.lines {
            line.id = self.ids.range(..=line.id).next_back().map_or(0, |(_, &before)| before);
        }
        stored
    }

    fn learn(&mut self, file: &Episode, stored: &Episode) {
        self.ids.extend((file.id != 0).then_some((file.id, stored.id)));
        self.turns.extend(file.turn.zip(stored.turn));
        self.threads.extend(file.thread.zip(stored.thread));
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
        if stored_id(&**connection, entry)?.is_none() {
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

/// The id that the entry was once stored with. One that was forgotten has none, so an
/// import brings it back.
fn stored_id(connection: &dyn Connection, entry: &ImportEntry) -> Result<Option<i64>, Error> {
    let Some(ns) = namespaces::find(connection, &entry.scope)? else { return Ok(None) };
    keys::find(connection, ns.id, entry.key)
}
