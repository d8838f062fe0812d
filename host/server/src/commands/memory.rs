//! `ws-host memory`: the store of episodes. It may be in use by a server meanwhile.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use chrono::DateTime;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tempfile::NamedTempFile;
use ws_memory::{Embedder, Episode, Imported, Kind, Scope, Store};

use crate::cli::ConfigArgs;
use crate::config::Config;

const EXAMPLES: &str = r#"An import has one episode a line, and needs only some text:
  {"outcome": "The staging database listens on port 5433."}

Examples:
  ws-host memory list                                      The namespaces
  ws-host memory list --namespace project-x                Its episodes
  ws-host memory export --out backup.jsonl                 Every namespace
  ws-host memory import notes.jsonl --namespace project-x  Add episodes
  ws-host memory forget --namespace project-x --id 7       Erase one"#;

/// Of an episode's text in a table.
const SHOWN_CHARS: usize = 100;

/// The subcommands of `memory`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the namespaces, or the episodes of one
    List {
        /// The namespace whose episodes to list
        #[arg(long)]
        namespace: Option<String>,
        /// List only so many of the newest episodes
        #[arg(long, requires = "namespace")]
        limit: Option<usize>,
        /// Print JSON instead of a table
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        access: Access,
    },
    /// Write episodes as JSON lines
    Export {
        /// The namespace to export [default: all]
        #[arg(long)]
        namespace: Option<String>,
        /// The file to write [default: stdout]
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
        #[command(flatten)]
        access: Access,
    },
    /// Add episodes from JSON lines, all or none; those imported before are skipped
    Import {
        /// The file to read, or - for stdin
        file: PathBuf,
        /// The namespace to add to [default: the one that each line names]
        #[arg(long)]
        namespace: Option<String>,
        #[command(flatten)]
        access: Access,
    },
    /// Erase a namespace, or some of its episodes
    Forget {
        /// The namespace
        #[arg(long)]
        namespace: String,
        /// Erase only these episodes
        #[arg(long = "id", value_name = "ID", value_delimiter = ',')]
        ids: Vec<i64>,
        #[command(flatten)]
        access: Access,
    },
}

/// Which store, and whose namespaces in it.
#[derive(clap::Args)]
struct Access {
    /// The API key that owns the namespaces, or '' for none [default: the settings' only key]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    #[command(flatten)]
    settings: ConfigArgs,
}

/// Runs the subcommand.
pub fn run(args: Args) -> Result<()> {
    let outcome = match args.command {
        Command::List { namespace: None, json, access, .. } => access.load()?.namespaces(json),
        Command::List { namespace: Some(namespace), limit, json, access } => {
            access.load()?.episodes(&namespace, limit.unwrap_or(usize::MAX), json)
        }
        Command::Export { namespace, out, access } => {
            access.load()?.export(namespace.as_deref(), out.as_deref())
        }
        Command::Import { file, namespace, access } => {
            access.load()?.import(&file, namespace.as_deref())
        }
        Command::Forget { namespace, ids, access } => access.load()?.forget(&namespace, &ids),
    };
    outcome.or_else(|error| if is_closed_pipe(&error) { Ok(()) } else { Err(error) })
}

/// Whether a reader such as `head` has had enough.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let cause = match error.downcast_ref::<ws_memory::Error>() {
        Some(ws_memory::Error::Io(cause)) => Some(cause),
        _ => error.downcast_ref::<io::Error>(),
    };
    cause.is_some_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}

impl Access {
    fn load(self) -> Result<Owned> {
        let config = self.settings.source()?.load()?;
        let key = match (self.api_key.as_deref(), config.server.api_keys.as_slice()) {
            (Some(""), _) | (None, []) => None,
            (Some(key), _) => Some(key),
            (None, [only]) => Some(only.as_str()),
            (None, _) => bail!("the settings have several API keys; pick one with --api-key"),
        };
        let owner = Scope::owner_of(key);
        Ok(Owned { config, owner })
    }
}

/// One owner's part of the store.
struct Owned {
    config: Config,
    owner: String,
}

impl Owned {
    /// The embedder is loaded only if something is embedded.
    fn open(&self) -> Result<Store> {
        let settings = self.config.memory.clone();
        let embedder = Arc::new(Embedder::new(&settings.embedder));
        Ok(Store::open(&self.config.memory_file(), settings, embedder)?)
    }

    /// The store, unless opening it would create it.
    fn existing(&self) -> Result<Option<Store>> {
        self.config.memory_file().exists().then(|| self.open()).transpose()
    }

    fn find(&self, namespace: &str) -> Result<(Store, Scope)> {
        let scope = Scope::new(&self.owner, namespace)?;
        match self.existing()? {
            Some(store) if store.namespace(&scope)?.is_some() => Ok((store, scope)),
            _ => bail!("{}", self.lacks(&format!("namespace `{namespace}`"))),
        }
    }

    fn lacks(&self, what: &str) -> String {
        let whose = if self.owner.is_empty() { "without --api-key" } else { "for this API key" };
        format!("{} has no {what} {whose}", self.config.memory_file().display())
    }

    fn namespaces(&self, json: bool) -> Result<()> {
        let namespaces = match self.existing()? {
            Some(store) => store.namespaces(&self.owner)?,
            None => Vec::new(),
        };
        let mut out = io::stdout().lock();
        if json {
            writeln!(out, "{}", serde_json::to_string_pretty(&namespaces)?)?;
        } else if namespaces.is_empty() {
            eprintln!("{}", self.lacks("namespaces"));
        } else {
            let width = namespaces.iter().map(|held| held.name.len()).fold(9, usize::max);
            writeln!(out, "{:width$}  EPISODES  SUPERSEDED", "NAMESPACE")?;
            for held in &namespaces {
                writeln!(out, "{:width$}  {:8}  {:10}", held.name, held.episodes, held.superseded)?;
            }
        }
        Ok(())
    }

    fn episodes(&self, namespace: &str, limit: usize, json: bool) -> Result<()> {
        let scope = Scope::new(&self.owner, namespace)?;
        let mut episodes = match self.existing()? {
            Some(store) => store.newest(&scope, i64::MAX, limit)?,
            None => Vec::new(),
        };
        episodes.reverse();
        let mut out = BufWriter::new(io::stdout().lock());
        if json {
            writeln!(out, "{}", serde_json::to_string_pretty(&episodes)?)?;
        } else if episodes.is_empty() {
            eprintln!("{}", self.lacks(&format!("episodes in `{namespace}`")));
        } else {
            writeln!(out, "      ID  TIME (UTC)        STATE       RECALLS  TEXT")?;
            for episode in &episodes {
                writeln!(out, "{}", row(episode))?;
            }
        }
        Ok(out.flush()?)
    }

    fn export(&self, namespace: Option<&str>, file: Option<&Path>) -> Result<()> {
        let (store, scopes) = match namespace {
            Some(namespace) => self.find(namespace).map(|(store, scope)| (store, vec![scope]))?,
            None => {
                let store = self.existing()?.with_context(|| self.lacks("namespaces"))?;
                let mut scopes = Vec::new();
                for held in store.namespaces(&self.owner)? {
                    scopes.push(Scope::new(&self.owner, &held.name)?);
                }
                // An empty file must not pass for a backup.
                ensure!(!scopes.is_empty(), "{}", self.lacks("namespaces"));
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
                let database = self.config.memory_file().canonicalize()?;
                ensure!(
                    !file.canonicalize().is_ok_and(|file| file == database),
                    "--out: expected a file for the export, found the database itself"
                );
                replace(file, write).with_context(|| format!("cannot write {}", file.display()))?
            }
            None => write(&mut io::stdout())?,
        };
        eprintln!("exported {}", counted(count));
        Ok(())
    }

    fn import(&self, file: &Path, namespace: Option<&str>) -> Result<()> {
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
        let Imported { added, repeated } = (self.open()?)
            .import(&self.owner, namespace, &mut lines, &mut progress)
            .with_context(|| format!("nothing was imported from {}", file.display()))?;
        bar.finish_and_clear();
        println!("imported {}; skipped {repeated} seen before", counted(added));
        Ok(())
    }

    fn forget(&self, namespace: &str, ids: &[i64]) -> Result<()> {
        let scope = Scope::new(&self.owner, namespace)?;
        // Called even for what is gone, which finishes an erasure that was cut short.
        let count = match self.existing()? {
            Some(store) if ids.is_empty() => store.forget_namespace(&scope)?,
            Some(store) => store.forget(&scope, ids)?,
            None => 0,
        };
        let wanted = if ids.is_empty() { "episodes" } else { "such episode" };
        ensure!(count > 0, "{}", self.lacks(&format!("{wanted} in `{namespace}`")));
        println!("forgot {}", counted(count));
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
    let mut draft = NamedTempFile::new_in(file.parent().unwrap_or(&file))?;
    let count = write(&mut draft)?;
    draft.as_file().sync_all()?;
    draft.persist(&file).map_err(|failure| failure.error)?;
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
