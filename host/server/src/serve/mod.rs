//! `ws-host serve`: listens at once, loads the model behind that, and drains on a signal.

mod connections;
mod keys;
mod reload;

use std::io::Write;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::oneshot;
use ws_core::BackendError;
use ws_runtime::config::{Config, Override, Source};
use ws_runtime::{ModelArgs, load, logging};
use ws_wasm::Registry;

use self::connections::Connections;
use self::keys::KeyGuard;
use crate::api;
use crate::state::{AppState, ModelState};

/// Shown under `--help`.
pub const EXAMPLES: &str = "\
Environment:
  WS_HOST_API_KEY    A key that clients may use, beside those in server.api_keys
  WS_HOST_ADMIN_KEY  The key that may change guests, and record them
  WS_HOST_LOG        The log's filter [default: info]

Examples:
  ws-host serve --model HuggingFaceTB/SmolLM2-135M-Instruct --guests ./guests
  ws-host serve --config configs/gpt-oss-20b.yaml --device cuda:1
  ws-host serve --host 0.0.0.0 --set server.max_concurrency=128";

/// The flags of `serve`.
#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on [default: 127.0.0.1]
    #[arg(long)]
    host: Option<String>,
    /// The port; 0 takes any free one [default: 8000]
    #[arg(long)]
    port: Option<u16>,
    #[command(flatten)]
    model: ModelArgs,
}

/// Serves until SIGTERM or SIGINT, or until the model fails to load.
pub fn run(args: Args) -> Result<()> {
    let mut source = args.model.source()?;
    source.overrides.extend(args.host.map(|host| Override::new("server.host", host)));
    source.overrides.extend(args.port.map(|port| Override::new("server.port", port)));
    let config = source.load()?;
    logging::start(config.server.log_format.unwrap_or_else(logging::server_format));
    // A chat template may recurse as deeply as a body nests.
    let executor = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .thread_stack_size(8 << 20)
        .build()
        .context("cannot start the server's threads")?;
    let outcome = executor.block_on(serve(source, config));
    // Work that outlived the drain must not hold up the exit.
    executor.shutdown_background();
    outcome
}

async fn serve(source: Source, mut config: Config) -> Result<()> {
    let (host, port) = (config.server.host.as_str(), config.server.port);
    let mut listener = TcpListener::bind((host, port))
        .await
        .with_context(|| format!("cannot listen on {host}, port {port}"))?;
    let address = listener.local_addr()?;
    let mut stop = StopSignals::listen()?;
    let mut hangup = signal(SignalKind::hangup())?;
    announce(&format!("listening on http://{address}"));

    let loopback = address.ip().to_canonical().is_loopback();
    let mut keys = KeyGuard::new(loopback);
    keys.secure(&mut config)?;
    let folder = config.guests.folder();
    tracing::info!(%address, guests = %folder.display(), "starting");
    let guests = Registry::open(folder, config.guests.limits);
    let state = Arc::new(AppState::new(config, guests, loopback));
    state.check_default_guests()?;
    tokio::task::block_in_place(|| {
        state.memories.migrate_to_tenants(&state.config().server.api_keys)
    });
    let watcher = reload::watch(source, keys, state.clone())?;
    let mut loader = std::pin::pin!(load(&state));
    let mut loading = true;

    let connections = Connections::new(api::router(state.clone()));
    loop {
        tokio::select! {
            // axum's `accept` waits out errors, such as too many open files.
            (stream, _) = axum::serve::Listener::accept(&mut listener) => {
                connections.serve(stream, &state.config().server);
            }
            outcome = &mut loader, if loading => {
                loading = false;
                state.finish_loading(outcome?);
            }
            _ = hangup.recv() => {
                tracing::info!("SIGHUP: reloading the config and the guests");
                watcher.force_reload();
            }
            () = stop.next() => break,
        }
    }

    state.start_draining();
    drop(listener);
    let timeout = state.config().server.drain_timeout;
    tracing::info!(timeout_s = timeout.as_secs_f64(), "draining; a second signal stops at once");
    tokio::select! {
        () = connections.drain() => tracing::info!("drained"),
        () = tokio::time::sleep(timeout) => tracing::warn!("the drain timed out; dropping requests"),
        () = stop.next() => tracing::warn!("signalled again; dropping requests"),
    }
    Ok(())
}

/// Loads the model on a thread of its own. Only a full GPU is survived, so that it can be reported.
async fn load(state: &AppState) -> Result<ModelState> {
    let config = state.config();
    let (done, outcome) = oneshot::channel();
    std::thread::Builder::new().name("load".into()).stack_size(16 << 20).spawn(move || {
        // No one is waiting if the server has been stopped.
        let _ = done.send(load::load(&config));
    })?;
    match outcome.await.context("the thread that loads the model failed")? {
        Ok(runtime) => Ok(ModelState::Ready(Arc::new(runtime))),
        Err(error) => match error.downcast_ref::<BackendError>() {
            Some(full @ BackendError::OutOfMemory { .. }) => {
                tracing::error!("{full}");
                Ok(ModelState::OutOfMemory(full.to_string()))
            }
            _ => Err(error),
        },
    }
}

/// Prints a line for whoever started the server. A closed stdout does not stop it.
fn announce(line: &str) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

/// SIGTERM and SIGINT.
struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    fn listen() -> std::io::Result<Self> {
        let terminate = signal(SignalKind::terminate())?;
        Ok(Self { terminate, interrupt: signal(SignalKind::interrupt())? })
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}
