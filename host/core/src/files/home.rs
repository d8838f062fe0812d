//! `~` in paths that no shell has expanded, such as those of a unit file or a `.env` file.

use std::env;
use std::path::{Path, PathBuf};

/// Replaces a leading `~` with the home folder.
pub fn expand_home(path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.to_owned(),
    }
}

/// The path in an environment variable; none if that is unset or empty.
pub fn path_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(|value| expand_home(value.as_ref()))
}
