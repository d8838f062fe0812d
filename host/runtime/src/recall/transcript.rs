//! A request's conversation as memory sees it: its passages, its new turn and its cue.

use std::collections::HashMap;
use std::ops::Range;

use ws_core::policy::Message;
use ws_memory::{Episode, Role, text};

use super::passages::{self, Origin};

const RESULT_BYTES: usize = 240;

pub struct Transcript {
    pub passages: Vec<Episode>,
    /// For each passage.
    pub origins: Vec<Origin>,
    /// The passages of the new turn: all after the last assistant message that is not a prefill.
    pub turn: Range<usize>,
    /// The user's latest words.
    pub request: String,
    /// In an agent loop, the latest call and the start of its result, which name what the next call
    /// is about.
    pub result: String,
    /// The passages that have each outcome.
    by_outcome: HashMap<String, Vec<usize>>,
}

impl Transcript {
    pub fn new(messages: &[Message], time: i64) -> Self {
        let role = |message: &Message| Role::named(&message.role);
        let turn_ending = |last: Option<usize>| {
            let end = last.map_or(0, |last| last + 1);
            let reply =
                messages[..end].iter().rposition(|message| role(message) == Some(Role::Assistant));
            reply.map_or(0, |reply| reply + 1)..end
        };
        let new = turn_ending(
            messages
                .iter()
                .rposition(|message| matches!(role(message), Some(Role::User | Role::Tool))),
        );
        let asked =
            turn_ending(messages.iter().rposition(|message| role(message) == Some(Role::User)));
        let request: Vec<&str> = messages[asked]
            .iter()
            .filter(|message| role(message) == Some(Role::User))
            .map(|message| message.text.trim())
            .collect();
        let result = messages[new.clone()]
            .last()
            .filter(|message| role(message) == Some(Role::Tool))
            .map(|result| {
                format!(
                    "{}\n{}",
                    passages::call_answered(result),
                    text::head(result.text.trim(), RESULT_BYTES)
                )
            });

        let (passages, origins): (Vec<Episode>, Vec<Origin>) =
            passages::passages(messages, time).into_iter().unzip();
        let before = |message: usize| origins.partition_point(|origin| origin.message < message);
        let mut by_outcome: HashMap<String, Vec<usize>> = HashMap::new();
        for (index, passage) in passages.iter().enumerate() {
            by_outcome.entry(passage.outcome.clone()).or_default().push(index);
        }
        let turn = before(new.start)..before(new.end);
        Self {
            passages,
            origins,
            turn,
            request: request.join("\n"),
            result: result.unwrap_or_default(),
            by_outcome,
        }
    }

    /// What the user and the tools said in the new turn.
    pub fn said(&self) -> impl Iterator<Item = &Episode> {
        self.passages[self.turn.clone()].iter().filter(|passage| passage.role.is_some())
    }

    /// What they said before it.
    pub fn history(&self) -> impl Iterator<Item = &Episode> {
        let earlier = self.passages[..self.turn.start].iter();
        earlier.filter(|passage| matches!(passage.role, Some(Role::User | Role::Tool)))
    }

    /// The last thing that anyone said before the new turn.
    pub fn before_turn(&self) -> &str {
        let last = self.passages[..self.turn.start].iter().rfind(|passage| passage.role.is_some());
        last.map_or("", |passage| &passage.outcome)
    }

    /// The passages that say all that a stored episode does.
    pub fn copies<'a>(&'a self, episode: &'a Episode) -> impl Iterator<Item = usize> + 'a {
        let same = self.by_outcome.get(&episode.outcome).into_iter().flatten().copied();
        same.filter(|&index| {
            let passage = &self.passages[index];
            passage.decision == episode.decision
                && (episode.goal.is_empty() || passage.goal == episode.goal)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recall::passages::tests::{message, result};

    #[test]
    fn the_new_turn_follows_the_last_reply_and_leaves_out_instructions_and_a_prefill() {
        let messages = [
            message("user", "Old news."),
            message("assistant", "Noted."),
            message("user", "I sail on Friday."),
            message("developer", "Be brief."),
            message("user", "When is high water?"),
            message("assistant", "High water is at"),
        ];
        let transcript = Transcript::new(&messages, 0);
        let said: Vec<&str> = transcript.said().map(|passage| passage.outcome.as_str()).collect();
        assert_eq!(said, ["I sail on Friday.", "When is high water?"]);
        assert_eq!(
            (transcript.request.as_str(), transcript.before_turn()),
            (said.join("\n").as_str(), "Noted.")
        );
    }

    #[test]
    fn an_agent_loop_is_cued_by_its_request_and_its_latest_result() {
        let messages = [
            message("user", "Plan it."),
            message("assistant", ""),
            result("05:00"),
            result("06:00"),
        ];
        let transcript = Transcript::new(&messages, 0);
        assert_eq!(
            (&*transcript.request, &*transcript.result),
            ("Plan it.", "tide({\"port\":\"Oban\"})\n06:00")
        );
        assert_eq!(transcript.said().count(), 2);
    }
}
