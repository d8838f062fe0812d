//! What a query asks: its words, without any that are sent with every turn; whose words it wants;
//! and from when.

use super::period::Period;
use super::{Query, Source};
use crate::embed::unit_vectors;
use crate::terms::{Terms, fold};
use crate::text::{asks, head, sentences, tail};
use crate::{Embed, Episode, Error, Role};

/// A cue is kept short, because the models' input is limited and more text dilutes each word.
const REQUEST_BYTES: usize = 400;
/// A longer request is read only at its two ends.
const MAX_SENTENCES: usize = 256;
const END_BYTES: usize = 16 << 10;
/// Repeated text that is shorter may be the request itself, sent again. One sentence alone must be
/// three times as long.
const BOILERPLATE_BYTES: usize = 64;
const BRIEF_WORDS: usize = 9;
/// The most terms that are looked up.
const MAX_TERMS: usize = 32;

/// Someone whom a cue names.
#[derive(Clone, Debug)]
pub(crate) struct Speaker {
    /// As the cue spells it.
    pub name: String,
    /// Set if their messages have no name, and the other side calls them by this one.
    pub role: Option<Role>,
}

impl Speaker {
    /// The part of a message's `name` that a cue would use.
    pub fn key(name: &str) -> String {
        words(name).next().map(fold).unwrap_or_default()
    }

    pub fn said(&self, episode: &Episode) -> bool {
        match &episode.name {
            Some(name) => Self::key(name) == fold(&self.name),
            None => self.role.is_some() && self.role == episode.role,
        }
    }
}

pub(crate) struct Cue {
    /// What the policy and the cross-encoder read.
    pub text: String,
    pub vector: Vec<f32>,
    /// Whether the embedder knows its script.
    pub is_readable: bool,
    /// Those of `text`.
    pub all_terms: Terms,
    /// Those that passages should hold. People do not say their own name, or the date.
    pub terms: Terms,
    pub speakers: Vec<Speaker>,
    pub period: Option<Period>,
    /// Whether it asks for the assistant's own earlier words.
    pub asks_assistant: bool,
}

impl Cue {
    /// None if there is nothing to search for, or nowhere to search.
    pub fn new(
        query: &Query<'_>,
        sources: &[&mut dyn Source],
        embedder: &dyn Embed,
    ) -> Result<Option<Self>, Error> {
        let request = gist(without_boilerplate(query.request, sources)?);
        let text = format!("{request}\n{}", query.result).trim().to_owned();
        if text.is_empty() || sources.is_empty() {
            return Ok(None);
        }
        let speakers = speakers(&request, sources)?;
        let period = Period::find(&request, query.now, !speakers.is_empty());
        let is_name = |word: &str| speakers.iter().any(|speaker| speaker.name == word);
        let unnamed = Some(without(&text, is_name)).filter(|rest| words(rest).next().is_some());
        let unnamed = unnamed.unwrap_or_else(|| text.clone());
        let is_time = |word: &str| {
            period.as_ref().is_some_and(|period| period.words.contains(&word.to_lowercase()))
        };
        let terms = Terms::of(&without(&unnamed, is_time));
        let is_readable = embedder.reads(&text)?;
        let vector = unit_vectors(embedder, &[unnamed])?.remove(0);
        Ok(Some(Self {
            terms,
            speakers,
            period,
            asks_assistant: asks_assistant(&request),
            ..Self::embedded(is_readable, text, vector)
        }))
    }

    /// A cue that is `text` and nothing more.
    pub fn embedded(is_readable: bool, text: String, vector: Vec<f32>) -> Self {
        let terms = Terms::of(head(&text, END_BYTES));
        Self {
            text,
            vector,
            is_readable,
            all_terms: terms.clone(),
            terms,
            speakers: Vec::new(),
            period: None,
            asks_assistant: false,
        }
    }

    /// The terms to look up: names first, and then long words, which tend to be rare.
    pub fn lookups(&self) -> Vec<&str> {
        let mut terms: Vec<&str> = self.terms.iter().collect();
        terms.sort_by_key(|&term| std::cmp::Reverse((self.terms.names.contains(term), term.len())));
        terms.truncate(MAX_TERMS);
        terms
    }
}

pub(crate) fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_alphanumeric()).filter(|word| !word.is_empty())
}

/// Removes some words, each with any `'s`.
fn without(text: &str, is_unwanted: impl Fn(&str) -> bool) -> String {
    let keep = |piece: &'_ str| {
        let word = piece.trim_matches(|letter: char| !letter.is_alphanumeric());
        let bare = word.strip_suffix("'s").or_else(|| word.strip_suffix("’s")).unwrap_or(word);
        if is_unwanted(bare) { piece.replacen(word, "", 1) } else { piece.to_owned() }
    };
    text.split_inclusive(char::is_whitespace).map(keep).collect()
}

/// The request's sentences, less the ones that most earlier turns also held, such as an editor's
/// state. Searching for those would find every turn alike.
fn without_boilerplate<'a>(
    request: &'a str,
    sources: &[&mut dyn Source],
) -> Result<Vec<&'a str>, Error> {
    let mut all: Vec<&str> = match request.len() > 2 * END_BYTES {
        true => {
            sentences(head(request, END_BYTES)).chain(sentences(tail(request, END_BYTES))).collect()
        }
        false => sentences(request).collect(),
    };
    if all.len() > MAX_SENTENCES {
        all.drain(MAX_SENTENCES / 2..all.len() - MAX_SENTENCES / 2);
    }
    let mut counted = Vec::new();
    for &sentence in all.iter().filter(|_| all.len() > 1) {
        let repeats: Result<usize, Error> =
            sources.iter().map(|source| source.repeats(sentence)).sum();
        counted.push((sentence, repeats?));
    }
    let repeats = || counted.iter().map(|&(_, repeats)| repeats);
    let (least, most) = (repeats().min().unwrap_or(0), repeats().max().unwrap_or(0));
    // A question that was asked before is still the question, unless there is a fresher one.
    let freshest =
        counted.iter().filter(|(sentence, _)| asks(sentence)).map(|&(_, repeats)| repeats).min();
    let is_question = |&(sentence, repeats): &(&str, usize)| {
        asks(sentence) && Some(repeats) == freshest && (repeats < most || most < 3)
    };
    let is_repeated = |entry: &(&str, usize)| {
        entry.1 > least && (entry.1 >= 3 || 2 * entry.1 > most) && !is_question(entry)
    };
    let bytes: usize =
        counted.iter().filter(|entry| is_repeated(entry)).map(|entry| entry.0.len()).sum();
    let block = counted.iter().position(is_repeated).zip(counted.iter().rposition(is_repeated));
    let is_block = |&(first, last): &(usize, usize)| {
        bytes >= BOILERPLATE_BYTES * if first == last { 3 } else { 1 }
    };
    let Some((first, last)) = block.filter(is_block) else { return Ok(all) };
    // What changes inside the block belongs to it too, unless the block surrounds the request.
    let surrounds = first == 0 && last + 1 == counted.len();
    let is_kept = |(at, entry): &(usize, &(&str, usize))| {
        !is_repeated(entry) && (surrounds || is_question(entry) || !(first..last).contains(at))
    };
    Ok(counted.iter().enumerate().filter(is_kept).map(|(_, entry)| entry.0).collect())
}

/// The part of a request to search for. A long one is mostly pasted text, with what it wants at the
/// start or the end.
fn gist(sentences: Vec<&str>) -> String {
    let whole = sentences.join(" ");
    let ([first, .., last] | [first @ last]) = sentences[..] else { return whole };
    match (asks(first), asks(last)) {
        _ if whole.len() <= REQUEST_BYTES => whole,
        (_, true) => {
            let questions = sentences.iter().rev().take_while(|sentence| asks(sentence)).count();
            tail(&sentences[sentences.len() - questions..].join(" "), REQUEST_BYTES).into()
        }
        (true, _) => head(first, REQUEST_BYTES).into(),
        _ => format!("{} {}", head(&whole, REQUEST_BYTES / 2), tail(&whole, REQUEST_BYTES / 2)),
    }
}

fn speakers(request: &str, sources: &[&mut dyn Source]) -> Result<Vec<Speaker>, Error> {
    // With capitals to go by, "will" is not Will.
    let is_cased = request.contains(char::is_uppercase);
    let mut names: Vec<&str> = words(request).collect();
    names.retain(|word| {
        word.chars().count() > 1 && !(is_cased && word.starts_with(char::is_lowercase))
    });
    names.sort_unstable();
    names.dedup();
    let mut speakers = Vec::new();
    for (name, source) in
        names.iter().flat_map(|name| sources.iter().map(move |source| (name, source)))
    {
        speakers.extend(source.speaker(name)?);
    }
    Ok(speakers)
}

/// Whether an English request is as brief as "What did you promise?", which names no subject and
/// may share no word with its answer.
fn asks_assistant(request: &str) -> bool {
    let words: Vec<String> = words(request).take(BRIEF_WORDS + 1).map(fold).collect();
    matches!(&words[..], [what, tense, you, ..] if what == "what" && ["did", "have"].contains(&&**tense) && you == "you")
        && words.len() <= BRIEF_WORDS
}

/// Whether a text speaks to someone by this name, as "Thanks, Ada!" and "Hi Ada, ..." do.
pub(crate) fn addresses(text: &str, name: &str) -> bool {
    let is_call = |sentence: &str| {
        sentence.split_once(name).is_some_and(|(before, after)| {
            let is_set_off = before.trim_end().ends_with(',') || words(before).count() <= 1;
            is_set_off && after.starts_with([',', '!', '.', '?'])
        })
    };
    sentences(text).any(is_call)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_request_is_cued_by_its_question() {
        let notes = "The sea was calm. ".repeat(50);
        for text in [format!("{notes}Who steered?"), format!("Who steered? {notes}")] {
            assert_eq!(gist(sentences(&text).collect()), "Who steered?");
        }
    }

    #[test]
    fn speaking_to_someone_is_told_from_speaking_of_them() {
        assert!(
            addresses("That was fun. Thanks, Ada!", "Ada") && addresses("Hi Ada, come in.", "Ada")
        );
        assert!(!addresses("I had lunch with Ada.", "Ada") && !addresses("Ada is away.", "Ada"));
    }
}
