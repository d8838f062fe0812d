//! A memory-policy guest as the store's [`Policy`].

use std::sync::Arc;

use ws_memory::{Admission, Episode, Hit, Policy};
use ws_wasm::{Context, Guest, MemoryPolicy};

use super::Error;

/// A started guest.
pub struct GuestPolicy {
    name: String,
    guest: MemoryPolicy,
}

impl GuestPolicy {
    pub fn start(guest: &Guest, options: &str, context: Context) -> Result<Self, Error> {
        Ok(Self { name: guest.name().into(), guest: guest.start_memory_policy(context, options)? })
    }

    /// Names the guest in a failure that is its own.
    pub fn blame(&self, error: Error) -> Error {
        match error {
            Error::Store(ws_memory::Error::Policy(cause)) => {
                Error::Guest(ws_wasm::Error::Failed { name: self.name.clone(), cause })
            }
            other => other,
        }
    }
}

impl Policy for GuestPolicy {
    fn admit(&mut self, proposed: &Episode, nearest: &[Hit]) -> Result<Option<Admission>, String> {
        let cue = proposed.text();
        let nearest = nearest.iter().map(|hit| guest_hit(&cue, hit)).collect();
        let admission =
            self.guest.admit(guest_episode(proposed), nearest).map_err(|fault| fault.0)?;
        Ok(admission.map(|ws_wasm::Admission { importance, supersedes }| Admission {
            importance,
            supersedes,
        }))
    }

    fn weigh(&mut self, cue: &str, found: &Hit) -> Result<f32, String> {
        self.guest.weigh(guest_hit(cue, found)).map_err(|fault| fault.0)
    }

    fn worth(&mut self, stored: &Episode) -> Result<f32, String> {
        self.guest.worth(guest_episode(stored)).map_err(|fault| fault.0)
    }
}

fn guest_episode(episode: &Episode) -> ws_wasm::Episode {
    ws_wasm::Episode {
        role: episode.role.map(|role| role.name().into()),
        name: episode.name.clone(),
        time: episode.time,
        continues: episode.continues,
        goal: episode.goal.clone(),
        decision: episode.decision.clone(),
        outcome: episode.outcome.clone(),
        tags: episode.tags.clone(),
        age_seconds: episode.age_seconds(),
        recalls: episode.recalls,
        importance: episode.importance,
    }
}

fn guest_hit(cue: &str, hit: &Hit) -> ws_wasm::Hit {
    ws_wasm::Hit {
        episode: Arc::new(guest_episode(&hit.episode)),
        cue: cue.into(),
        similarity: hit.similarity,
        overlap: hit.signals.overlap,
        relevance: hit.signals.relevance,
    }
}
