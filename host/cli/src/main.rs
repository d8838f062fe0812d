//! `ws-host`: an OpenAI-compatible LLM server steered by WebAssembly guests.

mod cli;
mod completions;
mod guest;
mod memory;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use ws_runtime::config::LogFormat;
use ws_runtime::logging;
use ws_server::{schema_trial, serve};

use crate::cli::{Cli, Command};

/// Makes a write past `RLIMIT_FSIZE` return an error instead of killing the process.
fn ignore_sigxfsz() {
    // SAFETY: no handler is installed, and no other thread has started.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}

/// Lets `ws-host guest list | head` end quietly. It is only for commands that use no sockets.
fn restore_sigpipe() {
    // SAFETY: no handler is installed, and no other thread has started.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
}

fn main() -> ExitCode {
    ignore_sigxfsz();
    let command = Cli::parse().command;
    // `serve` takes the log's format from its settings.
    if !matches!(command, Command::Serve(_)) {
        logging::start(LogFormat::Text);
    }
    if matches!(command, Command::Guest(_)) {
        restore_sigpipe();
    }
    let outcome = match command {
        Command::Serve(args) => serve::run(args),
        Command::Bench(args) => ws_lab::bench::run(args),
        Command::Selftest(args) => ws_lab::selftest::run(args),
        Command::Guest(args) => guest::run(args),
        Command::Memory(args) => memory::run(args),
        Command::Eval(args) => ws_lab::eval::run(args),
        Command::FluencyGuard(args) => ws_lab::fluency_guard::run(args),
        Command::Calibrate(args) => ws_lab::calibrate::run(args),
        Command::Train(args) => ws_lab::train::run(args),
        Command::Direction(args) => ws_lab::direction::run(args),
        Command::Activations(args) => ws_lab::activations::run(args),
        Command::Student(args) => ws_lab::student::run(args),
        Command::Completions(args) => completions::run(args, Cli::command()),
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
