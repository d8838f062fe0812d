//! Settings from the environment variables that Hugging Face's own tools use.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use ws_core::files::path_variable;
use ws_core::{Error, Result};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT_SECONDS: u32 = 60;

/// Where the hub and its cache are. It holds a secret, so it is not `Debug`.
pub(super) struct Settings {
    pub cache: PathBuf,
    /// Without a final slash.
    pub endpoint: String,
    pub token: Option<String>,
    pub offline: bool,
    /// The read timeout.
    pub timeout: Duration,
    /// The wait before the first retry.
    pub backoff: Duration,
    /// The proxy for `http:` addresses.
    pub http_proxy: Option<String>,
    /// The proxy for `https:` addresses.
    pub https_proxy: Option<String>,
    /// The hosts that `HTTPS_PROXY` and its like do not apply to, separated by commas.
    pub no_proxy: String,
}

impl Settings {
    /// `id` appears only in the error message.
    pub fn from_env(id: &str) -> Result<Self> {
        let user_cache =
            path_variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = path_variable("HF_HOME").or_else(|| Some(user_cache?.join("huggingface")));
        let in_home = |name: &str| home.as_ref().map(|home| home.join(name));
        let cache = path_variable("HF_HUB_CACHE").or_else(|| in_home("hub")).ok_or_else(|| {
            Error::not_found(id, "there is no home folder for the hub's cache; set HF_HOME")
        })?;
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.to_owned());
        let token_path = path_variable("HF_TOKEN_PATH").or_else(|| in_home("token"));
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(token_path?).ok());
        let offline = variable("HF_HUB_OFFLINE").is_some_and(|value| {
            matches!(value.to_ascii_lowercase().as_str(), "1" | "true" | "yes" | "on")
        });
        let seconds =
            variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|value| value.parse::<u32>().ok());
        let seconds = seconds.filter(|&seconds| seconds > 0).unwrap_or(DEFAULT_TIMEOUT_SECONDS);
        Ok(Self {
            cache,
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline,
            timeout: Duration::from_secs(u64::from(seconds)),
            backoff: Duration::from_secs(1),
            http_proxy: in_either_case("http_proxy").or_else(|| in_either_case("all_proxy")),
            https_proxy: in_either_case("https_proxy").or_else(|| in_either_case("all_proxy")),
            no_proxy: in_either_case("no_proxy").unwrap_or_default(),
        })
    }

    /// The proxy through which an address is reached, if any.
    pub fn proxy(&self, scheme: &str, host: &str, port: Option<u16>) -> Option<&str> {
        let proxy = if scheme == "https" { &self.https_proxy } else { &self.http_proxy };
        proxy.as_deref().filter(|_| !self.skips_proxy(host, port))
    }

    /// Whether `no_proxy` has `*`, the host, or a domain above it, with this port or with none.
    pub fn skips_proxy(&self, host: &str, port: Option<u16>) -> bool {
        let with_port = format!(".{host}:{}", port.unwrap_or_default());
        let bare = format!(".{}", host.trim_matches(['[', ']']));
        self.no_proxy.split(',').map(str::trim).any(|entry| {
            let suffix = format!(".{}", entry.trim_start_matches(['*', '.'])).to_ascii_lowercase();
            entry == "*"
                || (suffix != "." && (bare.ends_with(&suffix) || with_port.ends_with(&suffix)))
        })
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn in_either_case(name: &str) -> Option<String> {
    variable(name).or_else(|| variable(&name.to_ascii_uppercase()))
}
