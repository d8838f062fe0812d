//! Launches of a student's TPA and KDA layers.

use super::{Pass, Planner, Role, pair};
use crate::model::student::DeviceMixer;
use crate::source::{File, Kernel, output_stride};

impl Pass<'_> {
    /// From the normed residual to the input of the output projection.
    pub(super) fn mix(&mut self, layer: usize, mixer: &DeviceMixer) {
        let Planner { info, model, buffers, .. } = self.planner;
        let (spec, sizes) = (&info.spec, info.spec.student.unwrap_or_default());
        let defines = [
            ("QUERY_RANK", sizes.ranks[0]),
            ("KEY_RANK", sizes.ranks[1]),
            ("VALUE_RANK", sizes.ranks[2]),
            ("TAPS", sizes.taps),
            ("MIXED_STRIDE", output_stride(mixer.inputs.rows)),
        ];
        let (cache, tokens) = (self.planner.cache(layer).pages, self.shape.tokens);
        let (token_info, seqs) = (self.layout.tokens, self.layout.decode_spans);
        self.matmul(Role::Mixer, &mixer.inputs);

        if let Some(tensors) = mixer.kda {
            let own = [token_info, seqs, buffers.mixed, cache, buffers.steps, buffers.attended];
            let args = [&own[..], &tensors, &[self.planner.clamps]].concat();
            let prepare = Kernel::new(File::KdaPrepare, spec.head_dim, &defines);
            self.push("kda_prepare", prepare, [tokens, spec.heads, 1], args.clone());
            let scan = Kernel::new(File::KdaScan, 4 * spec.head_dim, &defines);
            return self.push("kda_scan", scan, [self.shape.decode_spans, spec.heads, 1], args);
        }
        let (windowed, window) = self.planner.window(layer);
        let args = vec![
            token_info,
            seqs,
            self.layout.lists,
            buffers.mixed,
            buffers.rotations,
            cache,
            model.layers[self.layer].sinks,
            buffers.attended,
            pair(windowed.into(), window),
            self.planner.clamps,
        ];
        let store = Kernel::new(File::TpaStore, 256, &defines);
        self.push("tpa_store", store, [tokens, 1, 1], args.clone());
        // A window of 128 lies in five pages.
        let warps = self.tuned("tpa_attend", "attention_warps", 5);
        let mut attend = Kernel::new(File::TpaAttend, 32 * warps, &defines);
        attend.defines.push(("WARPS", warps));
        self.push("tpa_attend", attend, [tokens, spec.heads, 1], args);
    }
}
