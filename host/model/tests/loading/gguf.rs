//! GGUF files.

use proptest::collection::vec;
use proptest::prelude::{any, prop_assert, proptest};
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;
use ws_core::Pairing;
use ws_model::{DType, LoadOptions};

use crate::files::{Gguf, assert_refused, open_gguf, row};

#[test]
fn a_llama_file_keeps_its_row_order_and_pairs_neighbours() {
    let checkpoint = Gguf::llama().open().unwrap();
    assert_eq!((checkpoint.name.as_str(), checkpoint.quant_kind.as_str()), ("tiny", "F32"));
    assert_eq!(checkpoint.weights.spec.rope.pairing, Pairing::Adjacent);
    assert_eq!(row(&checkpoint.weights.layers[0].mixer.inputs()[0].weight, 1)[0], 32.0);
    assert!(checkpoint.weights.head.is_none());
}

#[test]
fn a_file_type_that_the_tensors_do_not_bear_out_is_ignored() {
    let mut file = Gguf::llama();
    file.metadata["general.file_type"] = json!(15);
    assert_eq!(file.open().unwrap().quant_kind, "F32");
}

#[test]
fn quantising_leaves_rows_that_do_not_divide() {
    let options = LoadOptions { quantize: Some(DType::Q8_0) };
    let checkpoint = open_gguf(&Gguf::llama().bytes(), &options).unwrap();
    let expert = &checkpoint.weights.layers[0].experts[0];
    assert_eq!((expert.up.weight.dtype(), expert.down.weight.dtype()), (DType::Q8_0, DType::F32));
    assert_eq!(checkpoint.quant_kind, "Q8_0");
    let options = LoadOptions { quantize: Some(DType::Q6K) };
    assert_refused(open_gguf(&Gguf::llama().bytes(), &options), "cannot quantise to Q6_K");
}

#[test]
fn bad_metadata_is_refused_with_its_cause() {
    for (key, value, cause) in [
        ("general.architecture", json!("mamba"), "unsupported `general.architecture` \"mamba\""),
        ("general.alignment", json!(0), "power of two"),
        ("split.count", json!(3), "split GGUF of 3 parts"),
        ("llama.block_count", json!(129), "`llama.block_count` should be from 1 to 128, found 129"),
        ("llama.block_count", json!(2), "`blk.1.attn_norm.weight` is missing"),
        ("llama.block_count", json!("one"), "should hold a whole number"),
        ("llama.attention.head_count", json!(0), "found 0"),
        ("llama.attention.head_count_kv", json!(3), "do not divide among 3 KV heads"),
        ("llama.feed_forward_length", json!(9), "expected shape [9, 32], found [8, 32]"),
        ("llama.expert_count", json!(8), "expected a dense model"),
        ("llama.rope.dimension_count", json!(8), "partial rotary"),
        ("llama.rope.scaling.type", json!("longrope"), "longrope"),
        ("tokenizer.ggml.tokens", json!(vec!["a"; 13]), "13 tokens"),
        ("tokenizer.ggml.token_type", json!([1]), "should have 8 items"),
        ("tokenizer.ggml.merges", json!(["b a"]), "found `b a`"),
        ("tokenizer.ggml.pre", json!("falcon"), "falcon"),
    ] {
        let mut file = Gguf::llama();
        file.metadata[key] = value;
        assert_refused(file.open(), cause);
    }
}

#[test]
fn bad_tensors_are_refused_with_their_cause() {
    let check = |damage: fn(&mut Gguf), cause: &str| {
        let mut file = Gguf::llama();
        damage(&mut file);
        assert_refused(file.open(), cause);
    };
    check(|file| file.tensors[3].type_id = 4, "Ollama");
    check(|file| file.tensors[3].type_id = 19, "`blk.0.attn_q.weight`: GGUF type 19 (IQ1_S)");
    check(|file| file.tensors[3].type_id = 12, "blocks of 256");
    check(|file| file.tensors[3].shape = vec![1 << 40, 1 << 40], "overflows");
    check(|file| file.tensors[3].shape = vec![0, 32], "is empty");
    check(|file| file.tensors[3].offset = Some(32), "overlaps");
    check(|file| file.tensors[3].offset = Some(u64::MAX), "past the end");
    check(|file| file.add("output_norm.weight", &[32]), "appears twice");
    check(
        |file| file.add("blk.0.attn_q_norm.weight", &[16]),
        "`blk.0.attn_q_norm.weight` has no place",
    );
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    let bytes = Gguf::llama().bytes();
    for len in (0..bytes.len()).step_by(37) {
        assert_refused(open_gguf(&bytes[..len], &LoadOptions::default()), "truncated");
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn a_mutated_header_gives_a_usable_model_or_an_error_that_names_the_file(
        edits in vec((0..1300_usize, any::<u8>()), 1..4),
        len in 0..100_000_usize,
    ) {
        let mut bytes = Gguf::llama().bytes();
        for (place, byte) in edits {
            bytes[place] = byte;
        }
        bytes.truncate(len);
        match open_gguf(&bytes, &LoadOptions::default()) {
            Ok(checkpoint) => {
                let (weights, tokenizer) = (&checkpoint.weights, &checkpoint.tokenizer);
                let last = row(&weights.embedding, tokenizer.vocab_size() - 1);
                prop_assert!(last.len() == weights.spec.hidden_size);
                prop_assert!(tokenizer.encode_markup("<s>ab a").is_ok());
            }
            Err(error) => prop_assert!(error.to_string().contains("tiny.gguf"), "{}", error),
        }
    }
}
