//! GGUF. The input is a file's header, and zeros stand for its tensors.

use std::io::Write;

use tempfile::NamedTempFile;
use ws_model::{Checkpoint, LoadOptions};

const TENSOR_BYTES: u64 = 64 << 10;

pub fn check(input: &[u8]) -> bool {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(input).unwrap();
    file.as_file().set_len(input.len() as u64 + TENSOR_BYTES).unwrap();
    let path = file.path().to_str().unwrap();
    let Checkpoint { weights, tokenizer, .. } =
        match Checkpoint::open(path, &LoadOptions::default()) {
            Ok(checkpoint) => checkpoint,
            Err(error) => {
                assert!(error.to_string().contains(path), "no file is named in: {error}");
                return false;
            }
        };

    let mut row = vec![0.0; weights.spec.hidden_size];
    weights.embedding.dequantize_row(tokenizer.vocab_size() - 1, &mut row);
    let encoded = tokenizer.encode_markup("<s>ab a\n\u{e9}1<|end|>").unwrap_or_default();
    let named = tokenizer.stop_tokens().iter().copied().chain(tokenizer.bos());
    for token in named.chain(tokenizer.eos()).chain(encoded) {
        assert!((token as usize) < weights.embedding.rows(), "token {token} has no embedding");
    }
    true
}
