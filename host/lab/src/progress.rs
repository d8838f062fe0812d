//! Progress bars, which clear themselves when they are dropped.

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A bar with one of indicatif's templates.
pub fn bar(template: &str, len: usize) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template(template)?;
    Ok(ProgressBar::new(len as u64).with_style(style).with_finish(ProgressFinish::AndClear))
}

/// A bar for an evaluation's items. If stderr is not a terminal, the label is printed instead.
pub fn items(label: &str, len: usize) -> Result<ProgressBar> {
    let bar = bar("{msg} {wide_bar} {pos}/{len}, {eta} left", len)?.with_message(label.to_owned());
    if bar.is_hidden() {
        eprintln!("{label}");
    }
    Ok(bar)
}

/// A bar for training steps, whose message can show the losses.
pub fn steps(label: &str, len: usize) -> Result<ProgressBar> {
    Ok(bar("{prefix} {wide_bar} {pos}/{len}, {eta} left {msg}", len)?.with_prefix(label.to_owned()))
}
