use ws_guest::json;
use ws_guest::testing::{Failure, FakeHost, Run};

use super::Mlp;

fn run(host: FakeHost, features: &str, layers: &str, actions: &str) -> Result<Run, Failure> {
    let fields = format!(r#""features": {features}, "layers": {layers}, "actions": {actions}"#);
    host.asset("weights.json", format!(r#"{{"version": 2, {fields}}}"#)).run::<Mlp>(json!({}))
}

#[test]
fn a_hidden_layer_lets_it_halt_on_either_side_of_a_band() {
    // The second output is |entropy - 2| - 1, which no linear map gives.
    let layers = r#"[{"weights": [[1], [-1]], "bias": [-2, 2]},
                     {"weights": [[0, 0], [1, 1]], "bias": [0, -1]}]"#;
    for last in [0.5, 3.5] {
        let host = FakeHost::saying(&["abcdef"]).entropies(&[2.0, 3.0, last]);
        let run = run(host, r#"["entropy"]"#, layers, r#"["continue", {"halt": "odd"}]"#).unwrap();
        assert_eq!((run.text.as_str(), run.halted.as_deref()), ("abc", Some("odd")));
    }
}

#[test]
fn it_can_ask_when_two_tokens_are_close() {
    let layers = r#"[{"weights": [[1], [0]], "bias": [0, 2]}]"#;
    let host = FakeHost::saying(&["a cat", "a dog"]);
    let run = run(host, r#"["margin"]"#, layers, r#"["continue", {"ask": "Which?"}]"#).unwrap();
    assert_eq!((run.text.as_str(), run.asked.as_deref()), ("a c", Some("Which?")));
}

#[test]
fn it_can_set_the_temperature() {
    let layers = r#"[{"weights": [[0], [1]], "bias": [1, 0]}]"#;
    let actions = r#"["continue", {"temperature": 0.5}]"#;
    let run = run(FakeHost::saying(&["abc"]), r#"["step"]"#, layers, actions).unwrap();
    assert_eq!(run.temperature, Some(0.5));
}

#[test]
fn weights_of_the_wrong_shape_are_refused_at_the_start() {
    let layers = r#"[{"weights": [[1, 2]], "bias": [0]}]"#;
    let failure = run(FakeHost::saying(&[]), r#"["step"]"#, layers, r#"["continue"]"#);
    let message = "asset `weights.json`: layer 0: expected 1 rows of 1 weights";
    assert_eq!(failure, Err(Failure::Refused(message.into())));
}

#[test]
fn it_recalls_the_reply_so_far_and_not_at_every_step() {
    let layers = r#"[{"weights": [[0], [1]], "bias": [1, 0]}]"#;
    let host = FakeHost::saying(&[&"abcd".repeat(10)]);
    let run = run(host, r#"["step"]"#, layers, r#"["continue", "recall"]"#).unwrap();
    assert_eq!(run.recalls, ["abc".to_owned(), "dabc".repeat(8)]);
}

#[test]
fn it_reads_the_mean_slot_a_signal_and_the_mean_entropy() {
    // The inputs are 2, 3, 0.5 and then 0, 2 or 4; their sum passes 9 at the third step.
    let features = r#"[{"mean_slot": 2}, {"signal": "slot-drift"}, "mean_entropy"]"#;
    let layers = r#"[{"weights": [[0, 0, 0, 0], [1, 1, 1, 1]], "bias": [9, 0]}]"#;
    let host = FakeHost::saying(&["abcdef"])
        .slots(&[&[1.0, 2.0], &[3.0, 4.0]])
        .signal("slot-drift", 0.5)
        .entropies(&[0.0, 4.0, 8.0]);
    let run = run(host, features, layers, r#"["continue", {"halt": "lost"}]"#).unwrap();
    assert_eq!(run.text, "abc");
}

#[test]
fn a_signal_that_the_host_lacks_is_refused_at_the_start() {
    let failure = run(FakeHost::saying(&[]), r#"[{"signal": "mood"}]"#, "[]", r#"["continue"]"#);
    assert_eq!(failure, Err(Failure::Refused("this host has no signal `mood`".into())));
}
