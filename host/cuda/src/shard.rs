//! Some consecutive layers of a model on one GPU; usually all of them.

use std::collections::HashMap;
use std::sync::Arc;

use ws_core::{BackendError, BackendInfo, BatchEntry, CacheKind};
use ws_model::Weights;

use crate::arena::Arena;
use crate::batch::{Batch, Shape};
use crate::driver::{Gpu, Graph, Pinned, Result};
use crate::kernels::Kernels;
use crate::pages::Place;
use crate::pass::{Planner, description_bytes};
use crate::placement::Part;
use crate::readback::Readback;
use crate::source::Target;

pub struct Shard {
    pub gpu: Arc<Gpu>,
    pub planner: Planner,
    graphs: HashMap<Shape, Graph>,
    pub kernels: Kernels,
    batch: Batch,
    staging: Pinned<u8>,
    pub readback: Readback,
    pub memory: Arena,
}

impl Shard {
    pub fn new(
        weights: &Weights,
        info: &BackendInfo,
        part: Part,
        copy_chunk_bytes: usize,
        workspace_on_host: bool,
    ) -> Result<Self> {
        let gpu = part.gpu;
        gpu.bind()?;
        let mut memory = Arena::new(&gpu, copy_chunk_bytes);
        let mut planner = Planner::new(&mut memory, weights, info, part.chip, part.layers)?;
        let readback = Readback::new(&gpu, info)?;
        (planner.drawn, planner.readings, planner.clamps) = readback.addresses();
        planner.on_host = workspace_on_host;
        let mut shard = Self {
            graphs: HashMap::new(),
            kernels: Kernels::new(&gpu, Target::new(info, part.chip))?,
            batch: Batch::default(),
            staging: Pinned::new(&gpu, description_bytes(info))?,
            planner,
            readback,
            gpu,
            memory,
        };
        shard.warm_up()?;
        Ok(shard)
    }

    /// Compiles and captures now, so that no request waits for either.
    fn warm_up(&mut self) -> Result<()> {
        let planner = &self.planner;
        let mut launches: Vec<_> =
            planner.every_shape().into_iter().flat_map(|shape| planner.plan(shape)).collect();
        launches.push(planner.top(1, 1, 0));
        launches.extend(
            planner
                .pools
                .iter()
                .filter_map(|pool| pool.copy(Place::Device(0), Place::Device(0), 0, 0)),
        );
        self.kernels.prepare(&launches)?;
        for workspace in [false, planner.workspace.is_some()] {
            for rows in 1..=planner.info.options.max_sequences {
                let shape = Shape { workspace, ..Shape::decode(&planner.info, rows) };
                if !self.graphs.contains_key(&shape) {
                    let launches = planner.plan(shape);
                    self.kernels.prepare(&launches)?;
                    self.graphs
                        .insert(shape, self.gpu.capture(|| self.kernels.queue(&launches, None))?);
                }
            }
        }
        self.gpu.synchronize()
    }

    /// Sends the rows' description in one copy.
    pub fn describe(&mut self, rows: &[BatchEntry<'_>]) -> Result<Shape> {
        self.gpu.bind()?;
        let shape = self.batch.build(&self.gpu, &self.planner.info, rows)?;
        let (staging, mut length) = (self.staging.values(), 0);
        for part in self.batch.parts() {
            let room = staging.get_mut(length..length + part.len());
            room.ok_or_else(|| {
                BackendError::Unsupported("the step's page tables are too long".into())
            })?
            .copy_from_slice(part);
            length += part.len();
        }
        self.gpu.upload(self.planner.description, &staging[..length])?;
        Ok(shape)
    }

    /// Runs the described step, and waits for it.
    pub fn run(&mut self, shape: Shape) -> Result<()> {
        match self.graphs.get(&shape) {
            Some(graph) => graph.launch()?,
            None => {
                let launches = self.planner.plan(shape);
                self.kernels.prepare(&launches)?;
                self.kernels.queue(&launches, None)?;
            }
        }
        self.readback.begin(self.batch.outputs);
        self.gpu.synchronize()
    }

    /// The rows of the last step in which a kernel clamped a value.
    pub fn clamped_rows(&mut self) -> impl Iterator<Item = usize> {
        self.readback.take_clamped_tokens().into_iter().filter_map(|token| self.batch.row_of(token))
    }

    /// Queues a copy of a page.
    pub fn copy_page(
        &self,
        pool: CacheKind,
        from: Place<'_>,
        to: Place<'_>,
        shift: i32,
    ) -> Result<()> {
        self.gpu.bind()?;
        let launch =
            self.planner.pools[pool as usize].copy(from, to, self.planner.model.frequencies, shift);
        self.kernels.queue(launch.as_slice(), None)
    }
}
