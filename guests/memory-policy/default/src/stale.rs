//! Tells when a new episode makes a stored one stale.
//!
//! Embeddings cannot: another thing's fact in the same words lies as near as the same thing's new
//! value. So this reads the words, and keeps both episodes when it is in doubt.

use ws_guest::Episode;

use crate::text::{is_identifier, listed, sentences, terms, words};

/// Longer texts are not compared, which bounds the work.
const MAX_BYTES: usize = 600;
/// Words between a subject and its value.
const LINKS: &[&str] =
    &["is", "are", "was", "were", "am", "has", "have", "been", "changed", "updated", "equals"];
/// Words that announce a change.
const CHANGES: &[&str] = &[
    "now",
    "new",
    "currently",
    "actually",
    "instead",
    "update",
    "correction",
    "changed",
    "updated",
];
/// Words in the name of a tool that gives another thing each time.
const MAKERS: &[&str] = &[
    "add", "create", "generate", "insert", "new", "next", "open", "place", "post", "random", "send",
];

/// An episode's last part, which is what it says, and the parts before it.
pub struct Report<'a> {
    /// Only the tool call if there is one, since its result is the same whatever the goal.
    pub source: Vec<&'a str>,
    pub body: &'a str,
    is_lookup: bool,
    claims: Vec<Claim>,
}

impl<'a> Report<'a> {
    pub fn of(episode: &'a Episode) -> Self {
        let mut source = vec![episode.goal.trim(), episode.decision.trim(), episode.outcome.trim()];
        source.retain(|part| !part.is_empty());
        let body = source.pop().unwrap_or_default();
        let mut is_lookup = false;
        if let Some(call) = source.last().copied().filter(|part| part.contains("\":")) {
            source = vec![call];
            let name = words(call).next().unwrap_or_default();
            is_lookup = !name.split(['_', '-', '.']).any(|word| listed(MAKERS, word));
        }
        let claims = sentences(if body.len() <= MAX_BYTES { body } else { "" }).map(Claim::of);
        let claims = claims.filter(|claim| !claim.value.is_empty()).collect();
        Self { source, body, is_lookup, claims }
    }

    fn has_source_of(&self, old: &Report) -> bool {
        self.source.iter().copied().flat_map(words).eq(old.source.iter().copied().flat_map(words))
    }

    pub fn repeats(&self, old: &Report) -> bool {
        words(self.body).eq(words(old.body)) && self.has_source_of(old)
    }

    /// Whether `old` says nothing that this does not repeat or correct. `similar` is whether the
    /// two are near in meaning.
    pub fn replaces(&self, old: &Report, similar: bool) -> bool {
        if self.body.len().max(old.body.len()) > MAX_BYTES {
            return false;
        }
        let same_source = self.has_source_of(old);
        if same_source && self.is_lookup && same_shape(old.body, self.body) {
            return true;
        }
        let is_covered = |old: &Claim| {
            // "The total is 30" is about whatever its source asked for.
            let is_anchored = same_source || old.subject.iter().any(|word| is_identifier(word));
            is_anchored && self.claims.iter().any(|new| new.covers(old, similar))
        };
        !old.claims.is_empty() && old.claims.iter().all(is_covered)
    }
}

/// Whether two results of one call are both whole answers, rather than parts of a long one.
fn same_shape(old: &str, new: &str) -> bool {
    let is_object =
        |text: &str| text.starts_with('{') && text.ends_with('}') && !text.contains("\n{");
    if is_object(old) && is_object(new) {
        return fields(old) == fields(new);
    }
    words(old).count() <= 2 && words(new).count() <= 2
}

/// The keys of a JSON object, with the values of those that name a record.
fn fields(json: &str) -> Vec<(&str, Option<String>)> {
    let mut fields = Vec::new();
    for (end, _) in json.match_indices("\":") {
        let key = json[..end].rsplit('"').next().unwrap_or_default();
        let names = key == "id" || key.ends_with("_id");
        fields.push((key, if names { words(&json[end..]).next() } else { None }));
    }
    fields
}

/// A sentence, read as "SUBJECT is VALUE". Without a link, all of it is the value.
struct Claim {
    subject: Vec<String>,
    value: Vec<String>,
    announces_change: bool,
}

impl Claim {
    fn of(sentence: &str) -> Self {
        let mut subject = terms(sentence);
        let announces_change = subject.iter().any(|word| listed(CHANGES, word));
        subject.retain(|word| listed(LINKS, word) || !listed(CHANGES, word));
        let link = subject.iter().position(|word| listed(LINKS, word)).unwrap_or(0);
        let rest = subject.split_off(link).into_iter();
        let value =
            rest.skip_while(|word| listed(LINKS, word) || listed(&["set", "to"], word)).collect();
        // "K7's code" is "the code for K7", but "from A to B" is not "from B to A".
        if !subject.iter().any(|word| word == "from") {
            subject.sort();
        }
        Self { subject, value, announces_change }
    }

    fn covers(&self, old: &Self, similar: bool) -> bool {
        let (subject, value, stale) = (&self.subject, &self.value, &old.value);
        if *subject != old.subject {
            return false;
        }
        if value == stale {
            return true;
        }
        // A number or a code: "the timeout is 30 seconds".
        if is_identifier(&value[0]) && is_identifier(&stale[0]) && !subject.is_empty() {
            // "Ada has K7" and "Ada has M2" can both hold.
            let is_amount = value[0].starts_with(|letter: char| letter.is_ascii_digit());
            let is_single = subject.len() > 1 || is_amount || self.announces_change;
            return is_single && value[1..] == stale[1..];
        }
        // A name: "my favourite colour is green". "Vault K7 is red" and "is locked" can both hold.
        let is_name =
            |value: &[String]| value.len() <= 2 && !value.iter().any(|word| is_identifier(word));
        let is_attribute = subject.iter().filter(|word| !is_identifier(word)).count() > 1;
        if is_name(value) && is_name(stale) && is_attribute {
            return similar || self.announces_change;
        }
        // Anything else must announce the change, and differ only in its last word.
        let last = value.len() - 1;
        let is_thing = subject.is_empty() && is_identifier(&value[last]);
        self.announces_change
            && !is_thing
            && subject.len() + last > 1
            && value[..last] == stale[..stale.len() - 1]
    }
}
