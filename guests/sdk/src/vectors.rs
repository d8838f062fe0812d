//! Reads directions and probes: the files that `ws-host direction` writes, and control vectors.

use serde::Deserialize;

use crate::activations::Site;
use crate::{Result, guest, imports, observe, request};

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
    /// Counted from 0.
    pub layer: u32,
    /// As wide as the residual.
    pub vector: Vec<f32>,
    /// A probe's intercept.
    #[serde(default)]
    pub bias: f32,
}

impl LayerVector {
    /// What this probe makes of the step being handled, from 0 to 1. Its layer must be hooked.
    pub fn probability(&self) -> f32 {
        let residual = observe::residual(self.layer);
        let dot: f32 = self.vector.iter().zip(residual).map(|(weight, x)| weight * x).sum();
        1.0 / (1.0 + (-(dot + self.bias)).exp())
    }
}

/// The vectors of an asset.
#[derive(Clone, Debug, PartialEq)]
pub struct Vectors {
    /// Where in their layers they belong.
    pub site: Site,
    /// Whether the asset is one of llama.cpp's control vectors.
    pub is_control_vector: bool,
    /// At least one.
    pub layers: Vec<LayerVector>,
}

impl Vectors {
    /// The vectors, if they suit [`observe::residual`] and [`steer`](crate::workspace::steer).
    pub fn hooked(self) -> Result<Vec<LayerVector>, String> {
        if self.site != Site::ResidMid {
            return Err("expected vectors for resid_mid, found another site".into());
        }
        let hooked = observe::hooked_layers();
        match self.layers.iter().find(|entry| !hooked.contains(&entry.layer)) {
            Some(entry) => {
                Err(format!("expected one of the hooked layers {hooked:?}, found {}", entry.layer))
            }
            None => Ok(self.layers),
        }
    }
}

#[derive(Deserialize)]
struct File {
    version: u32,
    kind: Kind,
    site: Option<Site>,
    layers: Vec<LayerVector>,
}

/// The vectors of `layers` in an asset, or all of them. Their width is checked against the model's.
pub fn read(asset: &str, kind: Kind, layers: Option<&[u32]>) -> Result<Vectors> {
    let bytes =
        request::asset(asset).ok_or_else(|| format!("this guest has no asset `{asset}`"))?;
    let is_control_vector = bytes.starts_with(b"GGUF");
    let file = if is_control_vector {
        let directions = imports::control_vector(asset)?.into_iter();
        let layers = directions.map(|(layer, vector)| LayerVector { layer, vector, bias: 0.0 });
        Ok(File {
            version: 2,
            kind: Kind::Direction,
            site: Some(Site::ResidPost),
            layers: layers.collect(),
        })
    } else {
        guest::parse(&bytes)
    };
    let read = file.and_then(|file: File| {
        let site = file.site.unwrap_or(Site::ResidMid);
        Ok(Vectors { site, is_control_vector, layers: select(file, kind, layers)? })
    });
    read.map_err(|error| format!("asset `{asset}`: {error}").into())
}

/// Like [`read`], for vectors that must be at hooked layers.
pub fn load(asset: &str, kind: Kind, layers: Option<&[u32]>) -> Result<Vec<LayerVector>> {
    read(asset, kind, layers)?.hooked().map_err(|error| format!("asset `{asset}`: {error}").into())
}

fn select(file: File, kind: Kind, wanted: Option<&[u32]>) -> Result<Vec<LayerVector>, String> {
    if !(1..=2).contains(&file.version) {
        return Err(format!("expected version 1 or 2, found {}", file.version));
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
    let width = observe::hidden_size() as usize;
    for LayerVector { layer, vector, .. } in &vectors {
        if vector.len() != width {
            return Err(format!("layer {layer}: expected {width} values, found {}", vector.len()));
        }
    }
    Ok(vectors)
}
