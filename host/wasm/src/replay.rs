//! Runs a guest against a recording, up to the first decision that differs.

use std::fmt;
use std::sync::{Arc, Mutex};

use serde::Serialize;

use crate::call::{Export, Outcome, brief};
use crate::instance::Instance;
use crate::player::{Player, Stop};
use crate::program::Program;
use crate::recording::check_version;
use crate::registry::lock;
use crate::{Error, Guest, Limits, Recording};

/// What a replay found. Its `Display` is a report for a person.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Replay {
    /// Calls to the guest that went as recorded.
    pub matched: usize,
    /// Whether the guest's file is the one that was recorded.
    pub same_code: bool,
    /// Whether the recording stops short of the run's end.
    pub truncated: bool,
    /// How the replay ended.
    pub verdict: Verdict,
}

/// How a replay ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    /// Every decision was the recorded one.
    Same,
    /// One was not. What the model would have done next is unknown.
    Differs(Difference),
    /// The guest asked for something that the recording does not hold.
    Unanswered {
        /// Where.
        place: Place,
        /// The import and its arguments.
        call: String,
    },
}

/// The first decision that was not the recorded one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Difference {
    /// Where.
    pub place: Place,
    /// What the recorded guest did.
    pub recorded: String,
    /// What this one did.
    pub found: String,
}

/// A call to the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Place {
    /// The export's name.
    pub export: &'static str,
    /// The tick's step, for an export that takes one.
    pub step: Option<u32>,
}

/// Runs the guest in `bytes` against a recording, with no model and no assets. It blocks.
pub fn replay(recording: &Recording, bytes: &[u8], limits: Limits) -> Result<Replay, Error> {
    run(recording, &Program::load(&recording.guest, bytes, limits)?, limits)
}

impl Guest {
    /// Like [`replay`], for a guest from a registry.
    pub fn replay(&self, recording: &Recording) -> Result<Replay, Error> {
        run(recording, &self.program, self.limits)
    }
}

fn run(recording: &Recording, program: &Program, limits: Limits) -> Result<Replay, Error> {
    check_version(Some(recording.version.into()))?;
    let (expected, found) = (recording.kind, program.kind);
    if expected != found {
        return Err(Error::Invalid(format!("expected a {expected}, as recorded, found a {found}")));
    }
    if recording.calls.is_empty() {
        let cause = "the recording holds no call; raise guests.limits.recording_mib";
        return Err(Error::Invalid(cause.into()));
    }
    let name = recording.guest.as_str().into();
    let mut instance = Instance::new(name, program.linked()?, limits, recording.facts.clone())?;
    let player = Arc::new(Mutex::new(Player::new(recording)));
    instance.connect(Box::new(player.clone()), None);

    let (mut matched, mut verdict) = (0, Verdict::Same);
    for entry in &recording.calls {
        lock(&player).begin(entry);
        let outcome = instance.invoke(&entry.export);
        let stop = lock(&player).end();
        verdict = judge(&entry.export, &entry.outcome, &outcome, stop);
        if verdict != Verdict::Same {
            break;
        }
        matched += 1;
    }
    let same_code = program.sha256 == recording.sha256;
    Ok(Replay { matched, same_code, truncated: recording.truncated, verdict })
}

fn judge(export: &Export, recorded: &Outcome, found: &Outcome, stop: Option<Stop>) -> Verdict {
    let place = Place { export: export.name(), step: export.tick().map(|tick| tick.step) };
    let (recorded, found) = match stop {
        Some(Stop::Unanswered(call)) => return Verdict::Unanswered { place, call: brief(&call) },
        Some(Stop::Missing(call)) => (brief(&call), found.to_string()),
        Some(Stop::Extra(call)) => (recorded.to_string(), brief(&call)),
        Some(Stop::Changed(recorded, found)) => (brief(&recorded), brief(&found)),
        None if recorded.agrees_with(found) => return Verdict::Same,
        None => (recorded.to_string(), found.to_string()),
    };
    Verdict::Differs(Difference { place, recorded, found })
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.step {
            Some(step) => write!(formatter, "step {step}"),
            None => write!(formatter, "`{}`", self.export),
        }
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { place, recorded, found } = self;
        write!(formatter, "differs at {place}\n  recorded: {recorded}\n  found:    {found}")
    }
}

impl fmt::Display for Replay {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.verdict {
            Verdict::Same => {
                let note = if self.truncated { ", where the recording was cut short" } else { "" };
                write!(formatter, "no difference in {} calls{note}", self.matched)
            }
            Verdict::Differs(difference) => write!(formatter, "{difference}"),
            Verdict::Unanswered { place, call } => {
                write!(formatter, "stopped at {place}: the recording cannot answer {call}")
            }
        }
    }
}
