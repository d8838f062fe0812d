//! Closes gpt-oss's analysis channel after a number of tokens, and opens the final one.

use serde::Deserialize;
use ws_guest::{Controller, Result, Tick, Token, decode, request};

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    /// The most tokens of reasoning in the turn.
    tokens: u32,
    /// Begins the reply in the analysis channel, rather than leave that to the model.
    always_reason: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { tokens: 256, always_reason: false }
    }
}

/// Where the reply is in `<|start|>HEADER<|message|>BODY<|end|>`.
enum Place {
    Header(Vec<Token>),
    Reasoning,
    OtherBody,
}

struct ReasoningBudget {
    left: u32,
    place: Place,
    end: Token,
    message: Token,
    to_answer: Vec<Token>,
}

impl Controller for ReasoningBudget {
    type Options = Options;

    fn start(options: Options) -> Result<Self> {
        let special = |name: &str| {
            request::special(name)
                .ok_or_else(|| format!("expected a Harmony model, found one without {name}"))
        };
        let (channel, message) = (special("<|channel|>")?, special("<|message|>")?);
        let (end, start) = (special("<|end|>")?, special("<|start|>")?);
        let open = |name: &str| [vec![channel], request::encode(name), vec![message]].concat();
        if options.always_reason {
            decode::force(&open("analysis"));
        }
        let to_answer = [vec![end, start], request::encode("assistant"), open("final")].concat();
        // The prompt ends inside the first header.
        Ok(Self { left: options.tokens, place: Place::Header(Vec::new()), end, message, to_answer })
    }

    fn step(&mut self, now: Tick) {
        match &mut self.place {
            _ if now.token == self.end => self.place = Place::Header(Vec::new()),
            Place::Header(header) if now.token == self.message => self.place = body_of(header),
            Place::Header(header) => header.push(now.token),
            Place::Reasoning => self.left -= 1,
            Place::OtherBody => {}
        }
        if matches!(self.place, Place::Reasoning) && self.left == 0 {
            decode::force(&self.to_answer);
            request::note("reasoning-closed", now.step);
            self.place = Place::OtherBody;
        }
    }
}

/// A tool call may be made on the analysis channel too; cutting it short would break its JSON.
fn body_of(header: &[Token]) -> Place {
    let header = request::spell(header);
    let header = String::from_utf8_lossy(&header);
    let reasoning = header.contains("<|channel|>analysis") && !header.contains("to=");
    if reasoning { Place::Reasoning } else { Place::OtherBody }
}

ws_guest::export!(controller: ReasoningBudget);

#[cfg(test)]
mod tests {
    use ws_guest::json;
    use ws_guest::testing::FakeHost;

    use super::ReasoningBudget;

    fn turn(reasoning: &str) -> String {
        let answer = "<|start|>assistant<|channel|>final<|message|>It is four.";
        format!("<|channel|>analysis<|message|>{reasoning}<|end|>{answer}")
    }

    fn host(replies: &[&str]) -> FakeHost {
        FakeHost::saying(replies).specials(&["<|start|>", "<|channel|>", "<|message|>", "<|end|>"])
    }

    #[test]
    fn reasoning_is_cut_at_the_budget_and_the_answer_is_not() {
        let host = host(&[&turn("abcdef"), &turn("abc"), &turn("")]);
        for (tokens, kept) in [(0, ""), (3, "abc"), (6, "abcdef"), (7, "abcdef")] {
            let run = host.run::<ReasoningBudget>(json!({"tokens": tokens})).unwrap();
            assert_eq!(run.text, turn(kept));
        }
    }

    #[test]
    fn a_tool_call_on_the_analysis_channel_is_left_whole() {
        let call = r#"<|channel|>analysis to=functions.add<|message|>{"a":2}"#;
        assert_eq!(host(&[call]).run::<ReasoningBudget>(json!({"tokens": 1})).unwrap().text, call);
    }

    #[test]
    fn a_model_can_be_made_to_reason_first() {
        let host = host(&["<|channel|>final<|message|>Five.", &turn("abc")]);
        let run = host.run::<ReasoningBudget>(json!({"always_reason": true})).unwrap();
        assert_eq!(run.text, turn("abc"));
    }

    #[test]
    fn a_model_without_channels_is_refused() {
        let failure = FakeHost::saying(&[]).run::<ReasoningBudget>(json!({})).unwrap_err();
        assert!(failure.to_string().contains("expected a Harmony model"), "{failure}");
    }
}
