//! One device's part of a step's taps: their table, their vectors, and the memory that they read into.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use bytemuck::{Pod, Zeroable};
use ws_core::{BackendError, BackendInfo, BatchEntry, MAX_TAPS, Op, Tap, Vector};

use crate::driver::{Address, Buffer, Gpu, Pinned, Result};
use crate::pass::Planner;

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
    4 * (info.options.max_sequences + 1).next_multiple_of(4)
}

pub fn table_bytes(info: &BackendInfo) -> usize {
    taps_offset(info) + info.options.max_sequences * MAX_TAPS * size_of::<TapInfo>()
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

#[derive(Default)]
pub struct Taps {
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
                let info = TapInfo {
                    vectors,
                    reading: range
                        .and_then(Option::as_ref)
                        .map_or(0, |range| readings + 4 * range.start as u64),
                    tokens: [tap.tokens.start, tap.tokens.end].map(|index| (first + index) as u32),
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
        gpu.upload(planner.buffers.taps, &self.words).map(|()| true)
    }

    /// None if that tap is on another device.
    pub fn reading(&mut self, index: usize) -> Option<&[f32]> {
        let range = self.ranges.get(index)?.clone()?;
        self.readings.as_mut()?.values().get(range)
    }
}
