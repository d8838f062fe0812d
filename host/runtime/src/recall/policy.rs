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

/// Wraps a policy, and gives no weight to episodes that are already in the model's context.
pub struct SkipKnown<'a> {
    pub policy: &'a mut dyn Policy,
    pub is_known: &'a dyn Fn(&Episode) -> bool,
}

impl Policy for SkipKnown<'_> {
    fn admit(&mut self, proposed: &Episode, nearest: &[Hit]) -> Result<Option<Admission>, String> {
        self.policy.admit(proposed, nearest)
    }

    fn weigh(&mut self, cue: &str, found: &Hit) -> Result<f32, String> {
        if (self.is_known)(&found.episode) { Ok(0.0) } else { self.policy.weigh(cue, found) }
    }

    fn worth(&mut self, stored: &Episode) -> Result<f32, String> {
        self.policy.worth(stored)
    }
}

/// Finds an episode's neighbours, by similarity alone, without asking a guest.
pub struct BySimilarity;

impl Policy for BySimilarity {
    fn admit(&mut self, _: &Episode, _: &[Hit]) -> Result<Option<Admission>, String> {
        Ok(Some(Admission::default()))
    }

    fn weigh(&mut self, _: &str, found: &Hit) -> Result<f32, String> {
        Ok(found.similarity.max(0.0))
    }

    fn worth(&mut self, stored: &Episode) -> Result<f32, String> {
        Ok(stored.importance)
    }
}

fn guest_episode(episode: &Episode) -> ws_wasm::Episode {
    ws_wasm::Episode {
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
        overlap: hit.overlap,
    }
}
