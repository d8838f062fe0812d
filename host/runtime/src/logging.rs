//! The log, on stderr.

use std::io::{IsTerminal, stderr};

use tracing_subscriber::EnvFilter;

use crate::config::LogFormat;

/// Starts the log, once. `WS_HOST_LOG` filters it, as in `warn` or `info,ws_wasm=debug`.
pub fn start(format: LogFormat) {
    let filter = EnvFilter::try_from_env("WS_HOST_LOG").unwrap_or_else(|_| EnvFilter::new("info"));
    let log = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(stderr)
        // Reporting that stderr is closed would itself write to stderr, and panic.
        .log_internal_errors(false);
    match format {
        LogFormat::Json => log.json().flatten_event(true).with_span_list(false).init(),
        LogFormat::Text => log.with_ansi(stderr().is_terminal()).with_target(false).init(),
    }
}

/// A server's format when none is configured.
pub fn server_format() -> LogFormat {
    if stderr().is_terminal() { LogFormat::Text } else { LogFormat::Json }
}
