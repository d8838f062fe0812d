//! Reads a LoRA from a PEFT folder, and fits it to a model of either format.

mod config;

use std::path::Path;

use ws_core::{
    CacheKind, Error, FeedForward, HeadShape, Lora, LoraTarget, LowRank, ModelSpec, Pairing, Result,
};

use super::{multimodal, shards};
use crate::names::HF;
use crate::tensors::Tensors;

/// The files of a folder that are read: the settings and the weights.
pub const FILES: [&str; 2] = ["adapter_config.json", "adapter_model.safetensors"];

const MAX_BYTES: u64 = 4 << 30;

/// Reads a folder, or names the setting or tensor that cannot be applied exactly.
pub fn load(folder: &Path, spec: &ModelSpec) -> Result<Lora> {
    if spec.student.is_some() {
        return Err(Error::unsupported(folder.display(), "LoRA on a student"));
    }
    let [settings, weights] = FILES.map(|name| folder.join(name));
    let (rank, scale) = config::rank_and_scale(&settings)?;
    let mut tensors = read_tensors(&weights)?;
    let mut layers = Vec::new();
    for index in 0..spec.layers.len() {
        let mut updates = Vec::new();
        for module in modules(spec, index) {
            let stem = format!("{}.{index}.{}", HF.layer, module.name);
            let [a, b] = ["A", "B"].map(|half| format!("{stem}.lora_{half}.weight"));
            if !tensors.contains(&a) && !tensors.contains(&b) {
                continue;
            }
            let outputs: usize = module.parts.iter().map(|&(_, rows)| rows).sum();
            let a = tensors.vector(&a, &[rank, module.inputs])?;
            let mut b = tensors.vector(&b, &[outputs, rank])?;
            b.iter_mut().for_each(|value| *value *= scale);
            if b.iter().any(|value| !value.is_finite()) {
                return Err(tensors.invalid(format!("`lora_alpha` makes `{stem}` overflow")));
            }
            let mut first = 0;
            for (target, rows) in module.parts {
                let own = arrange(spec, target, &b[first * rank..][..rows * rank], rank);
                updates.push(LowRank { target, a: a.clone(), b: own });
                first += rows;
            }
        }
        layers.push(updates);
    }
    if let Some(tensor) = tensors.all().next() {
        let feature = format!(
            "tensor `{}`; expected only lora_A and lora_B weights of this model's attention and \
             dense feed-forward matrices",
            tensor.name
        );
        return Err(Error::unsupported(weights.display(), feature));
    }
    if layers.iter().all(Vec::is_empty) {
        return Err(tensors.invalid("it has no tensor for the language model"));
    }
    Ok(Lora::new(layers))
}

/// The file is copied, because a map would fault if it were rewritten meanwhile.
fn read_tensors(path: &Path) -> Result<Tensors> {
    let io = |cause| Error::io(path, cause);
    let metadata = path.metadata().map_err(io)?;
    if !metadata.is_file() || metadata.len() > MAX_BYTES {
        let cause = format!("expected a regular file of at most {} GiB", MAX_BYTES >> 30);
        return Err(Error::invalid(path.display(), cause));
    }
    let mut tensors = Tensors::new(path.display());
    shards::parse(path, std::fs::read(path).map_err(io)?.into(), &mut tensors)?;
    tensors.rename(|name| {
        multimodal::text_name(name.strip_prefix("base_model.model.").unwrap_or(name))
    })?;
    Ok(tensors)
}

/// A linear layer of the transformers model.
struct Module {
    name: &'static str,
    inputs: usize,
    /// The matrices that it holds, one after another, with their rows.
    parts: Vec<(LoraTarget, usize)>,
}

/// The modules of a layer that can be updated.
fn modules(spec: &ModelSpec, layer: usize) -> Vec<Module> {
    let (kind, hidden, inner) = (spec.layers[layer], spec.hidden_size, spec.dense_size(layer));
    let HeadShape { kv_heads, head_dim } = spec.heads_of(kind);
    let (q_dim, kv_dim) = (spec.heads * head_dim, kv_heads * head_dim);
    let query_rows = if spec.attention_gate { 2 * q_dim } else { q_dim };
    let attention =
        [(LoraTarget::Query, query_rows), (LoraTarget::Key, kv_dim), (LoraTarget::Value, kv_dim)];
    let (gate, up) = ((LoraTarget::Gate, inner), (LoraTarget::Up, inner));
    let feed_forward = spec.family.traits().feed_forward;

    let mut modules = Vec::new();
    let mut add = |name: &'static str, inputs: usize, parts: &[(LoraTarget, usize)]| {
        modules.push(Module { name, inputs, parts: parts.to_vec() });
    };
    if kind != CacheKind::State {
        if feed_forward == FeedForward::Fused {
            add(HF.fused_query_key_value, hidden, &attention);
        } else {
            let count = match (spec.shares_kv(layer), spec.has_keys_as_values(layer)) {
                (true, _) => 1,
                (false, true) => 2,
                (false, false) => 3,
            };
            for (name, part) in HF.query_key_value.into_iter().zip(attention).take(count) {
                add(name, hidden, &[part]);
            }
        }
        add(HF.output, q_dim, &[(LoraTarget::Output, hidden)]);
    }
    match feed_forward {
        FeedForward::Fused => add(HF.fused_gate_up, hidden, &[gate, up]),
        FeedForward::Dense => {
            add(HF.gate, hidden, &[gate]);
            add(HF.up, hidden, &[up]);
        }
        FeedForward::Experts | FeedForward::BiasedExperts => return modules,
    }
    add(HF.down, inner, &[(LoraTarget::Down, hidden)]);
    modules
}

/// Turns PEFT's `[outputs, rank]` into [`LowRank::b`]. A GGUF with adjacent rotary pairs has
/// interleaved the halves of each query and key head.
fn arrange(spec: &ModelSpec, target: LoraTarget, stored: &[f32], rank: usize) -> Vec<f32> {
    let is_interleaved = spec.rope.pairing == Pairing::Adjacent
        && matches!(target, LoraTarget::Query | LoraTarget::Key);
    let (outputs, size) = (stored.len() / rank, spec.head_dim);
    let value = |index: usize| {
        let (component, row) = (index / outputs, index % outputs);
        let within = row % size;
        let source =
            if is_interleaved { row - within + within % 2 * (size / 2) + within / 2 } else { row };
        stored[source * rank + component]
    };
    (0..stored.len()).map(value).collect()
}
