//! Prints where a step's time goes, for several sizes and tunings in one run.
//!
//!     profile MODEL [deterministic] < PLAN
//!
//! Each line of the plan is `decode ROWS DEPTH`, `hooked ROWS DEPTH` (with a random adapter and
//! 1024 synthesised entries) or `prefill TOKENS DEPTH`, then any variants to time after the
//! default. A variant is overrides joined by commas, as in `gate_up.depth=4,*.row_warps=2`. The
//! cache holds no real history, which does not change the work done.

use std::error::Error;

use ws_core::{
    Backend, BackendOptions, BatchEntry, Entries, PAGE_TOKENS, StatePages, VirtualPage,
    VirtualPages, Workspace, WorkspaceInput, WorkspaceShape,
};
use ws_cuda::{CudaBackend, CudaOptions, Overrides};
use ws_model::{Checkpoint, LoadOptions, synth};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn parse_variant(text: &str) -> Result<Overrides> {
    let settings = text.split(',').filter_map(|setting| setting.split_once('='));
    settings.map(|(key, value)| Ok((key.to_owned(), value.parse()?))).collect()
}

fn run(backend: &mut CudaBackend, line: &str) -> Result<()> {
    let words: Vec<_> = line.split_whitespace().collect();
    let [kind, size, depth, variants @ ..] = &words[..] else { return Ok(()) };
    let (size, depth): (usize, usize) = (size.parse()?, depth.parse()?);
    let (rows, length) = if *kind == "prefill" { (1, size) } else { (size, 1) };
    let (vocab, pools) = (backend.info().spec.vocab_size, backend.info().pools);
    let tokens: Vec<_> = (1..=size).map(|index| (index * 7919 % vocab) as u32).collect();
    let pages = (depth + length).div_ceil(PAGE_TOKENS);
    let table =
        |pool: usize| (0..rows * pages).map(|page| (page % pool.max(1)) as u32).collect::<Vec<_>>();
    let (full, window) = (table(pools.full), table(pools.window));
    let workspace = backend.info().options.workspace.clone().filter(|_| *kind == "hooked");
    let strength = vec![1.0; backend.info().options.hooked_layers.len()];
    let layers = backend.info().options.hooked_mask();
    let shown = if workspace.is_some() { 32 } else { 0 };
    let page =
        |index: usize| VirtualPage { page: (pools.full - 1 - index) as u32, entries: u32::MAX };
    let synthesised: Vec<_> = (0..rows * shown).map(page).collect();
    let rows: Vec<_> = (0..rows)
        .map(|slot| BatchEntry {
            slot,
            tokens: &tokens[slot * length..][..length],
            cache_index: depth,
            position: depth,
            full_pages: &full[slot * pages..][..pages],
            window_pages: &window[slot * pages..][..pages],
            state: Some(StatePages { from: Some(2 * slot as u32), to: 2 * slot as u32 + 1 }),
            samples: true,
            synthesised: VirtualPages { pages: &synthesised[slot * shown..][..shown], layers },
            workspace: workspace.as_ref().map(|workspace| WorkspaceInput {
                slots: &workspace.initial,
                offers: &[],
                entries: Some(Entries { page: synthesised[slot * shown].page, first: 0, count: 4 }),
                kv_strength: &strength,
                delta_strength: &strength,
            }),
            ..BatchEntry::default()
        })
        .collect();

    let names = [&["default"], variants].concat();
    let variants = names.iter().map(|name| parse_variant(name)).collect::<Result<Vec<_>>>()?;
    if let Err(error) = backend.prepare(&rows, &variants) {
        eprintln!("{error}");
    }
    for (index, (name, overrides)) in names.iter().zip(&variants).enumerate() {
        let stages = match backend.profile(&rows, overrides, 5) {
            Ok(stages) => stages,
            Err(error) => {
                println!("{name}: {error}");
                continue;
            }
        };
        if index == 0 {
            let header: Vec<_> = stages.iter().map(|time| time.stage).collect();
            println!("\n{kind} {size} at depth {depth}, in µs: step | each {}", header.join(" "));
        }
        let each: Vec<_> = stages
            .iter()
            .map(|time| format!("{:5.1}", time.microseconds / time.launches as f64))
            .collect();
        println!(
            "{:6.0} |{} {name}",
            stages.iter().map(|time| time.microseconds).sum::<f64>(),
            each.join(" ")
        );
    }
    Ok(())
}

fn main() -> Result<()> {
    let model = std::env::args().nth(1).ok_or("usage: profile MODEL [deterministic] < PLAN")?;
    let weights = Checkpoint::open(&model, &LoadOptions::default())?.weights;
    let hooked_layers: Vec<_> = (1..weights.layers.len()).step_by(4).collect();
    let mut workspace =
        Workspace::seeded(weights.spec.hidden_size, &hooked_layers, WorkspaceShape::default(), 0);
    workspace.adapter = Some(synth::adapter(&weights.spec, &workspace, 4, 8, false, 0));
    let options = BackendOptions {
        hooked_layers,
        workspace: Some(workspace.into()),
        max_sequences: 256,
        max_step_tokens: 4096,
        kv_bytes: Some(16 << 30),
        deterministic: std::env::args().any(|word| word == "deterministic"),
        ..BackendOptions::default()
    };
    let mut backend = CudaBackend::new(&weights, options, CudaOptions::default())?;
    std::io::stdin().lines().try_for_each(|line| run(&mut backend, &line?))
}
