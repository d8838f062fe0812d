//! The workspace's part in one step of one sequence.

use ws_core::{Entries, WorkspaceRow};

use crate::Turn;
use crate::cache::KvCache;
use crate::context::Context;
use crate::virtual_kv::Birth;

/// An owned [`WorkspaceRow`].
pub(crate) struct LatentStep {
    slots: Vec<f32>,
    offers: Vec<f32>,
    entries: Option<Entries>,
    kv_strength: Vec<f32>,
    delta_strength: Vec<f32>,
}

/// There was no page for what the step needs.
pub(crate) struct Starved;

/// Whether an adapter may write to this turn.
pub(crate) fn is_adapted(turn: &Turn) -> bool {
    let hooks = turn.hooks();
    (hooks.kv_append || hooks.residual_delta)
        && turn.workspace().is_some_and(|workspace| workspace.adapter.is_some())
}

impl LatentStep {
    /// Plans the pass of the context's newest token; none if the workspace has no part in it.
    pub fn plan(
        turn: &Turn,
        context: &mut Context,
        cache: &mut KvCache,
        step: u32,
    ) -> Result<Option<Self>, Starved> {
        let (hooks, adapted) = (turn.hooks(), is_adapted(turn));
        let state = turn.state();
        // Only the workspace's reading shows whether a direction was clipped.
        let (latent, steered) = (&state.latent, state.steering.iter().any(Option::is_some));
        if turn.workspace().is_none() || !(hooks.probes || adapted || steered) {
            return Ok(None);
        }
        let place = context.tokens.len() - 1;
        let scaled = |on: bool, strength: f32| match adapted && on && strength > 0.0 {
            true => latent.gains.iter().map(|gain| gain * strength).collect(),
            false => Vec::new(),
        };
        let kv_strength =
            scaled(hooks.kv_append && latent.ttl_steps > 0, latent.carried.strength.kv);
        let delta_strength = scaled(hooks.residual_delta, latent.carried.strength.residual);
        let count =
            if kv_strength.is_empty() { 0 } else { context.virtual_kv.room_for_entries(step) };
        let birth = Birth { step, ttl_steps: latent.ttl_steps, anchor: place };
        let entries = (count > 0)
            .then(|| context.virtual_kv.add_entries(cache, count, birth).ok_or(Starved))
            .transpose()?;
        if entries.is_some() || !delta_strength.is_empty() {
            context.touch(place);
        }
        let (slots, offers) = (latent.carried.slots.clone(), latent.carried.offers.clone());
        Ok(Some(Self { slots, offers, entries, kv_strength, delta_strength }))
    }

    pub fn row(&self) -> WorkspaceRow<'_> {
        WorkspaceRow {
            slots: &self.slots,
            offers: &self.offers,
            entries: self.entries,
            kv_strength: &self.kv_strength,
            delta_strength: &self.delta_strength,
        }
    }
}
