//! all-MiniLM-L6-v2, or another BERT that is pooled by its mean.

use std::sync::{Arc, Mutex};

use tokenizers::Encoding;
use ws_core::lock;

use super::load::Checkpoint;
use super::network::Pooling;
use super::{Bert, Encoded, Failure, MAX_BYTES};
use crate::embed::normalise;
use crate::text::head;
use crate::{Embed, Error};

/// The length that the model was tuned for.
const MAX_TOKENS: usize = 256;

/// A BERT sentence embedder. Its files are fetched and loaded on first use, and again after a
/// failure to do so.
pub struct Embedder {
    source: String,
    model: Mutex<Option<Arc<Model>>>,
}

struct Model {
    identity: String,
    bert: Bert,
}

impl Model {
    fn load(source: &str) -> Result<Self, Failure> {
        let checkpoint = Checkpoint::open(source, MAX_TOKENS)?;
        Ok(Self { identity: format!("bert-{}", checkpoint.digest), bert: checkpoint.into_bert()? })
    }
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

    /// Vectors of length 1 for whole texts. One that is too long is refused, unless it may be cut.
    pub fn embed_whole(
        &self,
        texts: &[String],
        truncates: bool,
    ) -> Result<Encoded<Vec<f32>>, Error> {
        let bert = &self.model()?.bert;
        let texts = bert.encode_whole(None, texts, truncates)?;
        let mut results = bert.run(&texts, Pooling::Sum);
        results.iter_mut().for_each(|vector| normalise(vector));
        Ok(Encoded { results, tokens: texts.iter().map(Encoding::len).sum() })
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
        let bert = &self.model()?.bert;
        let encode = |text: &&str| bert.tokenizer.encode(head(text, MAX_BYTES), true);
        let texts: Result<Vec<_>, _> = texts.iter().map(encode).collect();
        Ok(bert.run(&texts.map_err(|cause| self.failed(cause))?, Pooling::Sum))
    }

    fn reads(&self, text: &str) -> Result<bool, Error> {
        Ok(self.model()?.bert.reads(text))
    }
}
