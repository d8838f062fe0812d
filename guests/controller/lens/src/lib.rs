//! The logit lens: notes the tokens that each layer's output would predict, at every step.

use serde::Deserialize;
use ws_guest::activations::{self, Activation, Point, Site};
use ws_guest::{Controller, Result, Tick, Token, json, request};

/// How many evenly spaced layers are read, if none are named.
const DEFAULT_LAYERS: u32 = 6;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    layers: Option<Vec<u32>>,
    top: u8,
}

impl Default for Options {
    fn default() -> Self {
        Self { layers: None, top: 3 }
    }
}

struct Lens {
    layers: Vec<u32>,
    outputs: Vec<Activation>,
    top: u8,
}

impl Controller for Lens {
    type Options = Options;

    fn start(Options { layers, top }: Options) -> Result<Self> {
        let count = activations::layers();
        let spaced = (1..=DEFAULT_LAYERS).map(|part| (part * count).div_ceil(DEFAULT_LAYERS) - 1);
        let mut layers = layers.unwrap_or_else(|| spaced.collect());
        layers.sort_unstable();
        layers.dedup();
        if layers.last().is_none_or(|&last| last >= count) {
            return Err(format!("layers: expected one or more, each below {count}").into());
        }
        if !(1..=20).contains(&top) {
            return Err(format!("top: expected 1 to 20, found {top}").into());
        }
        let watch = |&layer: &u32| Activation::watch(Point { layer, site: Site::ResidPost }, false);
        Ok(Self { outputs: layers.iter().map(watch).collect(), layers, top })
    }

    fn step(&mut self, _: Tick) {
        let describe = |(token, logprob): (Token, f32)| {
            let text = String::from_utf8_lossy(&request::spell(&[token])).into_owned();
            json!({"token": token, "text": text, "logprob": logprob})
        };
        let layers = self.layers.iter().zip(activations::lens(&self.outputs, self.top));
        let layers = layers.map(|(layer, top)| {
            json!({"layer": layer, "top": top.into_iter().map(describe).collect::<Vec<_>>()})
        });
        request::note("lens", layers.collect::<Vec<_>>());
    }
}

ws_guest::export!(controller: Lens);

#[cfg(test)]
mod tests {
    use ws_guest::json;
    use ws_guest::testing::FakeHost;

    use super::Lens;

    fn host() -> FakeHost {
        FakeHost::saying(&["a"]).residual(23, &[0.0])
    }

    #[test]
    fn by_default_it_reads_six_layers_up_to_the_last() {
        let run = host().run::<Lens>(json!({})).unwrap();
        let layers = run.notes[0].1.as_array().unwrap();
        assert_eq!(
            layers.iter().map(|it| &it["layer"]).collect::<Vec<_>>(),
            [3, 7, 11, 15, 19, 23]
        );
        assert_eq!(layers[5]["top"][0]["text"], "a");
    }

    #[test]
    fn a_layer_that_the_model_lacks_is_refused() {
        let failure = host().run::<Lens>(json!({"layers": [24]})).unwrap_err();
        assert_eq!(failure.to_string(), "layers: expected one or more, each below 24");
    }
}
