//! The `tokenizers` crate, run on the text between two special tokens.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use serde_json::Value;
use tokenizers::pre_tokenizers::metaspace::PrependScheme;
use tokenizers::{
    AddedToken, Model, ModelWrapper, OffsetReferential, OffsetType, PreTokenizer,
    PreTokenizerWrapper, Result,
};
use ws_core::Token;

use super::specials::{GEMMA_MARKER, Special, Specials, looks_like_markup};

/// SentencePiece's spelling of a space.
pub(super) const SPACE: &str = "\u{2581}";

/// The longest run of whitespace, or of anything else, that is split by a regular expression in one
/// go. The engine gives up silently once its backtracking has taken a million steps. Digits are
/// grouped in threes, so this is a multiple of 3.
const MAX_RUN_CHARS: usize = 99_999;
/// The crate takes about a hundred bytes of memory for each byte of text, so a long text goes
/// through it in pieces: at least this long, and cut between two words.
const PIECE_BYTES: usize = 32 << 10;
/// A piece with no gap between words is cut here.
const MAX_PIECE_BYTES: usize = 1 << 20;

/// Turns the crate's panics, which some inconsistent vocabularies cause, into errors.
pub(super) fn catch_panics<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err("the tokenizer's vocabulary and rules are inconsistent".into()))
}

pub(super) struct Pipeline {
    pub inner: tokenizers::Tokenizer,
    /// The pre-tokenizer for text after the start of a prompt, which gets no prefix space.
    later_pre_tokenizer: Option<PreTokenizerWrapper>,
    /// Whether the vocabulary is spelled in GPT-2's alphabet, one character to a byte.
    pub byte_level: bool,
    pub adds_leading_space: bool,
    /// Whether every piece gets a space, even one that begins with its own.
    normalizer_adds_space: bool,
    unknown: Option<Token>,
}

impl Pipeline {
    pub(super) fn new(mut inner: tokenizers::Tokenizer) -> Result<Self> {
        let has_html = inner.token_to_id(GEMMA_MARKER).is_some();
        let markers: Vec<AddedToken> =
            (inner.get_added_vocabulary().get_added_tokens_decoder().values())
                .filter(|added| !added.special && !has_html && looks_like_markup(&added.content))
                .map(|added| added.clone().special(true))
                .collect();
        inner.add_special_tokens(markers)?;
        // This makes the crate treat their names as text.
        inner.set_encode_special_tokens(true);

        let mut later_pre_tokenizer = inner.get_pre_tokenizer().cloned();
        later_pre_tokenizer.iter_mut().for_each(disable_prefix_space);
        let steps = Value::Array(vec![
            serde_json::to_value(inner.get_normalizer())?,
            serde_json::to_value(inner.get_pre_tokenizer())?,
            serde_json::to_value(inner.get_decoder())?,
        ]);
        let byte_level = find_step(&steps, "ByteLevel").is_some();
        let normalizer_adds_space = find_step(&steps, "Prepend").is_some();
        let adds_leading_space = normalizer_adds_space
            || find_step(&steps, "Metaspace").is_some_and(|step| step["prepend_scheme"] != "never");
        let named = |name: &str| inner.token_to_id(name);
        let unknown = match inner.get_model() {
            ModelWrapper::BPE(model) => model.unk_token.as_deref().and_then(named),
            ModelWrapper::WordLevel(model) => named(&model.unk_token),
            _ => named("<unk>"),
        };
        Ok(Self {
            inner,
            later_pre_tokenizer,
            byte_level,
            adds_leading_space,
            normalizer_adds_space,
            unknown,
        })
    }

    /// How the model's vocabulary spells a token.
    fn name(&self, token: Token) -> Option<String> {
        self.inner.get_model().id_to_token(token)
    }

    fn merge(&self, word: &str) -> Result<Vec<Token>> {
        Ok(self.inner.get_model().tokenize(word)?.iter().map(|token| token.id).collect())
    }

    pub(super) fn specials(&self) -> impl Iterator<Item = Special> {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder().iter();
        added.filter(|(_, added)| added.special).map(|(&token, added)| Special {
            name: added.content.clone(),
            token,
            strips_before: added.lstrip,
            strips_after: added.rstrip,
        })
    }

    /// The bytes of each of `vocab_size` tokens.
    pub(super) fn pieces(&self, vocab_size: usize) -> Result<Vec<Vec<u8>>> {
        let known = self.inner.get_vocab(true).into_values().max();
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        if let Some(last) = known.filter(|&last| last as usize >= vocab_size) {
            return Err(too_many_tokens(last as usize + 1, vocab_size).into());
        }
        let alphabet = byte_alphabet();
        let bytes = |token| {
            if let Some(added) = added.get(&token) {
                let literal = added.special || self.byte_level;
                let text =
                    if literal { added.content.clone() } else { added.content.replace(SPACE, " ") };
                return text.into_bytes();
            }
            let name = self.name(token).unwrap_or_default();
            if self.byte_level {
                let spelled: Option<Vec<u8>> =
                    name.chars().map(|letter| alphabet.get(&letter).copied()).collect();
                spelled.unwrap_or_else(|| name.into_bytes())
            } else {
                fallback_byte(&name)
                    .map_or_else(|| name.replace(SPACE, " ").into_bytes(), |byte| vec![byte])
            }
        };
        Ok((0..vocab_size as Token).map(bytes).collect())
    }

    /// Appends the tokens of a text's first piece, and returns the rest of the text. `is_first`
    /// says that nothing comes before it.
    pub(super) fn encode_piece<'a>(
        &self,
        text: &'a str,
        is_first: bool,
        specials: &Specials,
        tokens: &mut Vec<Token>,
    ) -> Result<&'a str> {
        let pre_tokenizer = if is_first {
            self.inner.get_pre_tokenizer()
        } else {
            self.later_pre_tokenizer.as_ref()
        };
        let piece = first_piece(text);
        let (piece, rest) =
            text.split_at(if self.byte_level { safe_len(piece) } else { piece.len() });
        catch_panics(|| {
            let added = self.inner.get_added_vocabulary();
            let mut words = added.extract_and_normalize(self.inner.get_normalizer(), piece);
            if let Some(pre_tokenizer) = pre_tokenizer {
                pre_tokenizer.pre_tokenize(&mut words)?;
            }
            for (word, _, added) in
                words.get_splits(OffsetReferential::Normalized, OffsetType::None)
            {
                match added {
                    Some(added) => tokens.extend(added.iter().map(|token| token.id)),
                    None => self.encode_word(word, specials, tokens)?,
                }
            }
            Ok(())
        })?;
        Ok(rest.strip_prefix(' ').filter(|_| self.normalizer_adds_space).unwrap_or(rest))
    }

    /// Encodes one word. If the merges build a special token out of plain text, it is encoded
    /// character by character instead.
    fn encode_word(&self, word: &str, specials: &Specials, tokens: &mut Vec<Token>) -> Result<()> {
        for token in self.merge(word)? {
            if specials.contains(token) && Some(token) != self.unknown {
                for letter in self.name(token).unwrap_or_default().chars() {
                    tokens.extend(self.merge(letter.encode_utf8(&mut [0; 4]))?);
                }
            } else {
                tokens.push(token);
            }
        }
        Ok(())
    }
}

pub(super) fn too_many_tokens(known: usize, vocab_size: usize) -> String {
    format!(
        "the tokenizer has {known} tokens, but the model's vocabulary has only {vocab_size} rows"
    )
}

fn disable_prefix_space(step: &mut PreTokenizerWrapper) {
    match step {
        PreTokenizerWrapper::Metaspace(step) if step.prepend_scheme == PrependScheme::First => {
            step.prepend_scheme = PrependScheme::Never;
        }
        PreTokenizerWrapper::Sequence(steps) => {
            steps.as_mut().iter_mut().for_each(disable_prefix_space)
        }
        _ => {}
    }
}

/// The first step of a kind, however deep in sequences.
fn find_step<'a>(steps: &'a Value, kind: &str) -> Option<&'a Value> {
    match steps {
        Value::Object(_) if steps["type"] == kind => Some(steps),
        Value::Object(fields) => fields.values().find_map(|value| find_step(value, kind)),
        Value::Array(items) => items.iter().find_map(|value| find_step(value, kind)),
        _ => None,
    }
}

/// GPT-2 lets the printable Latin-1 bytes stand for themselves, and numbers the rest from U+0100.
fn byte_alphabet() -> HashMap<char, u8> {
    let (printable, others): (Vec<u8>, Vec<u8>) =
        (0..=u8::MAX).partition(|byte| matches!(byte, 33..=126 | 161..=172 | 174..=255));
    printable
        .into_iter()
        .map(|byte| (char::from(byte), byte))
        .chain(('\u{100}'..='\u{1ff}').zip(others))
        .collect()
}

/// The byte that SentencePiece spells as `<0x0A>`.
fn fallback_byte(name: &str) -> Option<u8> {
    let digits = name.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// The first piece of a long text. It ends at a single space between two letters, because no token
/// spans one in a vocabulary that splits at words.
fn first_piece(text: &str) -> &str {
    let text = &text[..text.floor_char_boundary(MAX_PIECE_BYTES)];
    let start = text.floor_char_boundary(PIECE_BYTES);
    let mut spaces = text[start..].match_indices(' ').map(|(at, _)| start + at);
    let gap = spaces.find(|&at| {
        text[..at].ends_with(char::is_alphanumeric)
            && text[at + 1..].starts_with(char::is_alphanumeric)
    });
    &text[..gap.unwrap_or(text.len())]
}

/// The length of the longest prefix that has no run over [`MAX_RUN_CHARS`].
fn safe_len(text: &str) -> usize {
    let (mut run, mut blank) = (0, false);
    for (offset, letter) in text.char_indices() {
        run = if letter.is_whitespace() == blank { run + 1 } else { 1 };
        blank = letter.is_whitespace();
        if run > MAX_RUN_CHARS {
            return offset;
        }
    }
    text.len()
}
