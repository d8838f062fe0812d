//! Each target on its seeds, and on seeded mutations of them.

use std::fs;
use std::panic::catch_unwind;
use std::path::Path;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

fn mutate(input: &mut Vec<u8>, words: &[Vec<u8>], rng: &mut StdRng) {
    let start = rng.random_range(0..=input.len());
    let end = input.len().min(start + rng.random_range(0..4));
    let replacement = match rng.random_range(0..4) {
        0 => Vec::new(),
        1 => (start..end).map(|_| rng.random()).collect(),
        2 => input[start..end].repeat(2),
        _ => words.choose(rng).unwrap().clone(),
    };
    input.splice(start..end, replacement);
}

fn run(name: &str, rounds: usize) {
    let check = ws_fuzz::target(name).unwrap();
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds").join(name);
    let mut files: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    let seeds: Vec<Vec<u8>> = files.iter().map(|file| fs::read(file).unwrap()).collect();
    let words: Vec<Vec<u8>> = (fs::read_to_string(folder.with_extension("dict")).unwrap().lines())
        .map(|line| serde_json::from_str::<String>(line).unwrap().into_bytes())
        .collect();

    let accepts = |input: &Vec<u8>| {
        catch_unwind(|| check(input)).unwrap_or_else(|_| panic!("on {}", input.escape_ascii()))
    };
    assert!(seeds.iter().filter(|seed| accepts(seed)).count() * 2 > seeds.len());
    let mut rng = StdRng::seed_from_u64(1);
    let mutations = (0..rounds).map(|_| {
        let mut input = seeds.choose(&mut rng).unwrap().clone();
        (0..rng.random_range(1..3)).for_each(|_| mutate(&mut input, &words, &mut rng));
        input
    });
    assert!(mutations.filter(accepts).count() * 50 > rounds, "few inputs pass the first refusal");
}

#[test]
fn gguf() {
    run("gguf", 2000);
}

#[test]
fn harmony() {
    run("harmony", 500);
}

#[test]
fn import() {
    run("import", 200);
}

#[test]
fn recording() {
    run("recording", 1000);
}

#[test]
fn reply() {
    run("reply", 2000);
}

#[test]
fn schema() {
    run("schema", 1000);
}
