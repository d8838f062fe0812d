//! Has the CPU run the experts that stay in host memory.

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use ws_cpu::CpuExperts;

use crate::driver::{Gpu, Result};
use crate::pack::CHUNK;
use crate::pass::Planner;
use crate::source::output_stride;

fn unpadded(rows: &[f32], stride: usize, width: usize) -> Vec<f32> {
    rows.chunks(stride).flat_map(|row| &row[..width]).copied().collect()
}

/// Waits for a layer's normed residual and router, and sends back one part for each token.
pub fn run(
    experts: &CpuExperts,
    gpu: &Gpu,
    planner: &Planner,
    layer: usize,
    tokens: usize,
) -> Result<()> {
    let (spec, buffers) = (&planner.info.spec, &planner.buffers);
    let strides = (spec.hidden_size.next_multiple_of(CHUNK), output_stride(spec.experts));
    let (mut normed, mut logits) = (vec![0u16; tokens * strides.0], vec![0f32; tokens * strides.1]);
    gpu.download(buffers.normed, &mut normed)?;
    gpu.download(buffers.router_logits, &mut logits)?;
    let input =
        unpadded(&normed.reinterpret_cast::<f16>().to_f32_vec(), strides.0, spec.hidden_size);
    let output = experts.run(layer, &unpadded(&logits, strides.1, spec.experts), &input);
    gpu.upload(buffers.parts, &output)
}
