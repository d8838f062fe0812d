use ws_core::policy::{Fault, Message, Recalled, Tick};
use ws_core::{BackendOptions, CacheKind, ModelSpec, PoolSizes, Token, Workspace, WorkspaceShape};
use ws_cpu::{CpuBackend, CpuOptions, Precision};
use ws_engine::*;
use ws_model::DType;
use ws_model::synth::{self, SynthOptions};

pub fn spec() -> ModelSpec {
    ModelSpec {
        hidden_size: 64,
        intermediate_size: 32,
        heads: 2,
        kv_heads: 1,
        ..synth::tiny_gpt_oss()
    }
}

/// Every layer has full attention, so virtual KV can be compared with real text.
pub fn dense_spec() -> ModelSpec {
    ModelSpec { layers: vec![CacheKind::Full; 2], window: 0, ..spec() }
}

pub fn student_spec() -> ModelSpec {
    ws_core::StudentSpec::default().of(&spec())
}

pub fn start_on(spec: &ModelSpec, backend: BackendOptions, options: EngineOptions) -> Engine {
    let weights = synth::weights(spec, &SynthOptions::uniform(DType::F32));
    let backend = BackendOptions { hooked_layers: vec![1], ..backend };
    let cpu = CpuOptions { precision: Precision::F32, threads: Some(1) };
    Engine::start(Box::new(CpuBackend::new(weights, backend, cpu).unwrap()), options).unwrap()
}

pub fn start(backend: BackendOptions, options: EngineOptions) -> Engine {
    start_on(&spec(), backend, options)
}

pub fn with_workspace(adapted: bool) -> BackendOptions {
    let mut workspace = Workspace::seeded(
        spec().hidden_size,
        &[1],
        WorkspaceShape { probe_dim: 8, slots: 3, slot_dim: 8, iterations: 1 },
        0,
    );
    workspace.adapter = adapted.then(|| synth::adapter(&spec(), &workspace, 4, 2, false, 0));
    BackendOptions { workspace: Some(workspace.into()), ..Default::default() }
}

pub fn slides() -> EngineOptions {
    EngineOptions { overflow: Overflow::Slide, ..Default::default() }
}

/// This many pages in each pool.
pub fn pools(pages: u64) -> Option<u64> {
    Some(2 * pages * PoolSizes::page_bytes(&spec(), CacheKind::Full, 4))
}

pub fn text(seed: u32, length: u32) -> Recalled {
    Recalled { tokens: prompt(seed, length), features: Vec::new() }
}

pub fn engine() -> Engine {
    start(BackendOptions::default(), EngineOptions::default())
}

pub fn cold_engine() -> Engine {
    start(BackendOptions::default(), EngineOptions { prefix_cache: false, ..Default::default() })
}

pub fn cramped_engine(pages: u64) -> Engine {
    start(BackendOptions { kv_bytes: pools(pages), ..Default::default() }, EngineOptions::default())
}

pub fn prompt(seed: u32, length: u32) -> Vec<Token> {
    (0..length).map(|index| (index * index * 31 + index * 7 + seed * 101) % 1000).collect()
}

pub fn request(engine: &Engine, prompt: Vec<Token>, max_tokens: usize) -> Request {
    hooked(engine, prompt, max_tokens, HookConfig::default())
}

pub fn hooked(
    engine: &Engine,
    prompt: Vec<Token>,
    max_tokens: usize,
    hooks: HookConfig,
) -> Request {
    let control =
        engine.control(ControlOptions { seed: 7, trace: true, hooks, ..Default::default() });
    Request { max_tokens: Some(max_tokens), ..Request::new(prompt, control) }
}

struct Scripted<F>(ControlHandle, F);

impl<F: FnMut(&ControlHandle, Tick) -> Result<(), Fault> + Send> Controller for Scripted<F> {
    fn name(&self) -> &str {
        "scripted"
    }

    fn step(&mut self, now: Tick) -> Result<(), Fault> {
        (self.1)(&self.0, now)
    }

    fn finish(&mut self, _: &str, _: &Message) -> Result<(), Fault> {
        Ok(())
    }
}

pub fn controlled(
    request: Request,
    step: impl FnMut(&ControlHandle, Tick) -> Result<(), Fault> + Send + 'static,
) -> Request {
    let control = request.control.clone();
    let controller = Box::new(Scripted(control.clone(), step));
    Request { controllers: vec![ws_engine::Link { control, controller }], ..request }
}

pub fn direction(seed: u32) -> Option<Vec<f32>> {
    Some(prompt(seed, 64).iter().map(|&value| value as f32 / 1000.0 - 0.5).collect())
}

#[derive(Debug)]
pub struct Run {
    pub prompt: Vec<TokenLogprob>,
    pub reply: Vec<TokenLogprob>,
    pub outcome: Outcome,
}

impl Run {
    pub fn tokens(&self) -> Vec<Token> {
        self.reply.iter().map(|scored| scored.token).collect()
    }
}

pub fn collect(mut generation: Generation) -> Result<Run, Error> {
    let (mut prompt, mut reply) = (Vec::new(), Vec::new());
    loop {
        match generation.blocking_next() {
            Event::Prompt(scores) => prompt = scores,
            Event::Token(token, _) => reply.push(token),
            Event::Finished(outcome) => return Ok(Run { prompt, reply, outcome: *outcome }),
            Event::Failed(error) => return Err(error),
        }
    }
}

pub fn run(engine: &Engine, request: Request) -> Run {
    collect(engine.submit(request).unwrap()).unwrap()
}

#[track_caller]
pub fn assert_same(found: &[TokenLogprob], expected: &[TokenLogprob]) {
    assert_eq!(found.len(), expected.len());
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert_eq!(found.token, expected.token, "token {index}");
        assert!(
            (found.logprob - expected.logprob).abs() < 1e-3,
            "token {index}: {found:?} against {expected:?}"
        );
    }
}
