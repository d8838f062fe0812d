//! Adds a direction from `ws-host direction` to the residual stream at every step.

use serde::Deserialize;
use ws_guest::vectors::{self, Kind};
use ws_guest::{Controller, Result, workspace};

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    asset: String,
    /// Multiplies the direction; a negative one steers away from it.
    scale: f32,
    /// None is every layer in the asset.
    layers: Option<Vec<u32>>,
}

impl Default for Options {
    fn default() -> Self {
        Self { asset: "direction.json".into(), scale: 1.0, layers: None }
    }
}

struct Steer;

impl Controller for Steer {
    type Options = Options;

    // A direction holds until it is replaced, so the steps have nothing to do.
    fn start(options: Options) -> Result<Self> {
        if options.scale.abs() > 1e6 {
            return Err("scale: expected -1e6 to 1e6".into());
        }
        for entry in vectors::load(&options.asset, Kind::Direction, options.layers.as_deref())? {
            let scaled: Vec<f32> = entry.vector.iter().map(|x| x * options.scale).collect();
            workspace::steer(entry.layer, Some(&scaled));
        }
        Ok(Self)
    }
}

ws_guest::export!(controller: Steer);

#[cfg(test)]
mod tests {
    use ws_guest::json;
    use ws_guest::testing::FakeHost;

    use super::Steer;

    fn host() -> FakeHost {
        let layers = json!([{"layer": 1, "vector": [1, -2]}, {"layer": 5, "vector": [3, 4]}]);
        let file = json!({"version": 1, "kind": "direction", "layers": layers});
        let host = FakeHost::saying(&["a"]).residual(1, &[0.0; 2]).residual(5, &[0.0; 2]);
        host.asset("direction.json", file.to_string())
    }

    #[test]
    fn every_layer_of_the_asset_gets_its_scaled_direction() {
        let run = host().run::<Steer>(json!({"scale": -2})).unwrap();
        assert_eq!(run.steering, [(1, vec![-2.0, 4.0]), (5, vec![-6.0, -8.0])].into());
    }

    #[test]
    fn layers_picks_among_them() {
        let run = host().run::<Steer>(json!({"layers": [5]})).unwrap();
        assert_eq!(run.steering, [(5, vec![3.0, 4.0])].into());
    }

    #[test]
    fn a_direction_of_another_model_is_refused() {
        let failure = host().residual(1, &[0.0; 3]).run::<Steer>(json!({})).unwrap_err();
        assert!(failure.to_string().contains("expected 3 values, found 2"), "{failure}");
    }

    #[test]
    fn a_missing_asset_is_named() {
        let failure = host().run::<Steer>(json!({"asset": "calm.json"})).unwrap_err();
        assert_eq!(failure.to_string(), "this guest has no asset `calm.json`");
    }
}
