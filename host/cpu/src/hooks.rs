//! What happens around the frozen model in one pass: entries are synthesised before it, hooked
//! residuals are read and written during it, and the slots are updated after it.

use ws_core::{
    Adapter, BackendOptions, BatchEntry, Entries, ModelSpec, WorkspaceInput, WorkspaceOutput,
};

use crate::attention::Attention;
use crate::batch::{BatchToken, outputs_of};
use crate::cache::SynthesisedKv;
use crate::device::Device;
use crate::ops::{Rotation, add_scaled, norm, rotate_pair};

/// The hooks of one pass, and what they have seen so far.
pub(crate) struct HookRunner<'a> {
    device: &'a Device,
    spec: &'a ModelSpec,
    options: &'a BackendOptions,
    adapter: Option<&'a Adapter>,
    /// For each hook, `[outputs, hidden]`, before anything was written.
    pub residuals: Vec<Vec<f32>>,
    /// For each hook, `[outputs, 2]`: the write's norm, and the share of it that clipping left.
    writes: Vec<Vec<f32>>,
    /// For each hook, by [`BatchEntry::slot`].
    kv_norms: Vec<Vec<f32>>,
}

/// One batch entry's synthesised KV for one hook.
struct Synthesis<'a> {
    seq: &'a BatchEntry<'a>,
    inputs: &'a WorkspaceInput<'a>,
    entries: Entries,
    hook: usize,
    made: Vec<SynthesisedKv>,
    norm: f64,
}

impl<'a> HookRunner<'a> {
    pub fn new(device: &'a Device, spec: &'a ModelSpec, options: &'a BackendOptions) -> Self {
        Self {
            device,
            spec,
            options,
            adapter: options.workspace.as_deref().and_then(|workspace| workspace.adapter.as_ref()),
            residuals: Vec::new(),
            writes: Vec::new(),
            kv_norms: vec![vec![0.0; options.max_sequences]; options.hooked_layers.len()],
        }
    }

    /// Synthesises the KV that the batch asks for, and stores it in the full-attention pool.
    pub fn synthesise(&mut self, batch: &[BatchEntry<'_>], pages: &mut dyn Attention) {
        let Some(adapter) = self.adapter else { return };
        let mut tasks = Vec::new();
        for seq in batch {
            let Some(inputs) = &seq.workspace else { continue };
            let Some(entries) = inputs.entries else { continue };
            for (hook, &layer) in self.options.hooked_layers.iter().enumerate() {
                if self.spec.takes_virtual_kv(layer) {
                    tasks.push(Synthesis {
                        seq,
                        inputs,
                        entries,
                        hook,
                        made: Vec::new(),
                        norm: 0.0,
                    });
                }
            }
        }
        self.device.thread_pool.for_each(tasks.iter_mut(), |task| self.make_entries(adapter, task));
        for task in tasks {
            self.kv_norms[task.hook][task.seq.slot] = task.norm as f32;
            for entry in task.made {
                pages.insert(entry);
            }
        }
    }

    fn make_entries(&self, adapter: &Adapter, task: &mut Synthesis<'_>) {
        let (hook, Entries { page, first, count }) = (task.hook, task.entries);
        let page_layer = self.spec.layer_in_page(self.options.hooked_layers[hook]);
        let rotation = Rotation::new(&self.spec.rope, [task.seq.position].into_iter());
        let bias = adapter.logit_bias[hook] + task.inputs.kv_strength[hook].ln();
        for index in 0..count {
            let numbers = adapter.entry(hook, index, task.inputs.slots);
            task.norm = task.norm.hypot(norm(&numbers));
            let (keys, values) = numbers.split_at(numbers.len() / 2);
            let keys = rotate_keys(keys, self.spec.head_dim, &rotation);
            let (entry, values) = (first + index, values.to_vec());
            task.made.push(SynthesisedKv { page, entry, page_layer, keys, values, bias });
        }
    }

    /// If the layer is hooked, keeps the outputs' residuals, then steers each token.
    pub fn read_and_write(&mut self, layer: usize, tokens: &[BatchToken<'_>], hidden: &mut [f32]) {
        let Ok(hook) = self.options.hooked_layers.binary_search(&layer) else { return };
        let width = self.spec.hidden_size;
        self.residuals.push(outputs_of(tokens, hidden, width));

        let mut writes = vec![[0.0, 1.0]; tokens.len()];
        let mut tasks: Vec<_> =
            tokens.iter().zip(hidden.chunks_exact_mut(width)).zip(&mut writes).collect();
        tasks.retain(|((token, _), _)| {
            token.direction(hook).is_some() || self.delta(token, hook).is_some()
        });
        self.device.thread_pool.for_each(tasks.into_iter(), |((token, residual), write)| {
            *write = self.write(token, hook, residual);
        });
        self.writes.push(outputs_of(tokens, writes.as_flattened(), 2));
    }

    /// The adapter, slots and strength of a token's delta, if it has one at this hook.
    fn delta<'s>(
        &self,
        token: &BatchToken<'s>,
        hook: usize,
    ) -> Option<(&'a Adapter, &'s [f32], f32)> {
        let (adapter, inputs) = (self.adapter?, token.workspace()?);
        let strength = *inputs.delta_strength.get(hook)?;
        (strength != 0.0).then_some((adapter, inputs.slots, strength))
    }

    /// Adds the sum of a token's direction and delta, clipped, and returns that norm and share.
    fn write(&self, token: &BatchToken<'_>, hook: usize, residual: &mut [f32]) -> [f32; 2] {
        let mut sum =
            token.direction(hook).map_or_else(|| vec![0.0; residual.len()], <[f32]>::to_vec);
        if let Some((adapter, slots, strength)) = self.delta(token, hook) {
            add_scaled(&mut sum, &adapter.delta(hook, slots, residual), strength);
        }
        let (length, limit) =
            (norm(&sum), f64::from(self.options.max_write_ratio) * norm(residual));
        let scale = if length > limit { limit / length } else { 1.0 };
        add_scaled(residual, &sum, scale as f32);
        [(scale * length) as f32, scale as f32]
    }

    /// Probes the residuals and updates the slots, for each output whose token has a workspace.
    pub fn workspace_outputs(&self, outputs: &[BatchToken<'_>]) -> Vec<Option<WorkspaceOutput>> {
        let mut results: Vec<Option<WorkspaceOutput>> = vec![None; outputs.len()];
        let Some(workspace) = self.options.workspace.as_deref() else { return results };
        let width = self.spec.hidden_size;
        let tasks = outputs.iter().zip(&mut results).enumerate();
        self.device.thread_pool.for_each(tasks, |(output, (token, result))| {
            let Some(inputs) = token.workspace() else { return };
            let mut probes = Vec::new();
            for (hook, residuals) in self.residuals.iter().enumerate() {
                probes.extend(workspace.probe(hook, &residuals[output * width..][..width]));
            }
            let slots = workspace
                .next_slots(inputs.slots, &[probes.as_slice(), inputs.offers].concat())
                .into();
            let (write_norms, write_shares) =
                self.writes.iter().map(|all| (all[2 * output], all[2 * output + 1])).unzip();
            let kv_norms = self.kv_norms.iter().map(|norms| norms[token.seq.slot]).collect();
            *result = Some(WorkspaceOutput { probes, slots, write_norms, write_shares, kv_norms });
        });
        results
    }
}

/// Applies RoPE to an adapter's keys, which pair each head's halves, and returns them in the
/// checkpoint's order.
fn rotate_keys(keys: &[f32], head_dim: usize, rotation: &Rotation) -> Vec<f32> {
    let mut rotated = vec![0.0; keys.len()];
    for (key, out) in keys.chunks_exact(head_dim).zip(rotated.chunks_exact_mut(head_dim)) {
        // Pairs that RoPE leaves alone end the head, each side by side.
        for (pair, out) in out.as_chunks_mut::<2>().0.iter_mut().enumerate() {
            *out = [key[pair], key[head_dim / 2 + pair]];
        }
        for (pair, ([first, second], angle)) in rotation.first_angles().enumerate() {
            (out[first], out[second]) = rotate_pair(key[pair], key[head_dim / 2 + pair], angle);
        }
    }
    rotated
}
