//! Device copies of LoRAs, each made on its first use and kept for as long as the LoRA lives.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use bytemuck::{Pod, Zeroable};
use ws_core::{BackendInfo, BatchEntry, Lora, LoraTarget, MAX_LORA_RANK, ModelSpec};

use crate::arena::Arena;
use crate::driver::{Address, Gpu, Result};
use crate::model::heads::input_rows;
use crate::pack::CHUNK;
use crate::pass::Planner;
use crate::sizes::{expert_width, head_rows, side_width};

/// A product fuses at most three matrices.
pub const MAX_STACKED: usize = 3 * MAX_LORA_RANK;

/// A product of a layer that a LoRA can update.
#[derive(Clone, Copy)]
pub enum Site {
    Inputs,
    Output,
    GateUp,
    Down,
}

impl Site {
    const ALL: [Self; 4] = [Self::Inputs, Self::Output, Self::GateUp, Self::Down];

    /// Where its update is in a LoRA's table. `layer` counts this device's.
    pub fn index(self, layer: usize) -> usize {
        layer * Self::ALL.len() + self as usize
    }

    fn targets(self) -> &'static [LoraTarget] {
        match self {
            Self::Inputs => &[LoraTarget::Query, LoraTarget::Key, LoraTarget::Value],
            Self::Output => &[LoraTarget::Output],
            Self::GateUp => &[LoraTarget::Gate, LoraTarget::Up],
            Self::Down => &[LoraTarget::Down],
        }
    }

    /// The matrix and the row of it behind each of the product's rows.
    fn rows(self, spec: &ModelSpec, layer: usize) -> Vec<(LoraTarget, usize)> {
        let all_of = |target| (0..spec.hidden_size).map(|row| (target, row)).collect();
        match self {
            Self::Inputs => input_rows(spec, layer),
            Self::Output => all_of(LoraTarget::Output),
            Self::GateUp => (0..spec.dense_size(layer))
                .flat_map(|row| [(LoraTarget::Gate, row), (LoraTarget::Up, row)])
                .collect(),
            Self::Down => all_of(LoraTarget::Down),
        }
    }
}

/// Mirrors the struct in `lora.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Update {
    a: Address,
    b: Address,
    first_ranks: Address,
    rank: u32,
    stacked: u32,
}

fn upload(
    arena: &mut Arena,
    spec: &ModelSpec,
    lora: &Lora,
    layer: usize,
    site: Site,
) -> Result<Update> {
    let rows = site.rows(spec, layer);
    // Each updated matrix, with its outputs and its rank.
    let sized = |&target: &LoraTarget| {
        let outputs = rows.iter().filter(|row| row.0 == target).map(|row| row.1 + 1).max()?;
        lora.update(layer, target).map(|own| (own, outputs, own.b.len() / outputs))
    };
    let matrices: Vec<_> = site.targets().iter().filter_map(sized).collect();
    let Some(rank) = matrices.iter().map(|own| own.2).max() else { return Ok(Update::zeroed()) };
    let inputs = matrices[0].0.a.len() / matrices[0].2;
    let stride = inputs.next_multiple_of(CHUNK);
    let mut a = vec![0.0; matrices.len() * rank * stride];
    let (mut b, mut first_ranks) = (vec![0.0; rank * rows.len()], vec![0; rows.len()]);
    for (number, &(own, outputs, own_rank)) in matrices.iter().enumerate() {
        for (component, values) in own.a.chunks(inputs).enumerate() {
            a[(number * rank + component) * stride..][..inputs].copy_from_slice(values);
        }
        for (at, &(_, row)) in rows.iter().enumerate().filter(|(_, row)| row.0 == own.target) {
            first_ranks[at] = (number * rank) as u32;
            for component in 0..own_rank {
                b[component * rows.len() + at] = own.b[component * outputs + row];
            }
        }
    }
    Ok(Update {
        a: arena.copy_of(&a)?,
        b: arena.copy_of(&b)?,
        first_ranks: arena.copy_of(&first_ranks)?,
        rank: rank as u32,
        stacked: (matrices.len() * rank) as u32,
    })
}

/// The sizes of the kernels' `ranks` and `addend`.
pub fn scratch_bytes(info: &BackendInfo) -> [usize; 2] {
    let spec = &info.spec;
    let widest = 2 * expert_width(spec).max(side_width(spec));
    [MAX_STACKED, head_rows(spec).max(spec.hidden_size).max(widest)]
        .map(|floats| info.options.max_step_tokens * floats * 4)
}

/// Returns the address of the LoRA's [`Update`]s.
fn upload_table(arena: &mut Arena, planner: &Planner, lora: &Lora) -> Result<Address> {
    let sites = planner.layers.clone().flat_map(|layer| Site::ALL.map(|site| (layer, site)));
    let updates = sites.map(|(layer, site)| upload(arena, &planner.info.spec, lora, layer, site));
    let updates = updates.collect::<Result<Vec<_>>>()?;
    arena.copy_of(&updates)
}

struct DeviceLora {
    source: Weak<Lora>,
    table: Address,
    memory: Arena,
}

pub struct DeviceLoras {
    copies: HashMap<u64, DeviceLora>,
    /// A server without LoRAs never allocates it.
    scratch: Option<Arena>,
    /// The device memory that these may take.
    room: u64,
}

impl DeviceLoras {
    pub fn new(room: u64) -> Self {
        Self { copies: HashMap::new(), scratch: None, room }
    }

    /// Allocates on the device if there is room, and otherwise in host memory, which is slow.
    fn place<T>(
        &self,
        gpu: &Arc<Gpu>,
        allocate: impl Fn(&mut Arena) -> Result<T>,
    ) -> Result<(T, Arena)> {
        let (mut trial, mut memory) = (Arena::dry_run(), Arena::new(gpu, usize::MAX));
        allocate(&mut trial)?;
        let held = self.copies.values().map(|copy| &copy.memory).chain(&self.scratch);
        let left = self.room.saturating_sub(held.map(Arena::bytes).sum());
        let is_on_host = trial.bytes() > left.min(gpu.memory()?.0);
        if is_on_host {
            tracing::warn!(
                "a LoRA does not fit on the GPU, and is slow until a restart makes room"
            );
        }
        Ok((memory.placing(is_on_host, allocate)?, memory))
    }

    /// Uploads the batch's new LoRAs, and tells the planner where the kernels may work.
    pub fn admit(
        &mut self,
        gpu: &Arc<Gpu>,
        planner: &mut Planner,
        batch: &[BatchEntry<'_>],
    ) -> Result<()> {
        self.copies.retain(|_, copy| copy.source.strong_count() > 0);
        for lora in batch.iter().filter_map(|seq| seq.lora) {
            if self.scratch.is_none() {
                let [ranks, addend] = scratch_bytes(&planner.info);
                let (addresses, memory) =
                    self.place(gpu, |arena| Ok([arena.zeroed(ranks)?, arena.zeroed(addend)?]))?;
                (planner.lora_scratch, self.scratch) = (addresses, Some(memory));
            }
            if self.copies.contains_key(&lora.id()) {
                continue;
            }
            let (table, memory) = self.place(gpu, |arena| upload_table(arena, planner, lora))?;
            self.copies
                .insert(lora.id(), DeviceLora { source: Arc::downgrade(lora), table, memory });
        }
        Ok(())
    }

    /// Of an admitted LoRA's table.
    pub fn address(&self, lora: &Lora) -> Address {
        self.copies[&lora.id()].table
    }
}
