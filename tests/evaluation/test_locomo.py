"""`ws-host eval locomo`, on two made-up conversations in LoCoMo's format."""

import json

import pytest

from support import run


def conversation(first: str, second: str, pet: str) -> dict:
    def turn(number, speaker, text):
        return {"speaker": speaker, "dia_id": number, "text": text}

    def question(text, answer, category, *evidence):
        return {"question": text, "answer": answer, "category": category, "evidence": evidence}

    return {
        "speaker_a": first,
        "speaker_b": second,
        "session_1_date_time": "1:56 pm on 8 May, 2023",
        "session_1": [turn("D1:1", first, "Hi! Any news?"), turn("D1:2", second, f"I adopted a {pet} today. And you?")],
        "session_2_date_time": "9:05 am on 21 June, 2023",
        "session_2": [turn("D2:1", first, "Granite is an igneous rock.")],
        "session_3_date_time": "9:05 am on 22 June, 2023",
        "qa": [
            question(f"Which pet did {second} adopt?", pet, 4, "D1:2"),
            question(f"In which year did {second} adopt a {pet}?", 2023, 2, "D1:2", "D2:1"),
            question("Who is missing?", "nobody", 1, "D9:9"),
            {"question": "What did nobody say?", "adversarial_answer": "x", "category": 5, "evidence": ["D1:1"]},
        ],
    }


@pytest.fixture
def evaluate(tiny_llama, tmp_path):
    def evaluate(*contents, flags=()):
        files = [tmp_path / f"{number}.json" for number in range(len(contents))]
        for file, content in zip(files, contents, strict=True):
            file.write_text(json.dumps(content))
        return run("eval", "locomo", *files, "--model", tiny_llama, "--device", "cpu", "--out", tmp_path, *flags)

    return evaluate


def test_evidence_recall_and_the_four_conditions_are_reported(evaluate, tmp_path):
    done = evaluate(conversation("Ada", "Ben", "kitten"), conversation("Cleo", "Dan", "tortoise"))
    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "locomo.json").read_text())
    assert [each["evidence_recall"] for each in results["questions"]] == [1, 0.5] * 2
    assert results["evidence_recall"]["value"] == 75 and "75.0" in done.stdout
    for each in results["questions"]:
        replies = {answer["arm"]: answer["reply"] for answer in each["answers"]}
        assert list(replies) == ["no-memory", "latent-recall", "text-in-prompt", "wrong-memory"]
        assert replies["latent-recall"] != replies["no-memory"]
        assert (each["recalled"][0]["time"], each["recalled"][-1]["role"]) == (1683554160, "assistant")


def test_the_authors_list_is_read_and_the_answers_can_be_skipped(evaluate, tmp_path):
    fields = conversation("Ada", "Ben", "kitten")
    assert evaluate([{"qa": fields.pop("qa"), "conversation": fields}], flags=["-n", 0]).returncode == 0
    assert [each["answers"] for each in json.loads((tmp_path / "locomo.json").read_text())["questions"]] == [[], []]


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"qa": []}, "expected a question"), ({"session_1_date_time": "May"}, "`session_1_date_time`: expected a time")],
)
def test_a_bad_file_is_named_with_its_cause(evaluate, change, cause):
    done = evaluate(conversation("Ada", "Ben", "kitten") | change)
    assert done.returncode == 1 and "0.json" in done.stderr and cause in done.stderr
