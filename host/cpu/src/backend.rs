//! The [`Backend`] itself: check a step, run the pass, and read its outputs.

use std::sync::Arc;

use ws_core::{
    Backend, BackendError, BackendInfo, BackendOptions, BatchEntry, CacheKind, Encoder, Output,
    PageId, PoolSizes, SamplingMetadata, SpilledPage, Token, WorkspaceOutput, output_rules,
};
use ws_model::Weights;

use crate::device::{CpuOptions, Device};
use crate::forward::{Decoder, ForwardOutput};
use crate::logits::{self, Softmax};
use crate::ops::Rotation;
use crate::simd::Isa;
use crate::{check, sample};

const DEFAULT_KV_BYTES: u64 = 4 << 30;

/// Runs a model on the CPU, reading its weights in place.
pub struct CpuBackend {
    info: BackendInfo,
    decoder: Decoder,
    /// What the last step's forward pass left.
    last: ForwardOutput,
    /// For each of the last step's outputs.
    targets: Vec<Option<Token>>,
    softmaxes: Vec<Softmax>,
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
        let decoder = Decoder::new(weights, Device::new(cpu, Isa::best())?);

        let budget = options.kv_bytes.unwrap_or(DEFAULT_KV_BYTES);
        let pools = PoolSizes::plan(&spec, &options, budget, decoder.value_bytes());
        pools.check(&spec)?;

        let device = format!("cpu ({})", decoder.device.isa.name());
        let threads = decoder.device.thread_pool.threads();
        tracing::debug!(%device, threads, ?pools, "the CPU backend is ready");
        let info = BackendInfo { spec, options, pools, device, gpu: None };
        let (last, targets, softmaxes) = Default::default();
        Ok(Self { info, decoder, last, targets, softmaxes })
    }
}

impl Backend for CpuBackend {
    fn info(&self) -> &BackendInfo {
        &self.info
    }

    fn forward(&mut self, batch: &[BatchEntry<'_>]) -> Result<(), BackendError> {
        (self.last, self.targets, self.softmaxes) = Default::default();
        check::step(&self.info, batch)?;
        self.last = self.decoder.forward(batch, &self.info.options)?;
        self.targets.extend(batch.iter().flat_map(BatchEntry::outputs));
        Ok(())
    }

    fn sample(&mut self, rules: &[SamplingMetadata]) -> Result<Vec<Output>, BackendError> {
        rules.iter().try_for_each(|rules| check::sampling(&self.info.spec, rules))?;
        let rules = output_rules(&self.targets, rules)?;
        let mut results = vec![(Output::default(), Softmax::default()); rules.len()];
        let logits = self.last.logits.chunks_exact(self.info.spec.vocab_size);
        let tasks = rules.iter().zip(logits).zip(&mut results);
        let isa = self.decoder.device.isa;
        self.decoder.device.thread_pool.for_each(tasks, |((rules, logits), result)| {
            let softmax = Softmax::of(isa, logits);
            let token = match rules.forced {
                Some(token) => token,
                None if softmax.is_finite() => sample::sample(isa, logits, rules),
                None => 0,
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
        let best = logits::top(&self.last.logits[output * vocab..][..vocab], count);
        Ok(best.into_iter().map(|(token, logit)| (token, softmax.logprob(logit))).collect())
    }

    fn residual(&mut self, output: usize, hook: usize) -> Result<Vec<f32>, BackendError> {
        check::index("an output", output, self.softmaxes.len())?;
        check::index("a hook", hook, self.last.residuals.len())?;
        let width = self.info.spec.hidden_size;
        Ok(self.last.residuals[hook][output * width..][..width].to_vec())
    }

    fn workspace_output(&mut self, output: usize) -> Result<WorkspaceOutput, BackendError> {
        check::index("an output", output, self.last.workspace_outputs.len())?;
        self.last.workspace_outputs[output].clone().ok_or_else(|| {
            BackendError::Unsupported(format!("the workspace did not run for output {output}"))
        })
    }

    fn reading(&mut self, index: usize) -> Result<&[f32], BackendError> {
        check::index("a reading", index, self.last.readings.len())?;
        Ok(&self.last.readings[index])
    }

    fn unembed(&mut self, rows: &[f32]) -> Result<Vec<f32>, BackendError> {
        Ok(self.decoder.unembed(rows))
    }

    fn encode(&mut self, encoder: &Arc<Encoder>, rows: &[f32]) -> Result<Vec<f32>, BackendError> {
        Ok(self.decoder.device.encode(encoder, rows))
    }

    fn move_pages(
        &mut self,
        pool: CacheKind,
        moves: &[(PageId, PageId)],
        shift: i32,
    ) -> Result<(), BackendError> {
        check::moves(&self.info, pool, moves)?;
        let (pages, device) = self.decoder.pages(pool);
        for &(source, target) in moves {
            pages.copy(source, target);
        }
        if shift != 0 {
            let targets: Vec<PageId> = moves.iter().map(|&(_, target)| target).collect();
            let rotation = Rotation::shift(self.info.spec.rope_of(pool), shift);
            pages.rotate_keys(&device.thread_pool, &targets, &rotation);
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
