//! The workspace of a model that has no adapter: random projections that never change.

use crate::{Workspace, WorkspaceShape};

/// A step replaces about a quarter of each slot.
const REPLACEMENT_BIAS: f32 = -1.0;

/// A random generator that gives a seed the same numbers in every release, which `rand` does not
/// promise. Stored snapshots and seeded replies depend on that.
#[derive(Clone)]
pub struct SplitMix64(pub u64);

impl SplitMix64 {
    /// One of a seed's many streams.
    pub fn new(seed: u64, stream: u64) -> Self {
        Self(Self(Self(seed).bits() ^ stream).bits())
    }

    /// The next random bits.
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let bits = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ (bits >> 31)
    }

    /// Uniform numbers with this mean and standard deviation.
    pub fn vector(&mut self, len: usize, mean: f32, std: f32) -> Vec<f32> {
        let width = std * 12.0_f32.sqrt();
        (0..len).map(|_| mean + ((self.bits() >> 40) as f32 / 16_777_216.0 - 0.5) * width).collect()
    }

    /// `[rows, cols]` weights that keep inputs of unit size at that size.
    pub fn matrix(&mut self, rows: usize, cols: usize) -> Vec<f32> {
        self.vector(rows * cols, 0.0, (cols as f32).sqrt().recip())
    }
}

impl Workspace {
    /// Untrained probes and slots, with no adapter. A seed gives the same numbers in every release,
    /// and a layer the same probe whichever other layers are hooked.
    pub fn seeded(hidden_size: usize, layers: &[usize], shape: WorkspaceShape, seed: u64) -> Self {
        let WorkspaceShape { probe_dim, slots, slot_dim, .. } = shape;
        let probe =
            |&layer: &usize| SplitMix64::new(seed, 1 + layer as u64).matrix(probe_dim, hidden_size);
        let mut stream = SplitMix64::new(seed, 0);
        Self {
            shape,
            layers: layers.to_vec(),
            probes: layers.iter().flat_map(probe).collect(),
            initial: stream.vector(slots * slot_dim, 0.0, 0.5),
            query: stream.matrix(probe_dim, slot_dim),
            update: stream.matrix(2 * slot_dim, probe_dim + slot_dim),
            update_bias: [vec![REPLACEMENT_BIAS; slot_dim], vec![0.0; slot_dim]].concat(),
            adapter: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_generator_gives_splitmix64s_known_sequence() {
        let mut stream = SplitMix64(0);
        assert_eq!([stream.bits(), stream.bits()], [0xe220_a839_7b1d_cdaf, 0x6e78_9e6a_a1b9_65f4]);
    }

    #[test]
    fn a_layers_probe_depends_on_the_seed_and_not_on_the_other_layers() {
        let probes = |layers: &[usize], seed: u64| {
            Workspace::seeded(64, layers, WorkspaceShape::default(), seed).probes
        };
        assert!(probes(&[1, 3], 7).ends_with(&probes(&[3], 7)));
        assert!(probes(&[3], 7) != probes(&[3], 8));
    }
}
