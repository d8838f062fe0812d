//! What must hold before a distillation starts.

use ws_core::ModelSpec;
use ws_model::student::delta::CHUNK;
use ws_model::{Layer, Linear, Weights};

use super::loss::HEAD_TOKENS;
use super::{Data, Phase, Settings};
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

/// The numbers in the projections that a phase is the first to train.
fn freed_by(weights: &Weights, phase: Phase) -> usize {
    let size = |linear: &Linear| linear.weight.rows() * linear.weight.cols();
    let in_layer = |layer: &Layer| -> usize {
        match phase {
            Phase::A => layer.mixer.inputs().into_iter().chain([&layer.output]).map(size).sum(),
            Phase::B => layer
                .experts
                .iter()
                .map(|own| size(&own.gate) + size(&own.up) + size(&own.down))
                .sum(),
            Phase::C => layer.router.iter().map(size).sum(),
        }
    };
    weights.layers.iter().map(in_layer).sum()
}

/// About how many numbers a step of a phase holds at its peak, beside the weights.
fn activations(student: &Weights, settings: &Settings, phase: Phase) -> usize {
    let spec = &student.spec;
    let (hidden, width) = (spec.hidden_size, spec.heads * spec.head_dim);
    let experts = spec.active_experts * (2 * hidden + 3 * spec.intermediate_size);
    // KDA keeps more than TPA does between its projections.
    let core = width * (11 + spec.head_dim.div_ceil(CHUNK));
    let in_layer = |layer: &Layer| {
        let projected: usize = layer.mixer.inputs().iter().map(|linear| linear.weight.rows()).sum();
        6 * hidden + projected + core + experts
    };
    let token: usize = student.layers.iter().map(in_layer).sum();
    let tokens = settings.batch_in(phase) * settings.context_in(phase);
    tokens.saturating_mul(token) + 2 * tokens.min(HEAD_TOKENS) * spec.vocab_size
}

/// The MiB that a distillation needs, unless that is more than `allowed`.
pub fn check_memory(
    teacher: &Weights,
    student: &Weights,
    settings: &Settings,
    allowed: usize,
) -> Result<usize, Error> {
    let numbers = |weights: &Weights, last: Phase| -> usize {
        let phases = Phase::ALL.into_iter().filter(|&phase| phase <= last);
        phases.map(|phase| freed_by(weights, phase)).sum()
    };
    let head = student.spec.vocab_size * student.spec.hidden_size;
    let last = settings.phases().last().unwrap_or(Phase::A);
    let step = settings.phases().map(|phase| activations(student, settings, phase)).max();
    let [models, optimiser, step] = [
        numbers(teacher, Phase::C) + numbers(student, Phase::C) + 2 * head,
        // A gradient, two moments, and the copy from which a student is written.
        4 * numbers(student, last),
        step.unwrap_or(0),
    ]
    .map(|count| count.div_ceil(1 << 18));
    let total = models + optimiser + step;
    if total > allowed {
        refuse(format!(
            "this needs {total} MiB: {models} for both models in F32, {optimiser} for the optimiser \
             and {step} for a batch; --memory-mib allows {allowed}"
        ))?;
    }
    Ok(total)
}
