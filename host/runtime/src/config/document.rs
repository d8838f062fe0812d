//! A config file's text: reading it as editors save it, and finding a key's line in it.

use std::fmt;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, Visitor};
use serde_json::Value;
use ws_core::files::json;

const MAX_CONFIG_BYTES: u64 = 4 << 20;

/// Reads a UTF-8 file of at most `limit` bytes, without its BOM and with `\n` ending its lines.
pub fn read_text(path: &Path, limit: u64) -> Result<String> {
    let name = path.display();
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {name}"))?;
    ensure!(bytes.len() as u64 <= limit, "{name}: expected at most {limit} bytes, found more");
    if bytes.starts_with(&[0xff, 0xfe]) || bytes.starts_with(&[0xfe, 0xff]) {
        bail!("{name}, line 1: expected UTF-8, found UTF-16");
    }
    let text = std::str::from_utf8(&bytes).map_err(|error| {
        let line = bytes[..error.valid_up_to()].split(|&byte| byte == b'\n').count();
        anyhow!("{name}, line {line}: the text is not UTF-8")
    })?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

/// The lines of a file's text that are not blank, each with its file and line, for errors.
pub fn plain_lines<'a>(path: &Path, text: &'a str) -> Vec<(String, &'a str)> {
    with_locations(path, json::lines(text))
}

/// The records of a file of JSON lines or of one JSON array, each with its file and line.
pub fn records<'a>(path: &Path, text: &'a str) -> Result<Vec<(String, &'a str)>> {
    let records = json::records(text).map_err(|bad| anyhow!("{}, {bad}", path.display()))?;
    Ok(with_locations(path, records))
}

fn with_locations<'a>(path: &Path, numbered: Vec<(usize, &'a str)>) -> Vec<(String, &'a str)> {
    numbered
        .into_iter()
        .map(|(line, text)| (format!("{}, line {line}", path.display()), text))
        .collect()
}

/// Parses YAML into JSON's data model, with merge keys applied.
pub(super) fn parse_yaml(text: &str) -> Result<Value, serde_yaml_ng::Error> {
    let mut yaml: serde_yaml_ng::Value = serde_yaml_ng::from_str(text)?;
    yaml.apply_merge()?;
    if let Some(number) = first_non_finite(&yaml) {
        // JSON would turn it into null, which means "the default".
        return Err(Error::custom(format!("expected a finite number, found {number}")));
    }
    serde_json::to_value(yaml).map_err(Error::custom)
}

fn first_non_finite(yaml: &serde_yaml_ng::Value) -> Option<f64> {
    match yaml {
        serde_yaml_ng::Value::Sequence(items) => items.iter().find_map(first_non_finite),
        serde_yaml_ng::Value::Mapping(map) => map.values().find_map(first_non_finite),
        other => other.as_f64().filter(|number| !number.is_finite()),
    }
}

/// A YAML or JSON file of settings.
pub(super) struct Document {
    name: String,
    text: String,
    is_json: bool,
    ends_in_mid_line: bool,
}

impl Document {
    pub fn read(path: &Path) -> Result<Self> {
        let text = read_text(path, MAX_CONFIG_BYTES)?;
        // YAML has no tabs in its indentation, but editors leave them on blank and comment lines.
        let lines = text.lines().map(|line| match line.trim_start() {
            "" => "",
            comment if comment.starts_with('#') && line.starts_with('\t') => comment,
            _ => line,
        });
        let ends_in_mid_line = !text.ends_with('\n');
        let text = lines.collect::<Vec<_>>().join("\n") + "\n";
        let is_json = path.extension().is_some_and(|end| end.eq_ignore_ascii_case("json"))
            || serde_json::from_str::<IgnoredAny>(&text).is_ok();
        Ok(Self { name: path.display().to_string(), text, is_json, ends_in_mid_line })
    }

    /// Whether the file stops right after `value`, so that a longer value may have been cut short.
    pub fn stops_at(&self, value: &str) -> bool {
        self.ends_in_mid_line && self.text.trim_end_matches('\n').ends_with(value)
    }

    /// The settings: a map, or null if the file has none.
    pub fn parse(&self) -> Result<Value> {
        let name = &self.name;
        let settings: Value = if self.is_json {
            serde_json::from_str(&self.text).map_err(|error| anyhow!("{name}: {error}"))?
        } else {
            parse_yaml(&self.text).map_err(|error| self.explain(&error))?
        };
        ensure!(
            settings.is_object() || settings.is_null(),
            "{name}, line 1: expected sections such as `model:` and `server:`"
        );
        Ok(settings)
    }

    fn explain(&self, error: &serde_yaml_ng::Error) -> anyhow::Error {
        let reached = error.location().map_or(0, |at| at.line());
        let mut lines = self.text.lines().take(reached + 1).enumerate();
        match lines.find_map(|(index, line)| Some((index + 1, typing_mistake(line)?))) {
            Some((line, cause)) => anyhow!("{}, line {line}: {cause}", self.name),
            None => anyhow!("{}: {error}", self.name),
        }
    }

    /// The file's name and the line of a dotted key, if the file has that key.
    pub fn locate(&self, key: &str) -> Option<String> {
        let path: Vec<&str> = key.split('.').collect();
        let line = if self.is_json {
            let mut parser = serde_json::Deserializer::from_str(&self.text);
            Seek(&path).deserialize(&mut parser).err()?.line()
        } else {
            let parser = serde_yaml_ng::Deserializer::from_str(&self.text);
            Seek(&path).deserialize(parser).err()?.location()?.line()
        };
        Some(format!("{}, line {line}", self.name))
    }
}

/// Names a typing or pasting mistake in a line, which the parser's own message would not explain.
fn typing_mistake(line: &str) -> Option<&'static str> {
    let line = line.trim_start_matches(' ');
    if line.starts_with('\t') {
        Some("YAML is indented with spaces, found a tab")
    } else if line.starts_with('\u{a0}') || line.contains(":\u{a0}") {
        Some("expected a space, found a no-break space")
    } else if line.starts_with("```") {
        Some("expected settings, found a Markdown fence")
    } else {
        None
    }
}

/// Walks down to a key and fails there: an error is the only way in which serde gives a position.
struct Seek<'a>(&'a [&'a str]);

impl<'de> DeserializeSeed<'de> for Seek<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        from.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for Seek<'_> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a map")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(leads_on) = map.next_key_seed(SeekKey(self.0))? {
            if leads_on {
                map.next_value_seed(Seek(&self.0[1..]))?;
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }
}

/// Tells whether a map's key is on the way to the one sought, and fails if it is that one.
struct SeekKey<'a>(&'a [&'a str]);

impl<'de> DeserializeSeed<'de> for SeekKey<'_> {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<bool, D::Error> {
        from.deserialize_str(self)
    }
}

impl Visitor<'_> for SeekKey<'_> {
    type Value = bool;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a key")
    }

    fn visit_str<E: Error>(self, key: &str) -> Result<bool, E> {
        match self.0 {
            [last] if *last == key => Err(E::custom("found")),
            path => Ok(path.first() == Some(&key)),
        }
    }
}
