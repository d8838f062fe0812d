//! An embedder, a policy and a store to test with.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use sha2::{Digest, Sha256};
use tempfile::TempDir;
use ws_memory::{
    Admission, Embed, Episode, Error, Hit, Policy, Query, Retriever, Role, Scope, Settings, Store,
    Turn, WriteReport,
};

/// Sums a hashed direction for each word. Like a real embedder, it is blind to numbers.
#[derive(Default)]
pub struct HashedWords {
    pub identity: &'static str,
    pub embedded: AtomicUsize,
}

impl Embed for HashedWords {
    fn identity(&self) -> Result<String, Error> {
        Ok(self.identity.into())
    }

    fn embed(&self, texts: &[&str]) -> Result<Vec<Vec<f32>>, Error> {
        self.embedded.fetch_add(texts.len(), Ordering::Relaxed);
        let embed = |text: &&str| {
            let mut vector = vec![0_f32; 256];
            for word in text.split(|c: char| !c.is_alphabetic()).filter(|word| !word.is_empty()) {
                let bits = Sha256::digest(word.to_lowercase());
                for (at, value) in vector.iter_mut().enumerate() {
                    *value += if (bits[at / 8] >> (at % 8)) & 1 == 1 { 1.0 } else { -1.0 };
                }
            }
            vector
        };
        Ok(texts.iter().map(embed).collect())
    }
}

/// Obeys words in an episode, and lets it supersede its twins.
pub struct Plain;

impl Policy for Plain {
    fn admit(&mut self, proposed: &Episode, nearest: &[Hit]) -> Result<Option<Admission>, String> {
        let text = proposed.text();
        let is_twin = |hit: &Hit| hit.similarity > 0.99 && hit.episode.role == proposed.role;
        let twins = (0_u32..).zip(nearest).filter(|(_, hit)| is_twin(hit));
        let supersedes = twins.map(|(index, _)| index).collect();
        let importance = if text.contains("vital") { 1.0 } else { 0.5 };
        match text.as_str() {
            "fail" => Err("told to fail".into()),
            "drop" => Ok(None),
            "overreach" => Ok(Some(Admission { importance, supersedes: vec![99] })),
            _ => Ok(Some(Admission { importance, supersedes })),
        }
    }

    fn weigh(&mut self, _: &str, found: &Hit) -> Result<f32, String> {
        let is_shunned = found.episode.outcome.contains("shunned");
        Ok(if is_shunned { 0.0 } else { found.similarity + found.signals.overlap })
    }

    fn worth(&mut self, stored: &Episode) -> Result<f32, String> {
        let cherished = if stored.outcome.contains("cherished") { 1.0 } else { 0.0 };
        Ok(if stored.outcome.contains("priceless") {
            f32::NAN
        } else {
            stored.importance + cherished
        })
    }
}

/// An empty database on the PostgreSQL server that `WS_TEST_POSTGRES` names, if it names one.
fn new_database() -> Option<String> {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    let server = std::env::var("WS_TEST_POSTGRES").ok()?;
    let name = format!("store_{}_{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
    let mut client = postgres::Client::connect(&server, postgres::NoTls).unwrap();
    client.batch_execute(&format!("CREATE DATABASE {name}")).unwrap();
    Some(format!("{}/{name}", server.rsplit_once('/').unwrap().0))
}

/// A store in a folder or a database of its own.
pub struct Fixture {
    pub store: Store,
    pub embedder: Arc<HashedWords>,
    pub folder: TempDir,
    url: Option<String>,
}

impl Fixture {
    pub fn new() -> Self {
        Self::with(Settings::default())
    }

    pub fn with(settings: Settings) -> Self {
        let (folder, embedder) = (TempDir::new().unwrap(), Arc::new(HashedWords::default()));
        let url = new_database();
        let settings = Settings { url: url.clone(), ..settings };
        let store = Store::open(&folder.path().join("m.db"), settings, embedder.clone()).unwrap();
        Self { store, embedder, folder, url }
    }

    pub fn path(&self) -> PathBuf {
        self.folder.path().join("m.db")
    }

    /// The same store, as another process or a restarted one has it.
    pub fn other(&self) -> Store {
        let settings = Settings { url: self.url.clone(), ..Settings::default() };
        Store::open(&self.path(), settings, self.embedder.clone()).unwrap()
    }

    pub fn is_on_disk(&self, text: &str) -> bool {
        ["m.db", "m.db-wal"].iter().any(|name| {
            let bytes = std::fs::read(self.folder.path().join(name)).unwrap_or_default();
            bytes.windows(text.len()).any(|window| window == text.as_bytes())
        })
    }

    pub fn index_files(&self) -> Vec<PathBuf> {
        let entries = std::fs::read_dir(self.folder.path().join("m.db.index")).unwrap();
        entries.map(|entry| entry.unwrap().path()).collect()
    }
}

pub fn scope() -> Scope {
    Scope::new("", "notes").unwrap()
}

/// What a user said, a minute into 1970.
pub fn said(text: &str) -> Episode {
    Episode { time: 60, ..Episode::said_by(Role::User, text) }
}

pub fn write(store: &Store, texts: &[&str]) -> WriteReport {
    store
        .append(&scope(), &Vec::from_iter(texts.iter().map(|text| said(text))), &mut Plain)
        .unwrap()
}

/// A request's turn, with the model's reply unless that is empty.
pub fn turn(text: &str, reply: &str) -> Turn<'static> {
    let generated =
        Episode { time: 60, generated: true, ..Episode::said_by(Role::Assistant, reply) };
    let reply = Vec::from_iter((!reply.is_empty()).then_some(generated));
    Turn { messages: vec![said(text)], reply, ..Turn::default() }
}

/// Returns the ids that were stored.
pub fn converse(store: &Store, turn: Turn<'_>) -> Vec<i64> {
    store.write_turn(&scope(), &turn, &mut Plain).unwrap().stored
}

pub fn search(store: &Store, scope: &Scope, query: &Query<'_>) -> Result<Vec<Hit>, Error> {
    let retriever = Retriever::new(Settings::default(), Arc::new(HashedWords::default()), None);
    Ok(retriever.search(query, Some((store, scope)), None, &mut Plain)?.hits)
}

/// The outcomes of the best three hits.
pub fn found(store: &Store, cue: &str) -> Vec<String> {
    let hits = search(store, &scope(), &Query::new(cue, 3)).unwrap();
    hits.into_iter().map(|hit| hit.episode.outcome).collect()
}

pub fn outcomes(store: &Store) -> Vec<String> {
    listed(store).into_iter().map(|episode| episode.outcome).collect()
}

pub fn listed(store: &Store) -> Vec<Episode> {
    store.list(&scope(), 0, usize::MAX).unwrap()
}

/// A word of letters that differs for each number.
pub fn word(number: usize) -> String {
    format!("{number:03}").bytes().map(|digit| char::from(digit - b'0' + b'k')).collect()
}
