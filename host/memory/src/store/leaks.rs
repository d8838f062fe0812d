//! Keeps a reply from storing what its prompt holds and the namespace does not: text that was
//! forgotten or erased, or that was said before the chat named a namespace.

use super::Turn;
use crate::database::{Connection, episodes, postings};
use crate::embed::{dot, unit_vectors};
use crate::terms::Terms;
use crate::text::sentences;
use crate::{Embed, Episode, Error};

/// These bound the work for a long history: the passages that are read, newest first, and the
/// sentences that are embedded.
const MAX_PASSAGES: usize = 2048;
const MAX_EMBEDDED: usize = 16;
/// The newest holders of a sentence's fingerprint that are compared with it.
const HOLDERS: usize = 64;
/// A passage with no name from a sentence repeats it if it is this near, and has a long word of it.
const SIMILARITY: f32 = 0.3;
const LONG_BYTES: usize = 5;

/// The reply's passages that repeat no such text. `ns` is none if the namespace does not exist.
pub(super) fn storable<'a>(
    connection: &dyn Connection,
    ns: Option<i64>,
    embedder: &dyn Embed,
    turn: &'a Turn<'_>,
) -> Result<Vec<&'a Episode>, Error> {
    let mut kept: Vec<(&Episode, Terms)> =
        turn.reply.iter().map(|passage| (passage, Terms::of(&passage.outcome))).collect();
    let said = Terms::of(&turn.messages.iter().map(Episode::text).collect::<Vec<_>>().join("\n"));
    let mut suspects = Vec::new();
    for passage in turn.history.iter().rev().take(MAX_PASSAGES) {
        for sentence in sentences(&passage.outcome).filter(|_| !turn.reply.is_empty()) {
            let terms = Terms::of(sentence);
            let has_name = |reply: &Terms| {
                terms.names.iter().any(|name| reply.holds(name) && !said.holds(name))
            };
            let has_word = |reply: &Terms| {
                terms
                    .iter()
                    .any(|term| term.len() >= LONG_BYTES && reply.holds(term) && !said.holds(term))
            };
            let is_shared = kept.iter().any(|(_, reply)| has_name(reply) || has_word(reply));
            if is_shared
                && !ns.map_or(Ok(false), |ns| is_stored(connection, ns, passage, sentence))?
            {
                kept.retain(|(_, reply)| !has_name(reply));
                let alike: Vec<&Episode> =
                    kept.iter().filter(|(_, reply)| has_word(reply)).map(|kept| kept.0).collect();
                suspects.extend(alike.into_iter().map(|reply| (sentence, reply)));
            }
        }
    }
    // What there is no time to compare counts as a repeat.
    let unchecked = suspects.split_off(suspects.len().min(MAX_EMBEDDED));
    let texts: Vec<String> = suspects
        .iter()
        .flat_map(|(sentence, reply)| [sentence.to_string(), reply.outcome.clone()])
        .collect();
    let vectors = unit_vectors(embedder, &texts)?;
    let near = suspects
        .iter()
        .zip(vectors.chunks(2))
        .filter(|(_, pair)| dot(&pair[0], &pair[1]) >= SIMILARITY);
    let leaks: Vec<&Episode> =
        near.map(|(suspect, _)| suspect).chain(&unchecked).map(|suspect| suspect.1).collect();
    Ok(kept
        .into_iter()
        .map(|kept| kept.0)
        .filter(|&reply| !leaks.iter().any(|&leak| std::ptr::eq(leak, reply)))
        .collect())
}

/// Whether the namespace holds a sentence of a passage, or a later result of the same call.
fn is_stored(
    connection: &dyn Connection,
    ns: i64,
    passage: &Episode,
    sentence: &str,
) -> Result<bool, Error> {
    for id in connection.holders(ns, &postings::of_sentence(sentence), HOLDERS)? {
        if episodes::get(connection, ns, id)?
            .is_some_and(|stored| stored.outcome.contains(sentence))
        {
            return Ok(true);
        }
    }
    let call = Some(&passage.decision).filter(|call| !call.is_empty());
    call.map_or(Ok(false), |call| {
        Ok(!connection.holders(ns, &postings::of_call(call), 1)?.is_empty())
    })
}
