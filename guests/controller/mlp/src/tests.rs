use ws_guest::json;
use ws_guest::testing::{Failure, FakeHost, Run};

use super::Mlp;

fn run(host: FakeHost, features: &str, layers: &str, actions: &str) -> Result<Run, Failure> {
    let fields = format!(r#""features": {features}, "layers": {layers}, "actions": {actions}"#);
    host.asset("weights.json", format!(r#"{{"version": 1, {fields}}}"#)).run::<Mlp>(json!({}))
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
