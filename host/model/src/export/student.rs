//! A student's part of `config.json`, and its layers' tensors.

use serde_json::{Value, json};
use ws_core::{CacheKind, Family, ModelSpec, STUDENT_WINDOW, StudentSpec};

use super::config::{Config, layer_type, set};
use super::layout::LayerWriter;
use crate::names::HF;
use crate::student::{Kda, Tpa, names};

/// A teacher's keys that would mislead about its student.
const DROPPED: [&str; 3] = ["architectures", "use_sliding_window", "max_window_layers"];

/// Makes a teacher's configuration, or an earlier student's, into this student's.
pub(super) fn describe(config: &mut Config, spec: &ModelSpec, sizes: StudentSpec) {
    let mechanism = |cache: &CacheKind| match cache {
        CacheKind::State => names::KDA,
        _ => names::TPA,
    };
    let mechanisms: Vec<&str> = spec.layers.iter().map(mechanism).collect();
    let window = if spec.window == 0 { STUDENT_WINDOW } else { spec.window };
    let fields = json!({
        "model_type": names::MODEL_TYPE,
        "teacher_model_type": spec.family.traits().model_types[0],
        (names::VERSION_KEY): names::VERSION,
        "layer_types": layer_types(config, spec),
        (names::MECHANISMS_KEY): mechanisms,
        "sliding_window": window,
        "head_dim": spec.head_dim,
        (names::TAPS_KEY): sizes.taps,
        "auto_map": {
            "AutoConfig": "modeling_ws_student.WsStudentConfig",
            "AutoModelForCausalLM": "modeling_ws_student.WsStudentForCausalLM",
        },
    });
    config.retain(|key, _| !DROPPED.contains(&key.as_str()));
    set(config, fields);
    for (key, rank) in names::RANK_KEYS.into_iter().zip(sizes.ranks) {
        config.insert(key.to_owned(), rank.into());
    }
}

/// The value of `layer_types`. KDA layers ignore their entry, so it is kept from gpt-oss or an
/// earlier student, and is otherwise `sliding_attention`.
fn layer_types(config: &Config, spec: &ModelSpec) -> Vec<Value> {
    let has_schedule = spec.family == Family::GptOss || config.contains_key(names::VERSION_KEY);
    let stated = config.get("layer_types").filter(|_| has_schedule);
    let usual = spec.family.caches(spec.layers.len(), Some(0));
    let mask = |layer: usize| -> Value {
        match (spec.layers[layer], stated.and_then(|layer_types| layer_types.get(layer))) {
            (CacheKind::State, Some(mask)) => mask.clone(),
            (CacheKind::State, None) => layer_type(usual[layer]).into(),
            (cache, _) => layer_type(cache).into(),
        }
    };
    (0..spec.layers.len()).map(mask).collect()
}

impl LayerWriter<'_> {
    pub(super) fn tpa(&mut self, tpa: &Tpa) {
        for ([heads, dims], factors) in names::FACTORS.into_iter().zip(&tpa.factors) {
            self.linear(heads, &factors.heads);
            self.linear(dims, &factors.dims);
        }
    }

    pub(super) fn kda(&mut self, kda: &Kda) {
        for (stem, linear) in HF.query_key_value.into_iter().zip(&kda.query_key_value) {
            self.linear(stem, linear);
        }
        let channels = 3 * kda.forget_bias.len();
        let taps = kda.convolution.len() / channels;
        self.values(names::CONVOLUTION, &[channels, 1, taps], &kda.convolution);
        self.linear(names::FORGET_IN, &kda.forget_in);
        self.linear(names::FORGET_OUT, &kda.forget_out);
        self.vector(names::FORGET_BIAS, &kda.forget_bias);
        self.values(names::LOG_RATES, &[1, 1, kda.log_rates.len(), 1], &kda.log_rates);
        self.linear(names::STRENGTH, &kda.strength);
        self.linear(names::GATE_IN, &kda.gate_in);
        self.linear(names::GATE_OUT, &kda.gate_out);
        self.vector(names::NORM, &kda.norm);
    }
}
