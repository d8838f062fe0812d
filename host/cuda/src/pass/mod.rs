//! The forward pass, as a list of launches. Planning needs no device.

mod attention;
mod buffers;
mod embed;
mod experts;
mod gemm;
mod gemv;
mod heads;
mod lora;
mod matmul;
mod norm;
mod recurrent;
#[cfg(test)]
mod tests;
mod workspace;

use std::collections::HashMap;
use std::ops::Range;

use ws_core::{BackendInfo, CacheKind, MAX_OFFERS};
use ws_model::Weights;

use self::buffers::Buffers;
use self::matmul::Role;
use self::norm::OUTPUT_NORM;
use crate::arena::Arena;
use crate::batch::{Layout, Shape};
use crate::driver::{Address, Result};
use crate::loras::Site;
use crate::model::{DeviceLayer, DeviceModel, Offload};
use crate::pages::{LayerCache, PageRef, Pool};
use crate::sizes::recurrence;
use crate::source::{Chip, File, Kernel, Launch, SEGMENT_TOKENS, pair};
use crate::workspace::DeviceWorkspace;
use crate::{encoders, taps};

/// Replacements for the planner's choices, for tuning. A key is `STAGE.SETTING`, as in
/// `gate_up.depth`, or `*.SETTING`; the settings are the names passed to `tuned` in `pass/`.
pub type Overrides = HashMap<String, usize>;

/// An upper bound on the metadata's size. Shared pages are listed once for each batch entry.
pub fn metadata_bytes(info: &BackendInfo) -> usize {
    let workspace = info.options.workspace.as_ref();
    let inputs = workspace.map_or(0, |own| own.initial.len() + MAX_OFFERS * own.shape.probe_dim);
    let words_per_seq =
        info.pools.full.min(1 << 15) + info.pools.window.min(1 << 15) + inputs + 4096;
    // Virtual pages take two words each.
    let virtual_words = 2 * (info.options.max_outputs() * info.pools.full).min(1 << 18);
    Shape::largest(info).layout(info, 0).lists as usize
        + (info.options.max_outputs() * words_per_seq + virtual_words) * 4
}

/// A step's work.
#[derive(Default)]
pub struct Plan {
    pub launches: Vec<Launch>,
    /// Each layer whose experts the CPU runs, after so many launches.
    pub host_layers: Vec<(usize, usize)>,
    /// After how many launches the workspace's outputs are written, if there are enough of them to
    /// read while the rest run. A graph ends there.
    pub workspace_end: Option<usize>,
}

/// Everything that one device's launches refer to.
pub struct Planner {
    /// Of the whole model.
    pub info: BackendInfo,
    pub chip: Chip,
    /// The layers on this device.
    pub layers: Range<usize>,
    pub model: DeviceModel,
    pub workspace: Option<DeviceWorkspace>,
    pub buffers: Buffers,
    /// Indexed by [`CacheKind`].
    pub pools: [Pool; 3],
    caches: Vec<LayerCache>,
    /// Where the step's metadata is uploaded to.
    pub metadata: Address,
    /// Pinned host memory for the sampled tokens, the workspace outputs and the clamp flags.
    pub sampled: Address,
    pub workspace_out: Address,
    pub clamps: Address,
    /// Where the LoRA kernels work, once a step has had a LoRA.
    pub lora_scratch: [Address; 2],
    /// Whether probes, slots and projections are left to the host.
    pub on_host: bool,
    pub overrides: Overrides,
}

impl Planner {
    /// Uploads some layers, and allocates all that running them needs.
    pub fn new(
        arena: &mut Arena,
        weights: &Weights,
        info: &BackendInfo,
        chip: Chip,
        layers: Range<usize>,
        offload: Offload,
    ) -> Result<Self> {
        let model = DeviceModel::upload(arena, weights, layers.clone(), offload)?;
        let own = info.spec.with_layers(layers.clone());
        let pools = Pool::allocate(arena, &own, info.pools)?;
        let caches: Vec<_> = own
            .layers
            .iter()
            .enumerate()
            .map(|(layer, &kind)| pools[kind as usize].layer(own.layer_in_page(layer)))
            .collect();
        let takes_entries =
            |layer: &usize| layers.contains(layer) && info.spec.takes_virtual_kv(*layer);
        let cache = |layer: &usize| takes_entries(layer).then(|| caches[layer - layers.start]);
        let hooked: Vec<_> = info.options.hooked_layers.iter().map(cache).collect();
        let workspace = info.options.workspace.as_ref();
        let workspace = workspace.map(|own| DeviceWorkspace::upload(arena, info, own, &hooked));
        Ok(Self {
            info: info.clone(),
            chip,
            layers,
            model,
            workspace: workspace.transpose()?,
            buffers: Buffers::new(arena, info)?,
            pools,
            caches,
            metadata: arena.zeroed(metadata_bytes(info))?,
            sampled: 0,
            workspace_out: 0,
            clamps: 0,
            lora_scratch: [0; 2],
            on_host: false,
            overrides: Overrides::new(),
        })
    }

    fn cache(&self, layer: usize) -> LayerCache {
        self.caches[layer - self.layers.start]
    }

    fn rotations(&self, layer: usize) -> Address {
        self.buffers.rotations[usize::from(self.window(layer).0)]
    }

    /// Whether a layer has a sliding window, and how many tokens its kernels may look back.
    fn window(&self, layer: usize) -> (bool, usize) {
        let windowed = self.info.spec.layers[layer] == CacheKind::Window;
        (windowed, if windowed { self.info.spec.window.min(1 << 30) } else { 1 << 30 })
    }

    fn pass(&self, shape: Shape) -> Pass<'_> {
        Pass {
            planner: self,
            shape,
            layout: shape.layout(&self.info, self.metadata),
            layer: 0,
            residual: self.buffers.residual,
            logits: self.buffers.logits,
            scale: None,
            plan: Plan::default(),
        }
    }

    pub fn plan(&self, shape: Shape) -> Plan {
        let mut pass = self.pass(shape);
        pass.forward();
        pass.plan
    }

    /// The final norm and the head, from the first rows of `residual` into `tempered`. After a forward
    /// pass nothing reads either.
    pub fn unembed(&self, rows: usize) -> Vec<Launch> {
        let shape = Shape { tokens: rows, outputs: rows, ..Shape::decode(&self.info, 1) };
        let mut pass = Pass { logits: self.buffers.tempered, ..self.pass(shape) };
        if let Some(head) = &self.model.head {
            pass.norm("lens", self.model.output_norm, 0);
            pass.matmul(Role::Head, head);
        }
        pass.plan.launches
    }

    /// Shapes that between them use every kernel. Choices depend on sizes only through the next
    /// power of two.
    pub fn every_shape(&self) -> Vec<Shape> {
        let largest = Shape::largest(&self.info);
        let sizes = (0..=largest.tokens.next_power_of_two().ilog2()).map(|power| 1 << power);
        let shape = |size: usize| Shape {
            tokens: size.min(largest.tokens),
            seqs: size.min(largest.seqs),
            decode_spans: size.min(largest.decode_spans),
            prefill_spans: usize::from(size > 1 && !self.info.options.deterministic),
            outputs: size.min(largest.outputs),
            workspace: false,
            loras: false,
            ..largest
        };
        sizes
            .map(shape)
            .flat_map(|shape| [shape, Shape { workspace: largest.workspace, ..shape }])
            .flat_map(|shape| [shape, Shape { taps: false, ..shape }])
            .flat_map(|shape| [shape, Shape { loras: self.info.options.lora_bytes > 0, ..shape }])
            .collect()
    }

    /// One launch of each kernel that runs outside a forward pass.
    pub fn auxiliary_launches(&self) -> impl Iterator<Item = Launch> {
        let copy = |pool: &Pool| pool.copy(PageRef::Device(0), PageRef::Device(0), 0, 0);
        self.pools
            .iter()
            .filter_map(copy)
            .chain(self.sample(1))
            .chain([self.top(1, 1, 0), encoders::launch([0; 4], 1, 1)])
    }

    /// Picks a token for each output.
    pub fn sample(&self, outputs: usize) -> [Launch; 2] {
        let Buffers { sampling, logits, tempered, segments, .. } = self.buffers;
        let launch = |stage, file, threads, grid| Launch {
            stage,
            kernel: Kernel::new(file, threads, &[]),
            grid,
            args: vec![sampling, logits, tempered, segments, self.sampled],
        };
        let segments = self.info.spec.vocab_size.div_ceil(SEGMENT_TOKENS);
        [
            launch("sample_scan", File::SampleScan, 256, [segments, outputs, 1]),
            launch("sample_pick", File::SamplePick, 1024, [outputs, 1, 1]),
        ]
    }

    /// Lists the `count` largest logits of each output.
    pub fn top(&self, outputs: usize, count: usize, lists: Address) -> Launch {
        let args = vec![self.buffers.logits, lists, pair(count, 0)];
        Launch {
            stage: "top",
            kernel: Kernel::new(File::Top, 1024, &[]),
            grid: [outputs, 1, 1],
            args,
        }
    }
}

/// The numbers are those of `taps.cu`.
enum Sites {
    Product = 1,
    Residual = 2,
    Both = 3,
}

struct Pass<'a> {
    planner: &'a Planner,
    shape: Shape,
    layout: Layout,
    /// The layer being planned, among this device's.
    layer: usize,
    /// Where the residual is at this point.
    residual: Address,
    /// Where the head writes.
    logits: Address,
    /// What the next norm must multiply the residual by.
    scale: Option<f32>,
    plan: Plan,
}

impl Pass<'_> {
    fn forward(&mut self) {
        let Planner { model, layers, .. } = self.planner;
        self.embed();
        self.synthesise();
        // How many rows of `parts` each token has yet to add to its residual.
        let mut parts = 0;
        for (index, layer) in (layers.start..layers.end.min(self.shape.depth)).zip(&model.layers) {
            self.layer = index - layers.start;
            self.attention_norm(layer, parts);
            parts = self.mixer(index, layer);
            self.join(parts, None, layer.post_norms[0]);
            self.taps(2 * index, parts, Sites::Both);
            parts = self.feed_forward(index, layer, parts);
            parts = self.finish_layer(index, layer, parts);
        }
        match &model.head {
            // The next device takes over a finished residual.
            None => self.norm("handover", model.output_norm, parts),
            Some(head) if self.shape.outputs > 0 => {
                self.norm(OUTPUT_NORM, model.output_norm, parts);
                self.update_slots();
                self.matmul(Role::Head, head);
            }
            Some(_) => {}
        }
    }

    /// From the normed residual to the output projection. Returns the parts that it leaves.
    fn mixer(&mut self, index: usize, layer: &DeviceLayer) -> usize {
        let spec = &self.planner.info.spec;
        let site = (layer.recurrent.is_none() && spec.student.is_none()).then_some(Site::Inputs);
        self.adapted(site, &layer.inputs, |first_row| Role::Inputs { layer: index, first_row });
        match recurrence(spec).zip(layer.recurrent.as_ref()) {
            Some((sizes, tensors)) => self.recur(index, sizes, tensors),
            None => {
                self.heads(index, layer);
                self.attention(index);
            }
        }
        self.adapted(Some(Site::Output), &[layer.output], |_| Role::Output)
    }

    /// All that follows the feed-forward block. Returns the parts that it leaves.
    fn finish_layer(&mut self, index: usize, layer: &DeviceLayer, mut parts: usize) -> usize {
        if layer.embedding_block.is_none() && layer.scalar.is_none() {
            self.taps(2 * index + 1, parts, Sites::Both);
            return parts;
        }
        self.taps(2 * index + 1, parts, Sites::Product);
        if let Some(block) = &layer.embedding_block {
            parts = self.embedding_block(block, parts);
        }
        self.scale = layer.scalar;
        if self.shape.taps {
            self.norm("layer_output", self.planner.model.ones, std::mem::take(&mut parts));
            self.taps(2 * index + 1, 0, Sites::Residual);
        }
        parts
    }

    fn is_deterministic(&self) -> bool {
        self.planner.info.options.deterministic
    }

    fn tuned(&self, stage: &str, setting: &str, default: usize) -> usize {
        let overrides = &self.planner.overrides;
        if overrides.is_empty() {
            return default;
        }
        [stage, "*"]
            .iter()
            .find_map(|scope| overrides.get(&format!("{scope}.{setting}")))
            .copied()
            .unwrap_or(default)
    }

    fn push(&mut self, stage: &'static str, kernel: Kernel, grid: [usize; 3], args: Vec<u64>) {
        self.plan.launches.push(Launch { stage, kernel, grid, args });
    }

    /// Runs the taps of a half of a layer, after the product that left `parts` for each token.
    fn taps(&mut self, half_layer: usize, parts: usize, sites: Sites) {
        if !self.shape.taps {
            return;
        }
        let Planner { info, buffers, .. } = self.planner;
        let table = [buffers.taps, buffers.taps + taps::taps_offset(info) as u64];
        let args = [
            &[self.residual, buffers.parts, self.layout.tokens],
            &table[..],
            &[pair(half_layer, parts), sites as u64],
        ];
        let kernel = Kernel::new(File::Taps, 256, &[("THREADS", 256)]);
        self.push("taps", kernel, [self.shape.tokens, 1, 1], args.concat());
    }
}
