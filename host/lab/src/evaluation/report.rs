//! A command's output files: `NAME.json`, `NAME.md` and that page's plots.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;

use super::plan::Seed;
use super::plot::Plot;
use super::statistics::Estimate;

/// The model, device and seed of a run. Every JSON report begins with them.
#[derive(Clone, Debug, Serialize)]
pub struct RunInfo {
    pub model: String,
    pub quant_kind: String,
    pub device: String,
    pub adapter: Option<PathBuf>,
    pub hooked_layers: Vec<usize>,
    pub recall_layers: Vec<usize>,
    #[serde(flatten)]
    pub seed: Seed,
}

/// A Markdown page, and the results that it shows.
pub struct Report {
    name: &'static str,
    json: String,
    /// Paragraphs, headings, tables and links to plots.
    blocks: Vec<String>,
    /// Each plot with its file name.
    plots: Vec<(String, Plot)>,
}

#[derive(Serialize)]
struct Versioned<'a, T> {
    version: u32,
    #[serde(flatten)]
    run_info: &'a RunInfo,
    #[serde(flatten)]
    results: &'a T,
}

impl Report {
    /// Starts a page with its title and `run_info`. `name` is the command's name.
    pub fn new(name: &'static str, run_info: &RunInfo, results: &impl Serialize) -> Result<Self> {
        let json = serde_json::to_string_pretty(&Versioned { version: 1, run_info, results })?;
        let RunInfo { model, quant_kind, device, .. } = run_info;
        let adapter = run_info.adapter.as_ref().and_then(|path| path.file_name());
        let adapter = adapter
            .map_or_else(|| "no adapter".to_owned(), |file| format!("adapter {}", file.display()));
        let items = if run_info.seed.tuning { "tuning" } else { "held-out" };
        let blocks = vec![
            format!("# ws-host {name}"),
            format!(
                "{model} ({quant_kind}) on {device}, {adapter}; {items} items of seed {}. \
                 Ranges are 95% intervals.",
                run_info.seed.seed
            ),
        ];
        Ok(Self { name, json, blocks, plots: Vec::new() })
    }

    /// Adds a paragraph or a heading.
    pub fn text(&mut self, text: impl Into<String>) {
        self.blocks.push(text.into());
    }

    /// Adds a table, padded so that it also reads well in a terminal.
    pub fn table<const N: usize>(
        &mut self,
        head: [&str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) {
        let mut rows: Vec<_> = std::iter::once(head.map(String::from)).chain(rows).collect();
        let widths: [usize; N] = std::array::from_fn(|column| {
            rows.iter().map(|row| row[column].chars().count()).fold(3, usize::max)
        });
        rows.insert(1, widths.map(|width| "-".repeat(width)));
        let line = |row: &[String; N]| {
            let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}"));
            format!("| {} |", cells.collect::<Vec<_>>().join(" | "))
        };
        self.blocks.push(rows.iter().map(line).collect::<Vec<_>>().join("\n"));
    }

    /// Adds a plot, which is written to `NAME-PART.svg`.
    pub fn plot(&mut self, part: &str, plot: Plot) {
        let file = format!("{}-{part}.svg", self.name);
        self.blocks.push(format!("![{}]({file})", plot.title));
        self.plots.push((file, plot));
    }

    /// Prints the page, and writes all of the files to a folder that exists.
    pub fn publish(&self, folder: &Path) -> Result<()> {
        let shown = self.blocks.iter().filter(|block| !block.starts_with("!["));
        println!("{}", shown.map(String::as_str).collect::<Vec<_>>().join("\n\n"));
        let write = |file: &str, text: &str| {
            let path = folder.join(file);
            std::fs::write(&path, format!("{}\n", text.trim_end()))
                .with_context(|| format!("cannot write {}", path.display()))
        };
        let name = self.name;
        write(&format!("{name}.json"), &self.json)?;
        write(&format!("{name}.md"), &self.blocks.join("\n\n"))?;
        for (file, plot) in &self.plots {
            write(file, &plot.svg()?)?;
        }
        eprintln!("wrote {name}.json, {name}.md and its plots to {}", folder.display());
        Ok(())
    }
}

/// A table's cell for a difference, which is empty if there is none.
pub fn signed(difference: Option<Estimate>) -> String {
    difference.map_or_else(String::new, |difference| format!("{difference:+}"))
}
