//! Runs a guest against a recording, up to the first decision that differs.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use serde::Serialize;
use ws_core::lock;

use crate::call::{Export, Outcome, one_line};
use crate::instance::Instance;
use crate::player::{AssetOrigin, Mismatch, Player};
use crate::program::Program;
use crate::recording::check_version;
use crate::{Error, Recording, Registry};

/// What a replay found. Its `Display` is a report for a person.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Replay {
    /// Calls to the guest that went as recorded.
    pub matched: usize,
    /// Whether the guest's file is the one that was recorded.
    pub same_code: bool,
    /// The assets that the guest read, and where each came from.
    pub assets: BTreeMap<String, AssetOrigin>,
    /// Whether the recording stops short of the run's end.
    pub truncated: bool,
    /// How the replay ended.
    pub verdict: Verdict,
}

impl Replay {
    /// Whether the guest read the recorded assets, and made the recorded decisions.
    pub fn matches(&self) -> bool {
        self.verdict == Verdict::Same
            && !self.assets.values().any(|&origin| origin == AssetOrigin::Changed)
    }
}

/// How a replay ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    /// Every decision was the recorded one.
    Same,
    /// A decision differed. The replay stops there, because the model's next token is unknown.
    Differs(Difference),
    /// The guest asked for something that the recording does not hold.
    Unanswered {
        /// The call in which it happened.
        place: CallSite,
        /// The import and its arguments.
        call: String,
    },
}

/// The first decision that was not the recorded one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Difference {
    /// The call in which it happened.
    pub place: CallSite,
    /// What the recorded guest did.
    pub recorded: String,
    /// What this one did.
    pub found: String,
}

/// Identifies one call to the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct CallSite {
    /// The export's name.
    pub export: &'static str,
    /// The tick's step, for an export that takes one.
    pub step: Option<u32>,
}

impl Registry {
    /// Runs the installed guest, or `code` if given, against a recording, with no model. If the
    /// guest has an assets folder, its files replace the recorded assets. It blocks.
    pub fn replay(&self, recording: &Recording, code: Option<&[u8]>) -> Result<Replay, Error> {
        let (name, folder) = (&recording.guest, self.folder());
        if let Some(cause) = folder.assets_error(name) {
            return Err(Error::Invalid(format!("the assets of `{name}` did not load: {cause}")));
        }
        let program = match code {
            Some(bytes) => Arc::new(Program::load(name, bytes, folder.limits)?),
            None => self.get(recording.kind, name)?.program.clone(),
        };
        check_version(Some(recording.version.into()))?;
        let (expected, found) = (recording.kind, program.kind);
        if expected != found {
            return Err(Error::Invalid(format!(
                "expected a {expected}, as recorded, found a {found}"
            )));
        }
        if recording.calls.is_empty() {
            let cause = "the recording holds no call; raise guests.limits.recording_mib";
            return Err(Error::Invalid(cause.into()));
        }
        let mut instance = Instance::new(
            name.as_str().into(),
            program.linked()?,
            folder.limits,
            recording.facts.clone(),
        )?;
        let player = Arc::new(Mutex::new(Player::new(recording, folder.assets(name))));
        instance.connect(Box::new(player.clone()), None);

        let (mut matched, mut verdict) = (0, Verdict::Same);
        for entry in &recording.calls {
            lock(&player).begin(entry);
            let outcome = instance.invoke(&entry.export);
            let mismatch = lock(&player).end();
            verdict = compare(&entry.export, &entry.outcome, &outcome, mismatch);
            if verdict != Verdict::Same {
                break;
            }
            matched += 1;
        }
        let same_code = program.sha256 == recording.sha256;
        let assets = std::mem::take(&mut lock(&player).assets_read);
        Ok(Replay { matched, same_code, assets, truncated: recording.truncated, verdict })
    }
}

fn compare(
    export: &Export,
    recorded: &Outcome,
    found: &Outcome,
    mismatch: Option<Mismatch>,
) -> Verdict {
    let place = CallSite { export: export.name(), step: export.tick().map(|tick| tick.step) };
    let (recorded, found) = match mismatch {
        Some(Mismatch::Unanswered(call)) => {
            return Verdict::Unanswered { place, call: one_line(&call) };
        }
        Some(Mismatch::Missing(call)) => (one_line(&call), found.to_string()),
        Some(Mismatch::Extra(call)) => (recorded.to_string(), one_line(&call)),
        Some(Mismatch::Changed(recorded, found)) => (one_line(&recorded), one_line(&found)),
        None if recorded.agrees_with(found) => return Verdict::Same,
        None => (recorded.to_string(), found.to_string()),
    };
    Verdict::Differs(Difference { place, recorded, found })
}

impl fmt::Display for CallSite {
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
                let found = if self.matches() { "no difference" } else { "the same decisions" };
                write!(formatter, "{found} in {} calls{note}", self.matched)?;
            }
            Verdict::Differs(difference) => write!(formatter, "{difference}")?,
            Verdict::Unanswered { place, call } => {
                write!(formatter, "stopped at {place}: the recording cannot answer {call}")?;
            }
        }
        self.assets.iter().try_for_each(|(name, origin)| match origin {
            AssetOrigin::Installed => Ok(()),
            AssetOrigin::Changed => {
                write!(formatter, "\n  the asset {name:?} differs from the recorded one")
            }
            AssetOrigin::Recorded => write!(
                formatter,
                "\n  the asset {name:?} is not installed, so the recorded one was read"
            ),
        })
    }
}
