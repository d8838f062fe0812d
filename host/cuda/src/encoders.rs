//! Device copies of SAE encoders.

use std::sync::{Arc, Weak};

use half::f16;
use rayon::prelude::*;
use ws_core::{Encoder, MAX_ROWS};

use crate::driver::{Address, Buffer, Gpu, Result};
use crate::kernels::KernelCache;
use crate::source::{File, Kernel, Launch, pair};

const THREADS: usize = 256;

struct DeviceEncoder {
    source: Weak<Encoder>,
    weights: Buffer,
    rows: Buffer,
    inputs: Buffer,
    outputs: Buffer,
}

impl DeviceEncoder {
    fn upload(gpu: &Arc<Gpu>, encoder: &Arc<Encoder>) -> Result<Self> {
        let (features, values) = (encoder.bias.len(), encoder.weights.len());
        let hidden = values / features;
        let copy = Self {
            source: Arc::downgrade(encoder),
            weights: Buffer::new(gpu, 2 * values)?,
            rows: Buffer::new(gpu, 8 * features)?,
            inputs: Buffer::new(gpu, 4 * MAX_ROWS * hidden)?,
            outputs: Buffer::new(gpu, 4 * MAX_ROWS * features)?,
        };
        let mut weights = vec![f16::ZERO; values];
        // Each row has a scale, since weights that were trained on large activations are tiny.
        let narrow = |((out, row), &bias): ((&mut [f16], &[f32]), &f32)| {
            let scale = row.iter().fold(f32::MIN_POSITIVE, |peak, value| peak.max(value.abs()));
            out.iter_mut().zip(row).for_each(|(out, value)| *out = f16::from_f32(value / scale));
            [scale, bias]
        };
        let rows = weights.par_chunks_mut(hidden).zip(encoder.weights.par_chunks(hidden));
        let rows: Vec<[f32; 2]> = rows.zip(&encoder.bias).map(narrow).collect();
        gpu.upload(copy.weights.address, &weights)?;
        gpu.upload(copy.rows.address, &rows).map(|()| copy)
    }
}

/// `operands` are the pointers of `encode.cu`'s arguments.
pub fn launch(operands: [Address; 4], features: usize, rows: usize) -> Launch {
    Launch {
        stage: "encode",
        kernel: Kernel::new(File::Encode, THREADS, &[("THREADS", THREADS), ("MAX_ROWS", MAX_ROWS)]),
        grid: [features.div_ceil(THREADS / 32), 1, 1],
        args: [&operands[..], &[pair(features, rows)]].concat(),
    }
}

/// One copy of each encoder that has been used and is still alive.
#[derive(Default)]
pub struct Encoders(Vec<DeviceEncoder>);

impl Encoders {
    pub fn encode(
        &mut self,
        gpu: &Arc<Gpu>,
        kernels: &KernelCache,
        encoder: &Arc<Encoder>,
        rows: &[f32],
    ) -> Result<Vec<f32>> {
        gpu.bind()?;
        self.0.retain(|copy| copy.source.strong_count() > 0);
        let copy = match self.0.iter().position(|copy| copy.source.as_ptr() == Arc::as_ptr(encoder))
        {
            Some(index) => &self.0[index],
            None => self.0.push_mut(DeviceEncoder::upload(gpu, encoder)?),
        };
        let features = encoder.bias.len();
        let count = rows.len() * features / encoder.weights.len();
        gpu.upload(copy.inputs.address, rows)?;
        let operands = [&copy.weights, &copy.rows, &copy.inputs, &copy.outputs];
        kernels.queue(&[launch(operands.map(|buffer| buffer.address), features, count)], None)?;
        let mut encoded = vec![0.0; count * features];
        gpu.download(copy.outputs.address, &mut encoded).map(|()| encoded)
    }
}
