//! A student's part of `config.json`, and its layers' tensors.

use ws_core::files::Fields;
use ws_core::{CacheKind, ModelSpec, Result, StudentSpec};

use super::names::{self, MECHANISMS_KEY, RANK_KEYS, TAPS_KEY, VERSION, VERSION_KEY};
use super::{Factors, Kda, Tpa};
use crate::limits::size;
use crate::names::HF;
use crate::tensors::Tensors;
use crate::{Linear, Mixer};

const MAX_RANK: usize = 64;
const MAX_TAPS: usize = 16;

/// Turns a spec that was read as the teacher's into the student's.
pub(crate) fn describe(config: &Fields, spec: &mut ModelSpec) -> Result<()> {
    if config.require::<usize>(VERSION_KEY)? != VERSION {
        let expected = format!("{VERSION}; a newer ws-host may read it");
        return Err(config.unsupported(VERSION_KEY, expected));
    }
    let key = MECHANISMS_KEY;
    let mechanisms = config.list::<&str>(key)?.unwrap_or_default();
    let (count, found) = (spec.layers.len(), mechanisms.len());
    if found != count {
        let message = format!("should have {count} entries, one for each layer, found {found}");
        return Err(config.invalid(key, message));
    }
    for (layer, name) in spec.layers.iter_mut().zip(mechanisms) {
        match name {
            names::TPA => {}
            names::KDA => *layer = CacheKind::State,
            _ => return Err(config.unsupported(key, format!("tpa or kda, not {name:.60}"))),
        }
    }
    let [query, key, value] = RANK_KEYS.map(|key| size(config, key, MAX_RANK, None));
    let taps = size(config, TAPS_KEY, MAX_TAPS, None)?;
    spec.student = Some(StudentSpec { ranks: [query?, key?, value?], taps });
    Ok(())
}

/// Takes a layer's `self_attn` tensors, other than `o_proj` and the sinks.
pub(crate) fn read_mixer(
    spec: &ModelSpec,
    student: StudentSpec,
    layer: usize,
    tensors: &mut Tensors,
) -> Result<Mixer> {
    let ModelSpec { hidden_size: hidden, heads, head_dim, .. } = *spec;
    let name = |stem: &str| format!("{}.{layer}.{stem}", HF.layer);
    let linear = |tensors: &mut Tensors, stem: &str, shape: [usize; 2]| -> Result<Linear> {
        Ok(Linear { weight: tensors.matrix(&(name(stem) + ".weight"), &shape)?, bias: None })
    };
    if spec.layers[layer] != CacheKind::State {
        let [query, key, value] = [0, 1, 2].map(|part| -> Result<Factors> {
            let ([heads_stem, dims_stem], rank) = (names::FACTORS[part], student.ranks[part]);
            Ok(Factors {
                heads: linear(tensors, heads_stem, [heads * rank, hidden])?,
                dims: linear(tensors, dims_stem, [rank * head_dim, hidden])?,
            })
        });
        return Ok(Mixer::Tpa(Box::new(Tpa { factors: [query?, key?, value?] })));
    }
    let width = heads * head_dim;
    let [query, key, value] = HF.query_key_value.map(|stem| linear(tensors, stem, [width, hidden]));
    Ok(Mixer::Kda(Box::new(Kda {
        query_key_value: [query?, key?, value?],
        convolution: tensors.vector(&name(names::CONVOLUTION), &[3 * width, 1, student.taps])?,
        forget_in: linear(tensors, names::FORGET_IN, [head_dim, hidden])?,
        forget_out: linear(tensors, names::FORGET_OUT, [width, head_dim])?,
        forget_bias: tensors.vector(&name(names::FORGET_BIAS), &[width])?,
        log_rates: tensors.vector(&name(names::LOG_RATES), &[1, 1, heads, 1])?,
        strength: linear(tensors, names::STRENGTH, [heads, hidden])?,
        gate_in: linear(tensors, names::GATE_IN, [head_dim, hidden])?,
        gate_out: linear(tensors, names::GATE_OUT, [width, head_dim])?,
        norm: tensors.vector(&name(names::NORM), &[head_dim])?,
    })))
}
