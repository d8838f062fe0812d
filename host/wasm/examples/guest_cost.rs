//! Prints what it costs to start a built-in guest and to give it a tick.
//!
//! `cargo run --release -p ws-wasm --example guest_cost`
//!
//! No model runs, so the figures are those of the guest, wasmtime and the host's checks alone.

use std::error::Error;
use std::sync::Arc;
use std::time::Instant;

use ws_core::BackendOptions;
use ws_core::policy::{Fault, Tick};
use ws_cpu::{CpuBackend, CpuOptions};
use ws_engine::{ControlOptions, Engine, EngineOptions};
use ws_model::{DType, synth};
use ws_tokenizer::Tokenizer;
use ws_wasm::{Context, Guest, Kind, Limits, Registry};

const RUNS: usize = 500;
const STEPS: u32 = 200;
const GUESTS: [(Kind, &str, &str); 4] = [
    (Kind::Controller, "default", "{}"),
    (Kind::Controller, "loop-breaker", "{}"),
    (Kind::Controller, "phrase-ban", r#"{"phrases": ["as an AI"]}"#),
    (Kind::Gate, "default", "{}"),
];

type Stepper = Box<dyn FnMut(Tick) -> Result<(), Fault>>;

fn start(guest: &Guest, context: Context, options: &str) -> Result<Stepper, ws_wasm::Error> {
    if guest.kind() == Kind::Gate {
        let mut gate = guest.start_gate(context, options)?;
        return Ok(Box::new(move |now| gate.open(now).map(|_| ())));
    }
    let mut controller = guest.start_controller(context, options)?;
    Ok(Box::new(move |now| controller.step(now)))
}

/// Microseconds since `since`.
fn micros(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1e6
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

fn main() -> Result<(), Box<dyn Error>> {
    let weights = synth::weights(&synth::tiny_llama(), &synth::SynthOptions::uniform(DType::F32));
    let options = BackendOptions { kv_bytes: Some(16 << 20), ..BackendOptions::default() };
    let backend = CpuBackend::new(weights, options, CpuOptions::default())?;
    let engine = Engine::start(Box::new(backend), EngineOptions::default())?;
    let tokenizer = Arc::new(Tokenizer::of_bytes(&[], &[], None));
    let empty = tempfile::tempdir()?;
    let registry = Registry::open(empty.path(), Limits::default());

    println!("Medians of {RUNS} runs of {STEPS} steps, in µs");
    println!("{:<12}{:<14}{:>8}{:>8}{:>8}", "kind", "guest", "start", "step", "drop");
    for (kind, name, options) in GUESTS {
        let guest = registry.get(kind, name)?;
        let (mut starts, mut steps, mut drops) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..RUNS {
            let control = engine.control(ControlOptions::default());
            let context = Context {
                reasoning: None,
                control,
                tokenizer: tokenizer.clone(),
                messages: [].into(),
                recorder: None,
            };
            let began = Instant::now();
            let mut stepper = start(&guest, context, options)?;
            starts.push(micros(began));

            let began = Instant::now();
            for step in 0..STEPS {
                stepper(Tick { step, token: step, logprob: -1.0, entropy: 1.0 })?;
            }
            steps.push(micros(began) / f64::from(STEPS));

            let began = Instant::now();
            drop(stepper);
            drops.push(micros(began));
        }
        let [start, step, end] = [starts, steps, drops].map(median);
        println!("{kind:<12}{name:<14}{start:>8.1}{step:>8.2}{end:>8.1}");
    }
    Ok(())
}
