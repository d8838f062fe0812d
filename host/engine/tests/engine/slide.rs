use std::sync::{Arc, Mutex};

use ws_core::policy::{Memory, RecallReply};
use ws_core::{BackendOptions, CacheKind, ModelSpec, Token};
use ws_engine::*;

use crate::support::*;

fn sliding(context: usize) -> EngineOptions {
    EngineOptions { context_length: Some(context), keep_first: 32, ..slides() }
}

#[derive(Clone, Default)]
struct Evictions(Arc<Mutex<Vec<Token>>>);

impl Memory for Evictions {
    fn recall(&mut self, _: String, reply: RecallReply) {
        reply(Ok(Default::default()));
    }

    fn evicted(&mut self, tokens: Vec<Token>) {
        self.0.lock().unwrap().extend(tokens);
    }

    fn fork(&self) -> Box<dyn Memory> {
        Box::new(Self(self.0.clone()))
    }
}

#[test]
fn with_one_layer_a_slid_sequence_equals_a_fresh_one_of_the_kept_tokens() {
    // A first layer's keys depend only on their own token and position, so rotating them is exact.
    let spec = ModelSpec { layers: vec![CacheKind::Full], ..dense_spec() };
    let weights = ws_model::synth::weights(
        &spec,
        &ws_model::synth::SynthOptions::uniform(ws_model::DType::F32),
    );
    let cpu = ws_cpu::CpuOptions { precision: ws_cpu::Precision::F32, threads: Some(1) };
    let backend = ws_cpu::CpuBackend::new(weights, BackendOptions::default(), cpu).unwrap();
    let engine = Engine::start(Box::new(backend), sliding(128)).unwrap();
    let evictions = Evictions::default();
    let long = run(
        &engine,
        Request {
            memory: Some(Box::new(evictions.clone())),
            ..request(&engine, prompt(0, 100), 300)
        },
    );

    let (all, evicted) = ([prompt(0, 100), long.tokens()].concat(), long.outcome.evicted_tokens);
    assert!(evicted >= 400 - 128 - 1);
    assert_eq!(*evictions.0.lock().unwrap(), all[32..32 + evicted]);
    let kept = [&all[..32], &all[32 + evicted..]].concat();
    let fresh = run(&engine, Request { score_prompt: true, ..request(&engine, kept, 0) });
    assert_same(&fresh.prompt[fresh.prompt.len() - 1..], &long.reply[299..]);
}

#[test]
fn an_oversized_prompt_loses_its_middle_and_says_how_much() {
    let engine = start(BackendOptions::default(), sliding(256));
    let found = run(&engine, request(&engine, prompt(0, 1000), 10));
    assert_eq!(found.outcome.evicted_tokens, 1000 - 192);
    let kept = [&prompt(0, 1000)[..32], &prompt(0, 1000)[840..]].concat();
    assert_same(&found.reply, &run(&engine, request(&engine, kept, 10)).reply);
    let scored =
        run(&engine, Request { score_prompt: true, ..request(&engine, prompt(0, 1000), 1) });
    assert_eq!(
        scored.prompt.iter().map(|scored| scored.token).collect::<Vec<_>>(),
        prompt(0, 1000)[1..]
    );
}

#[test]
fn sliding_leaves_shared_pages_as_they_were() {
    let (engine, alone) = (
        start(BackendOptions::default(), sliding(320)),
        start(BackendOptions::default(), EngineOptions { prefix_cache: false, ..sliding(320) }),
    );
    run(&engine, request(&engine, prompt(0, 300), 1));
    let lengths = [(300, 200), (290, 200), (270, 40)];
    let requests = lengths.map(|(length, tokens)| request(&engine, prompt(0, length), tokens));
    for (generation, (length, tokens)) in
        engine.submit_all(requests.into()).unwrap().into_iter().zip(lengths)
    {
        let found = collect(generation).unwrap();
        assert!(found.outcome.cached_tokens >= 256);
        assert_same(&found.reply, &run(&alone, request(&alone, prompt(0, length), tokens)).reply);
    }
    assert_same(
        &run(&engine, request(&engine, prompt(0, 300), 5)).reply,
        &run(&alone, request(&alone, prompt(0, 300), 5)).reply,
    );
    assert_eq!(engine.stats().pages_used, 0);
}

#[test]
fn a_sliding_sequence_stays_within_a_small_pool() {
    let engine = start(BackendOptions { kv_bytes: pools(12), ..Default::default() }, slides());
    let found = run(&engine, request(&engine, prompt(0, 50), 1000));
    assert_eq!(found.reply.len(), 1000);
    assert!(found.outcome.evicted_tokens > 600);
}
