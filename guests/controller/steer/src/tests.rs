use ws_guest::activations::{Change, Edit, Point, Positions, Site};
use ws_guest::json;
use ws_guest::testing::FakeHost;

use super::Steer;

fn host() -> FakeHost {
    let layers = json!([{"layer": 1, "vector": [1, -2]}, {"layer": 5, "vector": [3, 4]}]);
    let file = json!({"version": 1, "kind": "direction", "layers": layers});
    let host = FakeHost::saying(&["a"]).residual(1, &[0.0; 2]).residual(5, &[0.0; 2]);
    host.asset("direction.json", file.to_string())
}

#[test]
fn every_layer_of_the_asset_gets_its_scaled_direction() {
    let run = host().run::<Steer>(json!({"scale": -2})).unwrap();
    assert_eq!(run.steering, [(1, vec![-2.0, 4.0]), (5, vec![-6.0, -8.0])].into());
}

#[test]
fn layers_picks_among_them() {
    let run = host().run::<Steer>(json!({"layers": [5]})).unwrap();
    assert_eq!(run.steering, [(5, vec![3.0, 4.0])].into());
}

#[test]
fn a_direction_of_another_model_is_refused() {
    let failure = host().residual(1, &[0.0; 3]).run::<Steer>(json!({})).unwrap_err();
    assert!(failure.to_string().contains("expected 3 values, found 2"), "{failure}");
}

#[test]
fn a_missing_asset_is_named() {
    let failure = host().run::<Steer>(json!({"asset": "calm.json"})).unwrap_err();
    assert_eq!(failure.to_string(), "this guest has no asset `calm.json`");
}

fn edit(layer: u32, site: Site, positions: Positions, change: Change) -> Edit {
    Edit { at: Point { layer, site }, positions, change }
}

#[test]
fn any_newer_option_makes_the_edit_exact() {
    let run = host().run::<Steer>(json!({"layers": [5], "mode": "ablate"})).unwrap();
    let expected = edit(5, Site::ResidMid, Positions::Reply, Change::Clamp(vec![3.0, 4.0], 0.0));
    assert_eq!((run.edits, run.steering.len()), (vec![expected], 0));
}

#[test]
fn a_control_vector_acts_on_block_outputs_at_every_position() {
    let host = host().control_vector("calm.gguf", &[(2, &[1.0, 0.5])]);
    let run = host.run::<Steer>(json!({"asset": "calm.gguf", "scale": 2})).unwrap();
    assert_eq!(run.edits, [edit(2, Site::ResidPost, Positions::All, Change::Add(vec![2.0, 1.0]))]);
}

#[test]
fn several_rows_patch_as_many_positions() {
    let options =
        json!({"mode": "replace", "layer": 3, "vector": [[1, 2], [3, 4]], "positions": [0, -1]});
    let patch = |at, row| edit(3, Site::ResidPost, Positions::Only(vec![at]), Change::Replace(row));
    assert_eq!(
        host().run::<Steer>(options).unwrap().edits,
        [patch(0, vec![1.0, 2.0]), patch(-1, vec![3.0, 4.0])]
    );
}

#[test]
fn options_that_conflict_are_refused() {
    for (options, cause) in [
        (json!({"vector": [1, 2]}), "`vector` and `layer` go together"),
        (json!({"vector": [1, 2], "layer": 1, "asset": "a"}), "in place of `asset`"),
        (json!({"vector": [1], "layer": 1}), "expected 2 values, found 1"),
        (json!({"vector": [1, 2], "layer": 6}), "expected a layer below 6"),
        (json!({"vector": [[1, 2], [3, 4]], "layer": 1}), "one row for each of `positions`"),
        (json!({"vector": [0, 0], "layer": 1, "mode": "ablate"}), "has no direction"),
        (json!({"mode": "clamp"}), "`value` and the mode `clamp` go together"),
        (json!({"mode": "ablate", "scale": 0.5}), "only in the modes `add` and `replace`"),
        (json!({"positions": []}), "at least one"),
    ] {
        let failure = host().run::<Steer>(options).unwrap_err();
        assert!(failure.to_string().contains(cause), "{failure}");
    }
}
