//! Tokenizers from both formats.

use std::fs;

use serde_json::json;
use ws_model::LoadOptions;
use ws_tokenizer::{Part, Tokenizer};

use crate::files::{Folder, Gguf, assert_refused, open};

#[test]
fn markers_are_recognised_in_markup_and_never_in_text() {
    let tokenizer = Folder::phi3().open().unwrap().tokenizer;
    assert_eq!(tokenizer.encode_markup("<a>").unwrap(), [6]);
    assert_eq!(tokenizer.encode("<a>").unwrap(), [0, 3, 1, 4]);
    let tokenizer = Gguf::llama().open().unwrap().tokenizer;
    assert_eq!(tokenizer.encode_markup("ab<tool_call> a").unwrap(), [5, 2, 6, 3]);
    assert!(
        !tokenizer
            .encode("<s><tool_call>")
            .unwrap()
            .iter()
            .any(|&token| tokenizer.is_special(token))
    );
}

#[test]
fn parts_are_tokenised_as_one_string() {
    let tokenizer = Folder::phi3().open().unwrap().tokenizer;
    let parts = [Part::Text("a "), Part::Text("a"), Part::Token(5), Part::Text("a")];
    assert_eq!(tokenizer.encode_parts(&parts).unwrap(), [2, 2, 5, 1]);
    assert!(tokenizer.adds_leading_space());
}

#[test]
fn a_marker_swallows_whitespace_if_its_vocabulary_says_so() {
    let mut folder = Folder::phi3();
    folder.tokenizer["added_tokens"][0]["rstrip"] = json!(true);
    assert_eq!(folder.open().unwrap().tokenizer.encode_markup("<|end|>  a").unwrap(), [5, 1]);
}

#[test]
fn sentence_piece_prefers_the_better_score_and_falls_back_to_bytes() {
    let mut file = Gguf::llama();
    file.metadata["tokenizer.ggml.model"] = json!("llama");
    file.metadata["tokenizer.ggml.tokens"] = json!(["<unk>", "<0x0A>", "▁", "a", "b", "▁a", "ab"]);
    file.metadata["tokenizer.ggml.token_type"] = json!([2, 6, 1, 1, 1, 1, 1]);
    file.metadata["tokenizer.ggml.scores"] = json!([0.0, 0.0, -3.0, -3.0, -3.0, -2.0, -1.0]);
    let tokenizer = file.open().unwrap().tokenizer;
    let tokens = tokenizer.encode("ab a\n").unwrap();
    assert_eq!(tokens, [2, 6, 5, 1]);
    let bytes: Vec<u8> = tokens.iter().flat_map(|&token| tokenizer.bytes(token)).copied().collect();
    assert_eq!(bytes, b" ab a\n");
}

#[test]
fn a_repeated_piece_has_its_first_id_and_that_ids_score() {
    let mut file = Gguf::llama();
    file.metadata["tokenizer.ggml.model"] = json!("llama");
    file.metadata["tokenizer.ggml.tokens"] = json!(["▁", "a", "b", "c", "ab", "bc", "ab"]);
    file.metadata["tokenizer.ggml.token_type"] = json!([1, 1, 1, 1, 1, 1, 1]);
    file.metadata["tokenizer.ggml.scores"] = json!([0.0, 0.0, 0.0, 0.0, -9.0, -5.0, -1.0]);
    assert_eq!(file.open().unwrap().tokenizer.encode("abc ab").unwrap(), [0, 1, 5, 0, 4]);
}

#[test]
fn a_very_long_run_does_not_stop_the_splitting_of_what_follows() {
    let mut file = Gguf::llama();
    file.metadata["tokenizer.ggml.pre"] = json!("qwen2");
    file.metadata["tokenizer.ggml.tokens"] = json!(["a", "Ġ", "aĠ"]);
    file.metadata["tokenizer.ggml.token_type"] = json!([1, 1, 1]);
    file.metadata["tokenizer.ggml.merges"] = json!(["a Ġ"]);
    let text = " ".repeat(1_100_000) + "a a";
    let tokens = file.open().unwrap().tokenizer.encode(&text).unwrap();
    assert_eq!(tokens.len(), text.len(), "a merge crossed a word boundary");
}

#[test]
fn end_stops_a_turn_except_in_harmony() {
    let mut file = Gguf::llama();
    file.metadata["tokenizer.ggml.eot_token_id"] = json!(1);
    assert_eq!(file.open().unwrap().tokenizer.stop_tokens(), [1]);
    file.metadata["tokenizer.ggml.tokens"][0] = json!("<|channel|>");
    file.metadata["tokenizer.ggml.tokens"][2] = json!("<|call|>");
    assert_eq!(file.open().unwrap().tokenizer.stop_tokens(), [2]);
}

#[test]
fn ids_past_the_tokenizer_stand_for_nothing() {
    let tokenizer = Gguf::llama().open().unwrap().tokenizer;
    assert_eq!(tokenizer.vocab_size(), 12);
    assert!(tokenizer.bytes(11).is_empty() && tokenizer.bytes(u32::MAX).is_empty());
    assert_eq!(tokenizer.bytes(6), b" ");
}

#[test]
fn a_tokenizer_larger_than_the_head_is_refused() {
    let mut folder = Folder::phi3();
    folder.tokenizer["model"]["vocab"]["b"] = json!(4_000_000_000_u32);
    assert_refused(folder.open(), "only 12 rows");
}

#[test]
fn a_template_file_wins_over_the_default_of_a_list() {
    let folder = Folder::phi3().write();
    let tokenizer = || open(folder.path(), &LoadOptions::default()).unwrap().tokenizer;
    let templates =
        json!([{"name": "tools", "template": "A"}, {"name": "default", "template": "B"}]);
    let settings = json!({"chat_template": templates}).to_string();
    fs::write(folder.path().join("tokenizer_config.json"), settings).unwrap();
    assert_eq!(tokenizer().chat_template(), Some("B"));
    fs::write(folder.path().join("chat_template.jinja"), "C").unwrap();
    assert_eq!(tokenizer().chat_template(), Some("C"));
}

#[test]
fn the_byte_tokenizer_takes_the_longest_marker() {
    let tokenizer = Tokenizer::of_bytes(&["<a>", "<a>b"], &["<a>"], None);
    assert_eq!(tokenizer.encode_markup("é<a>b<a>").unwrap(), [0xc3, 0xa9, 257, 256]);
    assert_eq!(tokenizer.eos(), Some(256));
}
