"""Loaders that are alive together: only one runs at a time, a stop gives none of them anything, and none is left."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from streamflow.bench.run import heat
from streamflow.bench.run.heat import turn_lengths
from streamflow.bench.run.stopwatch import lulls
from tests.bench.racing import SHORT, SMALL, bench, still_alive, write_loader
from tests.conftest import need_program

BENCH = Path(__file__).parents[2] / "bench.py"
# A worker in a session of its own notes the time, whenever it is let run.
TICKS = """
    import subprocess
    code = "import sys, time\\nwhile True: print(time.monotonic(), flush=True); time.sleep(0.005)"
    subprocess.Popen([sys.executable, "-Sc", code], stdout=open(__file__ + ".ticks", "a"), start_new_session=True)
    try:
        yield from right(workload, 0.01)
    finally:
        open(__file__ + ".closed", "w").write(str(time.monotonic()))
"""
# Between naps that go on during a stop, it uses the CPU. Undisturbed, it can't pass one batch in 0.2 s.
NAPS = """
    for batch in right(workload, 0.18):
        end = time.thread_time() + 0.02
        while time.thread_time() < end:
            np.ones(10_000).sum()
        yield batch
"""


@pytest.fixture
def short_turns(monkeypatch):
    """Give short turns even to loaders that sleep, as they would get with enough busy threads beside."""
    monkeypatch.setattr(heat, "_MOSTLY_WAITING_CORES", -1)


def race(tmp_path, videos, *arguments):
    return bench(tmp_path, *arguments, "--no-baselines", "--videos", videos, *SMALL, "--seconds", 0.8, "--turn", 0.08)


def test_only_one_loader_runs_at_a_time_with_all_its_processes(tmp_path, videos, short_turns, monkeypatch):
    monkeypatch.setattr(heat, "_GAIN", np.inf)
    run = race(tmp_path, videos, *(write_loader(tmp_path, name, TICKS) for name in "ab"))
    assert [len(run.row(name).samples[0].turns) for name in "ab"] == [10, 10]
    ticks = sorted((float(at), name) for name in "ab" for at in (tmp_path / f"{name}.py.ticks").read_text().split())
    closed_at = min(float((tmp_path / f"{name}.py.closed").read_text()) for name in "ab")
    during = [name for at, name in ticks if at < closed_at]  # they clean up together
    changes = sum(map(str.__ne__, during, during[1:]))
    assert 15 <= changes <= 35 < len(during) / 4
    assert max(run.row("a").samples[0].waits_s) < 0.08 + run.row("a").wait_quantile(0.5) * 10


@pytest.mark.parametrize("looks_busy", [False, True])
def test_a_wait_that_ends_during_a_stop_is_no_gift(tmp_path, videos, request, monkeypatch, looks_busy):
    if looks_busy:
        request.getfixturevalue("short_turns")
        # Each of its naps then ends during the limit's turn, and the gift is far larger than any noise.
        monkeypatch.setattr(heat, "turn_lengths", lambda *_: [0.2, 0.03])
    (sample,) = race(tmp_path, videos, write_loader(tmp_path, "naps", NAPS)).row("naps").samples
    assert sample.unbroken
    assert sample.rate <= 40 / 0.2


def test_a_sleeping_step_is_never_stopped(tmp_path, videos, short_turns):
    run = race(tmp_path, videos, write_loader(tmp_path, "fast", "return right(workload, 0)"), "--step", 0.1)
    assert run.row("fast").samples[0].unbroken
    assert run.row("fast").rate <= 40 / 0.1


def test_a_burst_is_credited_to_the_time_before_it():
    came_at = np.array([1.0, 1.01, 1.02, 2.0, 2.01, 3.0])
    assert lulls(came_at, 3.05, 0.1, first=1, period=1).tolist() == [3, 5]
    assert lulls(came_at, 3.5, 0.1, first=1, period=3).tolist() == [3, 6]


def test_turns_keep_loaders_at_the_same_place_and_starve_none():
    fast, slow = turn_lengths(0.1, [200, 100], [50, 50])
    assert (200 * fast, fast + slow) == pytest.approx((100 * slow, 0.2))
    ahead, behind = turn_lengths(0.1, [100, 100], [60, 50])
    assert ahead < behind
    assert min(turn_lengths(0.1, [1e6, 100, 1], [10**7, 500, 5])) > 0.02


def test_the_gil_share_tells_python_from_work_that_releases_the_gil(tmp_path, videos):
    need_program("py-spy")
    work = "import hashlib\nfor batch in right(workload, 0):\n    {}\n    yield batch"
    holds = write_loader(tmp_path, "holds", work.format("sum(n * n for n in range(300_000))"))
    frees = write_loader(tmp_path, "frees", work.format("hashlib.sha256(bytes(2**25))"))
    run = bench(tmp_path, holds, frees, "--no-baselines", "--videos", videos, *SMALL, "--gil-seconds", 1)
    if run.row("holds").gil_share is None:
        pytest.skip("this system doesn't let py-spy read other processes")
    assert run.row("holds").gil_share > 0.7 > 0.4 > run.row("frees").gil_share
    assert "GIL share" in run.printed


@pytest.mark.parametrize("how", ["Ctrl-C", "kill", "kill the launcher too"])
def test_nothing_is_left_stopped_or_alive(tmp_path, videos, how):
    body = TICKS if how != "kill the launcher too" else TICKS.replace(", start_new_session=True", "")
    files = [write_loader(tmp_path, name, body) for name in "ab"]
    command = [sys.executable, BENCH, *SHORT, *files, "--no-baselines", "--videos", videos, *SMALL, "--seconds", "2"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while not (tmp_path / "b.py.ticks").exists() or not (tmp_path / "b.py.ticks").stat().st_size:
            assert process.poll() is None
            time.sleep(0.05)
        launcher, *_ = family = psutil.Process(process.pid).children(recursive=True)
        assert psutil.STATUS_STOPPED in [member.status() for member in family]
        if how == "kill the launcher too":
            launcher.kill()
        process.send_signal(signal.SIGINT if how == "Ctrl-C" else signal.SIGKILL)
        assert process.wait(30) == (130 if how == "Ctrl-C" else -signal.SIGKILL)
    psutil.wait_procs(family, 5)
    assert not still_alive(family)
