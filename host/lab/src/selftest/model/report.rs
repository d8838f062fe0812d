//! The report, printed line by line, with nothing in it that its owner would not publish.

use std::path::Path;

use anyhow::Result;
use ws_engine::Error;

/// How a check that did not fail ended. A failure is an error.
pub enum Verdict {
    Passed(String),
    /// No fault of the host's showed, but the model or the settings left the check unfinished.
    Unsure(String),
}

#[derive(Default)]
pub struct Report {
    passed: usize,
    unsure: usize,
    failed: usize,
}

impl Report {
    pub fn fact(&self, name: &str, value: &str) {
        println!("{name:<7} {}", public(value, std::env::home_dir().as_deref()));
    }

    pub fn check(&mut self, name: &str, result: Result<Verdict>) {
        let (count, word, detail) = match result {
            Ok(Verdict::Passed(detail)) => (&mut self.passed, "ok", detail),
            Ok(Verdict::Unsure(detail)) => (&mut self.unsure, "unsure", detail),
            Err(error)
                if matches!(error.downcast_ref::<Error>(), Some(Error::ContextLength { .. })) =>
            {
                (&mut self.unsure, "unsure", error.to_string())
            }
            Err(error) => (&mut self.failed, "FAILED", format!("{error:#}")),
        };
        *count += 1;
        self.fact(word, &format!("{name:<10} {detail}"));
    }

    /// Prints the totals, and returns the number of failures.
    pub fn finish(self) -> usize {
        let Self { passed, unsure, failed } = self;
        println!("selftest: {passed} passed, {unsure} unsure, {failed} failed");
        failed
    }
}

/// The start of a model's text, in quotes.
pub fn quoted(text: &str) -> String {
    format!("{:?}", ws_memory::text::head(text.trim(), 80))
}

/// One line, with `~` for the home folder.
fn public(text: &str, home: Option<&Path>) -> String {
    let line = text.replace(char::is_control, " ");
    match home.and_then(Path::to_str).map(|home| home.trim_end_matches('/')) {
        Some(home) if !home.is_empty() => line.replace(home, "~"),
        _ => line,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_hides_the_home_folder_unless_that_is_the_root() {
        let text = "cannot read\n/home/ann/model";
        assert_eq!(public(text, Some(Path::new("/home/ann/"))), "cannot read ~/model");
        assert_eq!(public(text, Some(Path::new("/"))), "cannot read /home/ann/model");
    }
}
