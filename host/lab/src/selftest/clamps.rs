//! Checks that a GPU reports exactly the batch entries in which it clamps a value to F16's range.

use anyhow::Result;
use ws_core::{
    Activation, Backend, BackendOptions, BatchEntry, CacheKind, ModelSpec, PageId, Token,
};
use ws_model::synth::{self, SynthOptions};
use ws_model::{DType, Matrix, Weights};

/// The case's name.
pub const NAME: &str = "clamped values are reported";
/// The only token whose embedding has anything in dimension 0.
const OUTLIER: Token = 7;
const PAGES_PER_ENTRY: usize = 4;

/// The part of the first layer that overflows for the outlier.
#[derive(Clone, Copy, Debug)]
enum Site {
    Norm,
    Projection,
    Activation,
}

fn weights(spec: &ModelSpec, site: Site) -> Weights {
    let mut weights = synth::weights(
        spec,
        &SynthOptions { experts: DType::Mxfp4, ..SynthOptions::uniform(DType::F16) },
    );
    let width = spec.hidden_size;
    let is_outlier = |at: usize| at / width == OUTLIER as usize;
    let values =
        (0..spec.vocab_size * width).map(|at| f32::from(is_outlier(at) == (at % width == 0)));
    weights.embedding = Matrix::from_f32(spec.vocab_size, width, &values.collect::<Vec<_>>());
    // With no output from attention, the other tokens keep their empty dimension 0.
    let layer = &mut weights.layers[0];
    let inputs = layer.output.weight.cols();
    layer.output.weight = Matrix::from_f32(width, inputs, &vec![0.0; width * inputs]);
    layer.output.bias = None;
    let gain = 50_000.0 / (width as f32).sqrt();
    match site {
        Site::Norm => layer.attention_norm[0] = 2.0 * gain,
        Site::Activation => layer.expert_norm[0] = gain,
        Site::Projection => {
            layer.attention_norm[0] = gain;
            let values = layer.mixer.inputs_mut().swap_remove(2);
            values.weight = synth::matrix(DType::F16, values.weight.rows(), width, 4.0, 0);
        }
    }
    weights
}

/// Runs the check and returns its failures. `load` puts a model on the device.
pub fn check(
    load: impl Fn(&Weights, BackendOptions) -> Result<Box<dyn Backend>>,
) -> Result<Vec<String>> {
    let mut faults = Vec::new();
    // gpt-oss's own activation is bounded, so its experts get the plain one here.
    for (kind, spec) in [("dense", synth::tiny_llama()), ("experts", synth::tiny_gpt_oss())] {
        let spec = ModelSpec {
            layers: vec![CacheKind::Full],
            window: 0,
            activation: Activation::SwiGlu,
            ..spec
        };
        for site in [Site::Norm, Site::Projection, Site::Activation] {
            let options = BackendOptions {
                max_sequences: 20,
                kv_bytes: Some(64 << 20),
                ..BackendOptions::default()
            };
            let mut device = load(&weights(&spec, site), options)?;
            // Between them, these sizes take every kernel that can clamp in a teacher.
            for (count, length) in [(1, 1), (3, 1), (20, 1), (3, 100)] {
                for outlier in [Some(count - 1), None, Some(count / 2)] {
                    let found = clamped_entries(device.as_mut(), count, length, outlier)?;
                    if found != Vec::from_iter(outlier) {
                        faults.push(format!("{kind}, {site:?}, {count} rows of {length}: expected {outlier:?}, found {found:?}"));
                    }
                }
            }
        }
    }
    Ok(faults)
}

/// Runs `count` batch entries of `length` tokens, of which one may hold the outlier.
fn clamped_entries(
    device: &mut dyn Backend,
    count: usize,
    length: usize,
    outlier: Option<usize>,
) -> Result<Vec<usize>> {
    let mut tokens = vec![1; count * length];
    if let Some(index) = outlier {
        tokens[index * length + length / 2] = OUTLIER;
    }
    let pages: Vec<PageId> = (0..(count * PAGES_PER_ENTRY) as PageId).collect();
    let parts = tokens.chunks(length).zip(pages.chunks(PAGES_PER_ENTRY)).enumerate();
    let batch: Vec<BatchEntry<'_>> = parts
        .map(|(slot, (tokens, full_pages))| BatchEntry {
            slot,
            tokens,
            full_pages,
            samples: true,
            ..BatchEntry::default()
        })
        .collect();
    device.step(&batch)?;
    Ok(device.clamped_entries())
}
