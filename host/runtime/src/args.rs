//! The flags that every command shares.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::config::{Config, Override, Source};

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
    /// The other settings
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
    use super::*;

    #[test]
    fn a_named_flag_wins_over_set() {
        let set = vec!["model.source=from-set".parse().unwrap()];
        let settings = ConfigArgs { set, ..ConfigArgs::default() };
        let args = ModelArgs { model: Some("from-flag".into()), device: None, settings };
        assert_eq!(args.config().unwrap().model.checkpoint(), ("from-flag", None));
    }
}
