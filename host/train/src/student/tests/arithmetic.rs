//! The forward pass against serving, and the backward pass against finite differences.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use ws_core::{Backend, BackendOptions, BatchEntry, CacheKind, ModelSpec, StatePages, Token};
use ws_cpu::{CpuBackend, CpuOptions, Precision};
use ws_model::{Weights, synth};

use super::{gpt_oss, llama, student_of, tokens, weights};
use crate::loss::log_softmax;
use crate::student::Phase;
use crate::student::control::cut_mixing;
use crate::student::layers::Frame;
use crate::student::loss::{self, Mix};
use crate::student::math::{Grid, Shape, add_scaled, dot};
use crate::student::network::Network;
use crate::student::parameter::Kind;

/// `[tokens, vocab]`.
fn logprobs(weights: &Weights, shape: Shape, inputs: &[Token]) -> Grid {
    let network = Network::new(weights.clone());
    let pass = network.forward(&Frame::new(&weights.spec, shape), inputs, false);
    let mut logits = Grid::product(pass.output.view(), network.head().t());
    logits.each_row(|_, row| {
        log_softmax(row);
    });
    logits
}

/// The likeliest successors of the last token, on the CPU backend.
fn served(weights: &Weights, tokens: &[Token]) -> Vec<(Token, f32)> {
    let exact = CpuOptions { precision: Precision::F32, threads: Some(1) };
    let mut backend = CpuBackend::new(weights.clone(), BackendOptions::default(), exact).unwrap();
    let pages = [0, 1, 2, 3, 4];
    let row = BatchEntry {
        tokens,
        full_pages: &pages,
        window_pages: &pages,
        state: weights.spec.student.map(|_| StatePages { from: None, to: 0 }),
        samples: true,
        ..BatchEntry::default()
    };
    backend.step(&[row]).unwrap();
    backend.top(0, 20).unwrap()
}

#[test]
fn logits_equal_the_cpu_backends_on_both_sides_of_the_windows_edge() {
    let (oss, llama) = (synth::tiny_gpt_oss(), synth::tiny_llama());
    let oss = ModelSpec { experts: 4, active_experts: 2, ..oss };
    let mut unbounded = student_of(&llama);
    unbounded.spec.layers[0] = CacheKind::Full;
    let students = [student_of(&oss), student_of(&llama), unbounded, cut_mixing(student_of(&oss))];
    let (shape, inputs) =
        (Shape { sequences: 2, len: 140 }, [tokens(140, 1), tokens(140, 2)].concat());
    for (case, model) in students.into_iter().chain([weights(&oss), weights(&llama)]).enumerate() {
        let found = logprobs(&model, shape, &inputs);
        for len in [1, 17, 128, 129, 140] {
            for (token, expected) in served(&model, &inputs[shape.len..][..len]) {
                let found = found.row(shape.len + len - 1)[token as usize];
                assert!(
                    (found - expected).abs() < 1e-3,
                    "case {case}, {len} tokens: {found} is not {expected}"
                );
            }
        }
    }
}

#[test]
fn the_control_is_the_student_with_each_token_a_sequence_of_its_own() {
    let (student, inputs) = (student_of(&gpt_oss()), tokens(40, 0));
    let apart = logprobs(&student, Shape { sequences: 40, len: 1 }, &inputs);
    let whole = Shape { sequences: 1, len: 40 };
    let gap = |weights: &Weights| {
        let found = logprobs(weights, whole, &inputs).values;
        found.iter().zip(&apart.values).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
    };
    assert!(gap(&student) > 0.1);
    assert!(gap(&cut_mixing(student.clone())) < 1e-3);
}

/// Moves each tensor in a random direction, over passages that cross a chunk's and a block's edge.
fn check_gradients(teacher: Weights, student: Weights) {
    let mix = Mix { cross_entropy: 0.2, kl: 0.2, cosine: 0.6, router: Some(0.05) };
    let (shape, inputs, targets) = (Shape { sequences: 2, len: 37 }, tokens(74, 0), tokens(74, 3));
    let (spec, teacher) = (student.spec.clone(), Network::new(teacher));
    let theirs = teacher.forward(&Frame::new(&teacher.source.spec, shape), &inputs, false);
    let frame = Frame::new(&spec, shape);
    let run = |student: &Network| {
        let own = student.forward(&frame, &inputs, true);
        let (terms, pulls) = loss::judge((student, &own), (&teacher, &theirs), &targets, mix);
        (terms.total(mix), own, pulls)
    };
    let mut student = Network::new(student);
    student.free(Phase::C);
    let (_, pass, pulls) = run(&student);
    student.backward(&frame, pass, pulls);

    let mut random = SmallRng::seed_from_u64(0);
    for index in 0..student.parameters().count() {
        let parameter = student.parameters().nth(index).unwrap();
        let (name, start) = (parameter.name.clone(), parameter.values.clone());
        let signs: Vec<f32> =
            start.iter().map(|_| if random.random() { 1.0 } else { -1.0 }).collect();
        let found = dot(&parameter.gradient, &signs);
        let norm = dot(&parameter.gradient, &parameter.gradient).sqrt();
        let step = if parameter.kind == Kind::Vector { 2e-3 } else { 5e-4 };
        let [below, above, _] = [-step, step, 0.0].map(|by| {
            let values = &mut student.parameters().nth(index).unwrap().values;
            values.clone_from(&start);
            add_scaled(values, &signs, by);
            run(&student).0
        });
        let expected = (above - below) as f32 / (2.0 * step);
        // The second part is the loss's own rounding.
        let tolerance = 0.02 * norm + 2e-7 / step;
        assert!((found - expected).abs() <= tolerance, "{name}: {found} is not {expected}");
        assert_eq!(norm == 0.0, name.contains("experts.1."), "{name}");
    }
}

#[test]
fn a_gpt_oss_students_gradients_match_finite_differences() {
    let mut student = student_of(&gpt_oss());
    // A change of route is a jump in the loss, so the second expert is never chosen.
    for router in student.layers.iter_mut().flat_map(|layer| &mut layer.router) {
        router.bias = Some(vec![0.0, -12.0, 0.0]);
    }
    check_gradients(weights(&gpt_oss()), student);
}

#[test]
fn a_llama_students_gradients_match_finite_differences() {
    check_gradients(weights(&llama()), student_of(&llama()));
}
