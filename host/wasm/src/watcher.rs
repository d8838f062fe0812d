//! Reloads the guests and the config on one thread, after their files stop changing.
//!
//! File events trigger a reload quickly. They miss folders that appear or are replaced, symlinks
//! whose targets lie elsewhere, and network file systems, so the files' stamps are also polled.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Weak};
use std::time::Duration;

use notify::{RecommendedWatcher, RecursiveMode, Watcher as _};

use crate::Registry;
use crate::files::{FileStamp, Listing, entries};

const POLL: Duration = Duration::from_millis(200);
/// How long the files must stay as they are before they are read.
const QUIET: Duration = Duration::from_millis(40);
/// Files that never stop changing are read after this many waits.
const MAX_WAITS: usize = 6;

/// A config file to watch.
pub struct ConfigWatch {
    /// The file.
    pub path: PathBuf,
    /// Runs on the watcher's thread when the file's content changes and on [`Watcher::force_reload`],
    /// before the guests folder is scanned. It may call [`Registry::reconfigure`].
    pub on_change: Box<dyn FnMut() + Send>,
}

/// Keeps a registry in step with its folder, until it is dropped.
pub struct Watcher {
    wake: SyncSender<()>,
    forced: Arc<AtomicBool>,
}

impl Watcher {
    /// Starts the thread.
    pub fn start(registry: Arc<Registry>, config: Option<ConfigWatch>) -> std::io::Result<Self> {
        // One pending wake-up stands for any number of events.
        let (wake, woken) = sync_channel(1);
        let forced = Arc::new(AtomicBool::new(false));
        let events = wake.clone();
        let notifier = notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
            // Scanning causes access events.
            if !event.is_ok_and(|event| event.kind.is_access()) {
                let _ = events.try_send(());
            }
        });
        let notifier = notifier
            .inspect_err(|error| tracing::warn!("no file events, so guests are polled: {error}"))
            .ok();
        let content = config.as_ref().and_then(|config| std::fs::read(&config.path).ok());
        let task = ReloadLoop { registry, config, content, notifier, watched: Vec::new() };
        let owner = Arc::downgrade(&forced);
        std::thread::Builder::new()
            .name("reload".into())
            .spawn(move || task.run(&woken, &owner))?;
        Ok(Self { wake, forced })
    }

    /// Reloads the config and the guests soon, changed or not. It does not block.
    pub fn force_reload(&self) {
        self.forced.store(true, Ordering::SeqCst);
        let _ = self.wake.try_send(());
    }
}

/// The state of every watched path at one moment.
#[derive(Default, PartialEq)]
struct Snapshot {
    /// The guests folder, the assets folders and the config file.
    roots: Vec<PathBuf>,
    stamps: Vec<(PathBuf, Option<FileStamp>)>,
}

struct ReloadLoop {
    registry: Arc<Registry>,
    config: Option<ConfigWatch>,
    /// The config file as it was when it was last reported.
    content: Option<Vec<u8>>,
    notifier: Option<RecommendedWatcher>,
    watched: Vec<PathBuf>,
}

impl ReloadLoop {
    fn run(mut self, woken: &Receiver<()>, owner: &Weak<AtomicBool>) {
        let mut applied = Snapshot::default();
        while let Some(forced) = owner.upgrade().map(|forced| forced.swap(false, Ordering::SeqCst))
        {
            let seen = self.snapshot();
            if forced || seen != applied {
                applied = self.settle(seen);
                self.watch(&applied.roots);
                self.reload_config(forced);
                self.registry.rescan();
            }
            let _ = woken.recv_timeout(POLL);
        }
    }

    fn snapshot(&self) -> Snapshot {
        let dir = self.registry.dir();
        let Listing { guests, assets } = Listing::of(&dir).unwrap_or_default();
        let mut files: Vec<_> = guests.into_values().collect();
        for folder in assets.values() {
            files.extend(entries(folder).unwrap_or_default().into_values());
        }
        let mut roots = vec![dir];
        roots.extend(assets.into_values());
        roots.extend(self.config.as_ref().map(|config| config.path.clone()));
        let paths = roots.iter().chain(&files);
        let stamps = paths.map(|path| (path.clone(), FileStamp::of(path).ok())).collect();
        Snapshot { roots, stamps }
    }

    fn settle(&self, mut seen: Snapshot) -> Snapshot {
        for _ in 0..MAX_WAITS {
            std::thread::sleep(QUIET);
            let earlier = std::mem::replace(&mut seen, self.snapshot());
            if earlier == seen {
                break;
            }
        }
        seen
    }

    /// Renews every watch, because a watch follows a file and not its name.
    fn watch(&mut self, roots: &[PathBuf]) {
        let Some(notifier) = &mut self.notifier else { return };
        for path in self.watched.drain(..) {
            let _ = notifier.unwatch(&path);
        }
        for path in roots {
            match notifier.watch(path, RecursiveMode::NonRecursive) {
                Ok(()) => self.watched.push(path.clone()),
                Err(error) => tracing::debug!("{} is polled: {error}", path.display()),
            }
        }
    }

    fn reload_config(&mut self, forced: bool) {
        let Some(config) = &mut self.config else { return };
        let content = std::fs::read(&config.path).ok();
        if forced || content != self.content {
            self.content = content;
            (config.on_change)();
        }
    }
}
