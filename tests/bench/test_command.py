import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from streamflow.bench.options import parse_options
from streamflow.bench.results import load_results
from streamflow.bench.run.loaders import ITEM_LOADERS
from tests.bench.racing import SHORT, SMALL, bench, still_alive, wait_until, write_loader

BENCH = Path(__file__).parents[2] / "bench.py"
STALLS_ONCE = """
    with open(__file__ + ".calls", "a") as calls:
        print(workload.workers, file=calls)
    if workload.workers == 2 and not os.path.exists(__file__ + ".stalled"):
        open(__file__ + ".stalled", "w").close()
        time.sleep(100)
    return right(workload, 0.02)
"""
MODELS = """
import time
import torch

def sleeper(workload):
    def step(frames):
        assert tuple(frames.shape) == workload.shape
        time.sleep(0.03)
    return step
"""


@pytest.mark.slow
def test_importing_the_package_is_light():
    code = "import sys, streamflow.bench; print({'torch', 'cv2', 'tqdm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=BENCH.parent, text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--frames", "8,x"], "'x' is not a whole number above 0"),
        (["--seconds", "nan"], "'nan' is not a number"),
        (["--stride", "2"], "--stride applies only to --workload clips"),
        (["--model", "gone.py:make"], "gone.py: there is no such file"),
        (["--scale", "720p"], "1280x720"),
        (["gone.py"], "gone.py: there is no such file"),
        (["--no-baselines"], "nothing to run"),
        (["--videos", "gone/*.mp4"], "no video matches"),
        (["--videos", __file__], "test_command.py"),
        (["--python", "threads=gone/python"], "--python threads names gone/python, and there is no such program"),
        (["--python", f"gone={sys.executable}"], "'gone', which is not among the loaders"),
        (["--against", sys.executable, "--model"], "no loader can have another"),
        (["--html", f"{__file__}/page.html"], "can't be written"),
    ],
)
def test_bad_input_gets_a_clear_error(tmp_path, arguments, words):
    run = bench(tmp_path, *arguments)
    assert run.status == 2
    assert words in run.errors


def test_flags_are_read_as_people_type_them():
    options = parse_options(["--workers", "1, 4,4,", "--scale", "1280X720", "--codec", "VP9", "--color", "RGB"], None)
    assert (options.workers, options.scale, options.codec, options.color) == ([1, 4], (1280, 720), "vp9", ["rgb"])


@pytest.mark.slow
def test_an_interrupted_sweep_keeps_its_results_leaves_nothing_and_goes_on(tmp_path, videos):
    file, scratch = write_loader(tmp_path, "stalls", STALLS_ONCE), tmp_path / "tmp"
    scratch.mkdir()
    arguments = [file, "--no-baselines", "--videos", videos, *SMALL, "--workers", "1,2"]
    command = [sys.executable, BENCH, *SHORT, *arguments, "--json", tmp_path / "partial.json"]
    with subprocess.Popen(command, env={**os.environ, "TMPDIR": str(scratch)}) as process:
        wait_until(Path(f"{file}.stalled").exists)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGTERM)
        assert process.wait(90) == 130
    assert not still_alive(family)
    assert not list(scratch.iterdir())
    partial = load_results(tmp_path / "partial.json")
    assert not partial.complete

    run = bench(tmp_path, *arguments)
    assert Path(f"{file}.calls").read_text().split() == ["1", "2", "2"]
    assert run.results.rows[1].samples == partial.rows[1].samples
    assert [row.counts for row in run.results.rows] == [True] * 4


@pytest.mark.slow
def test_the_model_row_splits_wait_from_step(tmp_path, videos):
    slow = write_loader(tmp_path, "slow", "return right(workload, 0.1)")
    size = ["--height", 32, "--width", 32, "--frames", 2, "--batch-size", 1]
    run = bench(tmp_path, slow, "--no-baselines", "--videos", videos, *size, "--model")
    assert run.row("slow").per_batch("wait_s") >= 0.1
    assert run.row("slow").per_batch("step_s") > 0 < run.row("model alone").per_batch("step_s")
    assert run.row("slow").mean("alone_rate") > 0 < run.row("model alone").mean("alone_rate")


@pytest.mark.slow
def test_a_users_own_step_gets_each_batch_and_is_part_of_the_speed(tmp_path, videos):
    (tmp_path / "models.py").write_text(MODELS)
    fast = write_loader(tmp_path, "fast", "return right(workload)")
    run = bench(
        tmp_path, fast, "--no-baselines", "--videos", videos, *SMALL, "--model", f"{tmp_path}/models.py:sleeper"
    )
    assert run.row("fast").per_batch("step_s") >= 0.03
    assert run.row("fast").per_batch("seconds") >= 0.03


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [["--item", "sha256"], ["--item", "getitems", "--collate", "concatenate", "--step", 0.002]], ids=str
)
def test_overhead_is_measured_without_video_beside_dataloader_and_spdl(tmp_path, flags):
    run = bench(tmp_path, "--workload", "items", "--batch-size", 4, *flags)
    outcomes = {row.loader: row.counts or row.status == "not installed" or row.problem for row in run.results.rows}
    assert outcomes == {loader.name: True for loader in ITEM_LOADERS}
    assert "µs an item" in run.printed
    assert all(row.per_batch("step_s") >= row.numbers["step"] for row in run.results.rows if row.counts)
