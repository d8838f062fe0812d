//! `ws-host bench`: times the real engine on random prompts.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context as _, Result, bail, ensure};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde::Serialize;
use ws_engine::{Event, Generation, Request, TurnOptions};
use ws_wasm::{Context, Kind, Registry};

use crate::cli::ModelArgs;
use crate::runtime::{self, Runtime};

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
    hooks: Vec<Hooks>,
    /// Runs of each row, after one to warm up; the median is reported
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    repeats: u32,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Hooks {
    /// The plain model
    Off,
    /// The default controller, the default gate held open, and for each sequence its own
    /// direction at every hooked layer
    On,
}

/// Rates are summed over the batch.
#[derive(Serialize)]
struct Row {
    depth: u32,
    batch: u32,
    hooks: Hooks,
    prefill_tok_s: f64,
    decode_tok_s: f64,
}

struct Bench {
    runtime: Runtime,
    guests: Arc<Registry>,
    random: StdRng,
}

fn await_token(generation: &mut Generation) -> Result<()> {
    match generation.blocking_next() {
        Event::Token(_) => Ok(()),
        Event::Failed(error) => Err(error.into()),
        _ => bail!("the context ended first; lower --depth or --tokens"),
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

impl Bench {
    /// Samples at temperature 1 and never stops. Random prompts share no prefix, and vary the routing.
    fn request(&mut self, depth: u32, hooks: Hooks) -> Result<Request> {
        let turn = self
            .runtime
            .engine
            .turn(TurnOptions { seed: self.random.random(), ..TurnOptions::default() });
        let prompt = (0..depth).map(|_| self.random.random_range(0..turn.vocab_size())).collect();
        let mut request = Request::new(prompt, turn.clone());
        if hooks == Hooks::On {
            for layer in turn.hooked_layers() {
                turn.steer(
                    layer,
                    Some(
                        (0..turn.hidden_size())
                            .map(|_| self.random.random_range(-0.1..0.1))
                            .collect(),
                    ),
                )?;
            }
            let context = || Context {
                turn: turn.clone(),
                tokenizer: self.runtime.tokenizer.clone(),
                messages: [].into(),
                recorder: None,
            };
            request.controller = Some(
                self.guests.get(Kind::Controller, "default")?.start_controller(context(), "{}")?,
            );
            request.gate = Some(
                self.guests
                    .get(Kind::Gate, "default")?
                    .start_gate(context(), r#"{"threshold": 0}"#)?,
            );
        }
        Ok(request)
    }

    /// Prefill lasts until the last sequence has its first token. Decoding is timed from there, with
    /// every sequence running, so the earlier ones are then a little deeper than `depth`.
    fn once(&mut self, depth: u32, batch: u32, tokens: u32, hooks: Hooks) -> Result<(f64, f64)> {
        let requests = (0..batch).map(|_| self.request(depth, hooks)).collect::<Result<_>>()?;
        let engine = &self.runtime.engine;
        let preemptions = engine.stats().preemptions;
        let submitted = Instant::now();
        let mut generations = engine.submit_all(requests)?;
        let last = generations.last_mut().context("the batch is empty")?;
        await_token(last)?;
        let prefilled = Instant::now();
        (0..tokens).try_for_each(|_| await_token(last))?;
        let decoding = prefilled.elapsed();

        let stats = engine.stats();
        ensure!(
            stats.running == batch as usize && stats.preemptions == preemptions,
            "the {batch} sequences did not all run to the end together: the KV pool or the context is too small"
        );
        drop(generations);
        while engine.stats().running > 0 {
            std::thread::yield_now();
        }
        let rate = |count: u32, seconds: f64| f64::from(batch) * f64::from(count) / seconds;
        Ok((
            rate(depth, (prefilled - submitted).as_secs_f64()),
            rate(tokens, decoding.as_secs_f64()),
        ))
    }
}

/// Times each combination of depth, batch and hooks.
pub fn run(args: Args) -> Result<()> {
    let mut config = args.model.config()?;
    let largest = args.batch.iter().copied().max().unwrap_or(1) as usize;
    config.server.max_concurrency = config.server.max_concurrency.max(largest);
    // No client waits between tokens here, so prompts may fill each step.
    config.server.max_mixed_tokens = usize::MAX;
    let guests = Registry::open(config.guests.folder(), config.guests.limits);
    let mut bench =
        Bench { runtime: runtime::load(&config)?, guests, random: StdRng::seed_from_u64(0) };

    if !args.json {
        println!(
            "{:>7} {:>6} {:>6} {:>14} {:>13}",
            "depth", "batch", "hooks", "prefill tok/s", "decode tok/s"
        );
    }
    let mut rows = Vec::new();
    for (&depth, &batch) in
        args.depth.iter().flat_map(|depth| args.batch.iter().map(move |batch| (depth, batch)))
    {
        for &hooks in &args.hooks {
            bench.once(depth, batch, args.tokens.min(8), hooks)?;
            let runs = (0..args.repeats).map(|_| bench.once(depth, batch, args.tokens, hooks));
            let (prefill, decode) = runs.collect::<Result<Vec<_>>>()?.into_iter().unzip();
            let row = Row {
                depth,
                batch,
                hooks,
                prefill_tok_s: median(prefill),
                decode_tok_s: median(decode),
            };
            if !args.json {
                let hooks = if hooks == Hooks::On { "on" } else { "off" };
                println!(
                    "{depth:>7} {batch:>6} {hooks:>6} {:>14.0} {:>13.1}",
                    row.prefill_tok_s, row.decode_tok_s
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
            serde_json::json!({"model": name, "quant_kind": quant_kind, "device": device, "tokens": args.tokens, "rows": rows})
        );
    }
    Ok(())
}
