//! What a request asked for and did not wholly get, although it succeeded.

use std::collections::BTreeMap;

use serde::Serialize;

/// A limit that affected a request, as the client is told of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Warning {
    /// The name of the cause, for programs.
    pub code: &'static str,
    /// What happened, and which setting bounds it.
    pub message: String,
}

/// What one sequence has lost to the host's limits so far.
#[derive(Clone, Default)]
pub(crate) struct WarningState {
    /// Notes that did not fit in the trace.
    pub notes: usize,
    /// Tokens of broadcast or recalled text that the model never read.
    pub unread_tokens: usize,
    /// Whether text that the model had read was dropped before its lifetime was over.
    pub displaced_text: bool,
    /// For each hooked layer whose direction was clipped, the least share of it that was added.
    pub clipped: BTreeMap<usize, f32>,
    /// Steps in which the device clamped one of the sequence's values.
    pub clamped_steps: usize,
    /// Branches of its search that the host pruned for lack of pages.
    pub pruned_branches: usize,
    /// Whether the prompt is scored or read under steering that acts only on the reply.
    pub unsteered_prompt: bool,
}

impl WarningState {
    pub fn report(&self, max_write_ratio: f32) -> Vec<Warning> {
        let Self {
            notes,
            unread_tokens,
            displaced_text,
            clipped,
            clamped_steps,
            pruned_branches,
            unsteered_prompt,
        } = self;
        let mut warnings = Vec::new();
        let mut warn = |code, message: String| warnings.push(Warning { code, message });
        if *notes > 0 {
            let most = crate::trace::MAX_NOTE_BYTES >> 20;
            warn(
                "notes_dropped",
                format!("{notes} notes were left out of the trace, which holds {most} MiB of them"),
            );
        }
        let limits =
            "retention.virt_kv_max_tokens_per_layer, the context and the KV pool bound virtual KV";
        if *unread_tokens > 0 {
            warn(
                "text_dropped",
                format!(
                    "the model never read {unread_tokens} tokens of broadcast or recalled text; {limits}"
                ),
            );
        }
        if *displaced_text {
            warn(
                "text_displaced",
                format!("broadcast or recalled text was removed early to make room; {limits}"),
            );
        }
        for (layer, share) in clipped {
            warn(
                "direction_clipped",
                format!(
                    "the direction at layer {layer} was clipped to as little as {share:.3} of its length; \
                     hooks.max_write_ratio allows {max_write_ratio} of the residual's norm"
                ),
            );
        }
        if *clamped_steps > 0 {
            warn(
                "values_clamped",
                format!(
                    "activations passed F16's range in {clamped_steps} steps and were clamped, so the \
                     reply may differ from the model's; model.precision: f32 is exact"
                ),
            );
        }
        if *pruned_branches > 0 {
            let message = format!(
                "the KV pool was full, so {pruned_branches} of the search's least likely branches were pruned; raise kv.pool_mib"
            );
            warn("search_narrowed", message);
        }
        if *unsteered_prompt {
            let message = "the steering begins at the prompt's last token, so it changed nothing before \
                           that; give `steer` the option `prompt: true`";
            warn("prompt_not_steered", message.into());
        }
        warnings
    }
}
