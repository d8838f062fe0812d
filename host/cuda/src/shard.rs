//! Some consecutive layers of a model on one GPU; usually all of them.

use std::collections::HashMap;
use std::sync::Arc;

use ws_core::{
    BackendError, BackendInfo, BatchEntry, CacheKind, Output, SamplingMetadata, output_rules,
};
use ws_cpu::CpuExperts;
use ws_model::Weights;

use crate::arena::Arena;
use crate::batch::{BatchMetadata, Shape};
use crate::driver::{Gpu, Graph, Pinned, Result};
use crate::encoders::Encoders;
use crate::host_experts;
use crate::kernels::KernelCache;
use crate::loras::DeviceLoras;
use crate::pages::PageRef;
use crate::pass::{Plan, Planner, metadata_bytes};
use crate::placement::ShardPlan;
use crate::readback::Readback;
use crate::sampling::SamplingTable;
use crate::source::{Launch, Target, output_stride};
use crate::taps::Taps;
use crate::workspace_outputs::WorkspaceOutputs;

pub struct Shard {
    pub gpu: Arc<Gpu>,
    pub planner: Planner,
    /// Each with the launches that follow [`Plan::workspace_end`].
    graphs: HashMap<Shape, (Graph, Vec<Launch>)>,
    pub kernels: KernelCache,
    metadata: BatchMetadata,
    staging: Pinned<u8>,
    sampling: SamplingTable,
    pub readback: Readback,
    pub workspace_outputs: WorkspaceOutputs,
    pub taps: Taps,
    pub encoders: Encoders,
    loras: DeviceLoras,
    /// If any of its layers keeps its experts in host memory.
    host_experts: Option<Arc<CpuExperts>>,
    pub memory: Arena,
}

impl Shard {
    pub fn new(
        weights: &Weights,
        info: &BackendInfo,
        part: ShardPlan,
        host_experts: Option<Arc<CpuExperts>>,
        copy_chunk_bytes: usize,
        workspace_on_host: bool,
    ) -> Result<Self> {
        let gpu = part.gpu.clone();
        gpu.bind()?;
        let mut memory = Arena::new(&gpu, copy_chunk_bytes);
        let mut planner =
            Planner::new(&mut memory, weights, info, part.chip, part.layers.clone(), part.offload)?;
        let readback = Readback::new(&gpu, info)?;
        (planner.sampled, planner.clamps) = readback.addresses();
        let workspace_outputs = WorkspaceOutputs::new(&gpu, info, planner.workspace.as_ref())?;
        planner.workspace_out = workspace_outputs.address();
        planner.on_host = workspace_on_host;
        let mut shard = Self {
            graphs: HashMap::new(),
            kernels: KernelCache::new(&gpu, Target::new(info, part.chip))?,
            metadata: BatchMetadata::default(),
            staging: Pinned::new(&gpu, metadata_bytes(info))?,
            sampling: SamplingTable::default(),
            planner,
            readback,
            workspace_outputs,
            taps: Taps::default(),
            encoders: Encoders::default(),
            loras: DeviceLoras::new(part.spare_bytes(info, memory.bytes())),
            host_experts: host_experts.filter(|_| part.offload.layers > 0),
            gpu,
            memory,
        };
        shard.warm_up()?;
        Ok(shard)
    }

    /// Compiles and captures now, so that no request waits for either.
    fn warm_up(&mut self) -> Result<()> {
        let planner = &self.planner;
        let mut launches: Vec<_> = planner
            .every_shape()
            .into_iter()
            .flat_map(|shape| planner.plan(shape).launches)
            .collect();
        launches.extend(planner.auxiliary_launches());
        self.kernels.prepare(&launches)?;
        let workspaces = [false, planner.workspace.is_some()];
        for (workspace, taps) in
            [false, true].into_iter().flat_map(|taps| workspaces.map(|it| (it, taps)))
        {
            for seqs in 1..=self.planner.info.options.max_outputs() {
                self.capture(Shape { workspace, taps, ..Shape::decode(&self.planner.info, seqs) })?;
            }
        }
        self.gpu.synchronize()
    }

    /// Makes a shape's graph, unless it has one or the CPU can take part in its steps.
    fn capture(&mut self, shape: Shape) -> Result<()> {
        if self.host_experts.is_some() || self.graphs.contains_key(&shape) {
            return Ok(());
        }
        let Plan { mut launches, workspace_end, .. } = self.planner.plan(shape);
        self.kernels.prepare(&launches)?;
        let rest = launches.split_off(workspace_end.unwrap_or(launches.len()));
        let graph = self.gpu.capture(|| self.kernels.queue(&launches, None))?;
        self.graphs.insert(shape, (graph, rest));
        Ok(())
    }

    /// Uploads the batch's metadata in one copy.
    pub fn upload_batch(&mut self, batch: &[BatchEntry<'_>]) -> Result<Shape> {
        self.gpu.bind()?;
        self.loras.admit(&self.gpu, &mut self.planner, batch)?;
        let shape = self.metadata.build(
            &self.gpu,
            &self.planner,
            batch,
            &self.loras,
            &self.workspace_outputs,
        )?;
        let (staging, mut length) = (self.staging.values(), 0);
        for part in self.metadata.parts() {
            let room = staging.get_mut(length..length + part.len());
            room.ok_or_else(|| {
                BackendError::Unsupported("the step's page tables are too long".into())
            })?
            .copy_from_slice(part);
            length += part.len();
        }
        self.gpu.upload(self.planner.metadata, &staging[..length])?;
        Ok(Shape { taps: self.taps.upload(&self.gpu, &self.planner, batch)?, ..shape })
    }

    /// Queues the uploaded batch's forward pass.
    pub fn forward(&mut self, shape: Shape) -> Result<()> {
        if shape.loras && shape.only_decodes(&self.planner.info) {
            self.capture(shape)?;
        }
        let rest = match self.graphs.get(&shape).filter(|_| !self.taps.needs_previews()) {
            Some((graph, rest)) => graph.launch().map(|()| &rest[..])?,
            None => {
                let Plan { launches, host_layers, .. } = self.planner.plan(shape);
                self.kernels.prepare(&launches)?;
                let mut queued = 0;
                if let Some(experts) = self.host_experts.clone() {
                    for (layer, end) in host_layers {
                        self.queue_with_previews(&launches[queued..end])?;
                        queued = end;
                        let tokens = self.metadata.live_tokens();
                        host_experts::run(&experts, &self.gpu, &self.planner, layer, tokens)?;
                    }
                }
                self.queue_with_previews(&launches[queued..]).map(|()| &[][..])?
            }
        };
        if shape.workspace {
            self.workspace_outputs.ready.record()?;
        }
        self.kernels.queue(rest, None)?;
        self.workspace_outputs.begin();
        self.readback.begin(self.metadata.targets.len());
        Ok(())
    }

    /// Sends the rules for the uploaded batch's samples, and returns the launches that apply them.
    pub fn upload_rules(&mut self, rules: &[SamplingMetadata]) -> Result<Vec<Launch>> {
        let rules = output_rules(&self.metadata.targets, rules)?;
        self.gpu.bind()?;
        if rules.is_empty() {
            return Ok(Vec::new());
        }
        self.sampling.upload(&self.gpu, self.planner.buffers.sampling, &rules)?;
        Ok(self.planner.sample(rules.len()).into())
    }

    /// As [`ws_core::Backend::sample`], on the shard that has the head.
    pub fn sample(&mut self, rules: &[SamplingMetadata]) -> Result<Vec<Output>> {
        let queued = self
            .upload_rules(rules)
            .and_then(|launches| self.kernels.queue(&launches, None))
            .and_then(|()| self.read_workspace());
        // Even after a failure, since the next step rewrites what this pass reads.
        self.gpu.synchronize()?;
        queued.map(|()| self.readback.outputs())
    }

    fn read_workspace(&mut self) -> Result<()> {
        let outputs = &self.metadata.workspace_outputs;
        match &self.planner.info.options.workspace {
            Some(workspace) if !(self.planner.on_host || outputs.is_empty()) => {
                self.workspace_outputs.read(workspace, outputs)
            }
            _ => Ok(()),
        }
    }

    /// Queues a step's launches, and stops before each top-k SAE's clamps to find their floors.
    fn queue_with_previews(&mut self, launches: &[Launch]) -> Result<()> {
        let Self { gpu, kernels, taps, encoders, .. } = self;
        let mut queued = 0;
        for (index, launch) in launches.iter().enumerate() {
            let Some((half_layer, preview, rounds)) = taps.preview(launch) else { continue };
            kernels.queue(&launches[queued..index], None)?;
            queued = index;
            for round in 0..rounds {
                kernels.queue(std::slice::from_ref(&preview), None)?;
                gpu.synchronize()?;
                taps.set_floors((half_layer, round), |encoder, rows| {
                    encoders.encode(gpu, kernels, encoder, rows)
                })?;
            }
        }
        kernels.queue(&launches[queued..], None)
    }

    /// As [`ws_core::Backend::unembed`], on the shard that has the head.
    pub fn unembed(&mut self, rows: &[f32]) -> Result<Vec<f32>> {
        let Planner { info: BackendInfo { spec, .. }, buffers, .. } = &self.planner;
        let (count, stride) = (rows.len() / spec.hidden_size, output_stride(spec.vocab_size));
        self.gpu.bind()?;
        self.gpu.synchronize()?;
        let of_step = self.readback.take_clamped_tokens();
        self.gpu.upload(buffers.residual, rows)?;
        self.kernels.queue(&self.planner.unembed(count), None)?;
        let mut padded = vec![0.0; count * stride];
        self.gpu.download(buffers.tempered, &mut padded)?;
        // The flags that were just set are no sequence's.
        self.readback.set_clamped_tokens(&of_step);
        Ok(padded.chunks(stride).flat_map(|row| &row[..spec.vocab_size]).copied().collect())
    }

    /// The batch entries of the last step in which a kernel clamped a value.
    pub fn clamped_entries(&mut self) -> impl Iterator<Item = usize> {
        let tokens = self.readback.take_clamped_tokens();
        tokens.into_iter().filter_map(|token| self.metadata.seq_of(token))
    }

    /// Queues a copy of a page.
    pub fn copy_page(
        &self,
        pool: CacheKind,
        from: PageRef<'_>,
        to: PageRef<'_>,
        shift: i32,
    ) -> Result<()> {
        self.gpu.bind()?;
        let frequencies = self.planner.model.frequencies[pool as usize];
        let launch = self.planner.pools[pool as usize].copy(from, to, frequencies, shift);
        self.kernels.queue(launch.as_slice(), None)
    }
}
