"""An episode's fields as other programs write them: read if there is no doubt, and otherwise refused by name."""

import json

import pytest

from support import run

# The field, its value in the file, and its value in an export.
SPELLINGS = [
    ("time", 1709640000.25, 1709640000),
    ("time", "1709640000", 1709640000),
    ("time", "2024-03-05T13:00:00+01:00", 1709640000),
    ("time", "2024-03-05T12:00:00.5Z", 1709640000),
    ("time", "2024-03-05T12:00:00+0000", 1709640000),
    ("time", "2024-03-05 13:00:00+01", 1709640000),
    ("tags", None, []),
    ("tags", "ferry", ["ferry"]),
    ("goal", None, ""),
    ("importance", "0.25", 0.25),
    ("importance", None, 0.5),
    ("recalls", 3.0, 3),
    ("kind", "Summary", "summary"),
    ("version", "2", 2),
]


def imported(folder, fields: list[dict]):
    lines = [json.dumps({"outcome": f"Fact number {index}."} | each) for index, each in enumerate(fields)]
    (folder / "in.jsonl").write_text("\n".join(lines))
    return run("memory", "import", folder / "in.jsonl", "--namespace", "notes", "--data", folder)


def test_a_value_that_leaves_no_doubt_is_read(tmp_path):
    done = imported(tmp_path, [{field: written} for field, written, _ in SPELLINGS])
    assert done.returncode == 0, done.stderr
    rows = map(json.loads, run("memory", "export", "--data", tmp_path).stdout.splitlines())
    assert [(field, written, row[field]) for (field, written, _), row in zip(SPELLINGS, rows, strict=True)] == SPELLINGS


@pytest.mark.parametrize(
    ("field", "value"),
    [("time", "03/05/2024"), ("time", 1709640000250.5), ("tags", "a, b"), ("importance", "NaN"), ("recalls", 2.5)],
)
def test_a_value_in_doubt_is_refused_with_its_line_and_field(tmp_path, field, value):
    done = imported(tmp_path, [{}, {field: value}])
    assert done.returncode == 1 and field in done.stderr.partition("line 2: ")[2], done.stderr
