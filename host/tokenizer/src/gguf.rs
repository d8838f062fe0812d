//! A tokenizer from GGUF metadata.

use serde_json::{Value, json};
use tokenizers::models::bpe::{BPE, BpeBuilder, Merges, Vocab};
use tokenizers::{AddedToken, NormalizerWrapper, PreTokenizerWrapper};
use ws_core::files::{Field, Fields};
use ws_core::{Error, Family, ModelSpec, Result, Token};

use super::pipeline::{Pipeline, SPACE, catch_panics, too_many_tokens};
use super::specials::{GEMMA_MARKER, looks_like_markup};
use super::{Tokenizer, TokenizerConfig};

const TOKENS: &str = "tokenizer.ggml.tokens";
const MERGES: &str = "tokenizer.ggml.merges";
const PRE: &str = "tokenizer.ggml.pre";
const MODEL: &str = "tokenizer.ggml.model";

/// Longer than any real token. Deriving merges takes time quadratic in a token's length.
const MAX_TOKEN_BYTES: usize = 4096;

const O200K_WORDS: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const TEKKEN_WORDS: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const LLAMA3_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN2_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN35_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+",
    r"|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

/// How a token is produced, from `tokenizer.ggml.token_type`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum TokenType {
    /// Made by merges.
    Piece,
    /// SentencePiece's fallback for one byte.
    Byte,
    /// Matched whole, before any splitting.
    Word,
    Special,
    /// An unused id, which has no text.
    Padding,
}

impl TokenType {
    fn of(name: &str, kind: usize, has_html: bool) -> Self {
        match kind {
            2 | 3 => Self::Special,
            // Early Phi-3 files do not give their role markers the control type.
            _ if name.starts_with("<|") && name.ends_with("|>") => Self::Special,
            4 if !has_html && looks_like_markup(name) => Self::Special,
            4 => Self::Word,
            5 => Self::Padding,
            6 => Self::Byte,
            _ => Self::Piece,
        }
    }
}

struct Entry<'a> {
    name: &'a str,
    kind: TokenType,
}

/// The parts of a tokenizer besides its vocabulary. Steps are written as in `tokenizer.json`.
struct Rules {
    kind: &'static str,
    model: BpeBuilder,
    merges: Merges,
    normalizer: Value,
    pre_tokenizer: Value,
    usually_adds_bos: bool,
}

impl Tokenizer {
    /// Reads a GGUF file's `tokenizer.*` metadata.
    pub fn from_gguf(metadata: &Fields, spec: &ModelSpec) -> Result<Self> {
        let entries = entries(metadata, spec.vocab_size)?;
        // In reverse, so that a name which is listed twice keeps its first id.
        let named =
            entries.iter().enumerate().rev().filter(|(_, entry)| entry.kind != TokenType::Padding);
        let vocabulary: Vocab = named.map(|(id, entry)| (entry.name.into(), id as Token)).collect();
        let rules = match metadata.require::<&str>(MODEL)? {
            "gpt2" => byte_level_rules(metadata, &vocabulary)?,
            "llama" => {
                let scores = per_token(metadata, "tokenizer.ggml.scores", entries.len(), 0.0_f64)?;
                let merges = merges_by_score(&entries, &scores, &vocabulary);
                sentence_piece_rules(metadata, &entries, merges, true)?
            }
            "gemma4" => {
                let merges = listed_merges(metadata, &vocabulary)?;
                sentence_piece_rules(metadata, &entries, merges, false)?
            }
            _ => return Err(metadata.unsupported(MODEL, "gpt2, llama or gemma4")),
        };
        let ids = |role: &str| metadata.tokens(&format!("tokenizer.ggml.{role}_token_id"));
        let adds_bos = metadata.get::<bool>("tokenizer.ggml.add_bos_token")?;
        let config = TokenizerConfig {
            bos: ids("bos").first().copied(),
            eos: ids("eos").first().copied(),
            adds_bos: adds_bos.unwrap_or(rules.usually_adds_bos),
            stops: [ids("eot"), ids("eom")].concat(),
            chat_template: metadata.get::<&str>("tokenizer.chat_template")?.map(str::to_owned),
        };
        catch_panics(|| {
            let added: Vec<AddedToken> =
                entries.iter().filter_map(|entry| added_token(entry, spec.family)).collect();
            let model = rules.model.vocab_and_merges(vocabulary, rules.merges).build()?;
            let normalizer: Option<NormalizerWrapper> = serde_json::from_value(rules.normalizer)?;
            let pre_tokenizer: Option<PreTokenizerWrapper> =
                serde_json::from_value(rules.pre_tokenizer)?;
            let mut inner = tokenizers::Tokenizer::new(model);
            inner.with_normalizer(normalizer)?.with_pre_tokenizer(pre_tokenizer);
            inner.add_tokens(added)?;
            Self::new(rules.kind, Pipeline::new(inner)?, config, spec.vocab_size)
        })
        .map_err(|cause| Error::invalid(metadata.file(), format!("tokenizer: {cause}")))
    }
}

fn entries(metadata: &Fields, vocab_size: usize) -> Result<Vec<Entry<'_>>> {
    let names =
        metadata.list::<&str>(TOKENS)?.ok_or_else(|| metadata.invalid(TOKENS, "is missing"))?;
    if names.len() > vocab_size {
        return Err(Error::invalid(metadata.file(), too_many_tokens(names.len(), vocab_size)));
    }
    if let Some(name) = names.iter().find(|name| name.len() > MAX_TOKEN_BYTES) {
        let message =
            format!("should hold tokens of at most {MAX_TOKEN_BYTES} bytes, found {}", name.len());
        return Err(metadata.invalid(TOKENS, message));
    }
    let types = per_token(metadata, "tokenizer.ggml.token_type", names.len(), 1_usize)?;
    let has_html = names.contains(&GEMMA_MARKER);
    Ok(names
        .into_iter()
        .zip(types)
        .map(|(name, id)| Entry { name, kind: TokenType::of(name, id, has_html) })
        .collect())
}

/// A list with an item for each token.
fn per_token<'a, T: Field<'a> + Clone>(
    metadata: &'a Fields,
    key: &str,
    count: usize,
    default: T,
) -> Result<Vec<T>> {
    let items = metadata.list::<T>(key)?.unwrap_or_else(|| vec![default; count]);
    if items.len() != count {
        return Err(metadata.invalid(
            key,
            format!("should have {count} items, one for each token, found {}", items.len()),
        ));
    }
    Ok(items)
}

fn added_token(entry: &Entry<'_>, family: Family) -> Option<AddedToken> {
    let special = entry.kind == TokenType::Special;
    // GGUF cannot say that Phi-3's markers swallow the whitespace after them.
    let strips_after = special
        && family == Family::Phi3
        && !matches!(entry.name, "<unk>" | "<s>" | "<|endoftext|>");
    (special || entry.kind == TokenType::Word)
        .then(|| AddedToken::from(entry.name, special).normalized(false).rstrip(strips_after))
}

fn byte_level_rules(metadata: &Fields, vocabulary: &Vocab) -> Result<Rules> {
    // `use_regex` splits into words as GPT-2 does.
    let bytes = |use_regex: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": use_regex});
    let words = |pattern: &str| {
        let split = json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        vec![split, bytes(false)]
    };
    let pre = metadata.get::<&str>(PRE)?.unwrap_or("default");
    let is_llama3 = matches!(pre, "llama-bpe" | "llama3" | "llama-v3");
    let steps = match pre {
        "gpt-4o" => words(O200K_WORDS),
        "tekken" => words(TEKKEN_WORDS),
        "qwen2" | "deepseek-r1-qwen" => words(QWEN2_WORDS),
        "qwen35" => words(QWEN35_WORDS),
        "dbrx" => words(LLAMA3_WORDS),
        "smollm" => vec![json!({"type": "Digits", "individual_digits": true}), bytes(true)],
        "gpt-2" | "default" => vec![bytes(true)],
        _ if is_llama3 => words(LLAMA3_WORDS),
        _ => {
            return Err(metadata.unsupported(
                PRE,
                "gpt-4o, smollm, qwen2, qwen35, tekken, llama-bpe, dbrx, gpt-2 or default",
            ));
        }
    };

    Ok(Rules {
        kind: "gguf-bpe",
        model: BPE::builder().ignore_merges(is_llama3 || matches!(pre, "gpt-4o" | "tekken")),
        merges: listed_merges(metadata, vocabulary)?,
        normalizer: if pre.contains("qwen") { json!({"type": "NFC"}) } else { Value::Null },
        pre_tokenizer: json!({"type": "Sequence", "pretokenizers": steps}),
        usually_adds_bos: is_llama3 || pre == "tekken",
    })
}

fn listed_merges(metadata: &Fields, vocabulary: &Vocab) -> Result<Merges> {
    let lines = metadata.list::<&str>(MERGES)?.unwrap_or_default();
    let merges = lines.into_iter().map(|line| {
        let merge = line.split_once(' ').filter(|&(left, right)| {
            [left, right, &[left, right].concat()].iter().all(|&name| vocabulary.contains_key(name))
        });
        merge.map(|(left, right)| (left.into(), right.into())).ok_or_else(|| {
            let message = format!("should join two tokens into a third, found `{line:.60}`");
            metadata.invalid(MERGES, message)
        })
    });
    merges.collect()
}

fn sentence_piece_rules(
    metadata: &Fields,
    entries: &[Entry<'_>],
    merges: Merges,
    usually_adds_space: bool,
) -> Result<Rules> {
    let mut steps = vec![json!({"type": "Replace", "pattern": {"String": " "}, "content": SPACE})];
    if metadata.get::<bool>("tokenizer.ggml.add_space_prefix")?.unwrap_or(usually_adds_space) {
        steps.insert(0, json!({"type": "Prepend", "prepend": SPACE}));
    }
    let unknown = metadata
        .tokens("tokenizer.ggml.unknown_token_id")
        .first()
        .map_or(0, |&token| token as usize);
    let mut model = BPE::builder().byte_fallback(true);
    if let Some(entry) = entries.get(unknown).filter(|entry| entry.kind == TokenType::Special) {
        model = model.unk_token(entry.name.into()).fuse_unk(true);
    }
    Ok(Rules {
        kind: "gguf-spm",
        model,
        merges,
        normalizer: json!({"type": "Sequence", "normalizers": steps}),
        pre_tokenizer: Value::Null,
        usually_adds_bos: true,
    })
}

/// SentencePiece joins whichever neighbours make the best-scoring piece. As a list of merges, that
/// is every cut of a piece into two others, by falling score.
fn merges_by_score(entries: &[Entry<'_>], scores: &[f64], vocabulary: &Vocab) -> Merges {
    let is_piece = |name: &str| {
        vocabulary.get(name).is_some_and(|&id| entries[id as usize].kind == TokenType::Piece)
    };
    let mut cuts = Vec::new();
    for (name, &joined) in vocabulary.iter().filter(|(name, _)| is_piece(name)) {
        for (left, right) in name.char_indices().skip(1).map(|(cut, _)| name.split_at(cut)) {
            if is_piece(left) && is_piece(right) {
                // Among equal scores, as for runs of spaces, the longer left part goes first.
                cuts.push((
                    scores[joined as usize],
                    (left.chars().count(), name.chars().count(), joined),
                    (left.to_owned(), right.to_owned()),
                ));
            }
        }
    }
    cuts.sort_by(|a, b| b.0.total_cmp(&a.0).then(b.1.cmp(&a.1)));
    cuts.into_iter().map(|(_, _, merge)| merge).collect()
}
