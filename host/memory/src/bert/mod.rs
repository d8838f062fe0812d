//! The two BERT models that memory runs on the CPU: a sentence embedder and a cross-encoder.
//!
//! A recall has to fit both into a few hundred milliseconds on two cores. So the forward pass packs
//! its texts with no padding, gives each thread whole texts, and runs the cross-encoder's last layer
//! for one token only.

mod cross_encoder;
mod embedder;
mod load;
mod network;
mod ops;

use std::num::NonZero;
use std::sync::Mutex;
use std::thread;

use tokenizers::{EncodeInput, Encoding, Tokenizer};
use unicode_script::{Script, UnicodeScript};
use ws_core::lock;

pub use self::cross_encoder::CrossEncoder;
pub use self::embedder::Embedder;
use self::network::{Network, Pooling};
use crate::Error;
use crate::text::head;

/// More than the longest input of any ordinary text, so that a huge one is not tokenised whole.
const MAX_BYTES: usize = 8192;
/// The same for a text that fills every position.
const MAX_WHOLE_BYTES: usize = 2 * MAX_BYTES;
/// About the most tokens in one forward pass.
const BATCH_TOKENS: usize = 768;
const MAX_THREADS: usize = 8;

type Failure = Box<dyn std::error::Error + Send + Sync>;

struct Bert {
    network: Network,
    /// Cuts a text to what memory reads of it.
    tokenizer: Tokenizer,
    /// Cuts it only to the model's positions.
    whole_tokenizer: Tokenizer,
    /// Whether its vocabulary holds more than stray letters of scripts other than Latin.
    is_multilingual: bool,
}

/// What a model makes of a client's texts.
pub struct Encoded<T> {
    /// One for each text.
    pub results: Vec<T>,
    /// The tokens that the model read.
    pub tokens: usize,
}

impl Bert {
    /// Tokenises texts, each after `first` if that is given. One that does not fit is refused, unless
    /// it may be cut.
    fn encode_whole(
        &self,
        first: Option<&str>,
        texts: &[String],
        truncates: bool,
    ) -> Result<Vec<Encoding>, Error> {
        let limit = self.whole_tokenizer.get_truncation().map_or(0, |rule| rule.max_length);
        let encode = |(index, text): (usize, &String)| {
            let is_huge = text.len().max(first.map_or(0, str::len)) > MAX_WHOLE_BYTES;
            let text = head(text, MAX_WHOLE_BYTES);
            let input: EncodeInput<'_> =
                first.map_or(text.into(), |first| (head(first, MAX_WHOLE_BYTES), text).into());
            let encoding = self.whole_tokenizer.encode(input, true);
            let mut encoding = encoding.map_err(|cause| Error::Invalid(cause.to_string()))?;
            let fits = encoding.take_overflowing().is_empty() && !is_huge;
            (fits || truncates).then_some(encoding).ok_or(Error::TooLong { index, limit })
        };
        texts.iter().enumerate().map(encode).collect()
    }

    fn reads(&self, text: &str) -> bool {
        let letters = text.chars().filter(|letter| letter.is_alphabetic());
        let latin = letters.clone().filter(|letter| letter.script() == Script::Latin).count();
        self.is_multilingual || 2 * latin >= letters.count()
    }

    /// One pooled hidden state for each text.
    fn run(&self, texts: &[Encoding], pooling: Pooling) -> Vec<Vec<f32>> {
        let threads = thread::available_parallelism().map_or(1, NonZero::get).min(MAX_THREADS);
        let tokens: usize = texts.iter().map(Encoding::len).sum();
        let count = tokens.div_ceil(BATCH_TOKENS).next_multiple_of(threads).min(texts.len());
        // Each text joins the lightest batch, longest first, so that the threads end together.
        let mut order: Vec<usize> = (0..texts.len()).collect();
        order.sort_by_key(|&text| std::cmp::Reverse(texts[text].len()));
        let mut batches = vec![(0, Vec::new()); count];
        for text in order {
            if let Some((load, batch)) = batches.iter_mut().min_by_key(|(load, _)| *load) {
                *load += texts[text].len();
                batch.push(text);
            }
        }

        let (waiting, pooled) = (Mutex::new(batches), Mutex::new(vec![Vec::new(); texts.len()]));
        let next = || lock(&waiting).pop();
        let work = || {
            while let Some((_, batch)) = next() {
                let inputs: Vec<&Encoding> = batch.iter().map(|&text| &texts[text]).collect();
                for (text, state) in batch.into_iter().zip(self.network.forward(&inputs, pooling)) {
                    lock(&pooled)[text] = state;
                }
            }
        };
        // These threads are the caller's own. In a shared pool, one owner's long write would hold
        // up another's recall.
        thread::scope(|scope| {
            for _ in 1..threads.min(count) {
                // If no thread can be had, the caller does its share.
                let _ = thread::Builder::new().name("bert".into()).spawn_scoped(scope, work);
            }
            work();
        });
        std::mem::take(&mut *lock(&pooled))
    }
}
