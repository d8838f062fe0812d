//! The lines of an export.

use std::io::{BufRead, Read};

use serde::{Deserialize, Serialize};

use crate::episode::now;
use crate::{Episode, Error, Key, Kind, Scope};

const VERSION: u64 = 1;
const MAX_BYTES: u64 = 16 << 20;
/// Of a line that states none.
const IMPORTANCE: f32 = 0.5;
/// In seconds this is thousands of years away, and in milliseconds it is 1973.
const LATEST_TIME: i64 = 100_000_000_000;

/// One episode as JSON. Only some text is required.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Line {
    version: Option<u64>,
    namespace: Option<String>,
    id: Option<i64>,
    time: Option<i64>,
    kind: Kind,
    goal: String,
    decision: String,
    outcome: String,
    tags: Vec<String>,
    importance: Option<f32>,
    recalls: u32,
    superseded_by: Option<i64>,
    key: Option<Key>,
    snapshot: Vec<f32>,
}

/// A line that passed its checks. The ids in its episode are the file's.
pub(crate) struct Entry {
    pub(crate) scope: Scope,
    pub(crate) key: Key,
    pub(crate) episode: Episode,
}

impl Line {
    pub(crate) fn new(scope: &Scope, episode: Episode, key: Key) -> Self {
        Self {
            version: Some(VERSION),
            namespace: Some(scope.namespace().into()),
            id: Some(episode.id),
            time: Some(episode.time),
            kind: episode.kind,
            goal: episode.goal,
            decision: episode.decision,
            outcome: episode.outcome,
            tags: episode.tags,
            importance: Some(episode.importance),
            recalls: episode.recalls,
            superseded_by: episode.superseded_by,
            key: Some(key),
            snapshot: episode.snapshot,
        }
    }

    fn parse(text: &str) -> Result<Self, String> {
        /// Read alone first, since another version may have other fields.
        #[derive(Deserialize)]
        struct Versioned {
            version: Option<u64>,
        }

        if !text.starts_with('{') {
            return Err("expected a JSON object".into());
        }
        let describe =
            |error: serde_json::Error| error.to_string().replace(" line 1 column", " column");
        match serde_json::from_str::<Versioned>(text).map_err(describe)?.version {
            None | Some(VERSION) => {
                serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(text))
                    .map_err(|error| {
                        format!("`{}`: {}", error.path().clone(), describe(error.into_inner()))
                    })
            }
            Some(other) => Err(format!("expected version {VERSION}, found {other}")),
        }
    }

    fn check(self, owner: &str, namespace: Option<&str>) -> Result<Entry, String> {
        let Some(namespace) = namespace.or(self.namespace.as_deref()) else {
            return Err("expected a `namespace`, since the import names none".into());
        };
        let scope = Scope::new(owner, namespace).map_err(|error| error.to_string())?;
        let importance = self.importance.unwrap_or(IMPORTANCE);
        if !importance.is_finite() || !self.snapshot.iter().all(|value| value.is_finite()) {
            return Err("expected `importance` and `snapshot` to fit 32-bit floats".into());
        }
        if let Some(time) = self.time.filter(|&time| time > LATEST_TIME) {
            return Err(format!("expected a `time` in seconds, not milliseconds, found {time}"));
        }
        let episode = Episode {
            id: self.id.unwrap_or(0),
            time: self.time.unwrap_or_else(now),
            kind: self.kind,
            goal: self.goal,
            decision: self.decision,
            outcome: self.outcome,
            tags: self.tags,
            importance,
            recalls: self.recalls,
            superseded_by: self.superseded_by,
            snapshot: self.snapshot,
        };
        // An export has keys, and must import whatever a policy once admitted.
        if self.key.is_none() && episode.text().is_empty() {
            return Err("expected text in `goal`, `decision` or `outcome`".into());
        }
        let key = self.key.unwrap_or_else(|| {
            let time = self.time.map(|time| time.to_string()).unwrap_or_default();
            let fields = [&time, &episode.goal, &episode.decision, &episode.outcome];
            let parts = fields.into_iter().chain(&episode.tags).map(String::as_str);
            Key::new(&parts.collect::<Vec<_>>(), 0)
        });
        Ok(Entry { scope, key, episode })
    }
}

/// Reads and checks every line. `namespace` overrides theirs.
pub(crate) fn read_all(
    input: &mut dyn BufRead,
    owner: &str,
    namespace: Option<&str>,
) -> Result<Vec<Entry>, Error> {
    let mut entries = Vec::new();
    let mut bytes = Vec::new();
    for line in 1.. {
        let refuse = |message: String| Error::Import { line, message };
        bytes.clear();
        let length = Read::take(&mut *input, MAX_BYTES + 1).read_until(b'\n', &mut bytes)?;
        if length == 0 {
            break;
        }
        if length as u64 > MAX_BYTES {
            return Err(refuse(format!("expected at most {MAX_BYTES} bytes")));
        }
        let text = str::from_utf8(&bytes)
            .map_err(|error| refuse(format!("save the file as UTF-8: {error}")))?;
        let text = text.trim_start_matches('\u{feff}').trim();
        if !text.is_empty() {
            let entry = Line::parse(text).and_then(|parsed| parsed.check(owner, namespace));
            entries.push(entry.map_err(|mut cause| {
                if text.contains('\r') {
                    cause += "; end lines with LF or CRLF, not CR alone";
                }
                refuse(cause)
            })?);
        }
    }
    Ok(entries)
}
