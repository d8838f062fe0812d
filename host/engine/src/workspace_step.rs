//! The workspace's part in one step of one sequence.

use std::sync::Arc;

use ws_core::{Entries, WorkspaceInput};

use crate::ControlHandle;
use crate::cache::KvCache;
use crate::sequence_kv::SequenceKv;
use crate::virtual_kv::Insertion;

/// An owned [`WorkspaceInput`].
pub(crate) struct WorkspaceStep {
    slots: Arc<[f32]>,
    offers: Vec<f32>,
    entries: Option<Entries>,
    kv_strength: Vec<f32>,
    delta_strength: Vec<f32>,
}

/// There was no page for what the step needs.
pub(crate) struct OutOfPages;

/// Whether an adapter may write to this sequence.
pub(crate) fn uses_adapter(control: &ControlHandle) -> bool {
    let hooks = control.hooks();
    (hooks.kv_append || hooks.residual_delta)
        && control.workspace().is_some_and(|workspace| workspace.adapter.is_some())
}

impl WorkspaceStep {
    /// Plans the pass of the token at `cache_index`; none if the workspace has no part in it.
    pub fn plan(
        control: &ControlHandle,
        kv: &mut SequenceKv,
        cache: &mut KvCache,
        (step, cache_index): (u32, usize),
        steered: bool,
    ) -> Result<Option<Self>, OutOfPages> {
        let (hooks, adapted) = (control.hooks(), uses_adapter(control));
        let state = control.state();
        let workspace = &state.workspace;
        // Only the workspace's output shows whether a direction was clipped.
        let Some(weights) = control.workspace().filter(|_| hooks.probes || adapted || steered)
        else {
            return Ok(None);
        };
        let ttl_steps = state.chain.ttl_steps().unwrap_or(hooks.ttl_steps);
        let scaled = |on: bool, strength: f32| match adapted && on && strength > 0.0 {
            true => {
                (0..weights.layers.len()).map(|hook| state.chain.gain(hook) * strength).collect()
            }
            false => Vec::new(),
        };
        let kv_strength = scaled(hooks.kv_append && ttl_steps > 0, workspace.carried.strength.kv);
        let delta_strength = scaled(hooks.residual_delta, workspace.carried.strength.residual);
        let count = if kv_strength.is_empty() { 0 } else { kv.virtual_kv.room_for_entries(step) };
        let insertion = Insertion { step, ttl_steps, anchor: cache_index };
        let entries = (count > 0)
            .then(|| kv.virtual_kv.add_entries(cache, count, insertion).ok_or(OutOfPages))
            .transpose()?;
        if entries.is_some() || !delta_strength.is_empty() {
            kv.mark_uncacheable(cache_index);
        }
        let (slots, offers) = (workspace.carried.slots.clone(), workspace.carried.offers.clone());
        Ok(Some(Self { slots, offers, entries, kv_strength, delta_strength }))
    }

    pub fn input(&self) -> WorkspaceInput<'_> {
        WorkspaceInput {
            slots: &self.slots,
            offers: &self.offers,
            entries: self.entries,
            kv_strength: &self.kv_strength,
            delta_strength: &self.delta_strength,
        }
    }
}
