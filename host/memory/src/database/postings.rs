//! The table of terms. Triggers take out what is superseded or deleted.
//!
//! It only lists the episodes that hold a term. A database's own ranking would count over every
//! owner's episodes, so that one's words would change, and could be read from, another's scores.

use std::collections::HashMap;

use super::{Connection, NamespaceRow, episodes};
use crate::episode::Key;
use crate::search::candidate::Rarities;
use crate::search::cue::Speaker;
use crate::terms::Terms;
use crate::text::sentences;
use crate::{Episode, Error};

/// A sentence is known by its start, since a long one may be cut between passages.
const FINGERPRINT_CHARS: usize = 64;

/// The term of a whole sentence, whatever numbers it holds. No word's term starts with a joiner.
pub(crate) fn of_sentence(sentence: &str) -> String {
    let start: String = sentence
        .chars()
        .filter(|letter| !letter.is_ascii_digit())
        .take(FINGERPRINT_CHARS)
        .collect();
    format!("-{:.12}", String::from(Key::new(&[&start])))
}

/// The term of a tool's call, however it is spaced.
pub(crate) fn of_call(call: &str) -> String {
    format!("/{:.12}", String::from(Key::new(&[&call.split_whitespace().collect::<String>()])))
}

/// The term of a speaker.
pub(crate) fn of_speaker(name: &str) -> String {
    format!("@{}", Speaker::key(name))
}

/// Indexes a live episode, in place of whatever its id had.
pub(super) fn put(
    transaction: &dyn Connection,
    ns: i64,
    id: i64,
    episode: &Episode,
) -> Result<(), Error> {
    let mut terms: Vec<String> = Terms::of(&episode.text()).counts.into_keys().collect();
    let texts = episode.lines.iter().map(|line| &line.text).chain([&episode.outcome]);
    terms.extend(texts.flat_map(|text| sentences(text)).map(of_sentence));
    terms.extend((!episode.decision.is_empty()).then(|| of_call(&episode.decision)));
    let names = episode.lines.iter().map(|line| &line.name).chain([&episode.name]);
    terms.extend(names.flatten().map(|name| of_speaker(name)));
    transaction.put_terms(ns, id, &terms)
}

/// Indexes the live episodes of the namespace `from` as those of `to`.
pub(super) fn put_all(transaction: &dyn Connection, from: i64, to: i64) -> Result<(), Error> {
    episodes::each(transaction, from, |episode| match episode.superseded_by {
        None => put(transaction, to, episode.id, &episode),
        Some(_) => Ok(()),
    })
}

/// Indexes every namespace anew.
pub(crate) fn rebuild(transaction: &dyn Connection) -> Result<(), Error> {
    let namespaces = transaction.ids("SELECT id FROM namespaces", &[])?;
    namespaces.into_iter().try_for_each(|ns| put_all(transaction, ns, ns))
}

/// The terms' rarities, and their holders from the best to the worst. Only the newest `limit`
/// holders of a term are read, which bounds the cost of a common one.
pub(crate) fn search(
    connection: &dyn Connection,
    ns: &NamespaceRow,
    terms: &[&str],
    limit: usize,
) -> Result<(Rarities, Vec<i64>), Error> {
    let (first, last) = episodes::id_range(connection, ns.id)?;
    let (mut rarities, mut scores) = (Vec::new(), HashMap::<i64, f32>::new());
    for &term in terms {
        let ids = connection.holders(ns.id, term, limit)?;
        // If some were not read, the term is taken to be as frequent among the older episodes.
        let unread = ids
            .get(limit - 1)
            .map_or(1.0, |oldest| (last - first + 1) as f32 / (last - oldest + 1).max(1) as f32);
        let rarity = Rarities::idf(ids.len() as f32 * unread, ns.live);
        ids.into_iter().for_each(|id| *scores.entry(id).or_default() += rarity);
        rarities.push((term.to_owned(), rarity));
    }
    let mut ranked: Vec<(i64, f32)> = scores.into_iter().collect();
    ranked.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(b.0.cmp(&a.0)));
    Ok((Rarities(rarities), ranked.into_iter().map(|(id, _)| id).collect()))
}
