//! `ws-host activations`: writes a dataset's activations to shards on disk.

mod dataset;
mod shards;

use std::collections::{HashSet, VecDeque};
use std::path::PathBuf;
use std::sync::mpsc::sync_channel;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use ws_core::{Site, Token};
use ws_engine::{Generation, Pooling};
use ws_runtime::activations::{Captured, Selection};
use ws_runtime::config::Overflow;
use ws_runtime::config::extra::Extra;
use ws_runtime::request::{Guests, RequestBuilder};
use ws_runtime::{ModelArgs, Runtime, load};
use ws_wasm::Registry;

use self::shards::Shards;
use crate::progress;

/// Steps' worth of tokens that are queued ahead, so that the device never waits.
const STEPS_AHEAD: usize = 3;

/// Shown under `--help`.
pub const EXAMPLES: &str = r#"The input has one prompt a line: either plain text, or JSON of any of these forms:
  {"text": "The tide is high."}
  {"tokens": [504, 21567]}
  {"messages": [{"role": "user", "content": "Hi."}]}
Run the same command again to resume it.

Examples:
  ws-host activations --input texts.jsonl --layers 11 --out acts
  ws-host activations --input texts.txt --layers 3,7 --site mlp_out --positions last --out acts"#;

/// Reads a flag's value by its name in JSON.
pub(crate) fn by_name<T: DeserializeOwned>(name: &str) -> serde_json::Result<T> {
    serde_json::from_value(name.into())
}

/// The flags of `activations`.
#[derive(clap::Args)]
pub struct Args {
    /// The prompts
    #[arg(long, value_name = "FILE")]
    input: PathBuf,
    /// The folder for the shards
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The layers to read, counted from 0
    #[arg(long, value_name = "L,L", value_delimiter = ',', required = true)]
    layers: Vec<usize>,
    /// attn_out, resid_mid, mlp_out or resid_post
    #[arg(long, default_value = "resid_post", value_parser = by_name::<Site>)]
    site: Site,
    /// all, last or mean
    #[arg(long, default_value = "all", value_parser = by_name::<Pooling>)]
    positions: Pooling,
    /// Read only the first N tokens of each prompt
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_tokens: Option<u32>,
    /// Controllers to run under, as JSON in the form of `extra.controller`
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Value>(text))]
    controller: Option<Value>,
    /// Begin a new shard after this much
    #[arg(long, value_name = "MIB", default_value_t = 256)]
    shard_mib: u32,
    #[command(flatten)]
    model: ModelArgs,
}

/// Runs the prompts that no shard holds yet.
pub fn run(args: Args) -> Result<()> {
    let mut config = args.model.config()?;
    // A chat's prompt may state the date, which must not move while a run is resumed.
    let date = config
        .model
        .harmony_date
        .get_or_insert_with(|| {
            shards::date_of(&args.out)
                .unwrap_or_else(|| chrono::Local::now().date_naive().to_string())
        })
        .clone();
    let records = dataset::read(&args.input)?;
    let checkpoint = load::open_checkpoint(&config.model)?;
    let (spec, fingerprint) = (&checkpoint.weights.spec, checkpoint.weights.fingerprint());
    let quant_kind = checkpoint.quant_kind.clone();
    let selection = Selection::new(args.layers, args.site, args.positions, spec);
    let selection = selection.map_err(|problem| anyhow!("--layers: {problem}"))?;
    let options = load::backend_options(&checkpoint.weights, &config)?;
    let backend = load::make_backend_with(&checkpoint.weights, &config, options)?;
    let runtime = Runtime::start(checkpoint, backend, &config)?;
    let prompts = dataset::tokenise(records, &runtime, args.max_tokens.map(|most| most as usize))?;

    let mut builder = RequestBuilder::new(&runtime, &config);
    (builder.max_tokens, builder.overflow) = (Some(0), Overflow::Error);
    if let Some(controller) = &args.controller {
        let extra: Extra =
            serde_json::from_value(json!({"controller": controller})).context("--controller")?;
        let registry = Registry::open(config.guests.folder(), config.guests.limits);
        builder.guests = Guests::find(&extra, &registry, &config)?;
    }
    let guests = builder.guests.controllers.iter().map(|chosen| &chosen.guest);
    let guests = guests.map(|it| json!([it.sha256(), it.assets_sha256(), it.sae_files()]));
    let manifest = json!({
        "version": 1, "model": runtime.name, "weights": fingerprint, "quant_kind": quant_kind,
        "precision": format!("{:?}", config.model.precision), "inputs": prompts.len(),
        "tokens_sha256": dataset::digest(&prompts), "selection": selection,
        "date": date, "controller": args.controller, "guests": guests.collect::<Vec<_>>(),
    });
    // What is wrong with the controllers' options or positions shows on the shortest prompt.
    let shortest = prompts.iter().enumerate().min_by_key(|(_, prompt)| prompt.len());
    if let Some((index, prompt)) = shortest.filter(|_| args.controller.is_some()) {
        let trial = submit(&builder, &selection, prompt).and_then(|run| Ok(run.wait(drop)?));
        trial.with_context(|| format!("input {index}"))?;
    }
    let shards = Shards::open(&args.out, &manifest)?;
    let (first, began) = (shards.first_missing, Instant::now());
    capture(&builder, &selection, &prompts, shards, (args.shard_mib as usize) << 20)?;

    let tokens: usize = prompts[first..].iter().map(Vec::len).sum();
    let rate = tokens as f64 / began.elapsed().as_secs_f64();
    let resumed =
        if first > 0 { format!(", after {first} that were there") } else { String::new() };
    println!(
        "wrote {} inputs to {}{resumed}: {tokens} tokens at {rate:.0} tokens/s",
        prompts.len() - first,
        args.out.display()
    );
    Ok(())
}

fn submit(
    builder: &RequestBuilder<'_>,
    selection: &Selection,
    prompt: &[Token],
) -> Result<Generation> {
    let request = builder.build(&builder.raw(prompt.to_vec(), [].into()))?;
    selection.attach(&request).map_err(|problem| anyhow!(problem))?;
    Ok(builder.runtime.engine.submit(request)?)
}

fn capture(
    builder: &RequestBuilder<'_>,
    selection: &Selection,
    prompts: &[Vec<Token>],
    shards: Shards,
    shard_bytes: usize,
) -> Result<()> {
    let (engine, first) = (&builder.runtime.engine, shards.first_missing);
    let limits = &engine.info().options;
    let template = "{wide_bar} {human_pos}/{human_len} tokens, {eta} left";
    let bar = progress::bar(template, prompts[first..].iter().map(Vec::len).sum())?;
    std::thread::scope(|scope| {
        let (finished, unwritten) = sync_channel::<Vec<Captured>>(1);
        let writer = scope
            .spawn(move || unwritten.iter().try_for_each(|shard| shards.write(selection, &shard)));
        let (mut running, mut queued_tokens, mut next) = (VecDeque::new(), 0, first);
        let (mut shard, mut bytes, mut warned) = (Vec::new(), 0, HashSet::new());
        for (index, tokens) in prompts.iter().enumerate().skip(first) {
            while let Some(prompt) = prompts.get(next).filter(|_| {
                running.len() < limits.max_sequences
                    && (running.len() < 2 || queued_tokens < STEPS_AHEAD * limits.max_step_tokens)
            }) {
                let generation = submit(builder, selection, prompt);
                running.push_back(generation.with_context(|| format!("input {next}"))?);
                (queued_tokens, next) = (queued_tokens + prompt.len(), next + 1);
            }
            let generation = running.pop_front().context("nothing is running")?;
            let outcome = generation.wait(drop).with_context(|| format!("input {index}"))?;
            ensure!(
                outcome.activations.iter().all(|rows| !rows.is_empty()),
                "input {index}: a guest ended the turn before it was read"
            );
            for warning in outcome.warnings.iter().filter(|it| warned.insert(it.code)) {
                bar.suspend(|| eprintln!("input {index}: {}", warning.message));
            }
            shard.push(Captured { index, tokens: tokens.clone(), layers: outcome.activations });
            (queued_tokens, bytes) =
                (queued_tokens - tokens.len(), bytes + selection.bytes(tokens.len()));
            bar.inc(tokens.len() as u64);
            if bytes >= shard_bytes
                || shard.len() == shards::MAX_INPUTS
                || index + 1 == prompts.len()
            {
                bytes = 0;
                // The writer has failed, and says why below.
                if finished.send(std::mem::take(&mut shard)).is_err() {
                    break;
                }
            }
        }
        drop(finished);
        writer.join().map_err(|_| anyhow!("the writer panicked"))?
    })
}
