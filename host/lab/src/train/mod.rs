//! `ws-host train`: fits an adapter, and the `mlp` controller's weights, to conversations.

mod anchors;
mod conversations;
mod curve;
mod on_candle;
mod on_pytorch;
pub mod replies;

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use serde_json::{Value, json};
use ws_chat::{ChatFormat, FormatOptions};
use ws_model::Checkpoint;
use ws_runtime::config::{Config, Device, Override};
use ws_runtime::{ModelArgs, load};
use ws_train::{Data, Evaluation, FittedController, Gating, HookSettings, Losses, Settings};

use self::replies::Renderer;
use crate::pytorch::Python;

const EXAMPLES: &str = r#"Each line of the conversations is a chat completion request that includes its answers:
  {"messages": [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello!"}]}
The hooked layers, the workspace's sizes, nvirt and max_write_ratio come from the config's `hooks`.
After a crash or Ctrl-C of the pytorch trainer, run the same command again to resume.

Examples:
  ws-host train --conversations chats.jsonl --anchor prose.txt --out adapter.safetensors
  ws-host serve --set hooks.adapter=adapter.safetensors"#;

/// The flags of `train`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A JSONL file of conversations, whose assistant turns are learnt
    #[arg(long, value_name = "FILE")]
    conversations: PathBuf,
    /// Conversations to judge the adapter on, instead of a share of those
    #[arg(long, value_name = "FILE", conflicts_with = "held_out_percent")]
    held_out: Option<PathBuf>,
    /// The share of the conversations that is kept out of training
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u8).range(0..=90))]
    held_out_percent: u8,
    /// Learn at most this many tokens of each reply
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = clap::value_parser!(u16).range(1..=4096))]
    reply_tokens: u16,
    /// Plain prose on which the adapter should change nothing
    #[arg(long, value_name = "FILE")]
    anchor: Option<PathBuf>,
    /// Passages of 128 tokens to take from it
    #[arg(long, value_name = "N", default_value_t = 32)]
    anchor_passages: u16,
    /// Short chats to make from it, which keep the adapter from starting other replies
    #[arg(long, value_name = "N", default_value_t = 16)]
    anchor_chats: u16,
    /// The adapter to write
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// The `mlp` controller's weights to write [default: --out, ending in .mlp.json]
    #[arg(long, value_name = "FILE")]
    controller: Option<PathBuf>,
    /// The log to write [default: --out, ending in .log.json]
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// Also score the held-out texts every N steps
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    evaluate_every: Option<u32>,
    /// What does the training [default: pytorch if --device names a GPU, and otherwise candle]
    #[arg(long, value_enum)]
    trainer: Option<Library>,
    #[command(flatten)]
    training: Settings,
    #[command(flatten)]
    model: ModelArgs,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Library {
    /// Embedded, on the CPU in F32
    Candle,
    /// Needs a Python with PyTorch and transformers, which WS_PYTHON may name
    Pytorch,
}

/// What either trainer is given.
struct Task<'a> {
    args: &'a Args,
    checkpoint: &'a Checkpoint,
    data: &'a Data,
    hooking: HookSettings,
}

/// What either trainer gives back, once it has written the adapter.
struct Fitted {
    steps: Vec<Losses>,
    evaluations: Vec<Evaluation>,
    controller: FittedController,
    /// PyTorch's device, memory and speed.
    hardware: Option<Value>,
}

/// Reads the data, trains, and writes the adapter, the controller's weights, the log and its curve.
pub fn run(args: Args) -> Result<()> {
    let started = Instant::now();
    args.training.check()?;
    let mut source = args.model.source()?;
    source.overrides.push(Override::new("hooks.enabled", true));
    let config = source.load()?;
    let controller_file =
        args.controller.clone().unwrap_or_else(|| args.out.with_extension("mlp.json"));
    let log_file = args.log.clone().unwrap_or_else(|| args.out.with_extension("log.json"));
    let curve_file = args.out.with_extension("curve.svg");
    for path in [&args.out, &controller_file, &log_file, &curve_file] {
        create_parent(path)?;
    }
    let on_gpu = matches!(config.model.device, Device::Cuda(_));
    let on_pytorch = args.trainer.map_or(on_gpu, |library| library == Library::Pytorch);
    let python = on_pytorch.then(Python::find).transpose()?;
    let (checkpoint, data) = load(&args, &config)?;

    let hooking = HookSettings {
        layers: load::hooked_layers(&checkpoint.weights.spec, &config.hooks)?,
        shape: config.hooks.shape(),
        nvirt: config.hooks.nvirt,
        max_write_ratio: config.hooks.max_write_ratio,
    };
    let task = Task { args: &args, checkpoint: &checkpoint, data: &data, hooking };
    let Fitted { steps, evaluations, controller, hardware } = match python {
        Some(python) => on_pytorch::train(task, &config.model, &python)?,
        None => on_candle::train(task)?,
    };
    write(&controller_file, &format!("{:#}\n", controller.asset))?;
    let log = json!({
        "version": 1,
        "model": checkpoint.name,
        "quant_kind": checkpoint.quant_kind,
        "fingerprint": checkpoint.weights.fingerprint(),
        "settings": args.training,
        "examples": {
            "replies": data.replies.len(),
            "held_out_replies": data.held_out_replies.len(),
            "anchors": data.anchors.len(),
            "held_out_anchors": data.held_out_anchors.len(),
        },
        "steps": steps,
        "evaluations": evaluations,
        "controller": controller,
        "hardware": hardware,
        "seconds": started.elapsed().as_secs_f64(),
    });
    write(&log_file, &format!("{log:#}\n"))?;
    write(&curve_file, &curve::svg(&steps)?)?;
    println!(
        "wrote {}, {}, {} and {}",
        args.out.display(),
        controller_file.display(),
        log_file.display(),
        curve_file.display()
    );
    Ok(())
}

/// Loads the model and tokenises the data. The conversations are read first, so that their errors
/// show before any download.
fn load(args: &Args, config: &Config) -> Result<(Checkpoint, Data)> {
    let mut lines = conversations::read(&args.conversations)?;
    let held_out = match &args.held_out {
        Some(path) => conversations::read(path)?,
        None => {
            lines.shuffle(&mut SmallRng::seed_from_u64(args.training.seed));
            let count = lines.len() * usize::from(args.held_out_percent) / 100;
            lines.drain(..count).collect()
        }
    };
    let checkpoint = load::open_checkpoint(&config.model)?;
    let (spec, tokenizer) = (&checkpoint.weights.spec, &checkpoint.tokenizer);
    let options = FormatOptions { date: config.model.harmony_date.clone() };
    let renderer = Renderer {
        chat: ChatFormat::new(tokenizer.clone(), spec.family, options),
        tokenizer: tokenizer.clone(),
        family: spec.family,
        context_length: spec.context_length,
        reply_tokens: usize::from(args.reply_tokens),
    };
    let mut data = Data {
        replies: renderer.examples(&lines)?,
        held_out_replies: renderer.examples(&held_out)?,
        ..Data::default()
    };
    if let Some(path) = &args.anchor {
        let plan = anchors::Plan {
            passages: usize::from(args.anchor_passages),
            chats: usize::from(args.anchor_chats),
            chat_tokens: args.training.window_tokens,
        };
        (data.anchors, data.held_out_anchors) = anchors::read(path, &renderer, &plan)?;
    } else {
        tracing::warn!("without --anchor, nothing keeps the adapter from harming other text");
    }
    Ok((checkpoint, data))
}

fn print(evaluation: &Evaluation) {
    let name = match evaluation.gating {
        Gating::Off => "the base model".to_owned(),
        Gating::FirstStep => format!("step {}, gate shut after the first token", evaluation.step),
        Gating::Open => format!("step {}, gate open", evaluation.step),
    };
    let replies = evaluation.replies.map(|scores| {
        format!("replies: loss {:.3}, {:.0}% exact", scores.loss, 100.0 * scores.exact)
    });
    let anchors = evaluation.anchors.map(|scores| {
        format!("anchors: perplexity {:.2}, KL {:.4}", scores.loss.exp(), scores.kl.max(0.0))
    });
    let parts: Vec<String> = replies.into_iter().chain(anchors).collect();
    if !parts.is_empty() {
        println!("{name}; held-out {}", parts.join("; "));
    }
}

/// Makes a file's folder, so that a bad path is found before the training and not after it.
fn create_parent(path: &Path) -> Result<()> {
    ensure!(!path.is_dir(), "expected a file to write, found the folder {}", path.display());
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))
}

fn write(path: &Path, text: &str) -> Result<()> {
    std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}
