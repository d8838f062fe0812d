//! What comes back from a step: the sampled tokens always, and the rest on request.
//!
//! The first request after a step fetches the data for all of its outputs, so any number of guests
//! cost one transfer.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use ws_core::{BackendInfo, Output, Token};

use crate::driver::{Address, Gpu, Pinned, Result};
use crate::kernels::KernelCache;
use crate::pass::Planner;
use crate::source::{LIST_LENGTH, output_stride};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Sampled {
    token: Token,
    logprob: f32,
    entropy: f32,
    /// What to subtract from a logit to get its logprob.
    log_total: f32,
}

pub struct Readback {
    gpu: Arc<Gpu>,
    outputs: usize,
    sampled: Pinned<Sampled>,
    lists: Pinned<[u32; 2]>,
    /// How many of the best tokens the lists are known to hold.
    listed: usize,
    residuals: Pinned<f32>,
    fetched_hooks: Vec<usize>,
    /// A flag for the step, then one for each of its tokens.
    clamps: Pinned<u32>,
}

impl Readback {
    pub fn new(gpu: &Arc<Gpu>, info: &BackendInfo) -> Result<Self> {
        let (outputs, hooks) = (info.options.max_outputs(), info.options.hooked_layers.len());
        Ok(Self {
            gpu: gpu.clone(),
            outputs: 0,
            sampled: Pinned::new(gpu, outputs)?,
            lists: Pinned::new(gpu, outputs * (1 + LIST_LENGTH))?,
            listed: 0,
            residuals: Pinned::new(gpu, hooks * outputs * info.spec.hidden_size)?,
            fetched_hooks: Vec::new(),
            clamps: Pinned::new(gpu, 1 + info.options.max_step_tokens)?,
        })
    }

    /// Where kernels put the sampled tokens and the clamp flags.
    pub fn addresses(&self) -> (Address, Address) {
        (self.sampled.address(), self.clamps.address())
    }

    /// The tokens that kernels have flagged since the last call.
    pub fn take_clamped_tokens(&mut self) -> Vec<usize> {
        let flags = self.clamps.values();
        if flags[0] == 0 {
            return Vec::new();
        }
        let tokens = (0..flags.len() - 1).filter(|token| flags[1 + token] != 0).collect();
        flags.fill(0);
        tokens
    }

    pub fn set_clamped_tokens(&mut self, tokens: &[usize]) {
        let flags = self.clamps.values();
        flags.fill(0);
        tokens.iter().for_each(|token| (flags[0], flags[1 + token]) = (1, 1));
    }

    /// Drops what was fetched for the last step.
    pub fn begin(&mut self, outputs: usize) {
        (self.outputs, self.listed) = (outputs, 0);
        self.fetched_hooks.clear();
    }

    pub fn outputs(&mut self) -> Vec<Output> {
        let output =
            |&Sampled { token, logprob, entropy, .. }: &Sampled| Output { token, logprob, entropy };
        self.sampled.values()[..self.outputs].iter().map(output).collect()
    }

    pub fn top(
        &mut self,
        planner: &Planner,
        kernels: &KernelCache,
        output: usize,
        count: usize,
    ) -> Result<Vec<(Token, f32)>> {
        let vocab = planner.info.spec.vocab_size;
        self.gpu.bind()?;
        if count > self.listed {
            let wanted = count.max(32);
            kernels.queue(&[planner.top(self.outputs, wanted, self.lists.address())], None)?;
            self.gpu.synchronize()?;
            self.listed = wanted;
        }
        let list = &self.lists.values()[output * (1 + LIST_LENGTH)..][..1 + LIST_LENGTH];
        let mut best: Vec<_> = match list.get(1..=list[0][0] as usize) {
            Some(list) => {
                list.iter().map(|&[token, logit]| (token, f32::from_bits(logit))).collect()
            }
            // Only a great many equal logits overflow the list.
            None => {
                let mut logits = vec![0f32; vocab];
                self.gpu.download(
                    planner.buffers.logits + (output * output_stride(vocab) * 4) as u64,
                    &mut logits,
                )?;
                (0..).zip(logits).collect()
            }
        };
        best.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
        let log_total = self.sampled.values()[output].log_total;
        Ok(best.iter().take(count).map(|&(token, logit)| (token, logit - log_total)).collect())
    }

    pub fn residual(&mut self, planner: &Planner, output: usize, hook: usize) -> Result<Vec<f32>> {
        let hidden = planner.info.spec.hidden_size;
        let first = hook * planner.info.options.max_outputs() * hidden;
        let residuals = &mut self.residuals.values()[first..][..self.outputs * hidden];
        if !self.fetched_hooks.contains(&hook) {
            self.gpu.bind()?;
            self.gpu.download(planner.buffers.captured + 4 * first as u64, residuals)?;
            self.fetched_hooks.push(hook);
        }
        Ok(residuals[output * hidden..][..hidden].to_vec())
    }
}
