//! A model's weights on the device, fused and ordered for the kernels' epilogues.

pub mod student;

use std::ops::Range;

use rayon::prelude::*;
use ws_core::{BackendError, ModelSpec, Pairing};
use ws_model::{Layer, Linear, Matrix, Mixer, Weights};

use self::student::DeviceMixer;
use crate::arena::Arena;
use crate::driver::{Address, Result};
use crate::pack::{CHUNK, Codec, Packer, TILE};

/// Bytes that are packed on the host before they are sent.
const BATCH_BYTES: usize = 32 << 20;

/// A packed matrix, or one for each expert.
#[derive(Clone, Copy, Debug)]
pub struct DeviceMatrix {
    pub codec: Codec,
    /// Of one expert.
    pub rows: usize,
    pub chunks: usize,
    pub weights: Address,
    /// For each pair of rows: two scales, then two biases.
    pub row_info: Address,
}

impl DeviceMatrix {
    /// Of one expert's weights.
    pub fn bytes(&self) -> usize {
        self.tiles() * self.chunks * self.codec.chunk_bytes()
    }

    pub fn tiles(&self) -> usize {
        self.rows.div_ceil(TILE)
    }
}

pub struct DeviceLayer {
    pub attention_norm: Address,
    /// Query, key and value rows, with rotary pairs adjacent. A change of type starts a new matrix.
    pub qkv: Vec<DeviceMatrix>,
    /// The gains of a query head and of a key head, in the rows' order; 0 if there are none.
    pub head_norms: Address,
    /// A student's layer has this instead.
    pub mixer: Option<DeviceMixer>,
    pub output: DeviceMatrix,
    pub sinks: Address,
    pub expert_norm: Address,
    pub router: Option<DeviceMatrix>,
    /// Each gate row, then its up row.
    pub gate_up: DeviceMatrix,
    pub down: DeviceMatrix,
}

/// Some consecutive layers, with the embedding if they are the first and the head if the last.
pub struct DeviceModel {
    pub embedding: Option<DeviceMatrix>,
    pub frequencies: Address,
    pub layers: Vec<DeviceLayer>,
    pub output_norm: Address,
    pub head: Option<DeviceMatrix>,
}

/// Where a packed row comes from: a matrix, a row of it, and that row's bias.
type RowSource<'a> = (&'a Matrix, usize, f32);

fn row_of(linear: &Linear, row: usize) -> RowSource<'_> {
    (&linear.weight, row, linear.bias.as_ref().map_or(0.0, |bias| bias[row]))
}

fn codec_of(linear: &Linear) -> Codec {
    Codec::of(linear.weight.dtype())
}

/// Packs and uploads `experts` matrices of `rows` rows, where `source(expert, row)` finds each row.
fn upload<'a>(
    arena: &mut Arena,
    experts: usize,
    rows: usize,
    source: impl Fn(usize, usize) -> RowSource<'a> + Sync,
) -> Result<DeviceMatrix> {
    let first = source(0, 0).0;
    // Rows of fused matrices share tiles. If their types differ, F16 holds them all.
    let codec = Some(Codec::of(first.dtype()))
        .filter(|&codec| (0..rows).all(|row| codec == Codec::of(source(0, row).0.dtype())))
        .unwrap_or(Codec::F16);
    let (tiles, chunks) = (rows.div_ceil(TILE), first.cols().div_ceil(CHUNK));
    let (all_tiles, tile_bytes) = (experts * tiles, chunks * codec.chunk_bytes());
    let (weights, row_info) =
        (arena.zeroed(all_tiles * tile_bytes)?, arena.zeroed(all_tiles * TILE * 8)?);
    let matrix = DeviceMatrix { codec, rows, chunks, weights, row_info };
    if arena.is_dry_run() {
        return Ok(matrix);
    }

    let batch = BATCH_BYTES.div_ceil(tile_bytes).min(all_tiles);
    let mut packed = vec![0u8; batch * tile_bytes];
    let mut info = vec![[0f32; 2 * TILE]; all_tiles];
    for (number, info) in info.chunks_mut(batch).enumerate() {
        let packed = &mut packed[..info.len() * tile_bytes];
        packed.par_chunks_mut(tile_bytes).zip(info).enumerate().for_each_init(
            || Packer::new(codec, first.cols()),
            |packer, (index, (tile, info))| {
                tile.fill(0);
                let index = number * batch + index;
                for (tile_row, row) in (index % tiles * TILE..rows).take(TILE).enumerate() {
                    let (matrix, row, bias) = source(index / tiles, row);
                    let at = tile_row / 2 * 4 + tile_row % 2;
                    (info[at], info[at + 2]) = (packer.pack(matrix, row, tile, tile_row), bias);
                }
            },
        );
        arena.write(weights + (number * batch * tile_bytes) as u64, packed)?;
    }
    arena.write(row_info, &info)?;
    Ok(matrix)
}

/// Cuts a matrix into `groups` of as many rows each.
pub fn upload_groups(arena: &mut Arena, groups: usize, linear: &Linear) -> Result<DeviceMatrix> {
    let rows = linear.weight.rows() / groups;
    upload(arena, groups, rows, |group, row| row_of(linear, group * rows + row))
}

/// Stacks matrices that have the same inputs.
fn upload_stack(arena: &mut Arena, linears: &[&Linear]) -> Result<DeviceMatrix> {
    let rows =
        linears.iter().flat_map(|linear| (0..linear.weight.rows()).map(|row| row_of(linear, row)));
    let rows: Vec<_> = rows.collect();
    upload(arena, 1, rows.len(), |_, row| rows[row])
}

/// The checkpoint's query or key row that the device keeps at `row`. Scores do not change if queries
/// and keys are permuted alike, so the device keeps rotary pairs adjacent.
fn stored_row(spec: &ModelSpec, row: usize) -> usize {
    let (dim, pairs) = (row % spec.head_dim, spec.rope.frequencies.len());
    if spec.rope.pairing == Pairing::Adjacent || dim >= 2 * pairs {
        return row;
    }
    row - dim + dim / 2 + dim % 2 * pairs
}

fn upload_head_norms(arena: &mut Arena, spec: &ModelSpec, layer: &Layer) -> Result<Address> {
    let Some([query, key]) = &layer.head_norms else { return Ok(0) };
    let stored = [query.as_slice(), key.as_slice()].concat();
    let gains: Vec<f32> = (0..stored.len()).map(|row| stored[stored_row(spec, row)]).collect();
    arena.copy_of(&gains)
}

fn upload_qkv(arena: &mut Arena, spec: &ModelSpec, mixer: &Mixer) -> Result<Vec<DeviceMatrix>> {
    let Mixer::Attention(projections) = mixer else { return Ok(Vec::new()) };
    let parts = [(&projections[0], true), (&projections[1], true), (&projections[2], false)];
    let runs = parts.chunk_by(|a, b| codec_of(a.0) == codec_of(b.0));
    runs.map(|run| {
        let rows: Vec<_> = run
            .iter()
            .flat_map(|&(linear, reorder)| {
                (0..linear.weight.rows()).map(move |row| {
                    row_of(linear, if reorder { stored_row(spec, row) } else { row })
                })
            })
            .collect();
        upload(arena, 1, rows.len(), |_, row| rows[row])
    })
    .collect()
}

impl DeviceLayer {
    fn upload(arena: &mut Arena, spec: &ModelSpec, layer: &Layer) -> Result<Self> {
        let experts = &layer.experts;
        Ok(Self {
            attention_norm: arena.copy_of(&layer.attention_norm)?,
            qkv: upload_qkv(arena, spec, &layer.mixer)?,
            head_norms: upload_head_norms(arena, spec, layer)?,
            mixer: DeviceMixer::upload(arena, &layer.mixer)?,
            output: upload_groups(arena, 1, &layer.output)?,
            sinks: layer.sinks.as_ref().map_or(Ok(0), |sinks| arena.copy_of(sinks))?,
            expert_norm: arena.copy_of(&layer.expert_norm)?,
            router: layer
                .router
                .as_ref()
                .map(|router| upload_groups(arena, 1, router))
                .transpose()?,
            gate_up: upload(arena, experts.len(), 2 * spec.intermediate_size, |expert, row| {
                let expert = &experts[expert];
                row_of(if row % 2 == 0 { &expert.gate } else { &expert.up }, row / 2)
            })?,
            down: upload(arena, experts.len(), spec.hidden_size, |expert, row| {
                row_of(&experts[expert].down, row)
            })?,
        })
    }
}

/// Refuses arithmetic that the kernels lack, and sizes that they cannot be compiled for.
pub fn check_shape(spec: &ModelSpec) -> Result<()> {
    if let Some(feature) = spec.cpu_only_feature() {
        return Err(BackendError::Unsupported(format!(
            "the CUDA backend cannot run a model with {feature}"
        )));
    }
    let supported = spec.head_dim.is_multiple_of(32)
        && spec.head_dim <= 128
        && spec.hidden_size.is_multiple_of(4)
        && spec.active_experts <= 32;
    if supported {
        return Ok(());
    }
    Err(BackendError::Unsupported(format!(
        "the CUDA backend expects heads of 32, 64, 96 or 128, a width divisible by 4 and at most 32 active experts, found {}, {} and {}",
        spec.head_dim, spec.hidden_size, spec.active_experts
    )))
}

impl DeviceModel {
    pub fn upload(arena: &mut Arena, weights: &Weights, layers: Range<usize>) -> Result<Self> {
        let spec = &weights.spec;
        let mut upload_matrix =
            |matrix: &Matrix| upload(arena, 1, matrix.rows(), |_, row| (matrix, row, 0.0));
        let embedding =
            (layers.start == 0).then(|| upload_matrix(&weights.embedding)).transpose()?;
        let head = match (&weights.head, embedding) {
            _ if layers.end < weights.layers.len() => None,
            (None, Some(tied)) => Some(tied),
            (head, _) => Some(upload_matrix(head.as_ref().unwrap_or(&weights.embedding))?),
        };
        // Pairs beyond the rotary ones turn by an angle of 0.
        let mut frequencies = spec.rope.frequencies.clone();
        frequencies.resize(spec.head_dim / 2, 0.0);
        Ok(Self {
            embedding,
            head,
            frequencies: arena.copy_of(&frequencies)?,
            layers: weights.layers[layers]
                .iter()
                .map(|layer| DeviceLayer::upload(arena, spec, layer))
                .collect::<Result<_>>()?,
            output_norm: arena.copy_of(&weights.output_norm)?,
        })
    }
}
