//! Notices when the reply keeps repeating a run of tokens, and turns it aside or halts it.

use serde::Deserialize;
use ws_guest::{Controller, Result, Tick, Token, decode};

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    /// A loop is this many copies of a run, back to back.
    repeats: usize,
    /// The longest run that is looked for.
    max_period: usize,
    /// The fewest tokens in a loop, so that `000` or `---` is not one.
    min_tokens: usize,
    action: Action,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Action {
    /// Forbids the token that would carry the loop on.
    Divert,
    Halt,
}

impl Default for Options {
    fn default() -> Self {
        Self { repeats: 3, max_period: 64, min_tokens: 12, action: Action::Divert }
    }
}

struct LoopBreaker {
    options: Options,
    tokens: Vec<Token>,
    /// At index p - 1, how many tokens in a row have equalled the one p before them.
    streaks: Vec<usize>,
    diverting: bool,
}

impl Controller for LoopBreaker {
    type Options = Options;

    fn start(options: Options) -> Result<Self> {
        for (name, value, least) in
            [("repeats", options.repeats, 2), ("max_period", options.max_period, 1)]
        {
            if !(least..=1024).contains(&value) {
                return Err(format!("{name}: expected {least} to 1024, found {value}").into());
            }
        }
        let streaks = vec![0; options.max_period];
        Ok(Self { options, tokens: Vec::new(), streaks, diverting: false })
    }

    fn step(&mut self, now: Tick) {
        for (streak, &earlier) in self.streaks.iter_mut().zip(self.tokens.iter().rev()) {
            *streak = if earlier == now.token { *streak + 1 } else { 0 };
        }
        self.tokens.push(now.token);
        if std::mem::take(&mut self.diverting) {
            decode::bias(&[]);
        }

        let Options { repeats, min_tokens, .. } = self.options;
        let looping = |&(period, &streak): &(usize, &usize)| {
            streak + period >= min_tokens.max(period * repeats)
        };
        let Some((period, _)) = (1..).zip(&self.streaks).find(looping) else { return };
        match self.options.action {
            Action::Halt => decode::halt(&format!("loop-breaker: a loop of period {period}")),
            Action::Divert => {
                decode::bias(&[(self.tokens[self.tokens.len() - period], decode::NEVER)]);
                self.diverting = true;
            }
        }
    }
}

ws_guest::export!(controller: LoopBreaker);

#[cfg(test)]
mod tests {
    use ws_guest::json;
    use ws_guest::testing::FakeHost;

    use super::LoopBreaker;

    #[test]
    fn a_loop_is_turned_aside_and_its_token_is_free_again_afterwards() {
        let host = FakeHost::saying(&[&"very ".repeat(9), "very very very brave"]);
        assert_eq!(host.run::<LoopBreaker>(json!({})).unwrap().text, "very very very brave");
    }

    #[test]
    fn it_can_halt_instead() {
        let host = FakeHost::saying(&[&"ab".repeat(20)]);
        let run = host.run::<LoopBreaker>(json!({"action": "halt"})).unwrap();
        assert_eq!(run.text, "ab".repeat(6));
        assert_eq!(run.halted.unwrap(), "loop-breaker: a loop of period 2");
    }

    #[test]
    fn short_repeats_are_left_alone() {
        let reply = "1000000 is a lot, a lot, of money";
        assert_eq!(FakeHost::saying(&[reply]).run::<LoopBreaker>(json!({})).unwrap().text, reply);
    }

    #[test]
    fn one_copy_cannot_be_called_a_loop() {
        let failure = FakeHost::saying(&[]).run::<LoopBreaker>(json!({"repeats": 1})).unwrap_err();
        assert_eq!(failure.to_string(), "repeats: expected 2 to 1024, found 1");
    }
}
