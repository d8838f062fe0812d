"""A version 1 checkpoint goes on as the run that wrote it did.

The binary of commit 3489e5a ran FLAGS on `prose.txt`. `checkpoint.bin` is that run's after step 10, and
`unbroken-report.json` its report. Neither is ever made again.
"""

import json
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from support import jobs, run

STORED = Path(__file__).parent / "fixtures/checkpoint-1"
UNBROKEN = json.loads((STORED / "unbroken-report.json").read_text())
FLAGS = {"steps_a": 4, "steps_b": 3, "steps_c": 9, "context": 24, "long_context": 40, "seed": 5}
FLAGS |= {"held_out_tokens": 48, "curve_tokens": 24, "warm_up": 3, "weight_decay": 0.1}


def assert_unbroken(report: dict):
    for found, expected in zip(*(own["steps"] + own["curve"] for own in (report, UNBROKEN)), strict=True):
        assert found == {
            key: own if key == "phase" else own and pytest.approx(own, rel=1e-4) for key, own in expected.items()
        }


@pytest.fixture
def job(tmp_path) -> Path:
    tokenizer = Tokenizer.from_file(str(STORED / "teacher/tokenizer.json"))
    config = json.loads((STORED / "teacher/config.json").read_text())
    tokens = [*tokenizer.encode((STORED / "prose.txt").read_text()).ids, config["eos_token_id"]]
    streams, models = (tokens[:-34], tokens[-34:]), (STORED / "teacher", STORED / "student")
    return jobs.distillation(tmp_path, *models, streams, lead=config["bos_token_id"], **FLAGS)


def test_it_resumes_with_the_losses_of_the_unbroken_run(job, capsys):
    (job.parent / "out").mkdir()
    shutil.copy(STORED / "checkpoint.bin", job.parent / "out")
    assert_unbroken(jobs.distil(job))
    assert "resuming after step 10" in capsys.readouterr().out


def test_the_command_takes_it_for_its_own_run(tmp_path):
    shutil.copy(STORED / "checkpoint.bin", tmp_path)
    files = ["--teacher", STORED / "teacher", "--student", STORED / "student", "--data", STORED / "prose.txt"]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in FLAGS.items()]
    done = run("student", "distill", *files, *flags, "--device=cpu", "--out", tmp_path)
    assert "resuming after step 10" in done.stdout, done.stderr
    assert_unbroken(json.loads((tmp_path / "report.json").read_text()))


def test_a_new_run_has_those_losses_too(job):
    assert_unbroken(jobs.distil(job))
