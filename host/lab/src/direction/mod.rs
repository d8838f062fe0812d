//! `ws-host direction`: fits the asset that the `steer` and `tripwire` guests read.

mod examples;
mod fit;
mod residuals;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use ws_core::{Point, Site};
use ws_model::control_vector;
use ws_runtime::config::Override;
use ws_runtime::{ModelArgs, load};

use self::fit::{Probe, Vectors};
use self::residuals::{Residuals, Selection};
use crate::activations::by_name;
use crate::progress;

/// Shown under `--help`.
pub const EXAMPLES: &str = r#"Each file has one example a line: either a user's message in plain text, or JSON:
  {"messages": [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello!"}]}
  {"text": "Read as it stands, with no chat template"}
A last message from the assistant is the example's reply. Residuals are read at the reply's
tokens, or with no reply at the prompt's last token.

Examples:
  ws-host direction --positive joyful.jsonl --negative gloomy.jsonl --out guests/steer.assets/joy
  ws-host direction --probe --layers 13 --reply-tokens 16 \
      --positive legal.txt --negative other.txt --out guests/tripwire.assets/legal"#;

/// The flags of `direction`.
#[derive(clap::Args)]
pub struct Args {
    /// Examples that have the trait
    #[arg(long, value_name = "FILE")]
    positive: PathBuf,
    /// Examples that lack it, or have its opposite
    #[arg(long, value_name = "FILE")]
    negative: PathBuf,
    /// The file to write: JSON, or a control vector for llama.cpp and `steer` if it ends in .gguf
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Fit a logistic probe for `tripwire`, instead of a direction for `steer`
    #[arg(long)]
    probe: bool,
    /// attn_out, resid_mid, mlp_out or resid_post [default: resid_mid; resid_post for .gguf]
    #[arg(long, value_parser = by_name::<Site>)]
    site: Option<Site>,
    /// The layers to fit [default: hooks.layers]
    #[arg(long, value_name = "L,L", value_delimiter = ',')]
    layers: Vec<usize>,
    /// Read the first N tokens of each reply, generating one where none is given
    #[arg(long, value_name = "N")]
    reply_tokens: Option<u16>,
    #[command(flatten)]
    model: ModelArgs,
}

/// The file that is written.
#[derive(Serialize)]
struct Asset<'a> {
    version: u32,
    kind: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    site: Option<Site>,
    model: &'a str,
    hidden_size: usize,
    layers: Vec<AssetLayer>,
}

#[derive(Serialize)]
struct AssetLayer {
    layer: usize,
    vector: Vec<f32>,
    bias: f32,
}

/// Reads the examples through the model, fits each layer, and writes the asset.
pub fn run(args: Args) -> Result<()> {
    let mut source = args.model.source()?;
    source.overrides.push(Override::new("hooks.enabled", true));
    let config = source.load()?;
    let (positive, negative) = (examples::read(&args.positive)?, examples::read(&args.negative)?);
    ensure!(
        !args.probe || positive.len().min(negative.len()) >= 2,
        "--probe: expected at least 2 examples in each file, so that some can be held out"
    );
    ensure!(!args.out.is_dir(), "--out: expected a file, found the folder {}", args.out.display());

    let is_gguf = args.out.extension().is_some_and(|end| end.eq_ignore_ascii_case("gguf"));
    let site = args.site.unwrap_or(if is_gguf { Site::ResidPost } else { Site::ResidMid });
    ensure!(
        !is_gguf || (site == Site::ResidPost && !args.probe && !args.layers.contains(&0)),
        "--out: a control vector holds only directions, for resid_post of layers 1 and up"
    );

    let runtime = load::load(&config)?;
    let info = runtime.engine.info();
    let mut fitted = if args.layers.is_empty() {
        info.options.hooked_layers.clone()
    } else {
        args.layers.clone()
    };
    fitted.retain(|&layer| layer > 0 || !is_gguf);
    fitted.sort_unstable();
    fitted.dedup();
    let (last, count) = (
        fitted.last().context("no layer is hooked; name some with --layers")?,
        info.spec.layers.len(),
    );
    ensure!(*last < count, "--layers: expected layers from 0 to {}, found {last}", count - 1);
    let points: Vec<Point> = fitted.iter().map(|&layer| Point { layer, site }).collect();
    let count = positive.len() + negative.len();
    let progress = progress::bar("reading examples {wide_bar} {pos}/{len}, {eta} left", count)?;
    // A tripwire sees one token at a time, so a probe is fitted to single tokens too.
    let selection = Selection {
        points: &points,
        reply_tokens: args.reply_tokens.map(usize::from),
        average: !args.probe,
    };
    let positive = residuals::collect(&runtime, &positive, selection, &progress)?;
    let negative = residuals::collect(&runtime, &negative, selection, &progress)?;
    drop(progress);

    let mut layers = Vec::new();
    for (hook, &layer) in fitted.iter().enumerate() {
        let (positive, negative) = (at_hook(&positive, hook), at_hook(&negative, hook));
        ensure!(positive != negative, "the two files give the same residuals at layer {layer}");
        let fit = if args.probe { fit_probe } else { fit_direction };
        layers.push(fit(layer, &positive, &negative));
    }
    let kind = if args.probe { "probe" } else { "direction" };
    let hidden_size = info.spec.hidden_size;
    let bytes = if is_gguf {
        let directions: Vec<_> =
            layers.into_iter().map(|entry| (entry.layer, entry.vector)).collect();
        control_vector::write(&directions, &runtime.name)?
    } else {
        // Version 1 has no site, and means resid_mid.
        let site = Some(site).filter(|&site| site != Site::ResidMid);
        let version = if site.is_some() { 2 } else { 1 };
        serde_json::to_vec(&Asset {
            version,
            kind,
            site,
            model: &runtime.name,
            hidden_size,
            layers,
        })?
    };
    ws_core::files::write_atomically(&args.out, &bytes, 0o666)
        .with_context(|| format!("cannot write {}", args.out.display()))?;
    println!("wrote {}", args.out.display());
    Ok(())
}

/// Each example's residuals at one layer.
fn at_hook(residuals: &[Residuals], hook: usize) -> Vec<&Vectors> {
    residuals.iter().map(|example| example[hook].as_slice()).collect()
}

fn fit_direction(layer: usize, positive: &[&Vectors], negative: &[&Vectors]) -> AssetLayer {
    let vector = fit::difference_of_means(positive, negative);
    let typical = fit::mean(positive.iter().chain(negative).copied().flatten());
    let (norm, typical) = (fit::norm(&vector), fit::norm(&typical));
    println!(
        "layer {layer}: norm {norm:.3}, {:.1}% of the mean residual's",
        100.0 * norm / typical
    );
    AssetLayer { layer, vector, bias: 0.0 }
}

fn fit_probe(layer: usize, positive: &[&Vectors], negative: &[&Vectors]) -> AssetLayer {
    let (right, total) = fit::held_out_score(positive, negative);
    let percent = 100.0 * right as f64 / total as f64;
    println!("layer {layer}: held-out accuracy {percent:.1}% ({right} of {total} residuals)");
    let Probe { vector, bias } = Probe::fit(positive, negative);
    AssetLayer { layer, vector, bias }
}
