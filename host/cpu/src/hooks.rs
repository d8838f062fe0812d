//! What happens around the frozen model in one pass: entries are synthesised before it, hooked
//! residuals are read and written during it, and the slots are updated after it.

use ws_core::{
    Adapter, BackendOptions, BatchEntry, Entries, ModelSpec, WorkspaceInput, WorkspaceOutput,
};

use crate::attention::Attention;
use crate::cache::Synthesised;
use crate::machine::Machine;
use crate::ops::{Rotation, add_scaled, norm, turn};
use crate::site::{Site, outputs_of};

/// The hooks of one pass, and what they have seen so far.
pub(crate) struct HookRunner<'a> {
    machine: &'a Machine,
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

/// One row's entries for one hook.
struct Synthesis<'a> {
    row: &'a BatchEntry<'a>,
    inputs: &'a WorkspaceInput<'a>,
    entries: Entries,
    hook: usize,
    made: Vec<Synthesised>,
    norm: f64,
}

impl<'a> HookRunner<'a> {
    pub fn new(machine: &'a Machine, spec: &'a ModelSpec, options: &'a BackendOptions) -> Self {
        Self {
            machine,
            spec,
            options,
            adapter: options.workspace.as_deref().and_then(|workspace| workspace.adapter.as_ref()),
            residuals: Vec::new(),
            writes: Vec::new(),
            kv_norms: vec![vec![0.0; options.max_sequences]; options.hooked_layers.len()],
        }
    }

    /// Makes the entries that the rows ask for, and stores them in the full-attention pool.
    pub fn synthesise(&mut self, rows: &[BatchEntry<'_>], pages: &mut dyn Attention) {
        let Some(adapter) = self.adapter else { return };
        let mut tasks = Vec::new();
        for row in rows {
            let Some(inputs) = &row.workspace else { continue };
            let Some(entries) = inputs.entries else { continue };
            for (hook, &layer) in self.options.hooked_layers.iter().enumerate() {
                if self.spec.takes_virtual_kv(layer) {
                    tasks.push(Synthesis {
                        row,
                        inputs,
                        entries,
                        hook,
                        made: Vec::new(),
                        norm: 0.0,
                    });
                }
            }
        }
        self.machine
            .thread_pool
            .for_each(tasks.iter_mut(), |task| self.make_entries(adapter, task));
        for task in tasks {
            self.kv_norms[task.hook][task.row.slot] = task.norm as f32;
            for entry in task.made {
                pages.insert(entry);
            }
        }
    }

    fn make_entries(&self, adapter: &Adapter, task: &mut Synthesis<'_>) {
        let (hook, Entries { page, first, count }) = (task.hook, task.entries);
        let rank = self.spec.layer_in_page(self.options.hooked_layers[hook]);
        let rotation = Rotation::new(&self.spec.rope, [task.row.position].into_iter());
        let bias = adapter.logit_bias[hook] + task.inputs.kv_strength[hook].ln();
        for index in 0..count {
            let numbers = adapter.entry(hook, index, task.inputs.slots);
            task.norm = task.norm.hypot(norm(&numbers));
            let (keys, values) = numbers.split_at(numbers.len() / 2);
            let (keys, values) = (turned(keys, self.spec.head_dim, &rotation), values.to_vec());
            task.made.push(Synthesised { page, entry: first + index, rank, keys, values, bias });
        }
    }

    /// If the layer is hooked, keeps the outputs' residuals, then makes each site's write.
    pub fn read_and_write(&mut self, layer: usize, sites: &[Site<'_>], hidden: &mut [f32]) {
        let Ok(hook) = self.options.hooked_layers.binary_search(&layer) else { return };
        let width = self.spec.hidden_size;
        self.residuals.push(outputs_of(sites, hidden, width));

        let mut writes = vec![[0.0, 1.0]; sites.len()];
        let mut tasks: Vec<_> =
            sites.iter().zip(hidden.chunks_exact_mut(width)).zip(&mut writes).collect();
        tasks.retain(|((site, _), _)| {
            site.direction(hook).is_some() || self.delta(site, hook).is_some()
        });
        self.machine.thread_pool.for_each(tasks.into_iter(), |((site, residual), written)| {
            *written = self.write(site, hook, residual);
        });
        self.writes.push(outputs_of(sites, writes.as_flattened(), 2));
    }

    /// The adapter, slots and strength of a site's delta, if it has one at this hook.
    fn delta<'s>(&self, site: &Site<'s>, hook: usize) -> Option<(&'a Adapter, &'s [f32], f32)> {
        let (adapter, inputs) = (self.adapter?, site.workspace()?);
        let strength = *inputs.delta_strength.get(hook)?;
        (strength != 0.0).then_some((adapter, inputs.slots, strength))
    }

    /// Adds the sum of a site's direction and delta, clipped, and returns that norm and share.
    fn write(&self, site: &Site<'_>, hook: usize, residual: &mut [f32]) -> [f32; 2] {
        let mut sum =
            site.direction(hook).map_or_else(|| vec![0.0; residual.len()], <[f32]>::to_vec);
        if let Some((adapter, slots, strength)) = self.delta(site, hook) {
            add_scaled(&mut sum, &adapter.delta(hook, slots, residual), strength);
        }
        let (length, limit) =
            (norm(&sum), f64::from(self.options.max_write_ratio) * norm(residual));
        let scale = if length > limit { limit / length } else { 1.0 };
        add_scaled(residual, &sum, scale as f32);
        [(scale * length) as f32, scale as f32]
    }

    /// Probes the residuals and updates the slots, for each output whose site has a workspace.
    pub fn readings(&self, outputs: &[Site<'_>]) -> Vec<Option<WorkspaceOutput>> {
        let mut readings: Vec<Option<WorkspaceOutput>> = vec![None; outputs.len()];
        let Some(workspace) = self.options.workspace.as_deref() else { return readings };
        let width = self.spec.hidden_size;
        let tasks = outputs.iter().zip(&mut readings).enumerate();
        self.machine.thread_pool.for_each(tasks, |(output, (site, workspace_output))| {
            let Some(inputs) = site.workspace() else { return };
            let mut probes = Vec::new();
            for (hook, residuals) in self.residuals.iter().enumerate() {
                probes.extend(workspace.probe(hook, &residuals[output * width..][..width]));
            }
            let slots =
                workspace.next_slots(inputs.slots, &[probes.as_slice(), inputs.offers].concat());
            let (write_norms, write_shares) =
                self.writes.iter().map(|all| (all[2 * output], all[2 * output + 1])).unzip();
            let kv_norms = self.kv_norms.iter().map(|norms| norms[site.row.slot]).collect();
            *workspace_output =
                Some(WorkspaceOutput { probes, slots, write_norms, write_shares, kv_norms });
        });
        readings
    }
}

/// An adapter's keys, whose heads pair their halves, after RoPE and in the checkpoint's order.
fn turned(keys: &[f32], head_dim: usize, rotation: &Rotation) -> Vec<f32> {
    let mut turned = vec![0.0; keys.len()];
    for (key, out) in keys.chunks_exact(head_dim).zip(turned.chunks_exact_mut(head_dim)) {
        for (pair, ([first, second], by)) in rotation.first_turns().enumerate() {
            (out[first], out[second]) = turn(key[pair], key[head_dim / 2 + pair], by);
        }
    }
    turned
}
