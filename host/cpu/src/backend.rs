//! The [`Backend`] itself: check a step, run the pass, and read its outputs.

use ws_core::{
    Backend, BackendError, BackendInfo, BackendOptions, BatchEntry, CacheKind, Output, PageId,
    PoolSizes, SamplingMetadata, SpilledPage, Token, WorkspaceOutput,
};
use ws_model::Weights;

use crate::forward::{Decoder, Pass};
use crate::logits::{self, Softmax};
use crate::machine::{CpuOptions, Machine};
use crate::ops::Rotation;
use crate::simd::Isa;
use crate::{check, sample};

const DEFAULT_KV_BYTES: u64 = 4 << 30;

/// Runs a model on the CPU, reading its weights where they lie.
pub struct CpuBackend {
    info: BackendInfo,
    decoder: Decoder,
    /// The last step's.
    pass: Pass,
    /// For each of the last step's outputs.
    softmaxes: Vec<Softmax>,
}

/// Where an output's token comes from.
enum Choice<'a> {
    Given(Token),
    Drawn(&'a SamplingMetadata),
}

impl CpuBackend {
    /// Starts the threads and plans the KV pools, 4 GiB unless `options` say otherwise. A page
    /// takes memory only once it is used.
    pub fn new(
        weights: Weights,
        options: BackendOptions,
        cpu: CpuOptions,
    ) -> Result<Self, BackendError> {
        let spec = weights.spec.clone();
        check::options(&spec, &options)?;
        let decoder = Decoder::new(weights, Machine::new(cpu, Isa::best())?);

        let budget = options.kv_bytes.unwrap_or(DEFAULT_KV_BYTES);
        let pools = PoolSizes::plan(&spec, &options, budget, decoder.value_bytes());
        pools.check(&spec)?;

        let device = format!("cpu ({})", decoder.machine.isa.name());
        let threads = decoder.machine.thread_pool.threads();
        tracing::debug!(%device, threads, ?pools, "the CPU backend is ready");
        let info = BackendInfo { spec, options, pools, device, gpu: None };
        Ok(Self { info, decoder, pass: Pass::default(), softmaxes: Vec::new() })
    }
}

impl Backend for CpuBackend {
    fn info(&self) -> &BackendInfo {
        &self.info
    }

    fn step(&mut self, rows: &[BatchEntry<'_>]) -> Result<Vec<Output>, BackendError> {
        self.pass = Pass::default();
        self.softmaxes.clear();
        check::step(&self.info, rows)?;
        self.pass = self.decoder.forward(rows, &self.info.options)?;

        let mut choices = Vec::new();
        for row in rows {
            choices.extend(row.targets.iter().copied().map(Choice::Given));
            if let Some(sampling) = &row.sampling {
                choices.push(sampling.forced.map_or(Choice::Drawn(sampling), Choice::Given));
            }
        }
        let mut results = vec![(Output::default(), Softmax::default()); choices.len()];
        let logits = self.pass.logits.chunks_exact(self.info.spec.vocab_size);
        let tasks = choices.into_iter().zip(logits).zip(&mut results);
        let isa = self.decoder.machine.isa;
        self.decoder.machine.thread_pool.for_each(tasks, |((choice, logits), result)| {
            let softmax = Softmax::of(isa, logits);
            let token = match choice {
                Choice::Given(token) => token,
                Choice::Drawn(sampling) if softmax.is_finite() => {
                    sample::pick(isa, logits, sampling)
                }
                Choice::Drawn(_) => 0,
            };
            *result = (softmax.output(logits, token), softmax);
        });
        let (outputs, softmaxes): (Vec<Output>, Vec<Softmax>) = results.into_iter().unzip();
        self.softmaxes = softmaxes;
        Ok(outputs)
    }

    fn top(&mut self, output: usize, count: usize) -> Result<Vec<(Token, f32)>, BackendError> {
        check::index("an output", output, self.softmaxes.len())?;
        let (vocab, softmax) = (self.info.spec.vocab_size, self.softmaxes[output]);
        let best = logits::top(&self.pass.logits[output * vocab..][..vocab], count);
        Ok(best.into_iter().map(|(token, logit)| (token, softmax.logprob(logit))).collect())
    }

    fn residual(&mut self, output: usize, hook: usize) -> Result<Vec<f32>, BackendError> {
        check::index("an output", output, self.softmaxes.len())?;
        check::index("a hook", hook, self.pass.residuals.len())?;
        let width = self.info.spec.hidden_size;
        Ok(self.pass.residuals[hook][output * width..][..width].to_vec())
    }

    fn workspace_output(&mut self, output: usize) -> Result<WorkspaceOutput, BackendError> {
        check::index("an output", output, self.pass.readings.len())?;
        self.pass.readings[output].clone().ok_or_else(|| {
            BackendError::Unsupported(format!("the workspace did not run for output {output}"))
        })
    }

    fn move_pages(
        &mut self,
        pool: CacheKind,
        moves: &[(PageId, PageId)],
        shift: i32,
    ) -> Result<(), BackendError> {
        check::moves(&self.info, pool, moves)?;
        let (pages, machine) = self.decoder.pages(pool);
        for &(source, target) in moves {
            pages.copy(source, target);
        }
        if shift != 0 {
            let targets: Vec<PageId> = moves.iter().map(|&(_, target)| target).collect();
            let rotation = Rotation::shift(&self.info.spec.rope, shift);
            pages.turn_keys(&machine.thread_pool, &targets, &rotation);
        }
        Ok(())
    }

    fn spill(&mut self, pool: CacheKind, page: PageId) -> Result<SpilledPage, BackendError> {
        check::page(&self.info, pool, page)?;
        Ok(self.decoder.pages(pool).0.spill(page))
    }

    fn restore(&mut self, spilled: &SpilledPage, page: PageId) -> Result<(), BackendError> {
        check::page(&self.info, spilled.pool, page)?;
        self.decoder.pages(spilled.pool).0.restore(spilled, page)
    }
}
