//! A controller that does what its options say, and notes what it reads.
//!
//! ```json
//! {"start": [{"retain": 8}, {"broadcast": "The door is red."}],
//!  "steps": [[3, {"recall": "the door"}], [4, "slots"]],
//!  "finish": [{"remember": {"goal": "paint it", "outcome": "It is red.", "tags": ["door"]}}]}
//! ```

use std::hint::black_box;

use serde::Deserialize;
use ws_guest::{
    Controller, Result, Tick, Token, decode, json, memory, observe, reply, request, workspace,
};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Script {
    start: Vec<Action>,
    /// Each runs the first time that its step is reached.
    steps: Vec<(u32, Action)>,
    finish: Vec<Action>,
    refuse: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Action {
    Request,
    Encode(String),
    Special(String),
    Asset(String),
    Observe,
    Residual(u32),
    Probe(u32),
    Slots,
    /// Noted under its own name.
    Signal(String),
    Bias(Vec<(Token, f32)>),
    Allow(Option<Vec<u32>>),
    Temperature(f32),
    Force(Vec<Token>),
    Draft(Vec<Token>),
    Say(String),
    /// Forces a special token.
    Mark(String),
    Withhold(u32),
    Rewind(u32),
    Ask(String),
    Halt(String),
    Steer(u32, Option<Vec<f32>>),
    Offer(Vec<f32>),
    Gain(u32, f32),
    Broadcast(String),
    Retain(u32),
    Recall(String),
    Remember(Episode),
    /// Notes the section of the token, and the next one.
    Sections,
    Spin,
    Hoard,
    Chatter,
    Panic,
    Nan,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Episode {
    goal: String,
    decision: String,
    outcome: String,
    tags: Vec<String>,
}

impl Action {
    fn run(self) {
        match self {
            Self::Request => note_request(),
            Self::Encode(text) => {
                let tokens = request::encode(&text);
                request::note("spelt", String::from_utf8_lossy(&request::spell(&tokens)));
                request::note("encoded", tokens);
            }
            Self::Special(name) => request::note("special", request::special(&name)),
            Self::Asset(name) => request::note("asset", request::asset(&name)),
            Self::Observe => {
                request::note("tokens", observe::tokens(0));
                request::note("top", observe::top(3));
                request::note("unknown_signal", observe::signal("no-such-signal"));
            }
            Self::Residual(layer) => request::note("residual", observe::residual(layer)),
            Self::Probe(layer) => request::note("probe", observe::probe(layer)),
            Self::Slots => request::note("slots", observe::slots()),
            Self::Signal(name) => request::note(&name, observe::signal(&name)),
            Self::Bias(offsets) => decode::bias(&offsets),
            Self::Allow(mask) => decode::allow(mask.as_deref()),
            Self::Temperature(value) => decode::temperature(value),
            Self::Force(tokens) => decode::force(&tokens),
            Self::Draft(tokens) => decode::draft(&tokens),
            Self::Say(text) => decode::force(&request::encode(&text)),
            Self::Mark(name) => decode::force(request::special(&name).as_slice()),
            Self::Withhold(count) => decode::withhold(count),
            Self::Rewind(count) => request::note("rewound", decode::rewind(count)),
            Self::Ask(question) => decode::ask(&question),
            Self::Halt(reason) => decode::halt(&reason),
            Self::Steer(layer, direction) => workspace::steer(layer, direction.as_deref()),
            Self::Offer(features) => workspace::offer(&features),
            Self::Gain(layer, value) => workspace::gain(layer, value),
            Self::Broadcast(text) => workspace::broadcast(&text),
            Self::Retain(steps) => workspace::retain(steps),
            Self::Recall(cue) => memory::recall(&cue),
            Self::Remember(Episode { goal, decision, outcome, tags }) => {
                let tags: Vec<&str> = tags.iter().map(String::as_str).collect();
                memory::remember(&goal, &decision, &outcome, &tags);
            }
            Self::Sections => {
                request::note(
                    "sections",
                    [reply::section(), reply::next_section()].map(|it| format!("{it:?}")),
                );
            }
            Self::Spin => loop {
                black_box(0);
            },
            Self::Hoard => loop {
                std::mem::forget(black_box(Vec::<u8>::with_capacity(8 << 20)));
            },
            Self::Chatter => loop {
                black_box(request::seed());
            },
            Self::Panic => panic!("as scripted"),
            Self::Nan => decode::bias(&[(0, f32::NAN)]),
        }
    }
}

fn note_request() {
    let messages = request::messages().into_iter();
    let messages = messages.map(|m| json!({"role": m.role, "text": m.text, "calls": m.calls}));
    request::note("messages", messages.collect::<Vec<_>>());
    request::note("seed", request::seed());
    request::note("vocab_size", request::vocab_size());
    request::note("hidden_size", observe::hidden_size());
    request::note("hooked_layers", observe::hooked_layers());
}

impl Controller for Script {
    type Options = Self;

    fn start(mut script: Self) -> Result<Self> {
        if let Some(reason) = script.refuse {
            return Err(reason.into());
        }
        script.start.drain(..).for_each(Action::run);
        Ok(script)
    }

    fn step(&mut self, now: Tick) {
        let due = self.steps.extract_if(.., |(step, _)| *step == now.step);
        due.for_each(|(_, action)| action.run());
    }

    fn finish(&mut self, reason: &str) {
        request::note("finish", reason);
        self.finish.drain(..).for_each(Action::run);
    }
}

ws_guest::export!(controller: Script);
