//! `ws-host selftest`: runs generated models on this machine's device and on the exact CPU
//! reference, and compares them. With `--model`, it checks real weights instead.

mod cases;
mod clamps;
mod compare;
mod invariance;
mod model;
mod oracle;
mod penalty;
mod script;
mod taps;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use ws_core::{Backend, BackendOptions};
use ws_cpu::{CpuBackend, CpuOptions, Precision};
use ws_cuda::{CudaBackend, CudaOptions};
use ws_model::Weights;
use ws_runtime::config::Override;
use ws_runtime::{ConfigArgs, ModelArgs, load};

use self::cases::Variant;
use self::compare::Tolerance;

/// The flags of `ws-host selftest`.
#[derive(clap::Args)]
pub struct Args {
    /// auto, cpu, cuda or cuda:N [default: auto]
    #[arg(long)]
    device: Option<String>,
    /// Run only the cases whose names contain this, or else any of its parts between commas
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// Check these weights in place of generated ones: a GGUF file, a Hugging Face folder or a hub id
    #[arg(long, conflicts_with = "only")]
    model: Option<String>,
    /// With --model: a YAML or JSON file of settings
    #[arg(long, value_name = "FILE", requires = "model")]
    config: Option<PathBuf>,
    /// With --model: override one setting, as in --set model.quantize=Q8_0; may be repeated
    #[arg(long, value_name = "KEY=YAML", requires = "model")]
    set: Vec<Override>,
}

fn cpu(
    weights: &Weights,
    options: &BackendOptions,
    precision: Precision,
) -> Result<Box<dyn Backend>> {
    let cpu = CpuOptions { precision, threads: None };
    Ok(Box::new(CpuBackend::new(weights.clone(), options.clone(), cpu)?))
}

/// Fails if any case is out of tolerance.
pub fn run(args: Args) -> Result<()> {
    if args.model.is_some() {
        let settings = ConfigArgs { config: args.config, set: args.set, ..ConfigArgs::default() };
        let flags = ModelArgs { model: args.model, device: args.device, settings };
        return model::run(flags.config()?);
    }
    let config = ModelArgs { device: args.device, ..ModelArgs::default() }.config()?;
    let gpu = load::choose_gpu(&config.model, None)?;
    let tolerance = if gpu.is_some() { Tolerance::GPU } else { Tolerance::CPU };
    let mut cases = cases::all();
    cases.retain(|case| gpu.is_some() || case.variant == Variant::Plain);
    let parts = args.only.iter().flat_map(|text| {
        let is_whole = cases.iter().any(|case| case.name.contains(text));
        text.split(move |letter| letter == ',' && !is_whole)
    });
    let parts: Vec<&str> = parts.collect();
    let is_wanted = |name: &str| parts.is_empty() || parts.iter().any(|part| name.contains(part));
    cases.retain(|case| is_wanted(&case.name));
    let clamping_gpu = gpu.filter(|_| is_wanted(clamps::NAME));
    let count = cases.len() + usize::from(clamping_gpu.is_some());
    ensure!(count > 0, "--only: no case's name contains any of {:?}", args.only);

    println!(
        "Largest errors allowed: {} nats in a logprob, {} of a residual's norm",
        tolerance.logprob, tolerance.residual
    );
    let mut failed = 0;
    for case in &cases {
        let weights = case.weights();
        let options = case.options(&weights);
        let mut device = match gpu {
            Some(ordinal) => {
                let cuda = CudaOptions {
                    ordinal,
                    portable_kernels: case.variant == Variant::PortableKernels,
                    workspace_on_host: case.variant == Variant::WorkspaceOnHost,
                    cpu_experts: Some(if case.variant == Variant::ExpertsOnHost { 3 } else { 0 }),
                    cpu: CpuOptions { precision: Precision::F32, threads: None },
                    shards: match case.variant {
                        Variant::TwoShards => {
                            vec![(ordinal, 1), (ordinal, weights.layers.len() - 1)]
                        }
                        _ => Vec::new(),
                    },
                    ..CudaOptions::default()
                };
                Box::new(CudaBackend::new(&weights, options.clone(), cuda)?)
            }
            None => cpu(&weights, &options, Precision::Fast)?,
        };
        let mut reference = cpu(&weights, &options, Precision::F32)?;
        let mut report =
            compare::compare(&weights, device.as_mut(), reference.as_mut(), tolerance)?;
        report.faults.extend(penalty::check(device.as_mut())?);
        if case.is_deterministic {
            report.faults.extend(invariance::check(device.as_mut())?);
        }
        let verdict = if report.faults.is_empty() { "ok" } else { "FAILED" };
        println!(
            "{verdict:<6} {:<37} logprob {:.4}  residual {:.5}  {} outputs, {} routing ties, {} draws",
            case.name, report.logprob, report.residual, report.outputs, report.ties, report.samples
        );
        report.faults.iter().take(4).for_each(|fault| println!("         {fault}"));
        failed += usize::from(!report.faults.is_empty());
    }
    if let Some(ordinal) = clamping_gpu {
        let cuda = CudaOptions { ordinal, ..CudaOptions::default() };
        let faults = clamps::check(|weights, options| {
            Ok(Box::new(CudaBackend::new(weights, options, cuda.clone())?))
        })?;
        println!("{:<6} {}", if faults.is_empty() { "ok" } else { "FAILED" }, clamps::NAME);
        faults.iter().take(4).for_each(|fault| println!("         {fault}"));
        failed += usize::from(!faults.is_empty());
    }
    println!("selftest: {} passed, {failed} failed", count - failed);
    ensure!(failed == 0, "this device disagrees with the reference");
    Ok(())
}
