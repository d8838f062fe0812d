//! ms-marco-MiniLM-L6-v2, or another BERT that classifies a pair of texts with one logit.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokenizers::Encoding;
use ws_core::lock;

use super::load::Checkpoint;
use super::network::Pooling;
use super::ops::Linear;
use super::{Bert, Encoded, Failure, MAX_BYTES};
use crate::text::head;
use crate::{Error, Rerank};

/// The longest pair.
const MAX_TOKENS: usize = 160;
/// The tokens that one call reads, which take about 120 ms on two cores.
const TOKEN_BUDGET: usize = 1000;
/// Recall goes on without a reranker, and must not wait for an unreachable hub every time.
const RETRY_AFTER: Duration = Duration::from_secs(600);

/// A BERT cross-encoder. Its files are fetched and loaded on first use.
pub struct CrossEncoder {
    source: String,
    state: Mutex<State>,
}

enum State {
    Unloaded,
    Loaded(Arc<Model>),
    Failed(Instant, String),
}

struct Model {
    pooler: Linear,
    classifier: Linear,
    bert: Bert,
}

impl Model {
    fn load(source: &str) -> Result<Self, Failure> {
        let checkpoint = Checkpoint::open(source, MAX_TOKENS)?;
        Ok(Self {
            pooler: checkpoint.linear("pooler.dense", checkpoint.width(), checkpoint.width())?,
            classifier: checkpoint.linear("classifier", checkpoint.width(), 1)?,
            bert: checkpoint.into_bert()?,
        })
    }

    fn score(&self, cue: &str, passages: &[String]) -> Result<Vec<f32>, Failure> {
        let (mut pairs, mut tokens) = (Vec::new(), 0);
        for passage in passages.iter().filter(|_| self.bert.reads(cue)) {
            let pair = self.bert.tokenizer.encode((cue, head(passage, MAX_BYTES)), true)?;
            tokens += pair.len();
            if tokens > TOKEN_BUDGET {
                break;
            }
            pairs.push(pair);
        }
        self.logits(&pairs)
    }

    fn logits(&self, pairs: &[Encoding]) -> Result<Vec<f32>, Failure> {
        let logit = |state: Vec<f32>| {
            let pooled: Vec<f32> = self.pooler.apply(&state).into_iter().map(f32::tanh).collect();
            let logit = self.classifier.apply(&pooled)[0];
            if logit.is_finite() { Ok(logit) } else { Err("expected a finite score".into()) }
        };
        self.bert.run(pairs, Pooling::First).into_iter().map(logit).collect()
    }
}

impl CrossEncoder {
    /// `source` is a hub id or a folder.
    pub fn new(source: &str) -> Self {
        Self { source: source.into(), state: Mutex::new(State::Unloaded) }
    }

    /// The logit of each whole passage. A pair that is too long is refused, unless it may be cut.
    pub fn score_whole(
        &self,
        query: &str,
        passages: &[String],
        truncates: bool,
    ) -> Result<Encoded<f32>, Error> {
        let model = self.model().map_err(|cause| self.failed(cause))?;
        let pairs = model.bert.encode_whole(Some(query), passages, truncates)?;
        let results = model.logits(&pairs).map_err(|cause| self.failed(cause))?;
        Ok(Encoded { results, tokens: pairs.iter().map(Encoding::len).sum() })
    }

    fn failed(&self, cause: Failure) -> Error {
        Error::Reranker(format!("{}: {cause}", self.source))
    }

    fn model(&self) -> Result<Arc<Model>, Failure> {
        let mut state = lock(&self.state);
        match &*state {
            State::Loaded(model) => return Ok(model.clone()),
            State::Failed(at, cause) if at.elapsed() < RETRY_AFTER => {
                return Err(cause.as_str().into());
            }
            _ => {}
        }
        let model = Model::load(&self.source).map(Arc::new);
        *state = match &model {
            Ok(model) => State::Loaded(model.clone()),
            Err(error) => {
                tracing::warn!(source = self.source, %error, "recall runs without memory.reranker");
                State::Failed(Instant::now(), error.to_string())
            }
        };
        model
    }
}

impl Rerank for CrossEncoder {
    fn score(&self, cue: &str, passages: &[String]) -> Result<Vec<f32>, Error> {
        let scores = self.model().and_then(|model| model.score(cue, passages));
        scores.map_err(|cause| self.failed(cause))
    }
}
