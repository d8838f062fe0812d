//! Ends the model's reasoning after a number of tokens, and has it answer.

use serde::Deserialize;
use ws_guest::reply::{self, Section};
use ws_guest::{Controller, Result, Tick, Token, decode, request};

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    /// The most tokens of reasoning in the turn.
    tokens: u32,
    /// Begins the reply with reasoning, rather than leave that to the model.
    always_reason: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { tokens: 256, always_reason: false }
    }
}

struct ReasoningBudget {
    left: u32,
    close: Vec<Token>,
    was_reasoning: bool,
    /// Whether `close` is being forced, which may itself begin with reasoning.
    is_closing: bool,
}

impl Controller for ReasoningBudget {
    type Options = Options;

    fn start(options: Options) -> Result<Self> {
        let markup = reply::reasoning_markup().ok_or("this model's format has no reasoning")?;
        if options.always_reason {
            decode::force(&markup.open);
        }
        Ok(Self {
            left: options.tokens,
            close: markup.close,
            was_reasoning: false,
            is_closing: false,
        })
    }

    fn step(&mut self, now: Tick) {
        let is_reasoning = reply::next_section() == Section::Reasoning;
        // A stray special token in the reasoning is markup, and still counts.
        if is_reasoning && (self.was_reasoning || reply::section() == Section::Reasoning) {
            self.left = self.left.saturating_sub(1);
        }
        if is_reasoning && self.left == 0 && !self.is_closing {
            decode::force(&self.close);
            request::note("reasoning-closed", now.step);
        }
        (self.was_reasoning, self.is_closing) = (is_reasoning, is_reasoning && self.left == 0);
    }
}

ws_guest::export!(controller: ReasoningBudget);

#[cfg(test)]
mod tests {
    use ws_guest::json;
    use ws_guest::testing::FakeHost;

    use super::ReasoningBudget;

    fn turn(reasoning: &str) -> String {
        format!("<think>{reasoning}</think>It is four.")
    }

    #[test]
    fn reasoning_is_cut_at_the_budget_and_the_answer_is_not() {
        let host = FakeHost::saying(&[&turn("abcdef"), &turn("abc"), &turn("")]).markup();
        for (tokens, kept) in [(0, ""), (3, "abc"), (6, "abcdef"), (7, "abcdef")] {
            let run = host.run::<ReasoningBudget>(json!({"tokens": tokens})).unwrap();
            assert_eq!(run.text, turn(kept));
        }
    }

    #[test]
    fn a_call_is_left_whole() {
        let call = r#"<call>add{"a":2}</call>"#;
        let run = FakeHost::saying(&[call]).markup().run::<ReasoningBudget>(json!({"tokens": 1}));
        assert_eq!(run.unwrap().text, call);
    }

    #[test]
    fn a_model_can_be_made_to_reason_first() {
        let host = FakeHost::saying(&["Five.", &turn("abc")]).markup();
        let run = host.run::<ReasoningBudget>(json!({"always_reason": true})).unwrap();
        assert_eq!(run.text, turn("abc"));
    }

    #[test]
    fn a_model_that_cannot_reason_is_refused() {
        let failure = FakeHost::saying(&[]).run::<ReasoningBudget>(json!({})).unwrap_err();
        assert!(failure.to_string().contains("has no reasoning"), "{failure}");
    }
}
