"""`ws-host calibrate`."""

import pytest

LAYERS = list(range(6))
SMALL = ["-n", 3, "--tuning-items", 2]


@pytest.fixture(scope="module")
def calibrated(measure):
    return measure("calibrate", *SMALL)


def test_each_layer_is_left_out_and_three_sets_are_scored(calibrated):
    results = calibrated.results
    assert [each["layer"] for each in results["leave_one_out"]] == LAYERS
    assert all(each["loss"]["value"] != 0 for each in results["leave_one_out"])
    sets = {each["name"]: each["layers"] for each in results["held_out"]}
    assert sets == {"all layers": LAYERS, "chosen": results["chosen"], "hooks.layers": [1, 5]}
    assert calibrated.plots() == {"calibrate-accuracy.svg": 3, "calibrate-layers.svg": len(LAYERS)}


def test_the_last_line_printed_is_a_config_that_sets_the_chosen_layers(calibrated, measure, tmp_path):
    (tmp_path / "config.yaml").write_text(calibrated.process.stdout.splitlines()[-1].strip())
    again = measure("calibrate", *SMALL, "--config", tmp_path / "config.yaml").results
    assert again["recall_layers"] == again["chosen"] == calibrated.results["chosen"]
    assert again["leave_one_out"] == calibrated.results["leave_one_out"]


def test_with_any_loss_allowed_the_most_needed_layer_is_kept_alone(measure):
    results = measure("calibrate", *SMALL, plan={"calibrate": {"tolerance": 1000}}).results
    most_needed = max(results["leave_one_out"], key=lambda each: each["loss"]["value"])
    assert results["chosen"] == [most_needed["layer"]]
