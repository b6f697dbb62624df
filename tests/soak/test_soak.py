import dataclasses
import subprocess
import sys
import threading
from pathlib import Path

import pytest

if sys.platform != "linux":
    pytest.skip("the soak reads /proc", allow_module_level=True)

from tests.soak import cases, census, trial
from tests.soak.reading import Consumer


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_short_soak_finds_nothing():
    count = len(cases.FAULTS)
    command = [sys.executable, "-m", "tests.soak", "--seed", "1", "--cases", str(count)]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert " cases, 0 with findings" in result.stdout


@pytest.mark.parametrize(
    "spoil",
    [lambda items: items.pop(), lambda items: items.append(items[-1]), lambda items: items.reverse()],
    ids=["lost", "twice", "out of order"],
)
def test_the_soak_notices_wrong_items(spoil, tmp_path, monkeypatch):
    (tmp_path / "footage/videos").mkdir(parents=True)
    case = dataclasses.replace(
        cases.draw(0, 0), source="numbers", head=cases.Step("head", "thread", 2), steps=(), cache=False, stop="end"
    )
    read = Consumer.read
    monkeypatch.setattr(Consumer, "read", lambda self, *rest: (read(self, *rest), spoil(self.items)))
    with pytest.raises(AssertionError, match=r"item \d+ is|and no error"):
        trial.Trial(case, tmp_path / "footage", tmp_path).run()


def test_the_soak_notices_leaks(monkeypatch):
    monkeypatch.setattr(census, "_SETTLING_S", 0)
    before, timer = census.take(), threading.Timer(60, print)
    timer.start()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE):
        leaks = census.leaks_since(before)
    timer.cancel()
    assert {"threads", "processes", "descriptors"} <= set(leaks)
