//! Launches for a token's embeddings: the ordinary one, and those of each layer.

use ws_core::CacheKind;

use super::matmul::Role;
use super::norm::ROW_THREADS;
use super::{Pass, Planner, pair};
use crate::driver::Address;
use crate::model::{DeviceMatrix, EmbeddingBlock};
use crate::sizes::{Heads, mixed_floats};
use crate::source::{File, Kernel, with_float};

/// A table, and where its rows go after scaling.
#[derive(Clone, Copy)]
struct Lookup {
    table: DeviceMatrix,
    width: usize,
    scale: f32,
    output: Address,
}

impl Pass<'_> {
    /// Starts the residual if this device has the first layer, and works out the rotations.
    pub(super) fn embed(&mut self) {
        let Planner { model, info, buffers, .. } = self.planner;
        let spec = &info.spec;
        let (width, scale, output) = (spec.hidden_size, spec.embedding_scale, buffers.residual);
        let lookup = model.embedding.map(|table| Lookup { table, width, scale, output });
        self.look_up(lookup, Some(CacheKind::Full));
        if buffers.rotations[1] != buffers.rotations[0] {
            self.look_up(None, Some(CacheKind::Window));
        }
        let Some(own) = &model.layer_embeddings else { return };
        let (size, output) = (spec.layer_embedding_size, buffers.layer_embeddings);
        let (width, scale) = (spec.layers.len() * size, (size as f32).sqrt());
        self.look_up(Some(Lookup { table: own.table, width, scale, output }), None);
        self.layer_embedding(&own.projection, 0, Some(own.norm));
    }

    /// Leaves a layer's update of the residual in one part, after adding the `parts` before it.
    pub(super) fn embedding_block(&mut self, block: &EmbeddingBlock, parts: usize) -> usize {
        let Planner { info, buffers, .. } = self.planner;
        self.layer_embedding(&block.gate, parts, None);
        let (input, output, stride) =
            (buffers.gated_embedding, buffers.parts, info.spec.hidden_size);
        let role = Role::Stored { stage: "embedding_down", input, output, stride };
        let parts = self.matmul(role, &block.down);
        self.join(parts, None, block.norm);
        parts
    }

    fn look_up(&mut self, lookup: Option<Lookup>, rotated: Option<CacheKind>) {
        let Planner { model, info, buffers, .. } = self.planner;
        let kind = rotated.unwrap_or(CacheKind::Full);
        let rope = info.spec.rope_of(kind);
        let args = vec![
            lookup.map_or(0, |own| own.table.weights),
            lookup.map_or(0, |own| own.table.row_info),
            self.layout.tokens,
            rotated.map_or(0, |kind| model.frequencies[kind as usize]),
            buffers.rotations[kind as usize],
            lookup.map_or(0, |own| own.output),
            with_float(rope.frequencies.len(), rope.scale),
            lookup.map_or(0, |own| own.scale.to_bits().into()),
        ];
        let (codec, width) = lookup.map_or((0, 0), |own| (own.table.codec as usize, own.width));
        let heads = Heads::of(&info.spec, kind).defines();
        let defines = [&[("CODEC", codec), ("WIDTH", width)], &heads[..]].concat();
        self.push(
            "embed",
            Kernel::new(File::Embed, 256, &defines),
            [self.shape.tokens, 1, 1],
            args,
        );
    }

    /// Multiplies the residual by `matrix`. With a `gain`, joins the result to every layer's
    /// embedding; otherwise gates this layer's by it.
    fn layer_embedding(&mut self, matrix: &DeviceMatrix, parts: usize, gain: Option<Address>) {
        let Planner { model, info, buffers, clamps, .. } = self.planner;
        let (spec, stage) = (&info.spec, "layer_embedding");
        self.norm("embedding_norm", model.ones, parts);
        let (input, output, stride) = (buffers.normed, buffers.mixed, mixed_floats(spec));
        self.matmul(Role::Stored { stage: "embedding_product", input, output, stride }, matrix);
        let defines = [
            ("THREADS", ROW_THREADS),
            ("WIDTH", spec.layer_embedding_size),
            ("LAYERS", spec.layers.len()),
            ("JOINS", gain.is_some().into()),
        ];
        let inputs = [self.residual, buffers.mixed, buffers.layer_embeddings, gain.unwrap_or(0)];
        let args = [&inputs[..], &[buffers.gated_embedding, *clamps, pair(self.layer, 0)]].concat();
        let grid = [self.shape.tokens, gain.map_or(1, |_| spec.layers.len()), 1];
        self.push(stage, Kernel::new(File::LayerEmbedding, ROW_THREADS, &defines), grid, args);
    }
}
