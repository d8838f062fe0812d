//! What a guest saw and decided in one run.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use ws_core::policy::Tick;
use ws_core::{Token, lock};
use ws_tokenizer::Tokenizer;

use crate::call::{Call, Export, Facts, Outcome, Value};
use crate::exact::Hex;
use crate::limits::mib;
use crate::{Error, Kind, Limits};

const VERSION: u32 = 1;

/// One guest's run, with all that a replay needs apart from the guest's code.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recording {
    /// The version of the recording format.
    pub version: u32,
    /// The guest's name.
    pub guest: String,
    /// The WIT world that it implements.
    pub kind: Kind,
    /// The SHA-256 of its file, in hex.
    pub sha256: String,
    /// Whether the run went on after the recording reached its size limit.
    pub truncated: bool,
    pub(crate) facts: Facts,
    /// The bytes of each ticked token, so that a changed guest can `spell` them.
    pub(crate) spellings: BTreeMap<Token, Hex>,
    pub(crate) calls: Vec<Entry>,
}

/// One call to the guest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub export: Export,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub imports: Vec<Exchange>,
    pub outcome: Outcome,
}

/// One call to the host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Exchange {
    pub call: Call,
    pub result: Result<Value, String>,
}

impl Recording {
    /// Reads one recording, or all of those in a saved reply's `extra.recordings`.
    pub fn parse(json: &str) -> Result<Vec<Self>, Error> {
        let invalid = |error| Error::Invalid(format!("expected a recording: {error}"));
        let mut document: serde_json::Value = serde_json::from_str(json).map_err(invalid)?;
        let found = document.pointer_mut("/extra/recordings").map(serde_json::Value::take);
        let recordings = match found.unwrap_or(document) {
            serde_json::Value::Array(recordings) => recordings,
            recording => vec![recording],
        };
        let read = |recording: serde_json::Value| {
            check_version(recording["version"].as_u64())?;
            serde_json::from_value(recording).map_err(invalid)
        };
        recordings.into_iter().map(read).collect()
    }

    /// Keeps the first `calls` calls, and nothing of the rest.
    fn truncate(&mut self, calls: usize) {
        self.calls.truncate(calls);
        let ticks = self.calls.iter().filter_map(|entry| entry.export.tick());
        let ticked: BTreeSet<Token> = ticks.map(|tick| tick.token).collect();
        self.spellings.retain(|token, _| ticked.contains(token));
    }
}

pub(crate) fn check_version(found: Option<u64>) -> Result<(), Error> {
    let found = match found {
        Some(version) if version == u64::from(VERSION) => return Ok(()),
        Some(version) => format!("version {version}"),
        None => "none; a request asks for one with `\"extra\": {\"record\": true}`".into(),
    };
    Err(Error::Invalid(format!("expected a recording of version {VERSION}, found {found}")))
}

/// Collects a recording from each guest that is started with it or with a clone of it.
#[derive(Clone, Debug, Default)]
pub struct Recorder(Arc<Mutex<Vec<Shared>>>);

type Shared = Arc<Mutex<Recording>>;

impl Recorder {
    /// A recorder that holds nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The recordings so far, in the order in which their guests started.
    pub fn recordings(&self) -> Vec<Recording> {
        lock(&self.0).iter().map(|recording| lock(recording).clone()).collect()
    }

    /// Cuts each recording short at its first tick that is not part of `reply`, and a searcher's
    /// before it sees any branch.
    pub fn keep_only(&self, reply: &[Token]) {
        for recording in lock(&self.0).iter() {
            let recording = &mut *lock(recording);
            let mut expected = (0..).zip(reply.iter().copied());
            let is_undone = |entry: &Entry| {
                let differs = |tick: Tick| expected.next() != Some((tick.step, tick.token));
                matches!(entry.export, Export::Explore(_))
                    || entry.export.tick().is_some_and(differs)
            };
            if let Some(first) = recording.calls.iter().position(is_undone) {
                recording.truncate(first);
                recording.truncated = true;
            }
        }
    }

    pub(crate) fn begin(
        self,
        guest: &str,
        kind: Kind,
        sha256: &str,
        limits: &Limits,
        facts: &Facts,
        tokenizer: Arc<Tokenizer>,
    ) -> RecordingWriter {
        let mut budget = SizeBudget(Some(mib(limits.recording_mib)));
        let fits = budget.take(facts);
        let mut recordings = lock(&self.0);
        let index = recordings.len();
        let recording = Arc::new(Mutex::new(Recording {
            version: VERSION,
            guest: guest.into(),
            kind,
            sha256: sha256.into(),
            truncated: !fits,
            facts: if fits { facts.clone() } else { Facts::default() },
            spellings: BTreeMap::new(),
            calls: Vec::new(),
        }));
        recordings.push(recording.clone());
        drop(recordings);
        RecordingWriter { recording, recorder: self, index, tokenizer, budget, imports: Vec::new() }
    }
}

/// Bytes of JSON that may still be added; none once something did not fit.
#[derive(Clone, Copy)]
struct SizeBudget(Option<usize>);

impl SizeBudget {
    fn take(&mut self, value: &impl Serialize) -> bool {
        self.0.is_some() && serde_json::to_writer(self, value).is_ok()
    }
}

impl std::io::Write for SizeBudget {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0 = self.0.and_then(|left| left.checked_sub(bytes.len()));
        self.0.map(|_| bytes.len()).ok_or_else(|| std::io::ErrorKind::StorageFull.into())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// Appends one instance's calls to a [`Recorder`]. A call that does not fit is dropped whole.
#[derive(Clone)]
pub(crate) struct RecordingWriter {
    recording: Shared,
    recorder: Recorder,
    index: usize,
    tokenizer: Arc<Tokenizer>,
    budget: SizeBudget,
    /// The imports made by the call in progress.
    imports: Vec<Exchange>,
}

impl RecordingWriter {
    pub fn import(&mut self, exchange: Exchange) {
        if self.budget.take(&exchange) {
            self.imports.push(exchange);
        }
    }

    /// A writer of a copy, which the recorder gets only through [`Self::keep`].
    pub fn fork(&self) -> Self {
        Self { recording: Arc::new(Mutex::new(lock(&self.recording).clone())), ..self.clone() }
    }

    pub fn keep(&self) {
        lock(&self.recorder.0)[self.index] = self.recording.clone();
    }

    /// Drops all but the first `calls` calls.
    pub fn truncate(&self, calls: usize) {
        lock(&self.recording).truncate(calls);
    }

    pub fn export(&mut self, export: &Export, outcome: &Outcome) {
        let imports = std::mem::take(&mut self.imports);
        let entry = Entry { export: export.clone(), imports: Vec::new(), outcome: outcome.clone() };
        let spelling =
            export.tick().map(|tick| (tick.token, Hex(self.tokenizer.bytes(tick.token).into())));
        let fits = self.budget.take(&(&entry, &spelling));
        let recording = &mut *lock(&self.recording);
        if fits {
            recording.spellings.extend(spelling);
            recording.calls.push(Entry { imports, ..entry });
        } else {
            recording.truncated = true;
        }
    }
}
