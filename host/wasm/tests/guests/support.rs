//! Small guests, and a sequence to start them on.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use serde_json::Value;
use wit_component::StringEncoding;
use ws_core::BackendOptions;
use ws_core::policy::{Message, Tick};
use ws_cpu::{CpuBackend, CpuOptions};
use ws_engine::Controller;
use ws_engine::{ControlOptions, Engine, EngineOptions};
use ws_model::{DType, synth};
use ws_tokenizer::Tokenizer;
use ws_wasm::{Context, Error, Guest, Kind, Limits, Recorder, Recording, Registry};

/// The host's worlds, with as much of WASI as the tests call.
const WORLDS: &str = "
    package ws:test;

    world controller {
        include ws:host/controller@1.0.0;
        import wasi:clocks/monotonic-clock@0.2.0;
        import wasi:random/random@0.2.0;
        import wasi:cli/environment@0.2.0;
        import wasi:cli/stderr@0.2.0;
    }
    world gate { include ws:host/gate@1.0.0; }

    package wasi:io@0.2.0 {
        interface error { resource error; }
        interface poll { resource pollable { block: func(); } }
        interface streams {
            use error.{error};
            variant stream-error { last-operation-failed(error), closed }
            resource output-stream {
                write: func(contents: list<u8>) -> result<_, stream-error>;
                blocking-write-and-flush: func(contents: list<u8>) -> result<_, stream-error>;
            }
        }
    }
    package wasi:clocks@0.2.0 {
        interface monotonic-clock {
            use wasi:io/poll@0.2.0.{pollable};
            now: func() -> u64;
            subscribe-duration: func(when: u64) -> pollable;
        }
    }
    package wasi:random@0.2.0 {
        interface random { get-random-u64: func() -> u64; }
    }
    package wasi:cli@0.2.0 {
        interface environment { get-environment: func() -> list<tuple<string, string>>; }
        interface stderr {
            use wasi:io/streams@0.2.0.{output-stream};
            get-stderr: func() -> output-stream;
        }
    }
";

/// A plain module, as `cargo build` makes one. Every allocation is at address 4096.
fn module(world: &str, head: &str, exports: &str) -> Vec<u8> {
    let text = format!(
        r#"(module {head}
            (memory $main (export "memory") 16)
            (data (memory $main) (i32.const 64) "weights")
            (func (export "cabi_realloc") (param i32 i32 i32 i32) (result i32) i32.const 4096)
            (func (export "ws:host/lifecycle@1.0.0#start") (param i32 i32) (result i32) i32.const 0)
            {exports})"#
    );
    let mut resolve = wit_parser::Resolve::default();
    resolve.push_path(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../wit")).unwrap();
    let package = resolve.push_str("test.wit", WORLDS).unwrap();
    let world = resolve.select_world(&[package], Some(world)).unwrap();
    let mut bytes = wat::parse_str(text).unwrap();
    wit_component::embed_component_metadata(&mut bytes, &resolve, world, StringEncoding::UTF8)
        .unwrap();
    bytes
}

/// A controller whose `step` has the body `step`; `head` holds its imports. The body can call
/// `$report`, which is `rewind`: outside the engine that does nothing but appear in a recording.
pub fn controller(head: &str, step: &str) -> Vec<u8> {
    let head = format!(
        r#"(import "ws:host/decode@1.0.0" "rewind" (func $rewind (param i32) (result i32))) {head}"#
    );
    let exports = format!(
        r#"(func $report (param i32) (drop (call $rewind (local.get 0))))
           (func $step (export "ws:host/control@1.0.0#step")
               (param $now i32) (param $token i32) (param f32 f32) {step})
           (func (export "ws:host/control@1.0.0#finish") (param i32 i32))"#
    );
    module("controller", &head, &exports)
}

/// A controller that reports a constant.
pub fn reporting(number: u32) -> Vec<u8> {
    controller("", &format!("(call $report (i32.const {number}))"))
}

/// A gate that always answers with this `kv`.
pub fn gate(kv: &str) -> Vec<u8> {
    let exports = format!(
        r#"(func (export "ws:host/gating@1.0.0#open") (param i32 i32 f32 f32) (result i32)
               (f32.store (i32.const 16) (f32.const {kv})) i32.const 16)"#
    );
    module("gate", "", &exports)
}

/// Declares the host's function `name` as `$call`.
pub fn import(interface: &str, name: &str, signature: &str) -> String {
    format!(r#"(import "ws:host/{interface}@1.0.0" "{name}" (func $call {signature}))"#)
}

pub fn context(seed: u64, recorder: Option<Recorder>) -> Context {
    static ENGINE: LazyLock<Engine> = LazyLock::new(|| {
        let weights =
            synth::weights(&synth::tiny_llama(), &synth::SynthOptions::uniform(DType::F32));
        let options = BackendOptions { kv_bytes: Some(16 << 20), ..BackendOptions::default() };
        let backend = CpuBackend::new(weights, options, CpuOptions::default()).unwrap();
        Engine::start(Box::new(backend), EngineOptions::default()).unwrap()
    });
    let message = Message { role: "user".into(), text: "hello".into(), ..Message::default() };
    Context {
        control: ENGINE.control(ControlOptions { seed, ..ControlOptions::default() }),
        tokenizer: Arc::new(Tokenizer::of_bytes(&[], &[], None)),
        reasoning: None,
        messages: vec![message; 4].into(),
        recorder,
    }
}

pub fn tick(step: u32) -> Tick {
    Tick { step, token: 65 + step, logprob: -0.1, entropy: 0.7 }
}

/// Installs `bytes` as `subject` in a registry of its own.
pub fn install(bytes: &[u8], limits: Limits) -> Result<Arc<Guest>, Error> {
    let dir = tempfile::tempdir().unwrap();
    let registry = Registry::open(dir.path(), limits);
    let kind = registry.put("subject", bytes)?.kind.unwrap();
    registry.get(kind, "subject")
}

pub fn start(bytes: &[u8], limits: Limits) -> Box<dyn Controller> {
    install(bytes, limits).unwrap().start_controller(context(0, None), "{}").unwrap()
}

/// Runs a controller for some steps, and passes its recording through JSON.
pub fn record(guest: &Guest, seed: u64, steps: u32) -> Recording {
    assert_eq!(guest.kind(), Kind::Controller);
    let recorder = Recorder::new();
    let mut running = guest.start_controller(context(seed, Some(recorder.clone())), "{}").unwrap();
    (0..steps).for_each(|step| running.step(tick(step)).unwrap());
    Recording::parse(&serde_json::to_string(&recorder.recordings()).unwrap()).unwrap().remove(0)
}

/// What a controller passes to `$report` in its first step.
pub fn reports(guest: &Guest, seed: u64) -> Vec<u64> {
    let recording: Value = serde_json::to_value(record(guest, seed, 1)).unwrap();
    let imports = recording["calls"][1]["imports"].as_array().unwrap();
    imports.iter().filter_map(|exchange| exchange["call"]["rewind"].as_u64()).collect()
}

/// A controller that reports the length of its asset `weights`, or 0 if it has none.
pub fn asset_reader() -> Vec<u8> {
    controller(
        &import("request", "asset", "(param i32 i32 i32)"),
        "(call $call (i32.const 64) (i32.const 7) (i32.const 16))
         (call $report (i32.load (i32.const 24)))",
    )
}
