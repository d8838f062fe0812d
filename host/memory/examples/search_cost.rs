//! Times a whole search in one large namespace, and compares its top 10 with an exact scan's.
//!
//! ```text
//! cargo run --release -p ws-memory --example search_cost -- [--minilm | --vectors FILE]
//! [--episodes N] ```
//!
//! The texts are generated sentences. Their vectors are synthetic, unless `--minilm` embeds them
//! here, which is slow. To embed them elsewhere, get them with `--print-texts`, and give
//! `--vectors` a file of 384 little-endian F32s for each, at unit length.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use ws_memory::{Admission, Embed, Embedder, Episode, Error, Hit, Policy, Scope, Settings, Store};

const CUES: usize = 300;
const TOP_K: usize = 10;
const WIDTH: usize = 384;

const PEOPLE: &str = "The nurse|Our landlord|A pilot|The auditor|My sister|The night shift|\
    A supplier|The referee|The build server|A customer|The librarian|Our gardener|The orchestra|\
    A student|The harbour master|The chef|A geologist|The council|My dentist|The courier";
const DEEDS: &str = "repaired|cancelled|measured|lost|approved|photographed|sold|translated|\
    inspected|borrowed|painted|insured|replaced|weighed|rejected|delivered|counted|cleaned";
const QUALITIES: &str = "overdue|fragile|encrypted|rusty|frozen|second-hand|leaking|wireless|\
    antique|unsigned|noisy|organic|temporary|stolen|solar|handwritten|oversized|spare";
const THINGS: &str = "invoice|violin|database backup|passport|telescope|water pump|vaccine batch|\
    mortgage offer|tractor|wedding cake|firewall rule|kayak|manuscript|train ticket|beehive|\
    turbine blade|chess trophy|tax return|wheelchair|soil sample|espresso machine|roof|\
    flight plan|lease|microscope|fishing net|payroll file|tent|oil painting|battery pack";
const PLACES: &str = "in Lisbon|at the clinic|behind the stadium|on the ferry|in the basement|\
    near Osaka|at the border|in the vineyard|on the third floor|at the airport|in the data centre|\
    by the river|at the museum|in Nairobi|at the school|in the desert";
const REASONS: &str = "because a storm was forecast|after the budget was cut|before the election|\
    to pass the safety audit|while the power was out|since the warranty had expired|\
    for a birthday|during the strike|as the doctor advised|to settle a lawsuit|\
    ahead of the harvest|after a long argument|for the product launch|by mistake";

/// Vectors made beforehand, so that embedding is not timed.
struct Table(HashMap<String, Vec<f32>>);

impl Embed for Table {
    fn identity(&self) -> Result<String, Error> {
        Ok("table".into())
    }

    fn embed(&self, texts: &[&str]) -> Result<Vec<Vec<f32>>, Error> {
        Ok(texts.iter().map(|&text| self.0[text].clone()).collect())
    }
}

/// Ranks as the exact scan does.
struct BySimilarity;

impl Policy for BySimilarity {
    fn admit(&mut self, _: &Episode, _: &[Hit]) -> Result<Option<Admission>, String> {
        Ok(Some(Admission::default()))
    }

    fn weigh(&mut self, _: &str, found: &Hit) -> Result<f32, String> {
        Ok(1.0 + found.similarity)
    }

    fn worth(&mut self, _: &Episode) -> Result<f32, String> {
        Ok(0.0)
    }
}

fn sentence(random: &mut StdRng, number: usize) -> String {
    let parts = [PEOPLE, DEEDS, QUALITIES, THINGS, PLACES, REASONS].map(|list| {
        let choices: Vec<&str> = list.split('|').collect();
        choices[random.random_range(0..choices.len())]
    });
    let [person, deed, quality, thing, place, reason] = parts;
    format!("{person} {deed} the {quality} {thing} R-{number} {place} {reason}.")
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Points around 500 overlapping topics in 48 dimensions, spread over `WIDTH` with some noise.
fn synthetic(random: &mut StdRng, count: usize) -> Vec<Vec<f32>> {
    const LATENT: usize = 48;
    let mut noise = |count: usize| -> Vec<f32> {
        (0..count).map(|_| random.random_range(-1.0_f32..1.0)).collect()
    };
    let (basis, topics) = (noise(WIDTH * LATENT), noise(500 * LATENT));
    let points = topics.chunks(LATENT).cycle().take(count).map(|topic| {
        let latent: Vec<f32> = topic.iter().zip(noise(LATENT)).map(|(a, b)| a + b).collect();
        let rows = basis.chunks(LATENT).zip(noise(WIDTH));
        let point: Vec<f32> = rows.map(|(row, jitter)| dot(row, &latent) + 2.0 * jitter).collect();
        let length = dot(&point, &point).sqrt();
        point.iter().map(|value| value / length).collect::<Vec<f32>>()
    });
    points.collect()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (mut minilm, mut print_texts, mut file, mut count) = (false, false, None, 100_000_usize);
    let mut flags = std::env::args().skip(1);
    while let Some(flag) = flags.next() {
        match flag.as_str() {
            "--minilm" => minilm = true,
            "--print-texts" => print_texts = true,
            "--vectors" => file = flags.next(),
            "--episodes" => count = flags.next().unwrap_or_default().parse()?,
            other => return Err(format!("unknown flag {other}").into()),
        }
    }
    if count < TOP_K {
        return Err(format!("expected at least {TOP_K} episodes").into());
    }
    let settings = Settings { threshold: -1.0, ..Settings::default() };

    // The episodes, and after them the cues, which are new sentences of the same kind.
    let mut random = StdRng::seed_from_u64(1);
    let texts: Vec<String> = (0..count + CUES).map(|at| sentence(&mut random, at)).collect();
    if print_texts {
        println!("{}", texts.join("\n"));
        return Ok(());
    }
    let vectors = if let Some(file) = file {
        println!("vectors: {file}");
        let bytes = std::fs::read(file)?;
        if bytes.len() != texts.len() * WIDTH * 4 {
            return Err(
                format!("expected {} vectors, found {} bytes", texts.len(), bytes.len()).into()
            );
        }
        let vector = |bytes: &[u8]| {
            bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect()
        };
        bytes.chunks(WIDTH * 4).map(vector).collect()
    } else if minilm {
        println!("vectors: {}, of generated sentences", settings.embedder);
        let texts: Vec<&str> = texts.iter().map(String::as_str).collect();
        Embedder::new(&settings.embedder).embed(&texts)?
    } else {
        println!("vectors: synthetic and clustered (--minilm embeds the sentences instead)");
        synthetic(&mut random, texts.len())
    };
    let table = Arc::new(Table(texts.iter().cloned().zip(vectors.iter().cloned()).collect()));

    let folder = tempfile::tempdir()?;
    let open =
        || Store::open(&folder.path().join("memory.sqlite"), settings.clone(), table.clone());
    let scope = Scope::new("", "large")?;
    let lines: Vec<String> = texts[..count]
        .iter()
        .map(|text| serde_json::json!({"outcome": text}).to_string())
        .collect();
    let start = Instant::now();
    open()?.import("", Some("large"), &mut lines.join("\n").as_bytes(), &mut |_, _| {})?;
    println!("storing and indexing {count} episodes: {:.1?}", start.elapsed());

    let store = open()?;
    let start = Instant::now();
    store.search(&scope, &store.cue(&texts[0])?, TOP_K, &mut BySimilarity)?;
    println!("first search after a restart: {:.1?}", start.elapsed());

    let (mut times, mut found) = (Vec::new(), 0_usize);
    for (text, vector) in texts[count..].iter().zip(&vectors[count..]) {
        // The scan comes first, so that the search finds nothing in the processor's cache.
        let mut exact: Vec<f32> = vectors[..count].iter().map(|other| dot(vector, other)).collect();
        let last = *exact.select_nth_unstable_by(TOP_K - 1, |a, b| b.total_cmp(a)).1;
        let cue = store.cue(text)?;
        let start = Instant::now();
        let hits = store.search(&scope, &cue, TOP_K, &mut BySimilarity)?;
        times.push(start.elapsed());
        found += hits.iter().filter(|hit| hit.similarity >= last - 1e-5).count();
    }
    times.sort();
    println!("search: median {:.2?}, p99 {:.2?}", times[CUES / 2], times[CUES * 99 / 100]);
    let recall = 100.0 * found as f64 / (CUES * TOP_K) as f64;
    println!("of an exact scan's top {TOP_K}, over {CUES} cues: {recall:.1}%");
    Ok(())
}
