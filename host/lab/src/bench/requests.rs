//! The kinds of request that can be timed.

use anyhow::{Context as _, Result};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde::Serialize;
use serde_json::{Value, json};
use ws_chat::{Conversation, Message, ResponseFormat};
use ws_core::Token;
use ws_core::policy::{self, Constraint, Fault, Tick};
use ws_engine::{ControlHandle, Controller, HookConfig, Link, Request};
use ws_runtime::request::{Guests, RequestBuilder};
use ws_wasm::Kind;

use super::Bench;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(super) enum BenchMode {
    /// The plain model
    Off,
    /// What a request that sets nothing gets: the default controller and gate
    Default,
    /// The worst case: controller and gate, a direction at every hooked layer, an adapter (a random
    /// one unless hooks.adapter is set), the gate held open and the virtual cache full
    On,
    /// As `on`, but each sequence has a separately compiled controller and its own directions
    Distinct,
    /// The plain model on one prompt, which `best-of` forks into the whole batch
    Fork,
    /// As `default`, but each sequence is under its own `steer` that ablates and its own `tripwire`
    Edits,
    /// As `default`, under `tripwire` alone
    Tripwire,
    /// As `default`, under a JSON schema
    Schema,
    /// As `default`, with 20 alternatives for each token
    Logprobs,
    /// The plain model, with every token forced
    Forced,
    /// The plain model, with its own reply as the prediction
    RightDraft,
    /// The plain model, with a wrong draft at every step
    WrongDraft,
}

impl BenchMode {
    pub fn is_adapted(self) -> bool {
        matches!(self, Self::On | Self::Distinct)
    }

    pub fn is_plain(self) -> bool {
        matches!(self, Self::Off | Self::Fork | Self::Forced | Self::RightDraft | Self::WrongDraft)
    }
}

/// Drafts the same eight tokens at every step.
struct WrongDrafts(ControlHandle);

impl Controller for WrongDrafts {
    fn name(&self) -> &str {
        "wrong-drafts"
    }

    fn step(&mut self, _: Tick) -> Result<(), Fault> {
        self.0.draft((0..8).collect())
    }

    fn finish(&mut self, _: &str, _: &policy::Message) -> Result<(), Fault> {
        Ok(())
    }

    fn reads_device(&self) -> bool {
        false
    }
}

/// A grammar that no timed reply comes to the end of.
fn list_schema(builder: &RequestBuilder<'_>) -> Result<Option<Box<dyn Constraint>>> {
    let properties = json!({"name": {"type": "string"}, "count": {"type": "integer"}});
    let item = json!({"type": "object", "properties": properties, "required": ["name", "count"]});
    let schema = json!({"type": "array", "items": item, "minItems": 1000});
    let conversation = Conversation {
        messages: vec![Message { content: "List things.".into(), ..Message::default() }],
        response_format: ResponseFormat::JsonSchema {
            name: "list".into(),
            description: None,
            schema,
        },
        ..Conversation::default()
    };
    Ok(builder.render(&conversation)?.prepared.constraint())
}

impl Bench {
    /// Installs a copy of the default controller whose bytes differ, so that it shares no code.
    fn own_controller(&self, index: u32) -> Result<String> {
        let name = format!("controller-{index}");
        if self.guests.get(Kind::Controller, &name).is_err() {
            let bytes = ws_wasm::built_in_bytes(Kind::Controller, "default")
                .context("there is no default controller")?;
            let custom_section =
                [&[0, name.len() as u8 + 1, name.len() as u8], name.as_bytes()].concat();
            self.guests.put(&name, &[bytes, &custom_section].concat())?;
        }
        Ok(name)
    }

    /// Ablates a random direction in the middle of the model, and probes for another after that.
    fn editing_chain(&mut self, index: u32) -> Result<Value> {
        let spec = &self.runtime.engine.info().spec;
        let (layer, asset) = (spec.layers.len() / 2, format!("probe-{index}"));
        let [ablated, probed] = [(); 2].map(|()| {
            (0..spec.hidden_size).map(|_| self.random.random_range(-0.1..0.1)).collect::<Vec<f32>>()
        });
        let layers = [json!({"layer": layer * 3 / 2, "vector": probed})];
        let probe = json!({"version": 2, "kind": "probe", "site": "resid_post", "layers": layers});
        self.guests.put_asset("tripwire", &asset, probe.to_string().as_bytes())?;
        Ok(json!([
            {"name": "steer", "options": {"mode": "ablate", "vector": ablated, "layer": layer, "prompt": true}},
            {"name": "tripwire", "options": {"asset": asset, "threshold": 1}},
        ]))
    }

    /// Samples at temperature 1 and never stops. Random prompts share no prefix, and vary the
    /// routing.
    pub(super) fn request(
        &mut self,
        index: u32,
        depth: u32,
        batch: u32,
        hooks: BenchMode,
    ) -> Result<Request> {
        let chain = matches!(hooks, BenchMode::Edits | BenchMode::Tripwire)
            .then(|| self.editing_chain(index))
            .transpose()?;
        let mut builder = RequestBuilder::new(&self.runtime, &self.config);
        (builder.control.seed, builder.sampling.temperature) = (self.random.random(), 1.0);
        (builder.ignore_eos, builder.stores_slots) = (true, false);
        let (controller, seed) = match hooks {
            BenchMode::Distinct => (self.own_controller(index)?, index.into()),
            _ => ("default".into(), 0),
        };
        builder.top_logprobs = if hooks == BenchMode::Logprobs { 20 } else { 0 };
        if hooks.is_plain() {
            builder.control.hooks = HookConfig::OFF;
        }
        let gate = json!({"name": "default", "options": {"threshold": 0}});
        let search = json!({"name": "best-of", "options": {"n": batch, "margin": 1e9}});
        let extra = match hooks {
            BenchMode::Off | BenchMode::Forced | BenchMode::RightDraft | BenchMode::WrongDraft => {
                None
            }
            BenchMode::Default | BenchMode::Schema | BenchMode::Logprobs => Some(json!({})),
            BenchMode::Edits => Some(json!({"controller": chain})),
            BenchMode::Tripwire => Some(json!({"controller": json!(chain)[1]})),
            BenchMode::Fork => Some(json!({"controller": search})),
            BenchMode::On | BenchMode::Distinct => {
                Some(json!({"controller": controller, "gate": gate, "hooks": {"gate": true}}))
            }
        };
        if let Some(extra) = extra {
            builder.guests =
                Guests::find(&serde_json::from_value(extra)?, &self.guests, &self.config)?;
        }
        let vocab = self.runtime.tokenizer.vocab_size() as u32;
        let prompt = (0..depth).map(|_| self.random.random_range(0..vocab)).collect();
        let mut request = builder.build(&builder.raw(prompt, [].into()))?;
        if hooks == BenchMode::Schema {
            request.constraint = list_schema(&builder)?;
        }
        if hooks == BenchMode::WrongDraft {
            let control = request.control.clone();
            let controller = Box::new(WrongDrafts(control.clone()));
            request.controllers.push(Link { control, controller });
        }
        let (control, mut random) = (&request.control, StdRng::seed_from_u64(seed));
        for layer in control.hooked_layers().into_iter().filter(|_| hooks.is_adapted()) {
            let direction = (0..control.hidden_size()).map(|_| random.random_range(-0.1..0.1));
            control.steer(layer, Some(direction.collect()))?;
        }
        Ok(request)
    }

    /// Requests for so many tokens, all known beforehand: they are forced, or else predicted.
    pub(super) fn foreknown(
        &mut self,
        depth: u32,
        batch: u32,
        tokens: u32,
        hooks: BenchMode,
    ) -> Result<Vec<Request>> {
        // At this temperature the noise picks each token, so that rounding cannot spoil a prediction.
        let prepare = |bench: &mut Self| -> Result<Vec<Request>> {
            let requests = (0..batch).map(|index| bench.request(index, depth, batch, hooks));
            let mut requests = requests.collect::<Result<Vec<_>>>()?;
            for request in &mut requests {
                (request.max_tokens, request.sampling.temperature) = (Some(tokens as usize), 100.0);
            }
            Ok(requests)
        };
        let random = self.random.clone();
        let rehearsal = prepare(self)?;
        self.random = random;
        let mut requests = prepare(self)?;
        for (request, generation) in
            requests.iter_mut().zip(self.runtime.engine.submit_all(rehearsal)?)
        {
            let reply: Vec<Token> = generation.wait(drop)?.tokens;
            match hooks {
                BenchMode::Forced => request.control.force(reply)?,
                _ => request.prediction = reply,
            }
        }
        Ok(requests)
    }
}
