//! Reads a BERT from a Hugging Face folder.

use std::collections::HashMap;
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use serde::Deserialize;
use sha2::{Digest, Sha256};
use tokenizers::{Tokenizer, TruncationParams};
use unicode_script::{Script, UnicodeScript};

use super::network::{Layer, Network};
use super::ops::{LayerNorm, Linear};
use super::{Bert, Failure};

const FILES: [&str; 3] = ["config.json", "tokenizer.json", "model.safetensors"];

#[derive(Deserialize)]
struct Config {
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    max_position_embeddings: usize,
    vocab_size: usize,
    type_vocab_size: usize,
    layer_norm_eps: f32,
    hidden_act: String,
}

/// A model's files, read and parsed.
pub(super) struct Checkpoint {
    config: Config,
    tokenizer: Tokenizer,
    tensors: HashMap<String, Tensor>,
    /// The SHA-256 of the weights, in hex.
    pub digest: String,
}

impl Checkpoint {
    /// `source` is a hub id or a folder. The model will read at most `max_tokens` at once.
    pub fn open(source: &str, max_tokens: usize) -> Result<Self, Failure> {
        let folder = ws_hub::fetch_files(source, &FILES)?;
        let [config, tokenizer, weights] = FILES.map(|name| folder.join(name));
        let config: Config = serde_json::from_slice(&read(&config)?)
            .map_err(|error| format!("expected a BERT's config.json: {error}"))?;
        let Config { hidden_size: width, num_attention_heads: heads, .. } = config;
        let sizes = [width, heads, config.intermediate_size, config.num_hidden_layers];
        if sizes.contains(&0) || !width.is_multiple_of(heads) {
            return Err("expected sizes above 0, and heads that divide the hidden size".into());
        }
        if config.max_position_embeddings < max_tokens || config.type_vocab_size < 2 {
            return Err(
                format!("expected at least {max_tokens} positions and 2 token types").into()
            );
        }
        if config.hidden_act != "gelu" {
            return Err(format!("expected the activation gelu, found {}", config.hidden_act).into());
        }

        let mut tokenizer = Tokenizer::from_bytes(read(&tokenizer)?)?;
        let truncation = TruncationParams { max_length: max_tokens, ..TruncationParams::default() };
        tokenizer.with_padding(None).with_truncation(Some(truncation))?;
        let framed = tokenizer.encode(("", ""), true)?;
        if tokenizer.encode("", true)?.is_empty() || framed.get_type_ids().iter().any(|&id| id > 1)
        {
            return Err("expected a tokenizer that adds BERT's start and end tokens".into());
        }

        let weights = read(&weights)?;
        let tensors = candle_core::safetensors::load_buffer(&weights, &Device::Cpu)?;
        Ok(Self { config, tokenizer, tensors, digest: format!("{:x}", Sha256::digest(&weights)) })
    }

    pub fn width(&self) -> usize {
        self.config.hidden_size
    }

    /// A model with a head keeps its encoder's tensors under `bert.`.
    fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor, Failure> {
        let found = self.tensors.get(name).or_else(|| self.tensors.get(&format!("bert.{name}")));
        let tensor = found.ok_or_else(|| format!("expected a tensor named {name}"))?;
        if tensor.dims() != shape {
            return Err(
                format!("{name}: expected the shape {shape:?}, found {:?}", tensor.dims()).into()
            );
        }
        Ok(tensor.to_dtype(DType::F32)?)
    }

    fn values(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, Failure> {
        Ok(self.tensor(name, shape)?.flatten_all()?.to_vec1()?)
    }

    pub fn linear(&self, name: &str, inputs: usize, outputs: usize) -> Result<Linear, Failure> {
        let weight = self.tensor(&format!("{name}.weight"), &[outputs, inputs])?.t()?;
        let bias = self.values(&format!("{name}.bias"), &[outputs])?;
        Ok(Linear { weight: weight.flatten_all()?.to_vec1()?, bias })
    }

    fn norm(&self, name: &str) -> Result<LayerNorm, Failure> {
        let part = |part: &str| self.values(&format!("{name}.LayerNorm.{part}"), &[self.width()]);
        Ok(LayerNorm {
            weight: part("weight")?,
            bias: part("bias")?,
            epsilon: self.config.layer_norm_eps,
        })
    }

    fn layer(&self, index: usize) -> Result<Layer, Failure> {
        let (width, inner) = (self.width(), self.config.intermediate_size);
        let name = |part: &str| format!("encoder.layer.{index}.{part}");
        let square = |part: &str| self.linear(&name(part), width, width);
        Ok(Layer {
            query: square("attention.self.query")?,
            key: square("attention.self.key")?,
            value: square("attention.self.value")?,
            output: square("attention.output.dense")?,
            attention_norm: self.norm(&name("attention.output"))?,
            up: self.linear(&name("intermediate.dense"), width, inner)?,
            down: self.linear(&name("output.dense"), inner, width)?,
            norm: self.norm(&name("output"))?,
        })
    }

    pub fn into_bert(self) -> Result<Bert, Failure> {
        let (config, vocabulary) = (&self.config, self.tokenizer.get_vocab(true));
        if let Some(id) = vocabulary.values().find(|&&id| id as usize >= config.vocab_size) {
            return Err(
                format!("expected token ids below {}, found {id}", config.vocab_size).into()
            );
        }
        let table = |name: &str, count: usize| {
            self.values(&format!("embeddings.{name}_embeddings.weight"), &[count, self.width()])
        };
        let network = Network {
            width: self.width(),
            heads: config.num_attention_heads,
            words: table("word", config.vocab_size)?,
            positions: table("position", config.max_position_embeddings)?,
            segments: table("token_type", config.type_vocab_size)?,
            norm: self.norm("embeddings")?,
            layers: (0..config.num_hidden_layers)
                .map(|index| self.layer(index))
                .collect::<Result<_, _>>()?,
        };
        let is_foreign = |letter: char| letter.is_alphabetic() && letter.script() != Script::Latin;
        let foreign = vocabulary.keys().filter(|token| token.contains(is_foreign)).count();
        // English BERT's vocabulary has about 5% of them, all single letters.
        let is_multilingual = 8 * foreign > vocabulary.len();
        let mut whole_tokenizer = self.tokenizer.clone();
        let max_length = config.max_position_embeddings;
        whole_tokenizer
            .with_truncation(Some(TruncationParams { max_length, ..Default::default() }))?;
        Ok(Bert { network, tokenizer: self.tokenizer, whole_tokenizer, is_multilingual })
    }
}

fn read(path: &Path) -> Result<Vec<u8>, Failure> {
    std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()).into())
}
