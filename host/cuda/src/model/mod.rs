//! A model's weights on the device, fused and ordered for the kernels' epilogues. The address of
//! anything that a model lacks is 0.

pub mod heads;
mod matrix;
mod recurrent;

use std::ops::Range;

use ws_core::{CacheKind, LoraTarget, ModelSpec};
use ws_model::{Expert, Layer, Matrix, Mixer, Weights};

pub use self::matrix::{DeviceMatrix, upload_groups};
use self::matrix::{Row, upload, upload_plain, upload_stack};
use crate::arena::Arena;
use crate::driver::{Address, Result};
use crate::sizes::recurrence;

/// What one device leaves in host memory.
#[derive(Clone, Copy, Default)]
pub struct Offload {
    /// The experts of so many of its first layers.
    pub layers: usize,
    /// Whether those also get a packed copy there, which kernels can read.
    pub is_pinned: bool,
    /// The embeddings that are only looked up.
    pub tables: bool,
}

/// A gated block, or one for each expert.
pub struct FeedForward {
    /// Each gate row, then its up row.
    pub gate_up: DeviceMatrix,
    pub down: DeviceMatrix,
}

/// A dense block beside a layer's experts: a shared expert, or a dense branch.
pub struct Side {
    pub block: FeedForward,
    /// A shared expert's row, in F32.
    pub share: Address,
    /// A dense branch's gains: for its input, the router's, its output and the experts'.
    pub norms: Option<[Address; 4]>,
}

/// As [`ws_model::EmbeddingBlock`].
pub struct EmbeddingBlock {
    pub gate: DeviceMatrix,
    pub down: DeviceMatrix,
    pub norm: Address,
}

/// As [`ws_model::LayerEmbeddings`].
pub struct LayerEmbeddings {
    pub table: DeviceMatrix,
    pub projection: DeviceMatrix,
    pub norm: Address,
}

pub struct DeviceLayer {
    pub attention_norm: Address,
    /// The mixer's input projections, one after another.
    pub inputs: Vec<DeviceMatrix>,
    /// The gains of a query head and of a key head, in the rows' order.
    pub head_norms: Address,
    pub recurrent: Option<Vec<Address>>,
    pub output: DeviceMatrix,
    pub sinks: Address,
    pub post_norms: [Address; 2],
    pub expert_norm: Address,
    pub router: Option<DeviceMatrix>,
    /// None if only the CPU can run them.
    pub experts: Option<FeedForward>,
    pub is_offloaded: bool,
    pub side: Option<Side>,
    pub embedding_block: Option<EmbeddingBlock>,
    pub scalar: Option<f32>,
}

/// Some consecutive layers, with the embedding if they are the first and the head if the last.
pub struct DeviceModel {
    pub embedding: Option<DeviceMatrix>,
    pub layer_embeddings: Option<LayerEmbeddings>,
    /// Indexed by [`CacheKind`].
    pub frequencies: Vec<Address>,
    /// The gains of a norm that has none.
    pub ones: Address,
    pub layers: Vec<DeviceLayer>,
    pub output_norm: Address,
    pub head: Option<DeviceMatrix>,
}

fn dequantized(matrix: &Matrix) -> Vec<f32> {
    let mut values = vec![0.0; matrix.rows() * matrix.cols()];
    let rows = values.chunks_exact_mut(matrix.cols()).enumerate();
    rows.for_each(|(row, out)| matrix.dequantize_row(row, out));
    values
}

fn upload_inputs(
    arena: &mut Arena,
    spec: &ModelSpec,
    index: usize,
    mixer: &Mixer,
) -> Result<Vec<DeviceMatrix>> {
    let linears = mixer.inputs();
    let rows: Vec<_> = match mixer {
        Mixer::Delta(_) | Mixer::Tpa(_) | Mixer::Kda(_) => (linears.into_iter())
            .flat_map(|linear| (0..linear.weight.rows()).map(|row| Row::of(linear, row)))
            .collect(),
        _ => (heads::input_rows(spec, index).into_iter())
            .map(|(target, row)| {
                Row::of(linears[target as usize - LoraTarget::Query as usize], row)
            })
            .collect(),
    };
    upload_stack(arena, &rows)
}

impl FeedForward {
    /// `factors` multiply the experts' results, if there are any.
    fn upload(arena: &mut Arena, experts: &[Expert], factors: &[f32]) -> Result<Self> {
        let (hidden, inner) = (experts[0].down.weight.rows(), experts[0].down.weight.cols());
        Ok(Self {
            gate_up: upload(arena, experts.len(), 2 * inner, |expert, row| {
                let Expert { gate, up, .. } = &experts[expert];
                Row::of(if row % 2 == 0 { gate } else { up }, row / 2)
            })?,
            down: upload(arena, experts.len(), hidden, |expert, row| Row {
                factor: factors.get(expert).copied().unwrap_or(1.0),
                ..Row::of(&experts[expert].down, row)
            })?,
        })
    }
}

impl Side {
    fn upload(arena: &mut Arena, layer: &Layer) -> Result<Option<Self>> {
        let (expert, share, norms) = match (&layer.shared_expert, &layer.dense_branch) {
            (Some(shared), _) => {
                (&shared.expert, arena.copy_of(&dequantized(&shared.share.weight))?, None)
            }
            (None, Some(branch)) => {
                let [dense, routed] = &branch.post_norms;
                let [own, router, dense, routed] =
                    [&branch.norm, &branch.router_norm, dense, routed].map(|it| arena.copy_of(it));
                (&branch.expert, 0, Some([own?, router?, dense?, routed?]))
            }
            (None, None) => return Ok(None),
        };
        let block = FeedForward::upload(arena, std::slice::from_ref(expert), &[])?;
        Ok(Some(Self { block, share, norms }))
    }
}

impl DeviceLayer {
    fn upload(
        arena: &mut Arena,
        weights: &Weights,
        index: usize,
        is_offloaded: bool,
        is_pinned: bool,
    ) -> Result<Self> {
        let (spec, layer) = (&weights.spec, &weights.layers[index]);
        let head_norms = layer.head_norms.as_ref().map(|gains| {
            let stored = gains.concat();
            Vec::from_iter((0..stored.len()).map(|row| stored[heads::stored_row(spec, index, row)]))
        });
        let mut copy = |values: Option<&Vec<f32>>| values.map_or(Ok(0), |it| arena.copy_of(it));
        let (head_norms, sinks) = (copy(head_norms.as_ref())?, copy(layer.sinks.as_ref())?);
        let [first, second] =
            [0, 1].map(|half| copy(layer.post_norms.as_ref().map(|it| &it[half])));
        let factors = layer.dense_branch.as_ref().map_or(&[][..], |own| &own.expert_scales);
        let experts = (!is_offloaded || is_pinned).then(|| {
            arena.placing(is_offloaded, |arena| FeedForward::upload(arena, &layer.experts, factors))
        });
        let embedding_block = layer.embedding_block.as_ref().map(|block| -> Result<_> {
            Ok(EmbeddingBlock {
                gate: upload_groups(arena, 1, &block.gate)?,
                down: upload_groups(arena, 1, &block.down)?,
                norm: arena.copy_of(&block.norm)?,
            })
        });
        let recurrent = recurrence(spec).map(|sizes| recurrent::upload(arena, sizes, &layer.mixer));
        Ok(Self {
            attention_norm: arena.copy_of(&layer.attention_norm)?,
            inputs: upload_inputs(arena, spec, index, &layer.mixer)?,
            head_norms,
            recurrent: recurrent.transpose()?.flatten(),
            output: upload_groups(arena, 1, &layer.output)?,
            sinks,
            post_norms: [first?, second?],
            expert_norm: arena.copy_of(&layer.expert_norm)?,
            router: layer.router.as_ref().map(|it| upload_groups(arena, 1, it)).transpose()?,
            experts: experts.transpose()?,
            is_offloaded,
            side: Side::upload(arena, layer)?,
            embedding_block: embedding_block.transpose()?,
            scalar: layer.scalar,
        })
    }
}

impl DeviceModel {
    pub fn upload(
        arena: &mut Arena,
        weights: &Weights,
        layers: Range<usize>,
        offload: Offload,
    ) -> Result<Self> {
        let (spec, is_on_host) = (&weights.spec, offload.tables && weights.head.is_some());
        let embedding = (layers.start == 0)
            .then(|| arena.placing(is_on_host, |arena| upload_plain(arena, &weights.embedding)))
            .transpose()?;
        let head = match (&weights.head, embedding) {
            _ if layers.end < weights.layers.len() => None,
            (None, Some(tied)) => Some(tied),
            (head, _) => Some(upload_plain(arena, head.as_ref().unwrap_or(&weights.embedding))?),
        };
        let layer_embeddings = weights.layer_embeddings.as_ref().map(|own| -> Result<_> {
            Ok(LayerEmbeddings {
                table: arena.placing(offload.tables, |arena| upload_plain(arena, &own.table))?,
                projection: upload_groups(arena, 1, &own.projection)?,
                norm: arena.copy_of(&own.norm)?,
            })
        });
        let frequencies = CacheKind::ALL.map(|kind| {
            // Pairs beyond the rotary ones turn by an angle of 0.
            let mut frequencies = spec.rope_of(kind).frequencies.clone();
            frequencies.resize(spec.heads_of(kind).head_dim / 2, 0.0);
            arena.copy_of(&frequencies)
        });
        Ok(Self {
            embedding,
            layer_embeddings: layer_embeddings.transpose()?,
            head,
            frequencies: frequencies.into_iter().collect::<Result<_>>()?,
            ones: arena.copy_of(&vec![1f32; spec.hidden_size])?,
            layers: layers
                .enumerate()
                .map(|(own, index)| {
                    DeviceLayer::upload(
                        arena,
                        weights,
                        index,
                        own < offload.layers,
                        offload.is_pinned,
                    )
                })
                .collect::<Result<_>>()?,
            output_norm: arena.copy_of(&weights.output_norm)?,
        })
    }
}
