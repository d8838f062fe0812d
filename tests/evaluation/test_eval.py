"""`ws-host eval`."""

import pytest

TASKS = ["past-window", "across-requests", "changing-facts", "agent-loop"]
CONDITIONS = ["no-memory", "full-context", "text-retrieval", "latent-recall", "wrong-episode", "hooked-layers"]
SMALL = {"eval": {"n": 2, "distractors": 4, "call_budget": 4}}


@pytest.fixture(scope="module")
def whole(measure):
    return measure("eval", plan=SMALL)


def by_condition(measured, task):
    [found] = [each for each in measured.results["tasks"] if each["task"] == task]
    return {result["condition"]: result for result in found["conditions"]}


def test_every_task_is_shown_under_every_condition(whole):
    assert [task["task"] for task in whole.results["tasks"]] == TASKS
    for task in TASKS:
        results = by_condition(whole, task)
        assert list(results) == CONDITIONS
        for result in results.values():
            success = result["success"]
            assert len(result["trials"]) == 2
            assert 0 <= success["low"] <= success["value"] < success["high"] <= 100
    assert whole.plots() == {f"eval-{task}.svg": len(CONDITIONS) for task in TASKS}
    assert all(name in whole.page and name in whole.process.stdout for name in TASKS + CONDITIONS)


def test_a_random_model_misses_the_targets_for_gain(whole):
    gains = [check for check in whole.results["checks"] if check["target"].startswith("recall gains")]
    assert [(check["task"], check["met"]) for check in gains] == [(task, False) for task in TASKS]


def test_the_window_evicts_in_every_condition_but_full_context(whole):
    for condition, result in by_condition(whole, "past-window").items():
        assert (result["evicted_tokens"] > 0) == (condition != "full-context"), condition


@pytest.mark.parametrize("task", TASKS[:3])
def test_text_and_latent_recall_show_the_same_finds_and_only_text_costs_prompt_tokens(whole, task):
    results = by_condition(whole, task)
    none, text, latent = results["no-memory"], results["text-retrieval"], results["latent-recall"]
    assert latent["retrieval"]["value"] > 0 and none["retrieval"] is None
    found = [[trial["attempts"][0]["recalled"] for trial in result["trials"]] for result in (text, latent)]
    assert found[0] == found[1]
    assert latent["prompt_tokens"] == none["prompt_tokens"] < text["prompt_tokens"]
    assert latent["virtual_entries"] > 0 == text["virtual_entries"] == none["virtual_entries"]


def test_the_wrong_episode_is_read_and_lacks_the_answer(whole):
    for trial in by_condition(whole, "across-requests")["wrong-episode"]["trials"]:
        [attempt] = trial["attempts"]
        assert attempt["virtual_entries"] > 0 and attempt["expected"] not in attempt["recalled"][0]


def test_a_failing_agent_retries_until_its_budget_is_spent(whole):
    for result in by_condition(whole, "agent-loop").values():
        assert [(len(trial["attempts"]), trial["retries"]) for trial in result["trials"]] == [(4, 3)] * 2


def test_a_seed_repeats_its_trials_and_tuning_or_another_seed_does_not(whole, measure):
    def trials(*flags):
        subset = measure("eval", "--only", "across-requests", "--conditions", "wrong-episode", *flags, plan=SMALL)
        assert [task["task"] for task in subset.results["tasks"]] == ["across-requests"]
        [result] = by_condition(subset, "across-requests").values()
        return result["trials"]

    first = by_condition(whole, "across-requests")["wrong-episode"]["trials"]
    assert trials() == first
    assert trials("-n", 1) == first[:1]
    assert first != trials("--tuning") != trials("--seed", 2) != first


@pytest.mark.parametrize(
    ("flags", "plan", "cause"),
    [
        (["-n", 0], {}, "eval.n: expected 1 to"),
        ([], {"eval": {"items": 3}}, "unknown field `items`"),
        ([], {"eval": {"call_budget": 2}}, "eval.call_budget: expected 3 to"),
        (["--set", "hooks.enabled=false"], {}, "nothing to measure"),
    ],
)
def test_a_bad_plan_is_refused_by_name(measure, flags, plan, cause):
    assert cause in measure("eval", *flags, plan=plan, status=1).process.stderr
