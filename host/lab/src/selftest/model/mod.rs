//! `ws-host selftest --model`: checks this machine's device, and the chat format, on real weights.

mod arithmetic;
mod recall;
mod report;
mod runner;
mod template;
mod tools;

use anyhow::{Result, ensure};
use ws_runtime::config::{Config, Device, Overflow, Precision};
use ws_runtime::load;

use self::arithmetic::Reference;
use self::report::Report;
use self::runner::Runner;

/// Prints the report, and fails if any check does.
pub fn run(mut config: Config) -> Result<()> {
    config.model.precision = Precision::Fast;
    config.kv.overflow = Overflow::Error;
    // Every token is then computed by the kind of step that a check means to try.
    config.kv.prefix_cache = false;
    config.speculation.enabled = false;

    let mut report = Report::default();
    let (os, arch) = (std::env::consts::OS, std::env::consts::ARCH);
    report.fact("version", &format!("ws-host {} on {os} {arch}", env!("CARGO_PKG_VERSION")));
    if let Err(error) = check(&config, &mut report) {
        report.check("load", Err(error));
    }
    let failed = report.finish();
    ensure!(failed == 0, "this model failed {failed} of the checks");
    Ok(())
}

fn check(config: &Config, report: &mut Report) -> Result<()> {
    let checkpoint = load::open_checkpoint(&config.model)?;
    let spec = &checkpoint.weights.spec;
    let shape = format!("{} layers of width {}", spec.layers.len(), spec.hidden_size);
    let kind = format!("{:?}, {}", spec.family, checkpoint.quant_kind);
    report.fact("model", &format!("{} ({kind}, {shape})", checkpoint.name));

    // The device comes first, so that a model that does not fit is refused at once.
    let device = Runner::start(&checkpoint, config.clone())?;
    let info = device.runtime.engine.info();
    let card = info.gpu.as_ref().map(|gpu| {
        format!(", sm_{}, CUDA {}, {} MiB", gpu.sm, gpu.cuda_version, gpu.bytes_total >> 20)
    });
    report.fact("device", &format!("{}{}", info.device, card.unwrap_or_default()));

    let mut exact = config.clone();
    exact.model.device = Device::Cpu;
    exact.model.device_map = None;
    exact.model.precision = Precision::F32;
    exact.kv.pool_mib = None;
    let reference = Runner::start(&checkpoint, exact).and_then(|exact| Reference::of(&exact));
    let is_reference_finite = reference.is_ok();
    match reference {
        Ok(reference) => {
            report.check("reference", reference.fluency(spec.vocab_size));
            report.check("prefill", reference.prefill(&device));
            report.check("decode", reference.decode(&device));
        }
        Err(error) => report.check("reference", Err(error)),
    }
    report.check("template", template::check(&device));
    report.check("tool call", tools::check(&device));
    report.check("recall", recall::check(&device));
    report.check("overflow", arithmetic::overflow(&device, is_reference_finite));
    Ok(())
}
