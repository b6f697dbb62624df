"""A loader's processes: they are stopped as one, their memory and GIL are seen, and none is left."""

import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from streamflow.bench.inside.family import ProcessFamily, end_families
from tests.bench.racing import SHORT, SMALL, bench, still_alive, wait_until, write_loader
from tests.conftest import need_program

pytestmark = pytest.mark.slow

BENCH = Path(__file__).parents[2] / "bench.py"
# A worker in a session of its own notes the time, whenever it is let run.
TICKS = """
    import subprocess
    code = "import sys, time\\nwhile True: print(time.monotonic(), flush=True); time.sleep(0.005)"
    subprocess.Popen([sys.executable, "-Sc", code], stdout=open(__file__ + ".ticks", "a"), start_new_session=True)
    yield from right(workload, 0.01)
"""
# Two workers write 64 MiB of shared memory that the loader's own process never touches, and each 16 MiB of its own.
SHARES = """
    import mmap
    ring, (reading, writing) = np.frombuffer(mmap.mmap(-1, 64 << 20), np.uint8), os.pipe()
    for _ in range(2):
        if not os.fork():
            ring[:], own = 1, np.ones(16 << 20, np.uint8)
            os.write(writing, b".")
            time.sleep(600)
        os.read(reading, 1)
    return right(workload)
"""


def test_a_stop_reaches_a_worker_that_has_left_the_group():
    program = "import os, time\nif not os.fork(): os.setsid(); print(flush=True)\ntime.sleep(600)"
    with subprocess.Popen([sys.executable, "-Sc", program], stdout=subprocess.PIPE, start_new_session=True) as leader:
        family = ProcessFamily(leader.pid)
        try:
            leader.stdout.readline()
            assert family.look_for_members()
            for how, stopped in ((signal.SIGSTOP, 2), (signal.SIGCONT, 0)):
                family.send(how)
                wait_until(lambda n=stopped: [each.status() for each in family.members].count("stopped") == n)
        finally:
            end_families([family])
    wait_until(lambda: not family.is_alive)


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux tells what is shared")
def test_memory_that_workers_share_counts_once_and_python_and_torch_not_at_all(tmp_path, videos):
    files = write_loader(tmp_path, "shares", SHARES), write_loader(tmp_path, "plain", "return right(workload)")
    run = bench(tmp_path, *files, "--no-baselines", "--videos", videos, *SMALL)
    shares, plain = (run.row(name).mean("memory_bytes") / 2**20 for name in ("shares", "plain"))
    assert 64 + 2 * 16 - 5 < shares - plain < 64 + 2 * 16 + 20
    assert plain < 64


def test_the_gil_is_sampled_from_outside(tmp_path, videos):
    need_program("py-spy")
    holds = write_loader(
        tmp_path, "holds", "for batch in right(workload, 0.01):\n    sum(range(300_000))\n    yield batch"
    )
    run = bench(tmp_path, holds, "--no-baselines", "--videos", videos, *SMALL, "--gil-seconds", 1)
    if run.row("holds").gil_share is None:
        pytest.skip("this system doesn't let py-spy read other processes")
    assert 0 < run.row("holds").gil_share <= 1
    assert "GIL share" in run.printed


@pytest.mark.parametrize("how", ["Ctrl-C", "kill", "kill the launcher too"])
def test_nothing_is_left_stopped_or_alive(tmp_path, videos, how):
    body = TICKS if how != "kill the launcher too" else TICKS.replace(", start_new_session=True", "")
    files = [write_loader(tmp_path, name, body) for name in "ab"]
    command = [sys.executable, BENCH, *SHORT, *files, "--no-baselines", "--videos", videos, *SMALL, "--seconds", "2"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        wait_until(lambda: (tmp_path / "b.py.ticks").exists() and (tmp_path / "b.py.ticks").stat().st_size)
        launcher, *_ = family = psutil.Process(process.pid).children(recursive=True)
        assert psutil.STATUS_STOPPED in [member.status() for member in family]
        if how == "kill the launcher too":
            launcher.kill()
        process.send_signal(signal.SIGINT if how == "Ctrl-C" else signal.SIGKILL)
        assert process.wait(90) == (130 if how == "Ctrl-C" else -signal.SIGKILL)
    wait_until(lambda: not still_alive(family))
