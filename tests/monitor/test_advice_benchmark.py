"""The advice benchmark runs, and does what the words say. Its figures depend on the machine, so none is judged."""

import re

import pytest

from streamflow.bench.advice import work
from streamflow.bench.advice.cases import CASES
from streamflow.bench.advice.command import main
from streamflow.bench.advice.scenario import Scenario, call, follow
from streamflow.engine.stats.findings import Cause

RECIPE = Scenario((call("source", range(9)), call("map", abs, name="a"), call("batch", size=2)), step=len)


def test_the_command_runs_the_named_cases_of_each_kind(capsys):
    assert main(["train-waiting", "live-frames", "serve-wait*", "--seconds", "0.2"]) == 0
    rows = re.findall(r"^([\w-]+): [\d,]+/s\. Planted: slow, workers\. Named: \w+", capsys.readouterr().out, re.M)
    assert rows == ["train-waiting", "live-frames", "serve-waiting"]


def test_a_case_that_does_not_exist_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["train-nothing"])
    assert "there is no case 'train-nothing'" in capsys.readouterr().err


def test_every_cause_is_planted():
    assert {case.cause for case in CASES.values()} == {cause.value for cause in Cause}


def test_advice_is_carried_out_by_its_words(tmp_path):
    changed = follow("""Give 'a' executor="process" and workers=3, and give batch() size=8.""", RECIPE, tmp_path)
    assert [each.options for each in changed.calls] == [
        {},
        {"name": "a", "executor": "process", "workers": 3},
        {"size": 8},
    ]
    moved = follow("Move its work into a map() with workers=5.", RECIPE, tmp_path)
    assert (moved.calls[-1], moved.step) == (call("map", len, workers=5), work.same)


@pytest.mark.parametrize("step", ["Give it more workers.", "Give 'b' workers=2."])
def test_advice_that_cannot_be_carried_out_is_not_passed_over(step, tmp_path):
    with pytest.raises(LookupError):
        follow(step, RECIPE, tmp_path)
