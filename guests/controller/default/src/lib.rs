//! The controller of a request that names none. It lets the model carry on, and pulls nothing.

use ws_guest::{Controller, NoOptions, Result};

struct Continue;

impl Controller for Continue {
    type Options = NoOptions;

    fn start(_: NoOptions) -> Result<Self> {
        Ok(Self)
    }
}

ws_guest::export!(controller: Continue);

#[cfg(test)]
mod tests {
    use ws_guest::json;
    use ws_guest::testing::FakeHost;

    use super::Continue;

    #[test]
    fn the_reply_is_the_models_own() {
        let run = FakeHost::saying(&["Hello"]).run::<Continue>(json!({})).unwrap();
        assert_eq!((run.text.as_str(), run.finish_reason.as_str()), ("Hello", "stop"));
    }

    #[test]
    fn an_option_is_refused_by_name() {
        let failure = FakeHost::saying(&[]).run::<Continue>(json!({"limit": 3})).unwrap_err();
        assert!(failure.to_string().contains("unknown field `limit`"), "{failure}");
    }
}
