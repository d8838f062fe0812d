//! What comes back from a step: the draws always, the rest only when asked for.
//!
//! The first question after a step fetches the answer for all of its outputs, so a batch of
//! curious guests costs one transfer.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use ws_model::{BackendInfo, Output, Token};

use crate::driver::{Address, Gpu, Pinned, Result};
use crate::kernels::Kernels;
use crate::pass::Planner;
use crate::source::output_stride;

/// Candidates that `top.cu` can list for one output.
pub const LIST_LENGTH: usize = 1023;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Drawn {
    token: Token,
    logprob: f32,
    entropy: f32,
    /// What to take from a logit to get its logprob.
    log_total: f32,
}

pub struct Readback {
    gpu: Arc<Gpu>,
    outputs: usize,
    drawn: Pinned<Drawn>,
    lists: Pinned<[u32; 2]>,
    /// How many of the best tokens the lists are known to hold.
    listed: usize,
    residuals: Pinned<f32>,
    fetched_hooks: Vec<usize>,
}

impl Readback {
    pub fn new(gpu: &Arc<Gpu>, info: &BackendInfo) -> Result<Self> {
        let outputs = info.options.max_outputs();
        Ok(Self {
            gpu: gpu.clone(),
            outputs: 0,
            drawn: Pinned::new(gpu, outputs)?,
            lists: Pinned::new(gpu, outputs * (1 + LIST_LENGTH))?,
            listed: 0,
            residuals: Pinned::new(
                gpu,
                info.options.hooked_layers.len() * outputs * info.spec.hidden_size,
            )?,
            fetched_hooks: Vec::new(),
        })
    }

    pub fn drawn_address(&self) -> Address {
        self.drawn.address()
    }

    /// Waits for the step, and returns its outputs.
    pub fn collect(&mut self, outputs: usize) -> Result<Vec<Output>> {
        (self.outputs, self.listed) = (outputs, 0);
        self.fetched_hooks.clear();
        self.gpu.synchronize()?;
        let drawn = self.drawn.values()[..outputs].iter();
        Ok(drawn
            .map(|drawn| Output {
                token: drawn.token,
                logprob: drawn.logprob,
                entropy: drawn.entropy,
            })
            .collect())
    }

    pub fn top(
        &mut self,
        planner: &Planner,
        kernels: &Kernels,
        output: usize,
        count: usize,
    ) -> Result<Vec<(Token, f32)>> {
        let vocab = planner.info.spec.vocab_size;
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
        let log_total = self.drawn.values()[output].log_total;
        Ok(best.iter().take(count).map(|&(token, logit)| (token, logit - log_total)).collect())
    }

    pub fn residual(&mut self, planner: &Planner, output: usize, hook: usize) -> Result<Vec<f32>> {
        let hidden = planner.info.spec.hidden_size;
        let first = hook * planner.info.options.max_outputs() * hidden;
        let residuals = &mut self.residuals.values()[first..][..self.outputs * hidden];
        if !self.fetched_hooks.contains(&hook) {
            self.gpu.download(planner.buffers.captured + 4 * first as u64, residuals)?;
            self.fetched_hooks.push(hook);
        }
        Ok(residuals[output * hidden..][..hidden].to_vec())
    }
}
