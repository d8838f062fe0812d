//! The guest's options, and which of them go together.

use serde::Deserialize;
use ws_guest::activations::Site;

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Add,
    Ablate,
    Clamp,
    Replace,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a list of numbers, or a list of such lists")]
pub enum Rows {
    One(Vec<f32>),
    Several(Vec<Vec<f32>>),
}

type Row = (Option<Vec<i32>>, Vec<f32>);

impl Rows {
    /// Each row, with the positions that it is for.
    pub fn placed(self, positions: Option<&[i32]>) -> Result<Vec<Row>, &'static str> {
        match (self, positions) {
            (Self::One(row), _) => Ok(vec![(positions.map(<[i32]>::to_vec), row)]),
            (Self::Several(mut rows), _) if rows.len() == 1 => {
                Self::One(rows.remove(0)).placed(positions)
            }
            (Self::Several(rows), Some(positions)) if rows.len() == positions.len() => {
                Ok(positions.iter().map(|&position| Some(vec![position])).zip(rows).collect())
            }
            _ => Err("vector: expected one row, or one row for each of `positions`"),
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Options {
    pub asset: Option<String>,
    /// None is every layer in the asset.
    pub layers: Option<Vec<u32>>,
    pub vector: Option<Rows>,
    pub layer: Option<u32>,
    /// Multiplies the vector; a negative one steers away from it.
    scale: Option<f32>,
    pub mode: Option<Mode>,
    /// What `clamp` sets the component to.
    pub value: Option<f32>,
    pub site: Option<Site>,
    pub prompt: Option<bool>,
    pub positions: Option<Vec<i32>>,
}

impl Options {
    pub fn check(&self) -> Result<(), &'static str> {
        let is_scalable = matches!(self.mode, None | Some(Mode::Add | Mode::Replace));
        let rules = [
            (self.scale.is_none_or(|scale| scale.abs() <= 1e6), "scale: expected -1e6 to 1e6"),
            (
                is_scalable || self.scale.is_none_or(|scale| scale == 1.0),
                "`scale` works only in the modes `add` and `replace`",
            ),
            (
                self.value.is_some() == (self.mode == Some(Mode::Clamp)),
                "`value` and the mode `clamp` go together",
            ),
            (
                self.vector.is_some() == self.layer.is_some(),
                "`vector` and `layer` go together; `layers` picks from an asset",
            ),
            (
                self.vector.is_none() || (self.asset.is_none() && self.layers.is_none()),
                "`vector` stands in place of `asset` and `layers`",
            ),
            (
                self.positions.as_ref().is_none_or(|listed| !listed.is_empty()),
                "positions: expected at least one",
            ),
        ];
        rules.into_iter().find(|rule| !rule.0).map_or(Ok(()), |rule| Err(rule.1))
    }

    /// Whether an option asks for more than a clipped direction at hooked layers.
    pub fn is_exact(&self) -> bool {
        self.mode.is_some()
            || self.site.is_some()
            || self.prompt.is_some()
            || self.positions.is_some()
    }

    pub fn scaled(&self, vector: Vec<f32>) -> Vec<f32> {
        vector.into_iter().map(|value| value * self.scale.unwrap_or(1.0)).collect()
    }
}
