//! Whole distillations, their checkpoints and their refusals.

use ws_core::ModelSpec;

use super::{gpt_oss, llama, student_of, tokens, weights};
use crate::Error;
use crate::student::{Data, Distiller, Losses, Settings};

fn settings() -> Settings {
    Settings {
        steps_a: 3,
        steps_b: 2,
        steps_c: 2,
        context: 20,
        long_context: Some(33),
        ..Settings::default()
    }
}

fn start(spec: &ModelSpec, settings: Settings, seed: u32) -> Result<Distiller, Error> {
    let data = Data { training: tokens(400, seed), held_out: tokens(100, seed), lead: 95 };
    Distiller::new(weights(spec), student_of(spec), data, settings, 1024)
}

fn take(distiller: &mut Distiller, steps: usize) -> Vec<Losses> {
    (0..steps).map(|_| distiller.step().unwrap()).collect()
}

fn complaint(outcome: Result<Distiller, Error>) -> String {
    outcome.err().expect("it should be refused").to_string()
}

#[test]
fn training_brings_the_student_nearer_to_its_teacher() {
    let settings = Settings {
        steps_a: 40,
        steps_b: 40,
        steps_c: 0,
        align_boost: 1.0,
        input_rate: 0.01,
        output_rate: 0.01,
        ..settings()
    };
    let mut distiller = start(&llama(), settings, 0).unwrap();
    let before = distiller.add_stage(Vec::new()).unwrap().scores;
    take(&mut distiller, 80);
    let after = distiller.add_stage(Vec::new()).unwrap().scores;
    assert!(after.kl < 0.8 * before.kl, "from {before:?} to {after:?}");
    assert_eq!(after.teacher_perplexity, before.teacher_perplexity);
}

#[test]
fn a_run_that_is_resumed_at_any_step_goes_on_exactly_as_an_unbroken_one() {
    let folder = tempfile::tempdir().unwrap();
    let (path, fresh) =
        (folder.path().join("checkpoint"), || start(&gpt_oss(), settings(), 0).unwrap());
    let mut broken = fresh();
    for _ in 0..7 {
        broken.save(&path).unwrap();
        broken = fresh().resume(&path).unwrap();
        broken.step().unwrap();
    }
    assert_eq!(broken.log().steps, take(&mut fresh(), 7));
}

#[test]
fn a_checkpoint_of_something_else_is_refused_with_the_difference() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("checkpoint");
    let mut first = start(&gpt_oss(), settings(), 0).unwrap();
    take(&mut first, 1);
    first.save(&path).unwrap();
    let resume =
        |settings, seed| complaint(start(&gpt_oss(), settings, seed).unwrap().resume(&path));
    assert!(
        resume(Settings { clip: 0.3, ..settings() }, 0).contains("--clip was 1.0 and is now 0.3")
    );
    assert!(resume(settings(), 1).contains("--data was 400 tokens"));

    let mut bytes = std::fs::read(&path).unwrap();
    bytes.pop();
    std::fs::write(&path, &bytes).unwrap();
    assert!(resume(settings(), 0).contains("cut short"));
    bytes[8] = 2;
    std::fs::write(&path, &bytes).unwrap();
    assert!(resume(settings(), 0).contains("expected format version 1, found 2"));
}

#[test]
fn what_cannot_work_is_refused_before_the_first_step() {
    assert!(complaint(start(&llama(), settings(), 0)).contains("--steps-c"));
    let long = Settings { long_context: Some(401), ..settings() };
    assert!(complaint(start(&gpt_oss(), long, 0)).contains("at least 401 training tokens"));
    let large = Settings { batch: 4096, ..settings() };
    assert!(complaint(start(&gpt_oss(), large, 0)).contains("--memory-mib allows 1024"));
}
