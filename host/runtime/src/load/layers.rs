//! Configured lists of layers, checked against a model.

use anyhow::{Result, bail, ensure};
use ws_core::{CacheKind, ModelSpec};

use crate::config::{HooksConfig, RecallConfig};

/// The layers that `hooks.layers` picks, ascending. An adapter brings its own.
pub fn hooked_layers(spec: &ModelSpec, hooks: &HooksConfig) -> Result<Vec<usize>> {
    if !hooks.enabled {
        return Ok(Vec::new());
    }
    // If no layer takes virtual KV, any is as good as another for the other hooks.
    let all = 0..spec.layers.len();
    let fit = if spec.has_virtual_kv() { full_layers(spec) } else { all.collect() };
    let Some(chosen) = &hooks.layers else { return Ok(default_layers(fit, spec.layers.len())) };
    let chosen = existing("hooks.layers", chosen, spec.layers.len())?;
    match chosen.iter().copied().find(|layer| !fit.contains(layer)) {
        Some(layer) if !hooks.allow_sliding => bail!(
            "hooks.layers: layer {layer} {}; pick from the full-attention layers {fit:?}, or set \
             hooks.allow_sliding",
            shortcoming(spec, layer)
        ),
        _ => Ok(chosen),
    }
}

/// The second of every four layers. If none of those is `fit`, the first of each four that is.
fn default_layers(mut fit: Vec<usize>, count: usize) -> Vec<usize> {
    if count == 1 || fit.iter().any(|layer| layer % 4 == 1) {
        fit.retain(|layer| layer % 4 == 1);
    } else {
        fit.dedup_by_key(|layer| *layer / 4);
    }
    fit
}

/// The layers that see recalled text, ascending.
pub fn recall_layers(spec: &ModelSpec, recall: &RecallConfig) -> Result<Vec<usize>> {
    let full = full_layers(spec);
    let Some(chosen) = &recall.layers else { return Ok(full) };
    let chosen = existing("recall.layers", chosen, spec.layers.len())?;
    match (chosen.iter().copied().find(|layer| !full.contains(layer)), no_virtual_kv(spec)) {
        (None, _) => Ok(chosen),
        (Some(_), Some(reason)) => bail!("recall.layers: {reason}"),
        (Some(layer), None) => bail!(
            "recall.layers: layer {layer} {}; pick from the full-attention layers {full:?}",
            shortcoming(spec, layer)
        ),
    }
}

/// Why a model can have no virtual KV, if so.
pub fn no_virtual_kv(spec: &ModelSpec) -> Option<&'static str> {
    (!spec.has_virtual_kv()).then_some(match spec.layers.contains(&CacheKind::Full) {
        true => {
            "virtual KV needs full attention over keys and values, and a student caches factors"
        }
        false => "virtual KV needs a full-attention layer, and this model has none",
    })
}

/// What keeps a layer from taking virtual KV, in a model where others do.
fn shortcoming(spec: &ModelSpec, layer: usize) -> &'static str {
    if spec.layers[layer] == CacheKind::State { "is recurrent" } else { "has a sliding window" }
}

fn full_layers(spec: &ModelSpec) -> Vec<usize> {
    (0..spec.layers.len()).filter(|&layer| spec.takes_virtual_kv(layer)).collect()
}

/// `chosen` in order and without repeats, if the model has them all.
fn existing(key: &str, chosen: &[usize], count: usize) -> Result<Vec<usize>> {
    let mut chosen = chosen.to_vec();
    chosen.sort_unstable();
    chosen.dedup();
    if let Some(&last) = chosen.last() {
        ensure!(last < count, "{key}: expected layers below {count}, found {last}");
    }
    Ok(chosen)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn alternating() -> ModelSpec {
        ws_model::synth::gpt_oss_20b(24, 32)
    }

    fn hooking(layers: &[usize]) -> HooksConfig {
        HooksConfig { layers: Some(layers.to_vec()), ..HooksConfig::default() }
    }

    #[test]
    fn every_fourth_full_attention_layer_is_hooked_by_default() {
        let hooks = HooksConfig::default();
        assert_eq!(hooked_layers(&alternating(), &hooks).unwrap(), [1, 5, 9, 13, 17, 21]);
    }

    #[test]
    fn every_pattern_of_windows_has_default_layers() {
        let hooks = HooksConfig::default();
        let mut spec = ModelSpec { layers: vec![CacheKind::Window; 8], ..alternating() };
        assert_eq!(hooked_layers(&spec, &hooks).unwrap(), [1, 5]);
        for layer in [0, 4, 6] {
            spec.layers[layer] = CacheKind::Full;
        }
        assert_eq!(hooked_layers(&spec, &hooks).unwrap(), [0, 4]);
    }

    #[test]
    fn a_sliding_layer_is_hooked_only_with_the_override() {
        let error = hooked_layers(&alternating(), &hooking(&[3, 2])).unwrap_err().to_string();
        assert!(error.contains("layer 2") && error.contains("hooks.allow_sliding"), "{error}");
        let hooks = HooksConfig { allow_sliding: true, ..hooking(&[3, 2, 3]) };
        assert_eq!(hooked_layers(&alternating(), &hooks).unwrap(), [2, 3]);
    }

    #[test]
    fn a_layer_that_the_model_lacks_is_refused() {
        let error = hooked_layers(&alternating(), &hooking(&[24])).unwrap_err().to_string();
        assert!(error.contains("below 24, found 24"), "{error}");
    }

    #[test]
    fn switching_hooks_off_hooks_no_layer() {
        let hooks = HooksConfig { enabled: false, ..hooking(&[1]) };
        assert!(hooked_layers(&alternating(), &hooks).unwrap().is_empty());
    }

    #[test]
    fn recall_reaches_every_full_attention_layer_or_the_chosen_ones_and_no_other() {
        let at =
            |layers: Option<Vec<usize>>| recall_layers(&alternating(), &RecallConfig { layers });
        assert_eq!(at(None).unwrap().len(), 12);
        assert_eq!(at(Some(vec![7, 3])).unwrap(), [3, 7]);
        for (layer, cause) in [(2, "layer 2 has a sliding window"), (25, "below 24, found 25")] {
            let error = at(Some(vec![1, layer])).unwrap_err().to_string();
            assert!(error.starts_with("recall.layers") && error.contains(cause), "{error}");
        }
    }
}
