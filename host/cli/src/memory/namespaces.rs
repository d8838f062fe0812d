//! The commands that work on one owner's namespaces.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use chrono::DateTime;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tempfile::NamedTempFile;
use ws_memory::{ERASURE_PENDING, Embedder, Episode, Imported, Kind, Scope, Store};
use ws_runtime::config::Config;

use super::owners;

/// The most characters of an episode's text that a table shows.
const SHOWN_CHARS: usize = 100;

/// The embedder is loaded only if something is embedded.
fn open(config: &Config) -> Result<Store> {
    let settings = config.memory.clone();
    let embedder = Arc::new(Embedder::new(&settings.embedder));
    Ok(Store::open(&config.memory_file(), settings, embedder)?)
}

/// The store, unless opening it would create it.
pub fn existing(config: &Config) -> Result<Option<Store>> {
    (config.memory.url.is_some() || config.memory_file().exists()).then(|| open(config)).transpose()
}

/// One owner's part of the store.
pub struct OwnerStore {
    pub config: Config,
    pub owner: String,
}

impl OwnerStore {
    fn find(&self, namespace: &str) -> Result<(Store, Scope)> {
        let scope = Scope::new(&self.owner, namespace)?;
        match existing(&self.config)? {
            Some(store) if store.namespace(&scope)?.is_some() => Ok((store, scope)),
            _ => bail!("{}", self.not_found(&format!("namespace `{namespace}`"))),
        }
    }

    fn not_found(&self, what: &str) -> String {
        let (place, whose) = (self.config.memory_place(), owners::describe(&self.owner));
        format!("{place} has no {what} for {whose}; `ws-host memory owners` lists who has any")
    }

    pub fn namespaces(&self, json: bool) -> Result<()> {
        let namespaces = match existing(&self.config)? {
            Some(store) => store.namespaces(&self.owner)?,
            None => Vec::new(),
        };
        let mut out = io::stdout().lock();
        if json {
            writeln!(out, "{}", serde_json::to_string_pretty(&namespaces)?)?;
        } else if namespaces.is_empty() {
            eprintln!("{}", self.not_found("namespaces"));
        } else {
            let width = namespaces.iter().map(|info| info.name.len()).fold(9, usize::max);
            writeln!(out, "{:width$}  EPISODES  SUPERSEDED", "NAMESPACE")?;
            for info in &namespaces {
                writeln!(out, "{:width$}  {:8}  {:10}", info.name, info.episodes, info.superseded)?;
            }
        }
        Ok(())
    }

    pub fn episodes(&self, namespace: &str, limit: usize, json: bool) -> Result<()> {
        let scope = Scope::new(&self.owner, namespace)?;
        let mut episodes = match existing(&self.config)? {
            Some(store) => store.newest(&scope, i64::MAX, limit)?,
            None => Vec::new(),
        };
        episodes.reverse();
        let mut out = BufWriter::new(io::stdout().lock());
        if json {
            writeln!(out, "{}", serde_json::to_string_pretty(&episodes)?)?;
        } else if episodes.is_empty() {
            eprintln!("{}", self.not_found(&format!("episodes in `{namespace}`")));
        } else {
            writeln!(out, "      ID  TIME (UTC)        STATE       RECALLS  TEXT")?;
            for episode in &episodes {
                writeln!(out, "{}", row(episode))?;
            }
        }
        Ok(out.flush()?)
    }

    pub fn export(&self, namespace: Option<&str>, file: Option<&Path>) -> Result<()> {
        let (store, scopes) = match namespace {
            Some(namespace) => self.find(namespace).map(|(store, scope)| (store, vec![scope]))?,
            None => {
                let store =
                    existing(&self.config)?.with_context(|| self.not_found("namespaces"))?;
                let mut scopes = Vec::new();
                for info in store.namespaces(&self.owner)? {
                    scopes.push(Scope::new(&self.owner, &info.name)?);
                }
                // An empty file must not pass for a backup.
                ensure!(!scopes.is_empty(), "{}", self.not_found("namespaces"));
                (store, scopes)
            }
        };
        let write = |out: &mut dyn Write| -> Result<usize> {
            let mut out = BufWriter::new(out);
            let mut count = 0;
            for scope in &scopes {
                count += store.export(scope, &mut out).context("the export is incomplete")?;
            }
            Ok(count)
        };
        let count = match file {
            Some(file) => {
                let database = self.config.memory_file().canonicalize().ok();
                ensure!(
                    !file.canonicalize().is_ok_and(|file| Some(file) == database),
                    "--out: expected a file for the export, found the database itself"
                );
                replace(file, write).with_context(|| format!("cannot write {}", file.display()))?
            }
            None => write(&mut io::stdout())?,
        };
        eprintln!("exported {}", counted(count));
        Ok(())
    }

    pub fn import(&self, file: &Path, namespace: Option<&str>) -> Result<()> {
        let mut lines: Box<dyn BufRead> = if file == Path::new("-") {
            Box::new(io::stdin().lock())
        } else {
            let opened = File::open(file);
            Box::new(BufReader::new(
                opened.with_context(|| format!("cannot read {}", file.display()))?,
            ))
        };
        let style = ProgressStyle::with_template("embedding {wide_bar} {pos}/{len}, {eta} left")?;
        let bar = ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear);
        let mut progress = |done: usize, all: usize| {
            bar.set_length(all as u64);
            bar.set_position(done as u64);
        };
        let Imported { added, repeated } = open(&self.config)?
            .import(&self.owner, namespace, &mut lines, &mut progress)
            .with_context(|| format!("nothing was imported from {}", file.display()))?;
        bar.finish_and_clear();
        println!("imported {}; skipped {repeated} seen before", counted(added));
        Ok(())
    }

    /// With no namespace, it erases all of them, and the stored responses.
    pub fn forget(&self, namespace: Option<String>, ids: &[i64]) -> Result<()> {
        let wanted = match (&namespace, ids) {
            (None, _) => "episodes".to_owned(),
            (Some(name), []) => format!("episodes in `{name}`"),
            (Some(name), _) => format!("such episode in `{name}`"),
        };
        let store = existing(&self.config)?.with_context(|| self.not_found(&wanted))?;
        let (mut count, was_pending) = (0, store.has_pending_erasure()?);
        let responses =
            if namespace.is_none() { store.delete_responses(&self.owner, None)? } else { 0 };
        let names = match namespace {
            Some(name) => vec![name],
            None => store.namespaces(&self.owner)?.into_iter().map(|info| info.name).collect(),
        };
        for name in names {
            let scope = Scope::new(&self.owner, &name)?;
            // This runs even if the namespace is gone, to finish an interrupted erasure.
            count += if ids.is_empty() {
                store.forget_namespace(&scope)?
            } else {
                store.forget(&scope, ids)?
            };
        }
        ensure!(count + responses > 0 || was_pending, "{}", self.not_found(&wanted));
        println!("forgot {}", counted(count));
        if responses > 0 {
            println!("stored responses erased: {responses}");
        }
        if store.has_pending_erasure()? {
            eprintln!("warning: {ERASURE_PENDING}");
        }
        Ok(())
    }

    pub fn move_to(&self, tenant: &str) -> Result<()> {
        let new_owner = owners::of_tenant(tenant)?;
        ensure!(
            new_owner != self.owner,
            "the tenant `{tenant}` has these namespaces already; name their owner with --owner"
        );
        let store = existing(&self.config)?.with_context(|| self.not_found("namespaces"))?;
        let count = store.transfer(&self.owner, &new_owner).context("nothing was moved")?;
        ensure!(count > 0, "{}", self.not_found("namespaces"));
        println!(
            "moved {count} namespace{} to the tenant `{tenant}`",
            if count == 1 { "" } else { "s" }
        );
        Ok(())
    }
}

/// Writes a file whole or not at all, so that a failure leaves an earlier backup as it was. A link,
/// a pipe or a device is written in place.
fn replace(file: &Path, write: impl FnOnce(&mut dyn Write) -> Result<usize>) -> Result<usize> {
    if file.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        return write(&mut File::create(file)?);
    }
    let file = std::path::absolute(file)?;
    let mut temp_file = NamedTempFile::new_in(file.parent().unwrap_or(&file))?;
    let count = write(&mut temp_file)?;
    temp_file.as_file().sync_all()?;
    temp_file.persist(&file).map_err(|failure| failure.error)?;
    Ok(count)
}

fn counted(episodes: usize) -> String {
    format!("{episodes} episode{}", if episodes == 1 { "" } else { "s" })
}

/// The text came from a client, so no control character of it reaches the terminal.
fn row(episode: &Episode) -> String {
    let time = DateTime::from_timestamp(episode.time, 0)
        .map_or_else(|| "-".into(), |time| time.format("%Y-%m-%d %H:%M").to_string());
    let state = match (episode.superseded_by, episode.kind) {
        (Some(_), _) => "superseded",
        (None, Kind::Summary) => "summary",
        (None, Kind::Episode) => "live",
    };
    let text = episode.text().replace(char::is_control, " ");
    let cut = if text.chars().count() > SHOWN_CHARS { "..." } else { "" };
    let (id, recalls) = (episode.id, episode.recalls);
    format!("{id:8}  {time:16}  {state:10}  {recalls:7}  {text:.SHOWN_CHARS$}{cut}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_export_leaves_the_earlier_one() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("backup.jsonl");
        std::fs::write(&file, "earlier").unwrap();
        let failed = replace(&file, |out| {
            out.write_all(b"half")?;
            bail!("the disk is full")
        });
        assert!(failed.is_err());
        assert_eq!(std::fs::read_to_string(&file).unwrap(), "earlier");
    }

    #[test]
    fn a_row_is_one_line_without_control_characters() {
        let episode =
            Episode { id: 7, goal: "a\u{1b}b".into(), outcome: "c".into(), ..Episode::default() };
        assert_eq!(row(&episode), "       7  1970-01-01 00:00  live              0  a b c");
    }
}
