//! The caller's memory. For controllers.
//!
//! The host recalls and remembers once a turn under any controller; these calls add to that. They
//! stay within the request's namespace.

use crate::imports;

/// Searches for `cue`, and lets the model read the picks from the next step on. The sequence waits
/// for the search; other sequences do not.
pub fn recall(cue: &str) {
    imports::recall(cue);
}

/// Proposes an episode, which the memory policy judges when the turn has ended well. The host adds
/// the time and a snapshot of the slots.
pub fn remember(goal: &str, decision: &str, outcome: &str, tags: &[&str]) {
    let tags: Vec<String> = tags.iter().map(|&tag| tag.to_owned()).collect();
    imports::remember(goal, decision, outcome, &tags);
}
