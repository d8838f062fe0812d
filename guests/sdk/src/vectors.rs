//! Reads the files that `ws-host direction` writes.

use serde::Deserialize;

use crate::{Result, observe, request};

/// What a file's vectors are for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// To be added to the residual.
    Direction,
    /// To be read against it.
    Probe,
}

/// One layer's direction or probe.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct LayerVector {
    /// A hooked layer.
    pub layer: u32,
    /// As wide as the residual.
    pub vector: Vec<f32>,
    /// A probe's intercept.
    #[serde(default)]
    pub bias: f32,
}

impl LayerVector {
    /// What this probe makes of the step being handled, from 0 to 1.
    pub fn probability(&self) -> f32 {
        let residual = observe::residual(self.layer);
        let dot: f32 = self.vector.iter().zip(residual).map(|(weight, x)| weight * x).sum();
        1.0 / (1.0 + (-(dot + self.bias)).exp())
    }
}

#[derive(Deserialize)]
struct File {
    version: u32,
    kind: Kind,
    layers: Vec<LayerVector>,
}

/// The vectors of `layers` in an asset, or all of them; at least one. They are checked against the
/// model being served.
pub fn load(asset: &str, kind: Kind, layers: Option<&[u32]>) -> Result<Vec<LayerVector>> {
    let file = request::json_asset(asset)?;
    select(file, kind, layers).map_err(|error| format!("asset `{asset}`: {error}").into())
}

fn select(file: File, kind: Kind, wanted: Option<&[u32]>) -> Result<Vec<LayerVector>, String> {
    if file.version != 1 {
        return Err(format!("expected version 1, found {}", file.version));
    }
    if file.kind != kind {
        return Err(format!("expected a {kind:?}, found a {:?}", file.kind).to_ascii_lowercase());
    }
    let mut vectors = file.layers;
    if let Some(wanted) = wanted {
        let held: Vec<u32> = vectors.iter().map(|entry| entry.layer).collect();
        if let Some(layer) = wanted.iter().find(|layer| !held.contains(layer)) {
            return Err(format!("expected one of its layers {held:?}, found {layer}"));
        }
        vectors.retain(|entry| wanted.contains(&entry.layer));
    }
    if vectors.is_empty() {
        return Err("expected at least one layer, found none".into());
    }
    let (hooked, width) = (observe::hooked_layers(), observe::hidden_size() as usize);
    for LayerVector { layer, vector, .. } in &vectors {
        if !hooked.contains(layer) {
            return Err(format!("expected one of the hooked layers {hooked:?}, found {layer}"));
        }
        if vector.len() != width {
            return Err(format!("layer {layer}: expected {width} values, found {}", vector.len()));
        }
    }
    Ok(vectors)
}
