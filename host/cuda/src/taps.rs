//! One device's part of a step's taps: their table, their vectors, and the memory that they read into.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;
use ws_core::{
    BackendError, BackendInfo, BatchEntry, Clamp, Encoder, MAX_ROWS, MAX_TAPS, Op, Sae, Site, Tap,
    Vector,
};

use crate::driver::{Address, Buffer, Gpu, Pinned, Result};
use crate::pass::Planner;
use crate::source::Launch;

/// Vectors that are allocated together.
const SLAB_VECTORS: usize = 256;

/// Mirrors `Tap` in `taps.cu`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct TapInfo {
    vectors: [Address; 2],
    reading: Address,
    tokens: [u32; 2],
    point: u32,
    op: u32,
    clamp: [f32; 3],
    unused: u32,
}

/// Where the taps start in their table, after each batch entry's first index.
pub fn taps_offset(info: &BackendInfo) -> usize {
    4 * (info.options.max_outputs() + 1).next_multiple_of(4)
}

pub fn table_bytes(info: &BackendInfo) -> usize {
    taps_offset(info) + info.options.max_outputs() * MAX_TAPS * size_of::<TapInfo>()
}

/// Device copies of vectors, each kept for as long as its `Arc` lives.
#[derive(Default)]
struct Vectors {
    /// By the `Arc`'s address, which the `Weak` keeps from being reused.
    copies: HashMap<usize, (Weak<[f32]>, Address)>,
    free: Vec<Address>,
    slabs: Vec<Buffer>,
}

impl Vectors {
    fn address(&mut self, gpu: &Arc<Gpu>, vector: &Vector) -> Result<Address> {
        let key = Arc::as_ptr(vector).addr();
        if let Some(&(_, address)) = self.copies.get(&key) {
            return Ok(address);
        }
        if self.free.is_empty() {
            let dead = self.copies.extract_if(|_, (source, _)| source.strong_count() == 0);
            self.free.extend(dead.map(|(_, (_, address))| address));
            // Growing when few were freed keeps these sweeps rare.
            if self.free.len() < SLAB_VECTORS / 2 {
                let bytes = size_of_val(&**vector);
                let slab = self.slabs.push_mut(Buffer::new(gpu, SLAB_VECTORS * bytes)?);
                self.free
                    .extend((0..SLAB_VECTORS).map(|index| slab.address + (index * bytes) as u64));
            }
        }
        let address = self.free.swap_remove(0);
        gpu.upload(address, vector)?;
        self.copies.insert(key, (Arc::downgrade(vector), address));
        Ok(address)
    }
}

/// The SAE whose top k a tap must be told, if it is the first of that SAE's clamps.
fn top_k_of(tap: &Tap) -> Option<&Arc<Sae>> {
    match &tap.op {
        Op::Clamp(Clamp { top_k: Some(top_k), is_joint: false, .. }) => Some(&top_k.0),
        _ => None,
    }
}

/// Such a tap of the step.
struct TopKCut {
    sae: Arc<Sae>,
    half_layer: usize,
    site: Site,
    /// Of the step.
    tokens: Range<usize>,
    /// Where its activations, and then its floors, are in the readings.
    offset: usize,
    /// How many such taps, one after another, change what it measures.
    round: usize,
}

#[derive(Default)]
pub struct Taps {
    cuts: Vec<TopKCut>,
    vectors: Vectors,
    /// The table, as it is uploaded.
    words: Vec<u32>,
    readings: Option<Pinned<f32>>,
    /// For each tap of the last step that reads: its part of `readings`, if it is on this device.
    ranges: Vec<Option<Range<usize>>>,
}

impl Taps {
    /// Uploads the table of the taps in this device's layers. False if there are none.
    pub fn upload(
        &mut self,
        gpu: &Arc<Gpu>,
        planner: &Planner,
        batch: &[BatchEntry<'_>],
    ) -> Result<bool> {
        let hidden = planner.info.spec.hidden_size;
        let is_here = |tap: &Tap| planner.layers.contains(&tap.point.layer);
        let all = || batch.iter().flat_map(|entry| entry.taps);
        let mut floats = 0;
        self.ranges.clear();
        self.cuts.clear();
        for tap in all().filter(|tap| tap.op.reading_width(hidden) > 0) {
            let range = is_here(tap)
                .then(|| floats..floats + tap.tokens.len() * tap.op.reading_width(hidden));
            // Activations are written four floats at a time.
            floats = range.as_ref().map_or(floats, |range| range.end.next_multiple_of(4));
            self.ranges.push(range);
        }
        if !all().any(is_here) {
            return Ok(false);
        }
        if batch.iter().any(|entry| entry.taps.len() > MAX_TAPS) {
            return Err(BackendError::Unsupported("a row has too many taps".into()));
        }
        let cut_floats = |tap: &Tap| (tap.tokens.len() * (hidden + 1)).next_multiple_of(4);
        let mut offset = floats;
        floats += all().filter(|tap| top_k_of(tap).is_some()).map(cut_floats).sum::<usize>();
        self.readings.take_if(|readings| readings.values().len() < floats);
        let readings = match &self.readings {
            Some(readings) => readings.address(),
            None => self
                .readings
                .insert(Pinned::new(gpu, floats.next_power_of_two().max(1 << 16))?)
                .address(),
        };

        self.words.clear();
        self.words.resize(taps_offset(&planner.info) / 4, 0);
        let (mut first, mut count, mut ranges) = (0, 0, self.ranges.iter());
        for (number, entry) in batch.iter().enumerate() {
            for tap in entry.taps {
                let range = (tap.op.reading_width(hidden) > 0).then(|| ranges.next()).flatten();
                if !is_here(tap) {
                    continue;
                }
                let mut vectors = [0; 2];
                for (address, vector) in vectors.iter_mut().zip(tap.op.vectors()) {
                    *address = vector.map_or(Ok(0), |vector| self.vectors.address(gpu, vector))?;
                }
                let (op, clamp) = match &tap.op {
                    Op::Add(_) => (0, [0.0; 3]),
                    Op::Clamp(it) => (1 + u32::from(it.is_joint), [it.bias, it.floor, it.value]),
                    Op::Replace(_) => (3, [0.0; 3]),
                    Op::Project(_) => (4, [0.0; 3]),
                    Op::Capture => (5, [0.0; 3]),
                };
                let tokens = first + tap.tokens.start..first + tap.tokens.end;
                let mut start = range.and_then(Option::as_ref).map(|range| range.start);
                if let Some(sae) = top_k_of(tap).cloned() {
                    let half_layer = 2 * tap.point.layer + tap.point.site as usize / 2;
                    let (site, tokens) = (tap.point.site, tokens.clone());
                    self.cuts.push(TopKCut { sae, half_layer, site, tokens, offset, round: 0 });
                    (start, offset) = (Some(offset), offset + cut_floats(tap));
                }
                let info = TapInfo {
                    vectors,
                    reading: start.map_or(0, |start| readings + 4 * start as u64),
                    tokens: [tokens.start as u32, tokens.end as u32],
                    point: 4 * tap.point.layer as u32 + tap.point.site as u32,
                    op,
                    clamp,
                    unused: 0,
                };
                self.words.extend_from_slice(bytemuck::cast_slice(&[info]));
                count += 1;
            }
            first += entry.tokens.len();
            self.words[number + 1] = count;
        }
        self.order_cuts();
        gpu.upload(planner.buffers.taps, &self.words).map(|()| true)
    }

    fn order_cuts(&mut self) {
        self.cuts.sort_by_key(|cut| (cut.half_layer, cut.site));
        for cuts in self.cuts.chunk_by_mut(|a, b| a.half_layer == b.half_layer) {
            let mut rounds = vec![0; cuts.iter().map(|cut| cut.tokens.end).max().unwrap_or(0)];
            for cut in cuts {
                let own = &mut rounds[cut.tokens.clone()];
                cut.round = own.iter().copied().max().unwrap_or(0);
                own.fill(cut.round + 1);
            }
        }
    }

    /// Whether the step must stop for the host on its way, and so cannot be a graph.
    pub fn needs_previews(&self) -> bool {
        !self.cuts.is_empty()
    }

    /// If this launch of a step has top-k clamps: its half of a layer, its preview, and how often
    /// that must run.
    pub fn preview(&self, launch: &Launch) -> Option<(usize, Launch, usize)> {
        let ("taps", [same @ .., place, sites]) = (launch.stage, &launch.args[..]) else {
            return None;
        };
        let half_layer = *place as u32 as usize;
        let own = self.cuts.iter().filter(|cut| cut.half_layer == half_layer);
        let rounds = own.map(|cut| cut.round + 1).max()?;
        let args = [same, &[*place, sites | 1 << 32]].concat();
        Some((half_layer, Launch { args, kernel: launch.kernel.clone(), ..*launch }, rounds))
    }

    /// Fills in the floors that a round's preview has settled.
    pub fn set_floors(
        &mut self,
        (half_layer, round): (usize, usize),
        mut encode: impl FnMut(&Arc<Encoder>, &[f32]) -> Result<Vec<f32>>,
    ) -> Result<()> {
        let readings = self.readings.as_mut().map(Pinned::values).unwrap_or_default();
        let cuts =
            self.cuts.iter().filter(|cut| (cut.half_layer, cut.round) == (half_layer, round));
        for TopKCut { sae, tokens, offset, .. } in cuts {
            let (hidden, features) = (sae.hidden_size(), sae.floors.len());
            let (rows, floors) = readings[*offset..].split_at_mut(tokens.len() * hidden);
            for (rows, floors) in rows.chunks(MAX_ROWS * hidden).zip(floors.chunks_mut(MAX_ROWS)) {
                let inputs: Vec<f32> = rows.chunks(hidden).flat_map(|row| sae.input(row)).collect();
                let encoded = encode(&sae.encoder, &inputs)?;
                let all = floors.par_iter_mut().zip(encoded.par_chunks(features));
                all.for_each(|(floor, encoded)| *floor = sae.top_k_floor(encoded));
            }
        }
        Ok(())
    }

    /// None if that tap is on another device.
    pub fn reading(&mut self, index: usize) -> Option<&[f32]> {
        let range = self.ranges.get(index)?.clone()?;
        self.readings.as_mut()?.values().get(range)
    }
}
