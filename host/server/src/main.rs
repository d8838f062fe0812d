//! `ws-host`: an OpenAI-compatible LLM server steered by WebAssembly guests.

mod api;
mod cli;
mod commands;
mod config;
mod evaluation;
mod logging;
mod recall;
mod runtime;
mod schema_trial;
mod state;

use std::process::ExitCode;

use clap::Parser;

use crate::cli::{Cli, Command};
use crate::config::LogFormat;

/// Makes a write past `RLIMIT_FSIZE` fail as one to a full disk does, instead of ending the process.
fn survive_file_size_limits() {
    #[cfg(unix)]
    // SAFETY: no handler is installed, and no other thread has started.
    unsafe {
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
    }
}

/// Lets `ws-host guest list | head` end quietly. It is only for commands that use no sockets.
fn stop_at_a_closed_pipe() {
    // SAFETY: no handler is installed, and no other thread has started.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
}

fn main() -> ExitCode {
    survive_file_size_limits();
    let command = Cli::parse().command;
    // `serve` takes the log's format from its settings.
    if !matches!(command, Command::Serve(_)) {
        logging::start(LogFormat::Text);
    }
    if matches!(command, Command::Guest(_)) {
        stop_at_a_closed_pipe();
    }
    let outcome = match command {
        Command::Serve(args) => commands::serve::run(args),
        Command::Bench(args) => commands::bench::run(args),
        Command::Selftest(args) => commands::selftest::run(args),
        Command::Guest(args) => commands::guest::run(args),
        Command::Memory(args) => commands::memory::run(args),
        Command::Eval(args) => commands::eval::run(args),
        Command::FluencyGuard(args) => commands::fluency_guard::run(args),
        Command::Calibrate(args) => commands::calibrate::run(args),
        Command::Train(args) => commands::train::run(args),
        Command::Direction(args) => commands::direction::run(args),
        Command::Student(args) => commands::student::run(args),
        Command::Completions(args) => commands::completions::run(args),
        Command::SchemaTrial => schema_trial::run(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
