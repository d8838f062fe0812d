//! Bringing the files of one commit into the cache.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use sha2::{Digest, Sha256};
use ws_core::{Error, Result};

use super::cache::Cache;
use super::client::{Body, Client, Metadata, RequestError};
use super::is_hash;
use super::settings::Settings;
use super::source::{Source, is_plain_path};

/// How many times in a row a request that made no progress is retried.
const RETRIES: u32 = 5;
/// How many times the wait between retries doubles.
const DOUBLINGS: u32 = 3;
/// Smaller files come without a log line or a progress bar.
const LARGE_BYTES: u64 = 8 << 20;
const BUFFER_BYTES: usize = 1 << 20;

/// A download pinned to what its revision was at the start, so a push cannot mix commits.
pub(super) struct Download<'a> {
    id: &'a str,
    revision: &'a str,
    cache: Cache,
    client: Client<'a>,
    commit: String,
    backoff: Duration,
}

impl<'a> Download<'a> {
    /// Learns the commit by asking about a file. None if the revision has no such file.
    pub fn start(settings: &'a Settings, source: Source<'a>, name: &str) -> Result<Option<Self>> {
        let client = connect(settings, source.id)?;
        let found = retry(settings.backoff, || client.head(source.revision, name));
        let found = found.map_err(|cause| failed(source.id, name, cause))?;
        Ok(found.map(|metadata| Self::new(settings, source, client, metadata.commit)))
    }

    /// Learns the commit, and the names of its files.
    pub fn list(settings: &'a Settings, source: Source<'a>) -> Result<(Self, Vec<String>)> {
        let Source { id, revision, .. } = source;
        let client = connect(settings, id)?;
        let listing = retry(settings.backoff, || client.list(revision));
        let listing = listing.map_err(|cause| failed(id, "the list of its files", cause))?;
        let (commit, mut names) =
            listing.ok_or_else(|| absent(id, &format!("model at revision {revision}")))?;
        names.retain(|name| is_plain_path(name));
        Ok((Self::new(settings, source, client, commit), names))
    }

    fn new(settings: &Settings, source: Source<'a>, client: Client<'a>, commit: String) -> Self {
        let Source { id, revision, .. } = source;
        let cache = Cache::new(&settings.cache, id);
        Self { id, revision, cache, client, commit, backoff: settings.backoff }
    }

    pub fn exists(&self, name: &str) -> Result<bool> {
        Ok(self.describe(name)?.is_some())
    }

    fn describe(&self, name: &str) -> Result<Option<Metadata>> {
        let found = retry(self.backoff, || self.client.head(&self.commit, name));
        found.map_err(|cause| failed(self.id, name, cause))
    }

    pub fn required(&self, name: &str) -> Result<PathBuf> {
        self.optional(name)?.ok_or_else(|| absent(self.id, name))
    }

    /// None if the repository has no such file.
    pub fn optional(&self, name: &str) -> Result<Option<PathBuf>> {
        let path = self.cache.snapshot(&self.commit).join(name);
        if path.exists() {
            return Ok(Some(path));
        }
        let Some(metadata) = self.describe(name)? else {
            return Ok(None);
        };
        let added = self.cache.add(&self.commit, name, &metadata.etag, |file| {
            self.transfer(name, metadata.size, file)?;
            verify(&metadata, file)
        });
        added.map_err(|cause| self.not_stored(name, &cause))?;
        Ok(Some(path))
    }

    pub fn keep_listing(&self, names: &[String]) -> Result<()> {
        let stored = self.cache.set_listing(&self.commit, names);
        stored.map_err(|cause| self.not_stored("the list of its files", &cause))
    }

    /// Records this commit as the revision's, and returns its folder.
    pub fn finish(self) -> Result<PathBuf> {
        let stored = self.cache.set_ref(self.revision, &self.commit);
        stored.map_err(|cause| self.not_stored(&format!("refs/{}", self.revision), &cause))?;
        Ok(self.cache.snapshot(&self.commit))
    }

    /// Appends to a file until it has at least `size` bytes.
    fn transfer(&self, name: &str, size: u64, file: &mut File) -> io::Result<()> {
        let bar = self.progress_bar(name, size);
        let mut len = file.metadata()?.len();
        let (mut furthest, mut stalls) = (len, 0);
        while len < size {
            let outcome = match self.client.get(&self.commit, name, len) {
                Ok(body) => append(body, size, file, &bar),
                Err(failure) if failure.is_transient() => Err(io::Error::other(failure)),
                Err(failure) => return Err(io::Error::other(failure)),
            };
            len = file.metadata()?.len();
            stalls = if len > furthest { 0 } else { stalls + 1 };
            furthest = furthest.max(len);
            if stalls > RETRIES {
                outcome?;
                return Err(io::Error::other(format!("expected {size} bytes, found {len}")));
            }
            thread::sleep(pause(self.backoff, stalls));
        }
        Ok(())
    }

    fn progress_bar(&self, name: &str, size: u64) -> ProgressBar {
        if size < LARGE_BYTES {
            return ProgressBar::hidden();
        }
        tracing::info!(model = self.id, file = name, bytes = size, "downloading");
        let template = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
        ProgressBar::new(size)
            .with_style(
                ProgressStyle::with_template(template)
                    .unwrap_or_else(|_| ProgressStyle::default_bar()),
            )
            .with_message(name.to_owned())
            .with_finish(ProgressFinish::AndClear)
    }

    fn not_stored(&self, name: &str, cause: &io::Error) -> Error {
        failed(self.id, &format!("{name} into {}", self.cache.folder.display()), cause)
    }
}

fn connect<'a>(settings: &'a Settings, id: &'a str) -> Result<Client<'a>> {
    if settings.offline {
        let cache = settings.cache.display();
        let cause =
            format!("no such path, the cache in {cache} lacks it, and HF_HUB_OFFLINE is set");
        return Err(Error::not_found(id, cause));
    }
    Ok(Client::new(settings, id))
}

/// The wait after so many failures in a row.
fn pause(backoff: Duration, failures: u32) -> Duration {
    failures.checked_sub(1).map_or(Duration::ZERO, |more| backoff * 2_u32.pow(more.min(DOUBLINGS)))
}

/// Repeats a request that the hub failed to answer. A machine with no network is not kept waiting.
fn retry<T>(
    backoff: Duration,
    request: impl Fn() -> Result<T, RequestError>,
) -> Result<T, RequestError> {
    for attempt in 1..=RETRIES {
        match request() {
            Err(failure)
                if failure.is_transient() && !matches!(failure, RequestError::Unreachable(_)) =>
            {
                tracing::warn!(%failure, "asking the hub again");
                thread::sleep(pause(backoff, attempt));
            }
            outcome => return outcome,
        }
    }
    request()
}

/// Stores a body, stopping one byte past `size`: that is enough to show that it is too long.
fn append(body: Body, size: u64, file: &mut File, bar: &ProgressBar) -> io::Result<()> {
    file.set_len(body.start)?;
    bar.set_position(body.start);
    bar.reset_eta();
    let bytes = body.bytes.take((size - body.start).saturating_add(1));
    io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, bytes), &mut bar.wrap_write(file))
        .map(drop)
}

/// Checks the size, and the SHA-256 if the ETag is one. A wrong file is emptied, so that the next
/// try starts afresh.
fn verify(metadata: &Metadata, file: &mut File) -> io::Result<()> {
    let Metadata { etag, size, .. } = metadata;
    let len = file.metadata()?.len();
    let message = if len != *size {
        format!("expected {size} bytes, found more")
    } else if let Some(found) = is_hash(etag, 64).then(|| sha256(file)).transpose()?
        && !found.eq_ignore_ascii_case(etag)
    {
        format!("expected the SHA-256 {etag}, found {found}")
    } else {
        return Ok(());
    };
    file.set_len(0)?;
    Err(io::Error::other(message))
}

fn sha256(file: &mut File) -> io::Result<String> {
    let mut hasher = Sha256::new();
    file.rewind()?;
    io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, file), &mut hasher)?;
    Ok(format!("{:x}", hasher.finalize()))
}

pub(super) fn absent(id: &str, name: &str) -> Error {
    Error::not_found(id, format!("no such path, and the hub has no {name} for it"))
}

fn failed(id: &str, what: &str, cause: impl Display) -> Error {
    Error::not_found(id, format!("no such path, and downloading {what} failed: {cause}"))
}
