//! What must hold before a distillation starts.

use ws_core::ModelSpec;
use ws_model::Weights;

use super::{Data, Settings};
use crate::Error;

fn refuse(complaint: impl Into<String>) -> Result<(), Error> {
    Err(Error::Invalid(complaint.into()))
}

/// Refuses models that are not a teacher and its student, or that the settings do not fit.
pub fn check_models(
    teacher: &Weights,
    student: &Weights,
    settings: &Settings,
) -> Result<(), Error> {
    if teacher.spec.student.is_some() {
        return refuse("--teacher: expected a model with plain attention, found a student");
    }
    if student.spec.student.is_none() {
        return refuse(
            "--student: expected a folder from `ws-host student init`, found a model with plain attention",
        );
    }
    let sizes = |spec: &ModelSpec| {
        [
            ("layers", spec.layers.len()),
            ("hidden dimensions", spec.hidden_size),
            ("tokens in its vocabulary", spec.vocab_size),
            ("experts", spec.experts),
        ]
    };
    for ((what, expected), (_, found)) in sizes(&teacher.spec).into_iter().zip(sizes(&student.spec))
    {
        if expected != found {
            return refuse(format!(
                "--student: expected the teacher's {expected} {what}, found {found}"
            ));
        }
    }
    let routed = |weights: &Weights| weights.layers.iter().all(|layer| layer.router.is_some());
    if settings.steps_c > 0 && !(routed(teacher) && routed(student)) {
        return refuse("--steps-c: phase C trains the router, and this model has none");
    }
    let limit = teacher.spec.context_length;
    for (flag, found) in contexts(settings) {
        if found > limit {
            return refuse(format!(
                "{flag}: expected at most the teacher's {limit} tokens, found {found}"
            ));
        }
    }
    Ok(())
}

/// Each passage length that is in use, with its flag.
fn contexts(settings: &Settings) -> impl Iterator<Item = (&'static str, usize)> {
    let long = settings.long_context.filter(|_| settings.steps() > settings.steps_a);
    std::iter::once(("--context", settings.context)).chain(long.map(|len| ("--long-context", len)))
}

/// Refuses streams that are too short for a passage, or that have tokens which the model lacks.
pub fn check_data(data: &Data, spec: &ModelSpec, settings: &Settings) -> Result<(), Error> {
    let training = contexts(settings).map(|context| ("training", data.training.len(), context));
    let held_out = ("held-out", data.held_out.len(), ("--context", settings.context));
    for (what, found, (flag, least)) in training.chain([held_out]) {
        if found < least {
            return refuse(format!(
                "expected at least {least} {what} tokens, to fill a passage of {flag}, found {found}"
            ));
        }
    }
    let tokens = data.training.iter().chain(&data.held_out);
    let (highest, count) =
        (tokens.fold(data.lead, |highest, &token| highest.max(token)), spec.vocab_size);
    if highest as usize >= count {
        return refuse(format!("expected tokens below the model's {count}, found {highest}"));
    }
    Ok(())
}
