//! The command line.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};

use crate::config::{Config, Override, Source};
use crate::{commands, schema_trial};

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
    #[command(after_help = commands::serve::EXAMPLES)]
    Serve(commands::serve::Args),
    /// Time the engine's prefill and decoding
    Bench(commands::bench::Args),
    /// Check this machine's device against the CPU reference
    Selftest(commands::selftest::Args),
    /// Write, build, check and replay guests
    Guest(commands::guest::Args),
    /// List, export, import, move and forget what is remembered
    Memory(commands::memory::Args),
    /// Measure what recall gains on long tool-using tasks
    Eval(commands::eval::Args),
    /// Check that the workspace costs no fluency against the plain model
    FluencyGuard(commands::fluency_guard::Args),
    /// Pick the layers that recall needs on a model
    Calibrate(commands::calibrate::Args),
    /// Train an adapter on conversations, with the model frozen
    Train(commands::train::Args),
    /// Fit a steering direction or a linear probe to contrasting prompts
    #[command(after_help = commands::direction::EXAMPLES)]
    Direction(commands::direction::Args),
    /// Make and distil a hybrid student, whose cache does not grow with the context
    Student(commands::student::Args),
    /// Print a shell's completion script
    #[command(after_help = commands::completions::EXAMPLES)]
    Completions(commands::completions::Args),
    /// Compile schemas from stdin under limits, as a server does before it compiles them itself
    #[command(name = schema_trial::COMMAND, hide = true)]
    SchemaTrial,
}

/// The flags that find the settings and the guests folder.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct ConfigArgs {
    /// A YAML or JSON file of settings
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The guests folder [default: guests, in the data folder]
    #[arg(long, value_name = "DIR")]
    pub guests: Option<PathBuf>,
    /// The data folder [default: ws-host, in the platform's data folder]
    #[arg(long, value_name = "DIR")]
    pub data: Option<PathBuf>,
    /// Override one setting, as in --set 'hooks.layers=[1, 5]'; may be repeated
    #[arg(long, value_name = "KEY=YAML")]
    pub set: Vec<Override>,
}

impl ConfigArgs {
    /// Where the settings come from: these flags and the environment.
    pub fn source(&self) -> Result<Source> {
        let mut overrides = self.set.clone();
        if let Some(guests) = &self.guests {
            let guests = guests.to_str().context("--guests: the path is not UTF-8")?;
            overrides.push(Override::new("guests.dir", guests));
        }
        let secret = |name: &str| std::env::var(name).ok().filter(|key| !key.is_empty());
        // Most likely a variable that a script failed to fill, and the server would then be open.
        ensure!(
            std::env::var_os("WS_HOST_API_KEY").is_none() || secret("WS_HOST_API_KEY").is_some(),
            "WS_HOST_API_KEY is set and holds no key; give it one, or unset it"
        );
        Ok(Source {
            file: self.config.clone(),
            overrides,
            data: self.data.clone(),
            api_key: secret("WS_HOST_API_KEY"),
            admin_key: secret("WS_HOST_ADMIN_KEY"),
        })
    }
}

/// The flags of every command that loads a model.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct ModelArgs {
    /// A GGUF file, a Hugging Face folder or a hub id [default: SmolLM2-360M-Instruct in Q8_0]
    #[arg(long)]
    pub model: Option<String>,
    /// auto, cpu, cuda or cuda:N [default: auto]
    #[arg(long)]
    pub device: Option<String>,
    #[command(flatten)]
    pub settings: ConfigArgs,
}

impl ModelArgs {
    /// Where the settings come from: these flags and the environment.
    pub fn source(&self) -> Result<Source> {
        let mut source = self.settings.source()?;
        for (key, flag) in [("model.source", &self.model), ("model.device", &self.device)] {
            source.overrides.extend(flag.as_deref().map(|value| Override::new(key, value)));
        }
        Ok(source)
    }

    /// Reads and checks the settings.
    pub fn config(&self) -> Result<Config> {
        self.source()?.load()
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn no_two_flags_of_a_command_clash() {
        Cli::command().debug_assert();
    }

    #[test]
    fn a_named_flag_wins_over_set() {
        let set = vec!["model.source=from-set".parse().unwrap()];
        let settings = ConfigArgs { set, ..ConfigArgs::default() };
        let args = ModelArgs { model: Some("from-flag".into()), device: None, settings };
        assert_eq!(args.config().unwrap().model.checkpoint(), ("from-flag", None));
    }
}
