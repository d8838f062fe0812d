//! The JSON Lines format of exports and imports.

use std::io::{BufRead, Read};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use ws_core::files::json;

use crate::episode::Key;
use crate::time::{Timestamp, now};
use crate::{Episode, Error, Kind, Line, Role, Scope};

const VERSION: u64 = 2;
const MAX_BYTES: u64 = 16 << 20;
/// An array is read whole.
const MAX_ARRAY_BYTES: u64 = 1 << 30;
/// The importance of a record that states none.
const IMPORTANCE: f32 = 0.5;

/// One episode as JSON. Only some text is required.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Record {
    version: Option<u64>,
    namespace: Option<String>,
    id: Option<i64>,
    time: Option<Timestamp>,
    kind: Kind,
    role: Option<Role>,
    name: Option<String>,
    goal: String,
    decision: String,
    outcome: String,
    tags: Vec<String>,
    importance: Option<f32>,
    recalls: u32,
    superseded_by: Option<i64>,
    turn: Option<i64>,
    thread: Option<i64>,
    continues: bool,
    generated: bool,
    sources: Vec<i64>,
    lines: Vec<Line>,
    key: Option<Key>,
    snapshot: Vec<f32>,
}

/// A line that passed its checks. The ids in its episode are the file's.
pub(crate) struct ImportEntry {
    pub(crate) scope: Scope,
    pub(crate) key: Key,
    pub(crate) episode: Episode,
    pub(crate) sources: Vec<i64>,
}

impl Record {
    pub(crate) fn new(scope: &Scope, episode: Episode, key: Key, sources: Vec<i64>) -> Self {
        Self {
            version: Some(VERSION),
            namespace: Some(scope.namespace().into()),
            id: Some(episode.id),
            time: Some(Timestamp(episode.time)),
            kind: episode.kind,
            role: episode.role,
            name: episode.name,
            goal: episode.goal,
            decision: episode.decision,
            outcome: episode.outcome,
            tags: episode.tags,
            importance: Some(episode.importance),
            recalls: episode.recalls,
            superseded_by: episode.superseded_by,
            turn: episode.turn,
            thread: episode.thread,
            continues: episode.continues,
            generated: episode.generated,
            sources,
            lines: episode.lines,
            key: Some(key),
            snapshot: episode.snapshot,
        }
    }

    fn parse(text: &str) -> Result<Self, String> {
        if !text.starts_with('{') {
            return Err("expected a JSON object".into());
        }
        let mut fields: Map<String, Value> =
            serde_json::from_slice(&json::mend_surrogates(text.as_bytes()))
                .map_err(|error| error.to_string().replace(" line 1 column", " column"))?;
        fields.retain(|_, value| !value.is_null());
        fields.iter_mut().for_each(|(name, value)| coerce(name, value));
        // Checked first, since another version may have other fields.
        if let Some(other) =
            fields.get("version").filter(|&version| *version != 1 && *version != VERSION)
        {
            return Err(format!("expected version 1 or {VERSION}, found {other}"));
        }
        serde_path_to_error::deserialize(Value::Object(fields))
            .map_err(|error| format!("`{}`: {}", error.path(), error.inner()))
    }

    fn check(self, owner: &str, namespace: Option<&str>) -> Result<ImportEntry, String> {
        let Some(namespace) = namespace.or(self.namespace.as_deref()) else {
            return Err("expected a `namespace`, since the import names none".into());
        };
        let scope = Scope::new(owner, namespace).map_err(|error| error.to_string())?;
        let importance = self.importance.unwrap_or(IMPORTANCE);
        if !importance.is_finite() || !self.snapshot.iter().all(|value| value.is_finite()) {
            return Err("expected `importance` and `snapshot` to fit 32-bit floats".into());
        }
        // Version 1 kept the role as a tag. It superseded by wording, and some of that is still true.
        let is_old = self.version == Some(1);
        let tagged = match &self.tags[..] {
            [tag] if self.version != Some(VERSION) && self.kind == Kind::Episode => {
                Role::named(tag)
            }
            _ => None,
        };
        let episode = Episode {
            id: self.id.unwrap_or(0),
            time: self.time.map_or_else(now, |time| time.0),
            kind: self.kind,
            role: self.role.or(tagged),
            name: self.name.filter(|name| !name.is_empty()),
            goal: self.goal,
            decision: self.decision,
            outcome: self.outcome,
            tags: self.tags,
            importance,
            recalls: self.recalls,
            superseded_by: self.superseded_by.filter(|_| !is_old),
            turn: self.turn,
            thread: self.thread,
            continues: self.continues,
            generated: self.generated,
            lines: self.lines,
            snapshot: self.snapshot,
        };
        // A record with a key may be empty, so that any export can be imported again.
        if self.key.is_none() && episode.text().is_empty() {
            return Err("expected text in `goal`, `decision` or `outcome`".into());
        }
        let key = self.key.unwrap_or_else(|| {
            let time = self.time.map(|time| time.0.to_string()).unwrap_or_default();
            let fields = [&time, &episode.goal, &episode.decision, &episode.outcome];
            let parts =
                fields.into_iter().chain(&episode.tags).chain(&episode.name).map(String::as_str);
            Key::new(&parts.chain(self.role.map(Role::name)).collect::<Vec<_>>())
        });
        Ok(ImportEntry { scope, key, episode, sources: self.sources })
    }
}

/// Converts a field that another program wrote to the type that an export has, if that is
/// unambiguous.
fn coerce(name: &str, value: &mut Value) {
    let text = value.as_str().map(str::trim);
    let number = value.as_f64().or_else(|| text?.parse().ok()).filter(|number| number.is_finite());
    *value = match (name, text, number) {
        ("importance", _, Some(number)) => number.into(),
        ("version" | "id" | "recalls" | "superseded_by" | "turn" | "thread", _, Some(number))
            if number.fract() == 0.0 && !value.is_i64() =>
        {
            (number as i64).into()
        }
        ("kind" | "role", Some(text), _) => text.to_lowercase().into(),
        // With a comma in it, it could be one tag or several.
        ("tags", Some(text), _) if !text.contains(',') => {
            Some(text).filter(|tag| !tag.is_empty()).into_iter().collect()
        }
        _ => return,
    };
}

/// Reads and checks every line, or every item of an array. `namespace` overrides theirs.
pub(crate) fn read_all(
    input: &mut dyn BufRead,
    owner: &str,
    namespace: Option<&str>,
) -> Result<Vec<ImportEntry>, Error> {
    let entry = |text: &str| Record::parse(text).and_then(|parsed| parsed.check(owner, namespace));
    let mut entries = Vec::new();
    let mut bytes = Vec::new();
    for line in 1.. {
        let refuse = |message: String| Error::Import { line, message };
        bytes.clear();
        if Read::take(&mut *input, MAX_BYTES + 1).read_until(b'\n', &mut bytes)? == 0 {
            break;
        }
        let start = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii_start();
        let is_array = entries.is_empty() && start.starts_with(b"[");
        let most = if is_array { MAX_ARRAY_BYTES } else { MAX_BYTES };
        if is_array {
            Read::take(&mut *input, most).read_to_end(&mut bytes)?;
        }
        if bytes.len() as u64 > most {
            return Err(refuse(format!("expected at most {most} bytes")));
        }
        let text = str::from_utf8(&bytes)
            .map_err(|error| refuse(format!("save the file as UTF-8: {error}")))?;
        let text = text.trim_start_matches('\u{feff}').trim();
        if is_array {
            let at = |inner: usize, message| Error::Import { line: line + inner - 1, message };
            let items = json::records(text).map_err(|bad| at(bad.line.max(1), bad.cause))?;
            let read = |(number, (inner, item)): (usize, (usize, &str))| {
                entry(item).map_err(|cause| at(inner, format!("item {number}: {cause}")))
            };
            return (1..).zip(items).map(read).collect();
        }
        if !text.is_empty() {
            entries.push(entry(text).map_err(|mut cause| {
                if text.contains('\r') {
                    cause += "; end lines with LF or CRLF, not CR alone";
                }
                refuse(cause)
            })?);
        }
    }
    Ok(entries)
}
