use std::collections::HashSet;

use rayon::prelude::*;
use ws_core::{BackendOptions, PoolSizes, StudentSpec, Workspace, WorkspaceShape};
use ws_model::DType;
use ws_model::synth::{self, SynthOptions};

use super::*;
use crate::nvrtc::Nvrtc;
use crate::source::Target;

const H100: Chip = Chip { sm: 90, multiprocessors: 132, shared_bytes: 227 << 10, hopper: true };
const RTX_3090: Chip = Chip { sm: 86, multiprocessors: 82, shared_bytes: 99 << 10, hopper: false };
const A100: Chip = Chip { sm: 80, multiprocessors: 108, shared_bytes: 163 << 10, hopper: false };

fn planner(weights: &Weights, chip: Chip, deterministic: bool) -> Planner {
    let spec = weights.spec.clone();
    let mut workspace = Workspace::seeded(spec.hidden_size, &[0, 1], WorkspaceShape::default(), 0);
    workspace.adapter = Some(synth::adapter(&spec, &workspace, 4, 8, false, 0));
    let options = BackendOptions {
        max_sequences: 100,
        max_step_tokens: 2000,
        hooked_layers: vec![0, 1],
        workspace: Some(workspace.into()),
        deterministic,
        lora_bytes: 1,
        ..Default::default()
    };
    let info = BackendInfo {
        spec,
        options,
        pools: PoolSizes::default(),
        device: String::new(),
        gpu: None,
    };
    Planner::new(
        &mut Arena::dry_run(),
        weights,
        &info,
        chip,
        0..weights.layers.len(),
        Offload::default(),
    )
    .unwrap()
}

fn kernels(planner: &Planner, shapes: impl IntoIterator<Item = Shape>) -> HashSet<Kernel> {
    shapes
        .into_iter()
        .flat_map(|shape| planner.plan(shape).launches)
        .map(|launch| launch.kernel)
        .collect()
}

#[test]
fn every_kernel_fits_its_chip_and_is_known_before_the_first_request() {
    let student = StudentSpec::default().of(&synth::tiny_gpt_oss());
    let older = [synth::tiny_gpt_oss(), synth::tiny_llama(), synth::tiny_qwen3_moe(), student];
    let newer = [synth::tiny_qwen35(), synth::tiny_gemma4(), synth::tiny_gemma4_edge()];
    for spec in older.into_iter().chain(newer) {
        let weights = synth::weights(&spec, &SynthOptions::uniform(DType::F16));
        let chips = [H100, A100, RTX_3090].into_iter();
        for (chip, deterministic) in chips.flat_map(|chip| [(chip, false), (chip, true)]) {
            let planner = planner(&weights, chip, deterministic);
            let known = kernels(&planner, planner.every_shape());
            assert!(
                known.iter().all(
                    |kernel| kernel.shared_bytes <= chip.shared_bytes && kernel.threads <= 1024
                )
            );
            let decode = (1..=164).map(|rows| Shape::decode(&planner.info, rows));
            let mixed = (2..=2000).step_by(37).map(|tokens| Shape {
                tokens,
                seqs: tokens % 50 + 1,
                loras: tokens % 5 == 0,
                decode_spans: if deterministic { tokens } else { tokens % 50 },
                prefill_spans: usize::from(!deterministic),
                outputs: tokens % 63 + 1,
                workspace: tokens % 2 == 0,
                taps: tokens % 3 == 0,
                depth: spec.layers.len(),
            });
            let unknown: Vec<_> = kernels(&planner, decode.chain(mixed))
                .into_iter()
                .filter(|kernel| !known.contains(kernel))
                .collect();
            assert!(unknown.is_empty(), "{unknown:?}");
            let mut lens = (1..=ws_core::MAX_ROWS).flat_map(|rows| planner.unembed(rows));
            assert!(lens.all(|launch| known.contains(&launch.kernel)));
        }
    }
}

#[test]
fn a_small_step_on_hopper_runs_each_layers_experts_in_one_launch() {
    let weights = synth::weights(&synth::tiny_gpt_oss(), &SynthOptions::uniform(DType::Mxfp4));
    let layers = weights.layers.len();
    for (chip, rows, expected) in [
        (H100, 1, [layers, 0]),
        (H100, 8, [layers, 0]),
        (H100, 9, [0, layers]),
        (A100, 1, [0, layers]),
    ] {
        let planner = planner(&weights, chip, false);
        let launches = planner.plan(Shape::decode(&planner.info, rows)).launches;
        let count = |stage| launches.iter().filter(|launch| launch.stage == stage).count();
        assert_eq!(["experts", "gate_up"].map(count), expected, "{rows} rows on sm_{}", chip.sm);
    }
}

/// `make test` installs NVRTC, which needs no GPU. `ws-host selftest` checks the results.
#[test]
fn every_kernel_file_and_codec_compiles_for_ampere_and_hopper() {
    let nvrtc = Nvrtc::find(H100.sm, 13000).unwrap();
    let recipes = [
        SynthOptions {
            embedding: DType::Q4K,
            attention: DType::Q8_0,
            experts: DType::Mxfp4,
            head: Some(DType::Q6K),
            seed: 0,
        },
        SynthOptions::uniform(DType::Q5_0),
    ];
    let (teacher, student) =
        (synth::tiny_gpt_oss(), StudentSpec::default().of(&synth::tiny_gpt_oss()));
    for (spec, recipe, chip, deterministic) in [
        (&teacher, 0, H100, false),
        (&teacher, 0, H100, true),
        (&teacher, 1, A100, false),
        (&student, 0, H100, false),
        (&student, 1, A100, false),
    ] {
        let planner = planner(&synth::weights(spec, &recipes[recipe]), chip, deterministic);
        let decode = [1, 8, 32].map(|rows| Shape::decode(&planner.info, rows));
        let mut kernels =
            kernels(&planner, decode.into_iter().chain([Shape::largest(&planner.info)]));
        kernels.extend(planner.auxiliary_launches().map(|launch| launch.kernel));
        // The teacher's cases already compile the other kernels.
        kernels.retain(|kernel| {
            spec.student.is_none()
                || kernel.file >= File::MovePage
                || kernel.file == File::AttentionDecode
        });
        let target = Target::new(&planner.info, chip);
        kernels.par_iter().for_each(|kernel| {
            let (cubin, report) = nvrtc
                .compile(&target.source(kernel), &target.options)
                .unwrap_or_else(|error| panic!("{kernel:?}: {error}"));
            assert!(cubin.starts_with(b"\x7fELF"));
            assert!(!report.contains("serialized"), "{kernel:?}: {report}");
        });
    }
}

#[test]
fn the_kernels_of_other_families_compile() {
    let nvrtc = Nvrtc::find(H100.sm, 13000).unwrap();
    let cases: [(_, _, &[&str]); 6] = [
        (
            synth::tiny_qwen35(),
            H100,
            &["prepare", "chunk", "carry", "scan", "join", "decode_attention"],
        ),
        (synth::tiny_gemma4(), A100, &["heads", "prefill_attention", "decode_window", "head"]),
        (synth::tiny_gemma4_edge(), H100, &["embed", "layer_embedding", "layer_output"]),
        (synth::tiny_qwen3_moe(), H100, &["qkv", "heads", "expert_norm", "route", "gate_up"]),
        (synth::tiny_ministral3(), A100, &["qkv", "heads"]),
        (synth::tiny_phi4(), A100, &["embed"]),
    ];
    for (spec, chip, stages) in cases {
        let weights = synth::weights(&spec, &SynthOptions::uniform(DType::Q8_0));
        let planner = planner(&weights, chip, false);
        let shapes = [Shape::decode(&planner.info, 1), Shape::largest(&planner.info)];
        let mut launches: Vec<_> =
            shapes.into_iter().flat_map(|own| planner.plan(own).launches).collect();
        launches.retain(|launch| stages.contains(&launch.stage));
        for stage in stages {
            assert!(launches.iter().any(|launch| launch.stage == *stage), "{stage}");
        }
        let kernels: HashSet<Kernel> = launches.into_iter().map(|launch| launch.kernel).collect();
        let target = Target::new(&planner.info, chip);
        kernels.par_iter().for_each(|kernel| {
            nvrtc
                .compile(&target.source(kernel), &target.options)
                .unwrap_or_else(|error| panic!("{kernel:?}: {error}"));
        });
    }
}

#[test]
fn heads_that_the_kernels_lack_are_refused() {
    let mut spec = synth::tiny_gemma4();
    assert!(crate::sizes::check(&spec).is_ok());
    spec.window_heads = Some(ws_core::HeadShape { kv_heads: 2, head_dim: 80 });
    let error = crate::sizes::check(&spec).unwrap_err().to_string();
    assert!(error.contains("heads of 32, 64, 96, 128, 256 or 512, found 80"), "{error}");
}

#[test]
fn a_small_budget_still_holds_one_sequences_window() {
    let layers = [vec![CacheKind::Window; 5], vec![CacheKind::Full]].concat();
    let spec = ws_core::ModelSpec { layers, window: 1024, ..synth::tiny_gemma3() };
    let budget = 40 * PoolSizes::page_bytes(&spec, CacheKind::Window, 2);
    let pools = PoolSizes::plan(&spec, &BackendOptions::default(), budget, 2);
    assert_eq!((pools.window, pools.full), (34, 30));
}
