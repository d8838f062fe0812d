//! Launches that make a layer's queries, keys and values.

use ws_core::ModelSpec;

use super::{Pass, Planner, Role, pair};
use crate::model::DeviceLayer;
use crate::source::{File, Kernel};

const WARPS: usize = 4;

/// The F32 numbers for each token that the projections leave for `heads.cu`; 0 if their own
/// epilogue can finish the heads.
pub fn staged_floats(spec: &ModelSpec) -> usize {
    let is_staged = spec.head_norms || spec.query_growth.is_some();
    if is_staged { (spec.heads + 2 * spec.kv_heads) * spec.head_dim } else { 0 }
}

impl Pass<'_> {
    /// From the normed residual to the queries and the cache.
    pub(super) fn heads(&mut self, index: usize, layer: &DeviceLayer) {
        let mut first_row = 0;
        for matrix in &layer.qkv {
            self.matmul(Role::Qkv { layer: index, first_row }, matrix);
            first_row += matrix.rows;
        }
        let Planner { info, buffers, .. } = self.planner;
        let spec = &info.spec;
        let heads = staged_floats(spec) / spec.head_dim;
        if heads == 0 {
            return;
        }
        let growth = spec.query_growth;
        let args = vec![
            self.layout.tokens,
            buffers.mixed,
            layer.head_norms,
            buffers.rotations,
            buffers.queries,
            self.planner.cache(index).pages,
            self.planner.clamps,
            pair(self.planner.window(index).0.into(), 0),
            growth.map_or(0, |growth| pair(growth.beta.to_bits() as usize, growth.period)),
        ];
        let kernel = Kernel::new(File::Heads, 32 * WARPS, &[("WARPS", WARPS)]);
        self.push("heads", kernel, [self.shape.tokens, heads.div_ceil(WARPS), 1], args);
    }
}
