use serde_json::Value;
use ws_guest::json;
use ws_guest::testing::{FakeHost, Run};

use super::CallGuard;

fn run(options: &Value, calls: &[&str]) -> Run {
    let reply: String = calls.iter().map(|call| format!("<call>{call}</call>")).collect();
    FakeHost::saying(&[&reply]).markup().run::<CallGuard>(options.clone()).unwrap()
}

fn passes(options: &Value, call: &str) -> bool {
    run(options, &[call]).calls.len() == 1
}

#[test]
fn a_call_must_be_wholly_within_an_allowed_rule() {
    let options =
        json!({"allow": ["get_.*", {"name": "read", "arguments": {"path": r"docs/\w+"}}]});
    for call in ["get_time{}", r#"read{"path": "docs/a"}"#, r#"read{"path": ["docs/a", "docs/b"]}"#]
    {
        assert!(passes(&options, call), "{call}");
    }
    for call in [
        "forget_time{}",
        "read{}",
        r#"read{"path": "docs/../key"}"#,
        r#"read{"path": "docs/a\n/key"}"#,
        r#"read{"path": ["docs/a", "key"]}"#,
        r#"read{"path": "docs/a", "path": "key"}"#,
    ] {
        assert!(!passes(&options, call), "{call}");
    }
}

#[test]
fn a_denied_value_is_found_however_it_is_written() {
    let options = json!({"deny": [{"name": "sh", "arguments": {"/run/line": r".*\brm\b.*"}}]});
    assert!(passes(&options, r#"sh{"run": {"line": "ls \"farm\\\u0022"}}"#));
    for line in
        [r#""ls\nrm x""#, r#""\u0072m x""#, r#"["sudo", "rm"]"#, r#""rm", "line": "ls""#, "'rm x'"]
    {
        assert!(!passes(&options, &format!(r#"sh{{"run": {{"line": {line}}}}}"#)), "{line}");
    }
}

#[test]
fn a_refusal_keeps_the_calls_before_it_and_ends_the_turn() {
    let found = run(&json!({"deny": ["b"]}), &["a{}", "b{}", "c{}"]);
    assert_eq!(found.calls, [("a".to_owned(), "{}".to_owned())]);
    assert_eq!(found.halted.unwrap(), "call-guard: refused a call of `b`: it matches `deny`");
    let found = run(&json!({"allow": [], "message": "I may not."}), &["a{}"]);
    assert_eq!((found.calls.len(), found.asked.unwrap().as_str()), (0, "I may not."));
}

#[test]
fn bad_options_are_refused_by_name() {
    for (options, cause) in [
        (json!({}), "expected `allow`, `deny` or both"),
        (json!({"deny": ["a)|(b"]}), "is not a regular expression"),
        (json!({"deny": [{"name": "a", "args": {}}]}), "unknown field `args`"),
    ] {
        let failure = FakeHost::saying(&[]).run::<CallGuard>(options).unwrap_err();
        assert!(failure.to_string().contains(cause), "{failure}");
    }
}
