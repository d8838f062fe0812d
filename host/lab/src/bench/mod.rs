//! `ws-host bench`: times the real engine on random prompts.

mod requests;

use std::cell::LazyCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use clap::ValueEnum;
use rand::SeedableRng;
use rand::rngs::StdRng;
use serde::Serialize;
use serde_json::json;
use ws_engine::{ControlHandle, Event, Generation, Stats};
use ws_model::synth;
use ws_runtime::config::Config;
use ws_runtime::{ModelArgs, Runtime, load};
use ws_wasm::Registry;

use self::requests::BenchMode;

/// A longer prompt runs no other kernels, and only takes more time.
const WARM_UP_DEPTH: u32 = 4096;

/// The flags of `ws-host bench`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// Prompt lengths
    #[arg(long, value_delimiter = ',', default_value = "512", value_parser = clap::value_parser!(u32).range(1..))]
    depth: Vec<u32>,
    /// Numbers of concurrent sequences
    #[arg(long, value_delimiter = ',', default_value = "1", value_parser = clap::value_parser!(u32).range(1..=4096))]
    batch: Vec<u32>,
    /// Decode steps to time
    #[arg(long, default_value_t = 128, value_parser = clap::value_parser!(u32).range(1..))]
    tokens: u32,
    /// What runs beside the model
    #[arg(long, value_delimiter = ',', default_value = "off")]
    hooks: Vec<BenchMode>,
    /// Runs of each row, after one to warm up; the median is reported
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    repeats: u32,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

/// Rates are summed over the batch.
#[derive(Serialize)]
struct Measurement {
    depth: u32,
    batch: u32,
    hooks: BenchMode,
    prefill_tok_s: f64,
    decode_tok_s: f64,
    /// The backend's part of a decode step. The rest is the scheduler and the guests.
    device_us: f64,
    /// The virtual entries at a hooked layer when the timing of decode began.
    virtual_entries: usize,
    /// The bytes of KV cache that the batch held at the end.
    cache_bytes: u64,
}

struct Bench {
    runtime: Runtime,
    config: Config,
    /// Opened at first use, so that the plain model's run compiles no guest.
    guests: LazyCell<Arc<Registry>, Box<dyn FnOnce() -> Arc<Registry>>>,
    random: StdRng,
}

fn await_token(generation: &mut Generation) -> Result<()> {
    match generation.blocking_next() {
        Event::Token(..) => Ok(()),
        Event::Failed(error) => Err(error.into()),
        _ => bail!("the context ended first; lower --depth or --tokens"),
    }
}

fn await_idle(runtime: &Runtime) {
    while runtime.engine.stats().running > 0 {
        std::thread::yield_now();
    }
}

fn virtual_entries(control: &ControlHandle) -> usize {
    control.signal("virtual-entries").unwrap_or(0.0) as usize
}

fn device_us(before: &Stats, after: &Stats) -> f64 {
    (after.device_seconds - before.device_seconds) * 1e6
        / (after.steps - before.steps).max(1) as f64
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

impl Bench {
    /// A search sends no token while its branches differ, so this one follows the engine's totals.
    fn forked(&mut self, depth: u32, batch: u32, tokens: u32) -> Result<Measurement> {
        let request = self.request(0, depth, batch, BenchMode::Fork)?;
        let engine = &self.runtime.engine;
        let (first, submitted) = (engine.stats().generated_tokens, Instant::now());
        let generation = engine.submit(request)?;
        let reach = |count: u32| loop {
            let (stats, time) = (engine.stats(), submitted.elapsed().as_secs_f64());
            ensure!(
                stats.running + stats.queued > 0,
                "the search ended first; lower --depth or --tokens"
            );
            if stats.generated_tokens >= first + u64::from(count) {
                return Ok((stats, time));
            }
            std::thread::sleep(Duration::from_micros(50));
        };
        let (_, prefill) = reach(1)?;
        let ((before, began), (after, ended)) =
            (reach(1 + batch)?, reach(1 + batch * (1 + tokens))?);
        drop(generation);
        await_idle(&self.runtime);
        Ok(Measurement {
            depth,
            batch,
            hooks: BenchMode::Fork,
            prefill_tok_s: f64::from(depth) / prefill,
            decode_tok_s: (after.generated_tokens - before.generated_tokens) as f64
                / (ended - began),
            virtual_entries: 0,
            cache_bytes: after.cache_bytes,
            device_us: device_us(&before, &after),
        })
    }

    /// The step that ends a prompt may bring many tokens. So decoding is the whole time, less what
    /// the same prompts take to their first token.
    fn looking_ahead(
        &mut self,
        depth: u32,
        batch: u32,
        tokens: u32,
        hooks: BenchMode,
    ) -> Result<Measurement> {
        let mut time = |tokens| -> Result<_> {
            let (requests, engine) =
                (self.foreknown(depth, batch, tokens, hooks)?, &self.runtime.engine);
            let (before, submitted) = (engine.stats(), Instant::now());
            let generations = engine.submit_all(requests)?;
            generations.into_iter().try_for_each(|generation| generation.wait(drop).map(drop))?;
            Ok((submitted.elapsed().as_secs_f64(), device_us(&before, &engine.stats())))
        };
        let ((prefill, _), (whole, device_us)) = (time(1)?, time(1 + tokens)?);
        Ok(Measurement {
            depth,
            batch,
            hooks,
            prefill_tok_s: f64::from(batch * depth) / prefill,
            decode_tok_s: f64::from(batch * tokens) / (whole - prefill),
            virtual_entries: 0,
            cache_bytes: 0,
            device_us,
        })
    }

    /// Prefill lasts until the last sequence has its first token. Decoding is timed from there,
    /// with every sequence running, or with hooks on from when its virtual cache is full. So
    /// sequences are then somewhat deeper than `depth`.
    fn once(
        &mut self,
        depth: u32,
        batch: u32,
        tokens: u32,
        hooks: BenchMode,
    ) -> Result<Measurement> {
        if hooks == BenchMode::Fork {
            return self.forked(depth, batch, tokens);
        }
        if matches!(hooks, BenchMode::Forced | BenchMode::RightDraft) {
            return self.looking_ahead(depth, batch, tokens, hooks);
        }
        let requests: Vec<_> = (0..batch)
            .map(|index| self.request(index, depth, batch, hooks))
            .collect::<Result<_>>()?;
        let control = requests.last().context("the batch is empty")?.control.clone();
        let engine = &self.runtime.engine;
        let preemptions = engine.stats().preemptions;
        let submitted = Instant::now();
        let mut generations = engine.submit_all(requests)?;
        let last = generations.last_mut().context("the batch is empty")?;
        await_token(last)?;
        let prefill = submitted.elapsed();
        let limits = self.config.hook_config();
        let filling =
            if hooks.is_adapted() { limits.max_entries.div_ceil(limits.nvirt.max(1)) } else { 0 };
        (0..filling).try_for_each(|_| await_token(last))?;
        let (virtual_entries, before, filled) =
            (virtual_entries(&control), engine.stats(), Instant::now());
        (0..tokens).try_for_each(|_| await_token(last))?;
        let decoding = filled.elapsed();

        let stats = engine.stats();
        ensure!(
            stats.running == batch as usize && stats.preemptions == preemptions,
            "the {batch} sequences did not all run to the end together: the KV pool or the context is too small"
        );
        drop(generations);
        await_idle(&self.runtime);
        let rate = |count: u32, seconds: f64| f64::from(batch) * f64::from(count) / seconds;
        Ok(Measurement {
            depth,
            batch,
            hooks,
            prefill_tok_s: rate(depth, prefill.as_secs_f64()),
            decode_tok_s: rate(tokens, decoding.as_secs_f64()),
            virtual_entries,
            cache_bytes: stats.cache_bytes,
            device_us: device_us(&before, &stats),
        })
    }
}

fn load(config: &Config, hooked: bool) -> Result<Runtime> {
    let checkpoint = load::open_checkpoint(&config.model)?;
    let mut options = load::backend_options(&checkpoint.weights, config)?;
    if let Some(workspace) =
        options.workspace.as_mut().filter(|workspace| hooked && workspace.adapter.is_none())
    {
        let nvirt = config.hook_config().nvirt.max(1);
        let adapter = synth::adapter(&checkpoint.weights.spec, workspace, nvirt, 8, false, 0);
        Arc::make_mut(workspace).adapter = Some(adapter);
    }
    let backend = load::make_backend_with(&checkpoint.weights, config, options)?;
    Runtime::start(checkpoint, backend, config)
}

/// Times each combination of depth, batch and hooks.
pub fn run(args: Args) -> Result<()> {
    let mut config = args.model.config()?;
    let largest = args.batch.iter().copied().max().unwrap_or(1) as usize;
    config.server.max_concurrency = config.server.max_concurrency.max(largest);
    // No client waits between tokens here, so prompts may fill each step.
    config.server.max_mixed_tokens = usize::MAX;
    // Random prompts share no prefix, so they would only fill the prefix cache.
    config.kv.prefix_cache = false;
    let folder = tempfile::tempdir().context("cannot make a folder for the guests")?;
    let (path, limits) = (folder.path().to_owned(), config.guests.limits);
    let guests = LazyCell::new(Box::new(move || Registry::open(path, limits)) as Box<_>);
    let is_adapted = args.hooks.iter().any(|mode| mode.is_adapted());
    ensure!(
        !is_adapted || args.hooks.iter().all(|mode| mode.is_adapted() || mode.is_plain()),
        "--hooks: `on` and `distinct` load an adapter, so run only the plain model beside them"
    );
    let runtime = load(&config, is_adapted)?;
    let mut bench = Bench { runtime, config, guests, random: StdRng::seed_from_u64(0) };

    if !args.json {
        println!(
            "{:>7} {:>6} {:>11} {:>14} {:>13} {:>10} {:>15} {:>10}",
            "depth",
            "batch",
            "hooks",
            "prefill tok/s",
            "decode tok/s",
            "device µs",
            "virtual entries",
            "cache MiB"
        );
    }
    let mut rows = Vec::new();
    for (&depth, &batch) in
        args.depth.iter().flat_map(|depth| args.batch.iter().map(move |batch| (depth, batch)))
    {
        for &hooks in &args.hooks {
            bench.once(depth.min(WARM_UP_DEPTH), batch, args.tokens.min(8), hooks)?;
            let runs = (0..args.repeats).map(|_| bench.once(depth, batch, args.tokens, hooks));
            let runs = runs.collect::<Result<Vec<_>>>()?;
            let row = Measurement {
                prefill_tok_s: median(runs.iter().map(|run| run.prefill_tok_s).collect()),
                decode_tok_s: median(runs.iter().map(|run| run.decode_tok_s).collect()),
                device_us: median(runs.iter().map(|run| run.device_us).collect()),
                ..runs[0]
            };
            if !args.json {
                let hooks = hooks.to_possible_value().map(|it| it.get_name().to_owned());
                let hooks = hooks.unwrap_or_default();
                println!(
                    "{depth:>7} {batch:>6} {hooks:>11} {:>14.0} {:>13.1} {:>10.0} {:>15} {:>10.1}",
                    row.prefill_tok_s,
                    row.decode_tok_s,
                    row.device_us,
                    row.virtual_entries,
                    row.cache_bytes as f64 / f64::from(1 << 20)
                );
            }
            rows.push(row);
        }
    }
    if args.json {
        let Runtime { name, quant_kind, engine, .. } = &bench.runtime;
        let device = &engine.info().device;
        println!(
            "{:#}",
            json!({"model": name, "quant_kind": quant_kind, "device": device, "tokens": args.tokens, "rows": rows})
        );
    }
    Ok(())
}
