//! Writers of very small checkpoints.

use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};
use ws_core::Error;
use ws_model::{Checkpoint, LoadOptions, Matrix};

const TOKENS: [&str; 8] = ["<s>", "<|end|>", "<tool_call>", "a", "b", "ab", "Ġ", "<"];

pub fn open(path: &Path, options: &LoadOptions) -> Result<Checkpoint, Error> {
    Checkpoint::open(path.to_str().unwrap(), options)
}

pub fn row(matrix: &Matrix, index: usize) -> Vec<f32> {
    let mut weights = vec![0.0; matrix.cols()];
    matrix.dequantize_row(index, &mut weights);
    weights
}

#[track_caller]
pub fn assert_refused(outcome: Result<Checkpoint, Error>, cause: &str) {
    let message = outcome.map(|checkpoint| checkpoint.name).unwrap_err().to_string();
    assert!(message.contains(cause), "expected `{cause}` in: {message}");
}

/// F32 numbers that equal their own index.
fn counting(shape: &[usize]) -> Vec<u8> {
    (0..shape.iter().product::<usize>()).flat_map(|index| (index as f32).to_le_bytes()).collect()
}

pub struct GgufTensor {
    pub name: &'static str,
    /// The slowest axis first.
    pub shape: Vec<usize>,
    pub type_id: u32,
    /// None puts it after the one before.
    pub offset: Option<u64>,
    data: Vec<u8>,
}

pub struct Gguf {
    pub metadata: Value,
    pub tensors: Vec<GgufTensor>,
}

impl Gguf {
    /// One layer of width 32, with a tied head.
    pub fn llama() -> Self {
        let metadata = json!({
            "general.architecture": "llama",
            "llama.block_count": 1,
            "llama.context_length": 64,
            "llama.embedding_length": 32,
            "llama.feed_forward_length": 8,
            "llama.attention.head_count": 2,
            "llama.attention.head_count_kv": 1,
            "llama.attention.layer_norm_rms_epsilon": 1e-5,
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.tokens": TOKENS,
            "tokenizer.ggml.token_type": [3, 3, 4, 1, 1, 1, 1, 1],
            "tokenizer.ggml.merges": ["a b"],
        });
        let mut file = Self { metadata, tensors: Vec::new() };
        file.add("token_embd.weight", &[12, 32]);
        file.add("output_norm.weight", &[32]);
        file.add("blk.0.attn_norm.weight", &[32]);
        file.add("blk.0.attn_q.weight", &[32, 32]);
        file.add("blk.0.attn_k.weight", &[16, 32]);
        file.add("blk.0.attn_v.weight", &[16, 32]);
        file.add("blk.0.attn_output.weight", &[32, 32]);
        file.add("blk.0.ffn_norm.weight", &[32]);
        file.add("blk.0.ffn_gate.weight", &[8, 32]);
        file.add("blk.0.ffn_up.weight", &[8, 32]);
        file.add("blk.0.ffn_down.weight", &[32, 8]);
        file
    }

    pub fn add(&mut self, name: &'static str, shape: &[usize]) {
        let data = counting(shape);
        self.tensors.push(GgufTensor {
            name,
            shape: shape.to_vec(),
            type_id: 0,
            offset: None,
            data,
        });
    }

    pub fn bytes(&self) -> Vec<u8> {
        let metadata = self.metadata.as_object().unwrap();
        let mut out = b"GGUF\x03\0\0\0".to_vec();
        put_size(&mut out, self.tensors.len());
        put_size(&mut out, metadata.len());
        for (key, value) in metadata {
            put_string(&mut out, key);
            out.extend(type_id(value).to_le_bytes());
            put_value(&mut out, value);
        }
        let mut data: Vec<u8> = Vec::new();
        for tensor in &self.tensors {
            put_string(&mut out, tensor.name);
            out.extend((tensor.shape.len() as u32).to_le_bytes());
            tensor.shape.iter().rev().for_each(|&axis| put_size(&mut out, axis));
            out.extend(tensor.type_id.to_le_bytes());
            out.extend(tensor.offset.unwrap_or(data.len() as u64).to_le_bytes());
            data.extend(&tensor.data);
            data.resize(data.len().next_multiple_of(32), 0);
        }
        out.resize(out.len().next_multiple_of(32), 0);
        [out, data].concat()
    }

    pub fn open(&self) -> Result<Checkpoint, Error> {
        open_gguf(&self.bytes(), &LoadOptions::default())
    }
}

pub fn open_gguf(bytes: &[u8], options: &LoadOptions) -> Result<Checkpoint, Error> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tiny.gguf");
    fs::write(&path, bytes).unwrap();
    open(&path, options)
}

fn put_size(out: &mut Vec<u8>, size: usize) {
    out.extend((size as u64).to_le_bytes());
}

fn put_string(out: &mut Vec<u8>, text: &str) {
    put_size(out, text.len());
    out.extend(text.as_bytes());
}

fn type_id(value: &Value) -> u32 {
    match value {
        Value::String(_) => 8,
        Value::Array(_) => 9,
        _ if value.is_u64() => 4,
        _ => 6,
    }
}

fn put_value(out: &mut Vec<u8>, value: &Value) {
    match value {
        Value::String(text) => put_string(out, text),
        Value::Array(items) => {
            out.extend(type_id(&items[0]).to_le_bytes());
            put_size(out, items.len());
            items.iter().for_each(|item| put_value(out, item));
        }
        _ if value.is_u64() => out.extend((value.as_u64().unwrap() as u32).to_le_bytes()),
        _ => out.extend((value.as_f64().unwrap() as f32).to_le_bytes()),
    }
}

/// A Hugging Face folder of one layer: width 32, two heads of 16 on one KV head, inner width 8.
pub struct Folder {
    pub config: Value,
    pub tokenizer: Value,
    pub tensors: Vec<(String, Vec<usize>)>,
}

impl Folder {
    pub fn phi3() -> Self {
        Self::new(
            "phi3",
            &[
                ("self_attn.qkv_proj.weight", &[64, 32]),
                ("mlp.gate_up_proj.weight", &[16, 32]),
                ("mlp.down_proj.weight", &[32, 8]),
            ],
        )
    }

    /// Two unquantised experts.
    pub fn gpt_oss() -> Self {
        Self::new(
            "gpt_oss",
            &[
                ("self_attn.q_proj.weight", &[32, 32]),
                ("self_attn.k_proj.weight", &[16, 32]),
                ("self_attn.v_proj.weight", &[16, 32]),
                ("self_attn.sinks", &[2]),
                ("mlp.router.weight", &[2, 32]),
                ("mlp.router.bias", &[2]),
                ("mlp.experts.gate_up_proj", &[2, 32, 16]),
                ("mlp.experts.gate_up_proj_bias", &[2, 16]),
                ("mlp.experts.down_proj", &[2, 8, 32]),
                ("mlp.experts.down_proj_bias", &[2, 32]),
            ],
        )
    }

    fn new(model_type: &str, own: &[(&str, &[usize])]) -> Self {
        let config = json!({
            "model_type": model_type, "vocab_size": 12, "hidden_size": 32, "intermediate_size": 8,
            "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1,
            "head_dim": 16, "max_position_embeddings": 64, "tie_word_embeddings": true,
            "num_local_experts": 2, "num_experts_per_tok": 1, "attention_bias": false,
        });
        let marker = |id: u32, name: &str, special: bool| {
            json!({
                "id": id, "content": name, "special": special,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            })
        };
        let tokenizer = json!({
            "added_tokens": [marker(5, "<|end|>", true), marker(6, "<a>", false)],
            "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"},
            "model": {"type": "BPE", "vocab": {"▁": 0, "a": 1, "▁a": 2, "<": 3, ">": 4}, "merges": ["▁ a"]},
        });
        let common: [(&str, &[usize]); 3] = [
            ("input_layernorm.weight", &[32]),
            ("post_attention_layernorm.weight", &[32]),
            ("self_attn.o_proj.weight", &[32, 32]),
        ];
        let mut tensors = vec![
            ("model.embed_tokens.weight".to_owned(), vec![12, 32]),
            ("model.norm.weight".to_owned(), vec![32]),
        ];
        for (name, shape) in common.iter().chain(own) {
            tensors.push((format!("model.layers.0.{name}"), shape.to_vec()));
        }
        Self { config, tokenizer, tensors }
    }

    /// Writes two shards, and a configuration that begins with a byte order mark.
    pub fn write(&self) -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, bytes: &[u8]| fs::write(folder.path().join(name), bytes).unwrap();
        write("config.json", format!("\u{feff}{}", self.config).as_bytes());
        write("tokenizer.json", self.tokenizer.to_string().as_bytes());
        let mut index = Map::new();
        let (first, second) = self.tensors.split_at(3);
        for (shard, tensors) in [("first.safetensors", first), ("second.safetensors", second)] {
            let (mut header, mut data) = (Map::new(), Vec::<u8>::new());
            for (name, shape) in tensors {
                let start = data.len();
                data.extend(counting(shape));
                let entry =
                    json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]});
                header.insert(name.clone(), entry);
                index.insert(name.clone(), json!(shard));
            }
            let mut out = Vec::new();
            put_string(&mut out, &Value::Object(header).to_string());
            write(shard, &[out, data].concat());
        }
        write("model.safetensors.index.json", json!({"weight_map": index}).to_string().as_bytes());
        folder
    }

    pub fn open(&self) -> Result<Checkpoint, Error> {
        open(self.write().path(), &LoadOptions::default())
    }
}
