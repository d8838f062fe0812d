//! Adds, ablates, clamps or replaces a direction in the model's activations.

mod options;

use ws_guest::activations::{self, Change, Edit, Point, Positions, Site};
use ws_guest::vectors::{self, Kind, LayerVector, Vectors};
use ws_guest::{Controller, Result, observe, workspace};

use self::options::{Mode, Options};

struct Steer;

impl Controller for Steer {
    type Options = Options;

    // An edit holds until it is replaced, so the steps have nothing to do.
    fn start(mut options: Options) -> Result<Self> {
        options.check()?;
        if let Some((layer, rows)) = options.layer.zip(options.vector.take()) {
            let at = Point { layer, site: options.site.unwrap_or(Site::ResidPost) };
            let rows = rows.placed(options.positions.as_deref())?.into_iter();
            let edits = rows.map(|(only, row)| edit(&options, at, only, false, row));
            activations::set_edits(edits.collect::<Result<_>>()?);
            return Ok(Self);
        }
        let asset = options.asset.as_deref().unwrap_or("direction.json");
        let vectors = vectors::read(asset, Kind::Direction, options.layers.as_deref())?;
        if vectors.site == Site::ResidMid && !options.is_exact() {
            for entry in vectors.hooked().map_err(|error| format!("asset `{asset}`: {error}"))? {
                workspace::steer(entry.layer, Some(&options.scaled(entry.vector)));
            }
            return Ok(Self);
        }
        let Vectors { site, is_control_vector, mut layers } = vectors;
        // A control vector may have zeros for the layers that it leaves alone.
        let is_used = |entry: &LayerVector| entry.vector.iter().any(|&value| value != 0.0);
        if is_control_vector && layers.iter().any(is_used) {
            layers.retain(is_used);
        }
        let edits = layers.into_iter().map(|LayerVector { layer, vector, .. }| {
            let at = Point { layer, site: options.site.unwrap_or(site) };
            // llama.cpp adds a control vector at every position.
            edit(&options, at, options.positions.clone(), is_control_vector, vector)
        });
        activations::set_edits(edits.collect::<Result<_>>()?);
        Ok(Self)
    }
}

fn edit(
    options: &Options,
    at: Point,
    only: Option<Vec<i32>>,
    prompt: bool,
    vector: Vec<f32>,
) -> Result<Edit> {
    let (layers, width) = (activations::layers(), observe::hidden_size() as usize);
    if at.layer >= layers {
        return Err(format!("expected a layer below {layers}, found {}", at.layer).into());
    }
    if vector.len() != width {
        return Err(format!("vector: expected {width} values, found {}", vector.len()).into());
    }
    let change = match options.mode.unwrap_or(Mode::Add) {
        Mode::Add => Change::Add(options.scaled(vector)),
        Mode::Replace => Change::Replace(options.scaled(vector)),
        _ if vector.iter().all(|&value| value == 0.0) => {
            return Err(format!(
                "layer {}'s vector is all zeros, and so has no direction",
                at.layer
            )
            .into());
        }
        Mode::Ablate | Mode::Clamp => Change::Clamp(vector, options.value.unwrap_or(0.0)),
    };
    let everywhere =
        if options.prompt.unwrap_or(prompt) { Positions::All } else { Positions::Reply };
    Ok(Edit { at, positions: only.map_or(everywhere, Positions::Only), change })
}

ws_guest::export!(controller: Steer);

#[cfg(test)]
mod tests;
