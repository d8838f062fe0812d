//! Allows or refuses each call by its name and arguments, before the client sees any of it.

mod rule;

use serde::Deserialize;
use serde_json::Value;
use ws_guest::reply::{self, Call};
use ws_guest::{Controller, Result, Tick, decode};

use self::rule::Rule;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CallGuard {
    /// If given, a call must match one of these.
    allow: Option<Vec<Rule>>,
    /// A call must match none of these.
    #[serde(default)]
    deny: Vec<Rule>,
    /// Said in the reply in place of a refused call.
    message: Option<String>,
}

impl Controller for CallGuard {
    type Options = Self;

    fn start(options: Self) -> Result<Self> {
        if options.allow.is_none() && options.deny.is_empty() {
            return Err("expected `allow`, `deny` or both".into());
        }
        reply::review_calls();
        Ok(options)
    }

    fn step(&mut self, _: Tick) {
        for call in reply::finished_calls() {
            if let Some(objection) = self.objection(&call) {
                call.refuse(&format!(
                    "call-guard: refused a call of `{:.64}`: {objection}",
                    call.name
                ));
                return self.message.iter().for_each(|message| decode::ask(message));
            }
        }
    }
}

impl CallGuard {
    fn objection(&self, Call { name, arguments, .. }: &Call) -> Option<&'static str> {
        // A client might read broken or ambiguous JSON in a way that no rule has seen.
        let Ok(parsed @ Value::Object(_)) = serde_json::from_str(arguments) else {
            return Some("its arguments are not a JSON object");
        };
        if count_quotes(arguments) != count_quotes(&parsed.to_string()) {
            return Some("its arguments repeat a key");
        }
        if self.deny.iter().any(|rule| rule.catches(name, &parsed)) {
            return Some("it matches `deny`");
        }
        let allow = self.allow.as_ref()?;
        let is_allowed = allow.iter().any(|rule| rule.covers(name, &parsed));
        (!is_allowed).then_some("it matches nothing in `allow`")
    }
}

/// The quotation marks that open and close a JSON text's strings.
fn count_quotes(json: &str) -> usize {
    json.replace(r"\\", "").replace(r#"\""#, "").matches('"').count()
}

ws_guest::export!(controller: CallGuard);

#[cfg(test)]
mod tests;
