//! Starts the PyTorch trainer on a job, and shows what it reports.

pub mod job;
pub mod package;

use std::io::{BufRead, BufReader, Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, thread};

use anyhow::{Context, Result, bail};
use indicatif::ProgressBar;
use serde::Deserialize;
use ws_train::Evaluation;

use crate::progress;

/// Finds the packages without importing them, which would take seconds.
const PROBE: &str = "import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, ['torch', 'transformers'])))";
const TORCHRUN: [&str; 4] =
    ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"];

/// A line of the trainer's output. [`Python::run`] deals with the first three itself.
#[derive(Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    Print {
        text: String,
    },
    Progress {
        label: String,
        done: u64,
        total: u64,
        message: String,
    },
    /// Why the job cannot go on.
    Error {
        text: String,
    },
    /// A distillation has read everything in the job's folder.
    Loaded,
    /// A distillation has written `report.json`.
    Reported,
    /// An adapter has been scored on the held-out texts.
    Evaluated {
        evaluation: Evaluation,
    },
}

/// An interpreter that has PyTorch and transformers.
pub struct Python(PathBuf);

impl Python {
    /// `WS_PYTHON`, or else the `python3` beside this binary, as in a wheel's environment, or else
    /// the one on the `PATH`.
    pub fn find() -> Result<Self> {
        let candidates: Vec<PathBuf> = match env::var_os("WS_PYTHON").filter(|own| !own.is_empty())
        {
            Some(named) => vec![named.into()],
            None => {
                let beside = env::current_exe().ok().map(|exe| exe.with_file_name("python3"));
                beside.into_iter().chain(["python3".into()]).collect()
            }
        };
        let mut lacking = None;
        for program in &candidates {
            match Command::new(program).args(["-c", PROBE]).output() {
                Ok(output) if output.status.success() => return Ok(Self(program.clone())),
                Ok(_) => lacking = lacking.or(Some(program)),
                Err(_) => {}
            }
        }
        let Some(program) = lacking.map(|program| program.display()) else {
            bail!(
                "training needs Python 3.11 or later, and {} cannot be run; install it and run \
                 `python3 -m pip install torch transformers`, or name another in WS_PYTHON",
                candidates[candidates.len() - 1].display()
            );
        };
        bail!(
            "training needs PyTorch and transformers; run `{program} -m pip install torch \
             transformers`, or name a Python that has them in WS_PYTHON"
        )
    }

    fn command(&self, kind: &str, job: &Path, processes: usize) -> Result<Command> {
        let mut paths = vec![package::cached()?];
        paths.extend(env::var_os("PYTHONPATH").iter().flat_map(env::split_paths));
        let mut command = Command::new(&self.0);
        // A safe path keeps files in the working folder from standing in for packages.
        command.env("PYTHONPATH", env::join_paths(paths)?).env("PYTHONSAFEPATH", "1");
        if processes > 1 {
            command.args(TORCHRUN).arg(format!("--nproc-per-node={processes}"));
            // torchrun would give each process one thread.
            if env::var_os("OMP_NUM_THREADS").is_none() {
                let cores = thread::available_parallelism().map_or(1, usize::from);
                command.env("OMP_NUM_THREADS", (cores / processes).max(1).to_string());
            }
        }
        command.args(["-m", "ws_train", kind]).arg(job).arg("--exit-with-stdin");
        Ok(command)
    }

    /// Does a `distill` or an `adapter` job, under torchrun if there are several processes.
    /// `handle` may print.
    pub fn run(
        &self,
        kind: &str,
        job: &Path,
        processes: usize,
        mut handle: impl FnMut(Event) -> Result<()>,
    ) -> Result<()> {
        // torchrun follows even a plain refusal with a long traceback, so this is shown only after
        // a crash.
        let mut diagnostics = tempfile::tempfile().context("cannot make a temporary file")?;
        let mut command = self.command(kind, job, processes)?;
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(diagnostics.try_clone()?);
        let mut child =
            command.spawn().with_context(|| format!("cannot run {}", self.0.display()))?;
        // The trainer ends when this pipe closes, however this process ends.
        let lifeline = child.stdin.take();
        let output = child.stdout.take().context("the trainer has no output")?;
        let followed = follow(output, &mut handle);
        drop(lifeline);
        let status = child.wait()?;
        if let Some(refusal) = followed? {
            bail!("{refusal}");
        }
        if !status.success() {
            let mut text = Vec::new();
            diagnostics.rewind()?;
            diagnostics.read_to_end(&mut text)?;
            eprint!("{}", String::from_utf8_lossy(&text));
            bail!("the trainer ended with {status}");
        }
        Ok(())
    }
}

/// Reads the trainer's output to its end, and returns the first error that it reported.
fn follow(
    output: impl Read,
    handle: &mut impl FnMut(Event) -> Result<()>,
) -> Result<Option<String>> {
    let (mut bar, mut length, mut refusal) = (ProgressBar::hidden(), None, None);
    for line in BufReader::new(output).split(b'\n') {
        let line = line?;
        // A library may print lines of its own.
        let foreign = |_| Event::Print { text: String::from_utf8_lossy(&line).into_owned() };
        match serde_json::from_slice::<Event>(&line).unwrap_or_else(foreign) {
            Event::Print { text } => bar.suspend(|| println!("{text}")),
            Event::Error { text } => refusal = refusal.or(Some(text)),
            Event::Progress { label, done, total, message } => {
                if length.replace(total) != Some(total) {
                    bar = progress::steps(&label, total as usize)?.with_position(done);
                    bar.reset_eta();
                }
                bar.set_prefix(label);
                bar.set_message(message);
                bar.set_position(done);
            }
            event => bar.suspend(|| handle(event))?,
        }
    }
    Ok(refusal)
}
