//! all-MiniLM-L6-v2, or another BERT that is pooled by its mean, on the CPU.

use std::path::Path;
use std::sync::{Arc, Mutex};

use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::bert::{BertModel, Config};
use sha2::{Digest, Sha256};
use tokenizers::{Tokenizer, TruncationParams};
use ws_core::lock;

use crate::embed::normalise;
use crate::{Embed, Error};

const FILES: [&str; 3] = ["config.json", "tokenizer.json", "model.safetensors"];
/// The length that the model was tuned for.
const MAX_TOKENS: usize = 256;
/// More than `MAX_TOKENS` of any ordinary text, so that a huge one is not tokenised whole.
const MAX_BYTES: usize = 8192;
/// The most tokens in one forward pass, including padding.
const BATCH_TOKENS: usize = 1024;

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// A BERT sentence embedder. Its files are fetched and loaded on first use, and again after a
/// failure to do so.
pub struct Embedder {
    source: String,
    model: Mutex<Option<Arc<Model>>>,
}

impl Embedder {
    /// `source` is a hub id or a folder.
    pub fn new(source: &str) -> Self {
        Self { source: source.into(), model: Mutex::new(None) }
    }

    fn model(&self) -> Result<Arc<Model>, Error> {
        let mut slot = lock(&self.model);
        if let Some(model) = &*slot {
            return Ok(model.clone());
        }
        let model = Model::load(&self.source).map_err(|cause| self.failed(cause))?;
        Ok(slot.insert(Arc::new(model)).clone())
    }

    fn failed(&self, cause: Failure) -> Error {
        Error::Embedder(format!("{}: {cause}", self.source))
    }
}

impl Embed for Embedder {
    /// A digest of the weights, so that the same model in another place is the same embedder.
    fn identity(&self) -> Result<String, Error> {
        Ok(self.model()?.identity.clone())
    }

    fn embed(&self, texts: &[&str]) -> Result<Vec<Vec<f32>>, Error> {
        self.model()?.embed(texts).map_err(|cause| self.failed(cause))
    }
}

struct Model {
    bert: BertModel,
    tokenizer: Tokenizer,
    identity: String,
}

impl Model {
    fn load(source: &str) -> Result<Self, Failure> {
        let folder = ws_hub::fetch_files(source, &FILES)?;
        let [config, tokenizer, weights] = FILES.map(|name| folder.join(name));
        let config: Config = serde_json::from_slice(&read(&config)?)
            .map_err(|error| format!("expected a BERT's config.json: {error}"))?;
        if config.num_attention_heads == 0 || config.max_position_embeddings < MAX_TOKENS {
            let message = format!("expected attention heads and at least {MAX_TOKENS} positions");
            return Err(message.into());
        }

        let mut tokenizer = Tokenizer::from_bytes(read(&tokenizer)?)?;
        let truncation = TruncationParams { max_length: MAX_TOKENS, ..TruncationParams::default() };
        tokenizer.with_padding(None).with_truncation(Some(truncation))?;

        let weights = read(&weights)?;
        let identity = format!("bert-{:x}", Sha256::digest(&weights));
        let tensors = VarBuilder::from_buffered_safetensors(weights, DType::F32, &Device::Cpu)?;
        Ok(Self { bert: BertModel::load(tensors, &config)?, tokenizer, identity })
    }

    fn embed(&self, texts: &[&str]) -> Result<Vec<Vec<f32>>, Failure> {
        let mut tokens = Vec::with_capacity(texts.len());
        for text in texts {
            let head = &text[..text.floor_char_boundary(MAX_BYTES)];
            tokens.push(self.tokenizer.encode(head, true)?.get_ids().to_vec());
        }
        // Longest first, so that the texts of a batch need little padding.
        let mut order: Vec<usize> = (0..texts.len()).collect();
        order.sort_by_key(|&text| std::cmp::Reverse(tokens[text].len()));

        let mut vectors = vec![Vec::new(); texts.len()];
        let mut waiting = order.as_slice();
        while let Some(&longest) = waiting.first() {
            let length = tokens[longest].len().max(1);
            let (batch, rest) = waiting.split_at((BATCH_TOKENS / length).clamp(1, waiting.len()));
            let rows: Vec<&[u32]> = batch.iter().map(|&text| tokens[text].as_slice()).collect();
            for (&text, mut vector) in batch.iter().zip(self.pool(&rows, length)?) {
                normalise(&mut vector);
                vectors[text] = vector;
            }
            waiting = rest;
        }
        Ok(vectors)
    }

    /// Each row's sum of hidden states, which points the same way as their mean.
    fn pool(&self, rows: &[&[u32]], length: usize) -> candle_core::Result<Vec<Vec<f32>>> {
        let mut ids = vec![0_u32; rows.len() * length];
        let mut mask = vec![0_f32; ids.len()];
        for (start, row) in (0..).step_by(length).zip(rows) {
            ids[start..start + row.len()].copy_from_slice(row);
            mask[start..start + row.len()].fill(1.0);
        }
        // [rows, length]; the mask keeps padding out of attention and out of the sum.
        let ids = Tensor::from_vec(ids, (rows.len(), length), &Device::Cpu)?;
        let mask = Tensor::from_vec(mask, (rows.len(), length), &Device::Cpu)?;
        // [rows, length, width]
        let hidden = self.bert.forward(&ids, &ids.zeros_like()?, Some(&mask))?;
        hidden.broadcast_mul(&mask.unsqueeze(2)?)?.sum(1)?.to_vec2()
    }
}

fn read(path: &Path) -> Result<Vec<u8>, Failure> {
    std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()).into())
}
