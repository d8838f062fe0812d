//! Notes each token's largest features under a sparse autoencoder, and clamps chosen ones.

use std::collections::BTreeMap;

use serde::Deserialize;
use ws_guest::activations::{self, Activation, Change, Edit, Point, Positions, Sae, Site};
use ws_guest::{Controller, Result, Tick, request};

/// The most features of the prompt's last tokens that go into the trace, which keeps a step in budget.
const MAX_NOTED: usize = 16_384;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    asset: String,
    /// 0 notes none, and so runs no encoder.
    top: u8,
    clamp: BTreeMap<u32, f32>,
    /// Whether the prompt's tokens are noted and clamped too.
    prompt: bool,
    /// These two replace what the SAE's files say.
    layer: Option<u32>,
    site: Option<Site>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            asset: "sae".into(),
            top: 8,
            clamp: BTreeMap::new(),
            prompt: false,
            layer: None,
            site: None,
        }
    }
}

struct Features {
    sae: Sae,
    activation: Option<Activation>,
    top: u8,
    prompt: bool,
}

impl Controller for Features {
    type Options = Options;

    fn start(Options { asset, top, clamp, prompt, layer, site }: Options) -> Result<Self> {
        let sae = Sae::open(&asset)?;
        let point = layer.or(sae.at.map(|at| at.layer)).zip(site.or(sae.at.map(|at| at.site)));
        let (layer, site) =
            point.ok_or("the SAE's files do not say where it reads; give `layer` and `site`")?;
        let (at, layers) = (Point { layer, site }, activations::layers());
        if layer >= layers {
            return Err(format!("expected a layer below {layers}, found {layer}").into());
        }
        if let Some(&last) = clamp.keys().next_back() {
            if last >= sae.features {
                return Err(format!(
                    "clamp: expected features below {}, found {last}",
                    sae.features
                )
                .into());
            }
            let positions = if prompt { Positions::All } else { Positions::Reply };
            let change = Change::Features(sae.clone(), clamp.into_iter().collect());
            activations::set_edits(vec![Edit { at, positions, change }]);
        }
        Ok(Self { sae, activation: (top > 0).then(|| Activation::watch(at, prompt)), top, prompt })
    }

    fn step(&mut self, now: Tick) {
        let Some(activation) = self.activation else { return };
        if self.prompt && now.step == 0 {
            let all = self.sae.encode_prompt(activation, self.top);
            let first = all.len().saturating_sub(MAX_NOTED / usize::from(self.top));
            request::note("prompt-features", &all[first..]);
            if first > 0 {
                request::note("prompt-features-from", first);
            }
        }
        request::note("features", self.sae.encode(activation, self.top));
    }
}

ws_guest::export!(controller: Features);

#[cfg(test)]
mod tests {
    use ws_guest::json;
    use ws_guest::testing::FakeHost;

    use super::*;

    fn host(at: Option<Point>) -> FakeHost {
        let host = FakeHost::saying(&[""]).residual(2, &[1.0, 3.0]).prompt_token(7, &[2.0, -1.0]);
        host.sae("sae", at, &[&[1.0, 0.0], &[0.0, 1.0], &[-1.0, -1.0]])
    }

    const AT: Point = Point { layer: 2, site: Site::MlpOut };

    #[test]
    fn it_notes_the_active_features_of_the_prompt_and_of_each_step() {
        let run = host(Some(AT)).run::<Features>(json!({"prompt": true})).unwrap();
        let notes: Vec<_> = run.notes.into_iter().map(|note| note.1).collect();
        assert_eq!(notes, [json!([[[0, 2.0]]]), json!([[1, 3.0], [0, 1.0]])]);
    }

    #[test]
    fn a_clamp_acts_where_the_sae_was_trained() {
        let run = host(Some(AT)).run::<Features>(json!({"clamp": {"1": 4}, "top": 0})).unwrap();
        let [Edit { at: AT, change: Change::Features(_, values), .. }] = &run.edits[..] else {
            panic!()
        };
        assert_eq!((&values[..], run.notes.len()), (&[(1, 4.0)][..], 0));
    }

    #[test]
    fn an_unknown_point_or_feature_is_refused() {
        let failure = host(None).run::<Features>(json!({"layer": 2})).unwrap_err();
        assert!(failure.to_string().contains("give `layer` and `site`"), "{failure}");
        let failure = host(Some(AT)).run::<Features>(json!({"clamp": {"3": 1}})).unwrap_err();
        assert!(failure.to_string().contains("features below 3"), "{failure}");
    }
}
