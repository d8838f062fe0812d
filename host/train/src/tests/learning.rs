//! The trainer through its public interface.

use ws_core::ModelSpec;
use ws_model::synth;

use super::{example, gpt_oss, hooking, tokens, weights};
use crate::{Data, Error, Gating, Settings, Trainer};

/// Every prompt has the same reply.
fn data() -> Data {
    let reply = |seed: u32| example(seed, vec![700, 701, 702]);
    let anchor = |seed: u32| example(seed, tokens(12, seed));
    Data {
        replies: (0..8).map(reply).collect(),
        held_out_replies: (8..12).map(reply).collect(),
        anchors: (12..20).map(anchor).collect(),
        held_out_anchors: (20..24).map(anchor).collect(),
    }
}

fn settings(steps: usize) -> Settings {
    Settings {
        steps,
        batch_tokens: 12,
        anchor_windows: 2,
        window_tokens: 6,
        kl: 0.1,
        ..Settings::default()
    }
}

fn start(spec: &ModelSpec, settings: Settings) -> Result<Trainer, Error> {
    Trainer::new(&weights(spec), &data(), hooking(), settings, |_, _| {})
}

fn trained(spec: &ModelSpec, settings: Settings) -> Trainer {
    let (steps, mut trainer) = (settings.steps, start(spec, settings).unwrap());
    for _ in 0..steps {
        trainer.step().unwrap();
    }
    trainer
}

#[test]
fn an_untrained_adapter_changes_almost_nothing() {
    let trainer = start(&gpt_oss(), settings(1)).unwrap();
    let kl = |gating: Gating| trainer.evaluate(gating).unwrap().anchors.unwrap().kl;
    assert!(kl(Gating::Off).abs() < 1e-4 && kl(Gating::Open) < 0.01, "{}", kl(Gating::Open));
}

#[test]
fn a_few_steps_lower_the_held_out_loss() {
    for spec in [gpt_oss(), synth::tiny_llama()] {
        let trainer = trained(&spec, settings(30));
        let loss = |gating: Gating| trainer.evaluate(gating).unwrap().replies.unwrap().loss;
        let (before, after) = (loss(Gating::Off), loss(Gating::Open));
        assert!(after < before - 0.5, "{:?}: from {before} to {after}", spec.family);
    }
}

#[test]
fn the_kl_penalty_keeps_anchor_text_closer_to_the_base() {
    let [free, held] = [0.0, 30.0].map(|kl| {
        let trainer = trained(&synth::tiny_llama(), Settings { kl, ..settings(20) });
        trainer.evaluate(Gating::Open).unwrap().anchors.unwrap().kl
    });
    assert!(held < 0.5 * free, "{held} with the penalty, {free} without");
}

#[test]
fn the_replies_alone_give_every_tensor_a_gradient() {
    let spec = gpt_oss();
    let plain = Settings {
        l2: 0.0,
        sparsity: 0.0,
        reply_kl: 0.0,
        anchor_windows: 0,
        open_share: 1.0,
        ..settings(3)
    };
    let before = start(&spec, plain.clone()).unwrap().workspace().unwrap();
    let after = trained(&spec, plain).workspace().unwrap();
    let (before, after) = (before.tensors(&spec), after.tensors(&spec));
    assert_eq!(after.len(), 15);
    for ((name, shape, before), (_, _, after)) in before.into_iter().zip(after) {
        assert_eq!(after.len(), shape.iter().product::<usize>(), "{name}");
        assert!(before != after, "{name} did not move");
    }
}

#[test]
fn the_seed_decides_the_adapter() {
    let [first, again, other] = [1, 1, 2]
        .map(|seed| trained(&gpt_oss(), Settings { seed, ..settings(2) }).workspace().unwrap());
    assert!(first == again && first != other);
}

#[test]
fn the_controller_learns_that_a_random_model_misses() {
    let controller = start(&synth::tiny_llama(), settings(1)).unwrap().controller().unwrap();
    assert!(controller.accuracy.unwrap() > 0.8);
    assert_eq!(controller.asset["layers"][1]["bias"].as_array().map(Vec::len), Some(2));
}

#[test]
fn bad_settings_are_refused_by_their_flags() {
    for (settings, cause) in [
        (Settings { rank: 17, ..settings(1) }, "--rank: expected 1 to 16, found 17"),
        (Settings { kl: f32::NAN, ..settings(1) }, "--kl"),
        (Settings { memory_mib: Some(1), ..settings(1) }, "--memory-mib allows 1"),
    ] {
        let error = start(&gpt_oss(), settings).map(drop).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
