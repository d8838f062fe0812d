//! Text to tokens and tokens to bytes, with control markers kept apart from text.
//!
//! A *special* token is a control marker such as `<|im_start|>` or `<tool_call>`. Only
//! [`Tokenizer::encode_markup`] and [`Part::Token`] can yield one, so a user's text cannot.

mod files;
mod gguf;
mod hf;
mod pipeline;
mod specials;

use std::borrow::Cow;
use std::fmt;

use ws_core::{Error, Result, Token};

use self::pipeline::Pipeline;
use self::specials::{Special, Specials};

/// Tokens that end a turn in whichever vocabulary has them.
const STOP_NAMES: [&str; 12] = [
    "<|return|>",
    "<|call|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<end_of_turn>",
    "<turn|>",
    // Gemma 4 opens the result of its own calls, and waits for it.
    "<|tool_response>",
    "</s>",
];

/// A piece of a prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part<'a> {
    /// Text, in which markup has no meaning.
    Text(&'a str),
    /// One token, usually a special one.
    Token(Token),
}

/// Called with the number of tokens so far. Returning false stops tokenising.
pub type ShouldContinue<'a> = &'a dyn Fn(usize) -> bool;

/// A checkpoint's BOS, EOS, stop tokens and chat template.
#[derive(Default)]
struct TokenizerConfig {
    bos: Option<Token>,
    eos: Option<Token>,
    adds_bos: bool,
    stops: Vec<Token>,
    chat_template: Option<String>,
}

/// A model's tokenizer, with its special tokens and chat template.
pub struct Tokenizer {
    kind: &'static str,
    /// None if each byte is its own token.
    pipeline: Option<Pipeline>,
    /// Each token's bytes.
    pieces: Vec<Vec<u8>>,
    specials: Specials,
    config: TokenizerConfig,
}

impl Tokenizer {
    /// A byte-level tokenizer for tests. Ids 0 to 255 are bytes, and `specials` follow in order.
    /// `stops` names some of them, the first being the EOS. There is no BOS.
    pub fn of_bytes(specials: &[&str], stops: &[&str], chat_template: Option<&str>) -> Self {
        let bytes = (0..=u8::MAX).map(|byte| vec![byte]);
        let pieces = bytes.chain(specials.iter().map(|name| name.as_bytes().into())).collect();
        let specials = Specials::new(specials.iter().zip(256..).map(|(name, token)| Special {
            name: (*name).to_owned(),
            token,
            strips_before: false,
            strips_after: false,
        }));
        let stops: Vec<Token> = stops.iter().filter_map(|name| specials.named(name)).collect();
        let config = TokenizerConfig {
            eos: stops.first().copied(),
            stops,
            chat_template: chat_template.map(str::to_owned),
            ..TokenizerConfig::default()
        };
        Self { kind: "bytes", pipeline: None, pieces, specials, config }
    }

    /// Completes the stop tokens, and drops ids that the head cannot produce.
    fn new(
        kind: &'static str,
        pipeline: Pipeline,
        mut config: TokenizerConfig,
        vocab_size: usize,
    ) -> tokenizers::Result<Self> {
        let pieces = pipeline.pieces(vocab_size)?;
        let specials = Specials::new(pipeline.specials());
        let exists = |token: &Token| (*token as usize) < vocab_size;
        config.bos = config.bos.filter(exists);
        config.eos = config.eos.filter(exists);
        config.adds_bos &= config.bos.is_some();

        // In Harmony, `<|end|>` closes one message of several.
        let message_end = specials.named("<|channel|>").and(specials.named("<|end|>"));
        let stops = &mut config.stops;
        stops.extend(config.eos);
        stops.extend(STOP_NAMES.iter().filter_map(|name| specials.named(name)));
        stops.retain(|token| exists(token) && Some(*token) != message_end);
        stops.sort_unstable();
        stops.dedup();
        Ok(Self { kind, pipeline: Some(pipeline), pieces, specials, config })
    }

    /// Tokenises text. Markup stays text, and no BOS is added.
    pub fn encode(&self, text: &str) -> Result<Vec<Token>> {
        self.encode_parts(&[Part::Text(text)])
    }

    /// Tokenises text in which the names of special tokens stand for them. No BOS is added.
    pub fn encode_markup(&self, text: &str) -> Result<Vec<Token>> {
        self.encode_parts(&self.split_markup(text))
    }

    /// Tokenises a prompt as if its parts were one string, except that markup in the texts stays
    /// text. Adjacent texts are joined, and special tokens swallow the whitespace that they would.
    pub fn encode_parts(&self, parts: &[Part<'_>]) -> Result<Vec<Token>> {
        self.encode_parts_while(parts, &|_| true)
    }

    /// Like [`Self::encode_parts`], for a prompt that may be far too long. `proceed` is called
    /// before each piece of text; if it returns false, the result is [`Error::Interrupted`].
    pub fn encode_parts_while(
        &self,
        parts: &[Part<'_>],
        proceed: ShouldContinue<'_>,
    ) -> Result<Vec<Token>> {
        let mut tokens = Vec::new();
        let mut text = Cow::Borrowed("");
        let mut before = None;
        for part in parts {
            match *part {
                Part::Text(more) if text.is_empty() => text = Cow::Borrowed(more),
                Part::Text(more) => text.to_mut().push_str(more),
                Part::Token(token) => {
                    self.encode_between(before, &text, Some(token), proceed, &mut tokens)?;
                    tokens.push(token);
                    text = Cow::Borrowed("");
                    before = Some(token);
                }
            }
        }
        self.encode_between(before, &text, None, proceed, &mut tokens)?;
        Ok(tokens)
    }

    /// Cuts text at the names of special tokens, which become those tokens.
    pub fn split_markup<'a>(&self, text: &'a str) -> Vec<Part<'a>> {
        self.specials.split(text)
    }

    fn encode_between(
        &self,
        before: Option<Token>,
        text: &str,
        after: Option<Token>,
        proceed: ShouldContinue<'_>,
        tokens: &mut Vec<Token>,
    ) -> Result<()> {
        let (mut rest, mut is_first) = (self.specials.trim(before, text, after), before.is_none());
        while !rest.is_empty() {
            if !proceed(tokens.len()) {
                return Err(Error::Interrupted { tokens: tokens.len() });
            }
            rest = match &self.pipeline {
                Some(pipeline) => pipeline
                    .encode_piece(rest, std::mem::take(&mut is_first), &self.specials, tokens)
                    .map_err(|cause| Error::Tokenize(cause.to_string()))?,
                None => {
                    tokens.extend(rest.bytes().map(Token::from));
                    ""
                }
            };
        }
        Ok(())
    }

    /// The special token of this name.
    pub fn special(&self, name: &str) -> Option<Token> {
        self.specials.named(name)
    }

    /// Every special token, by ascending id.
    pub fn specials(&self) -> &[(String, Token)] {
        &self.specials.list
    }

    /// Whether a token is a control marker.
    pub fn is_special(&self, token: Token) -> bool {
        self.specials.contains(token)
    }

    /// A token's bytes, which may be part of a UTF-8 character. A special token gives its name, and
    /// an unknown id gives no bytes.
    pub fn bytes(&self, token: Token) -> &[u8] {
        self.pieces.get(token as usize).map_or(&[], Vec::as_slice)
    }

    /// The text of some tokens, with U+FFFD for bytes that are not UTF-8.
    pub fn decode(&self, tokens: &[Token]) -> String {
        let bytes: Vec<u8> = tokens.iter().flat_map(|&token| self.bytes(token)).copied().collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// The number of rows in the model's head. The highest ids may be unused.
    pub fn vocab_size(&self) -> usize {
        self.pieces.len()
    }

    /// `hf-json`, `gguf-bpe` or `gguf-spm`; `bytes` for [`Tokenizer::of_bytes`].
    pub fn kind(&self) -> &'static str {
        self.kind
    }

    /// The token that begins a text, whether or not prompts get one.
    pub fn bos(&self) -> Option<Token> {
        self.config.bos
    }

    /// The token that ends a text.
    pub fn eos(&self) -> Option<Token> {
        self.config.eos
    }

    /// Whether a plain prompt should begin with [`Tokenizer::bos`], which then exists.
    pub fn adds_bos(&self) -> bool {
        self.config.adds_bos
    }

    /// Whether encoding puts a space before the text, as SentencePiece does.
    pub fn adds_leading_space(&self) -> bool {
        self.pipeline.as_ref().is_some_and(|pipeline| pipeline.adds_leading_space)
    }

    /// The tokens that end a turn.
    pub fn stop_tokens(&self) -> &[Token] {
        &self.config.stops
    }

    /// The checkpoint's Jinja chat template.
    pub fn chat_template(&self) -> Option<&str> {
        self.config.chat_template.as_deref()
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Tokenizer({}, {} ids)", self.kind, self.vocab_size())
    }
}
