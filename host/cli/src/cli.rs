//! The command line.

use clap::{Parser, Subcommand};
use ws_server::{schema_trial, serve};

use crate::{completions, guest, memory};

const EXAMPLES: &str = "\
Examples:
  ws-host serve                                Serve SmolLM2-360M on port 8000
  ws-host serve --model model.gguf             Serve a local file
  ws-host guest new my-guest                   Start writing a controller
  ws-host bench --depth 512,2048 --batch 1,32  Time the engine on this machine";

/// An OpenAI-compatible LLM server steered by WebAssembly guests
#[derive(Parser)]
#[command(name = "ws-host", version, after_help = EXAMPLES)]
pub struct Cli {
    /// The job to do.
    #[command(subcommand)]
    pub command: Command,
}

/// What `ws-host` can do.
#[derive(Subcommand)]
#[allow(clippy::large_enum_variant, reason = "a process makes one")]
pub enum Command {
    /// Serve a model over the OpenAI API
    #[command(after_help = serve::EXAMPLES)]
    Serve(serve::Args),
    /// Time the engine's prefill and decoding
    Bench(ws_lab::bench::Args),
    /// Check this machine's device against the CPU reference, on generated weights or on yours
    Selftest(ws_lab::selftest::Args),
    /// Write, build, check and replay guests
    Guest(guest::Args),
    /// List, export, import, move and forget what is remembered
    Memory(memory::Args),
    /// Measure what recall gains on long tool-using tasks
    Eval(ws_lab::eval::Args),
    /// Check that the workspace costs no fluency against the plain model
    FluencyGuard(ws_lab::fluency_guard::Args),
    /// Pick the layers that recall needs on a model
    Calibrate(ws_lab::calibrate::Args),
    /// Train an adapter on conversations, with the model frozen
    Train(ws_lab::train::Args),
    /// Fit a steering direction or a linear probe to contrasting prompts
    #[command(after_help = ws_lab::direction::EXAMPLES)]
    Direction(ws_lab::direction::Args),
    /// Write a dataset's activations to safetensors shards
    #[command(after_help = ws_lab::activations::EXAMPLES)]
    Activations(ws_lab::activations::Args),
    /// Make and distil a hybrid student, whose cache does not grow with the context
    Student(ws_lab::student::Args),
    /// Print a shell's completion script
    #[command(after_help = completions::EXAMPLES)]
    Completions(completions::Args),
    /// Compile schemas from stdin under limits, as a server does before it compiles them itself
    #[command(name = schema_trial::COMMAND, hide = true)]
    SchemaTrial,
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn no_two_flags_of_a_command_clash() {
        Cli::command().debug_assert();
    }
}
