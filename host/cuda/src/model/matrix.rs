//! Packs matrices, and sends them to the device.

use rayon::prelude::*;
use ws_model::{Linear, Matrix};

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

/// Where a packed row comes from.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub matrix: &'a Matrix,
    pub index: usize,
    pub bias: f32,
    /// Multiplies the row's product, with its bias.
    pub factor: f32,
}

impl<'a> Row<'a> {
    pub fn of(linear: &'a Linear, index: usize) -> Self {
        let bias = linear.bias.as_ref().map_or(0.0, |bias| bias[index]);
        Self { matrix: &linear.weight, index, bias, factor: 1.0 }
    }

    fn codec(&self) -> Codec {
        Codec::of(self.matrix.dtype())
    }
}

/// Packs and uploads `experts` matrices of `rows` rows, where `source(expert, row)` finds each row.
pub fn upload<'a>(
    arena: &mut Arena,
    experts: usize,
    rows: usize,
    source: impl Fn(usize, usize) -> Row<'a> + Sync,
) -> Result<DeviceMatrix> {
    let first = source(0, 0).matrix;
    // Rows of fused matrices share tiles. If their types differ, F16 holds them all.
    let codec = Some(Codec::of(first.dtype()))
        .filter(|&codec| (0..rows).all(|row| codec == source(0, row).codec()))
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
                    let Row { matrix, index: row, bias, factor } = source(index / tiles, row);
                    let at = tile_row / 2 * 4 + tile_row % 2;
                    (info[at], info[at + 2]) =
                        (packer.pack(matrix, row, tile, tile_row) * factor, bias * factor);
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
    upload(arena, groups, rows, |group, row| Row::of(linear, group * rows + row))
}

pub fn upload_plain(arena: &mut Arena, matrix: &Matrix) -> Result<DeviceMatrix> {
    upload(arena, 1, matrix.rows(), |_, index| Row { matrix, index, bias: 0.0, factor: 1.0 })
}

/// Stacks rows that have the same inputs. A change of type starts a new matrix, unless it would part
/// a pair of rows.
pub fn upload_stack(arena: &mut Arena, rows: &[Row<'_>]) -> Result<Vec<DeviceMatrix>> {
    let pairs: Vec<_> = rows.chunks(2).collect();
    let runs = pairs.chunk_by(|before, pair| before[before.len() - 1].codec() == pair[0].codec());
    runs.map(|run| run.concat()).map(|run| upload(arena, 1, run.len(), |_, row| run[row])).collect()
}
