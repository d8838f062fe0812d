//! Launches that turn input projections into queries, keys and values.

use super::{Pass, Planner, pair};
use crate::model::DeviceLayer;
use crate::sizes::{Heads, mixed_floats};
use crate::source::{File, Kernel};

const WARPS: usize = 4;

impl Pass<'_> {
    /// Writes the queries and the cache, unless the projections' epilogue has.
    pub(super) fn heads(&mut self, index: usize, layer: &DeviceLayer) {
        let Planner { info, buffers, clamps, .. } = self.planner;
        let (spec, tokens) = (&info.spec, self.shape.tokens);
        let (own, windowed) = (Heads::of(spec, spec.layers[index]), self.planner.window(index).0);
        let (rotations, pages) = (self.planner.rotations(index), self.planner.cache(index).pages);
        let targets = [rotations, buffers.queries, pages, *clamps];
        if spec.student.is_some() {
            let args = [&[self.layout.tokens, buffers.mixed], &targets[..], &[windowed.into()]];
            let blocks = if tokens > 64 { 1 } else { (spec.heads * own.head_dim).div_ceil(512) };
            return self.push(
                "tpa",
                Kernel::new(File::Tpa, 256, &[]),
                [tokens, blocks, 1],
                args.concat(),
            );
        }
        if mixed_floats(spec) == 0 {
            return;
        }
        let heads = spec.heads + if spec.shares_kv(index) { 0 } else { 2 * own.kv_heads };
        let gates = if spec.attention_gate { spec.heads * own.head_dim } else { 0 };
        let growth = spec.query_growth.map_or(0, |it| pair(it.beta.to_bits() as usize, it.period));
        let inputs = [self.layout.tokens, buffers.mixed + 4 * gates as u64, layer.head_norms];
        let args = [&inputs[..], &targets, &[pair(windowed.into(), heads), growth]].concat();
        let defines = [("WARPS", WARPS), ("VALUE_NORM", spec.value_norm.into())];
        let kernel = Kernel::new(File::Heads, 32 * WARPS, &[&defines[..], &own.defines()].concat());
        self.push("heads", kernel, [tokens, heads.div_ceil(WARPS), 1], args);
    }
}
