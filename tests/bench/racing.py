"""Running the benchmark in tests: small videos, short runs, and loaders written for the purpose."""

import contextlib
import io
import textwrap
import time
from typing import NamedTuple

import psutil

from streamflow.bench import main
from streamflow.bench.results import Results, Row, TimedRun, load_results
from tests.footage import make_video

SHORT = ["--seconds", "0.05", "--warmup", "0", "--repeats", "1", "--device", "cpu"]
SMALL = ["--height", "48", "--width", "64"]

# `right(workload)` yields the right batches at next to no cost, so that a test's own sleeps set the pace.
PRELUDE = """
import functools, itertools, os, sys, time
import av
import numpy as np

@functools.cache
def whole(path, height, width, pixels):
    with av.open(path) as file:
        return np.stack([np.atleast_3d(f.reformat(width, height, pixels).to_ndarray()) for f in file.decode(video=0)])

def right(workload, pause=0.002, move=lambda number, indices: indices):
    pixels = "gray" if workload.color == "gray" else "rgb24"
    for number, batch in enumerate(workload.batches):
        videos = [whole(clip.path, workload.height, workload.width, pixels) for clip in batch]
        clips = [video.take(move(number, np.array(c.indices)), 0, mode="wrap") for video, c in zip(videos, batch)]
        time.sleep(pause)
        yield np.stack(clips, workload.layout.index("B"))
"""


class Run(NamedTuple):
    status: int
    printed: str
    errors: str
    results: Results | None

    def row(self, loader, workload=None):
        (row,) = (row for row in self.results.rows if row.loader == loader and workload in (None, row.workload))
        return row


def make_videos(folder, extension="mp4", **options):
    for number, (frames, rate) in enumerate([(70, 25), (95, 30), (64, 12)]):
        make_video(folder / f"clip {number}.{extension}", frames, rate=rate, start=200 * number, **options)
    return folder


def write_loader(folder, name, body):
    path = folder / f"{name}.py"
    path.write_text(f"{PRELUDE}\ndef build(workload):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n")
    return path


def bench(folder, *arguments):
    stored = folder / "results.json"
    stored.unlink(missing_ok=True)
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(io.StringIO()) as errors:
        status = main([*SHORT, "--json", str(stored), *map(str, arguments)])
    return Run(status, printed.getvalue(), errors.getvalue(), load_results(stored) if stored.exists() else None)


def wait_until(done, limit_s=90):
    deadline = time.monotonic() + limit_s
    while not done():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def still_alive(processes):
    """An orphan that has died stays listed until the system's first process reaps it."""
    alive = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            alive += [process] * (process.status() != psutil.STATUS_ZOMBIE)
    return alive


def row_of(loader, rates, *, role="baseline", setting="", **fields):
    numbers = {"batch_size": 4, "frames": 10, "height": 8, "width": 8, "color": "rgb", "workers": None}
    numbers["workers"] = int(setting.split()[-1]) if setting else None
    samples = [TimedRun(rate, 10, 1.0, 0.6, 0.4, 1.5, [0.01, 0.05, 0.2], 0.1, 2**27) for rate in rates]
    return Row(loader, role, loader == "threads", "streams", "streams", setting, numbers, samples=samples, **fields)


def results_of(*rows, device="cpu"):
    machine = {"CPU": "Some CPU", "cores": "2", "GPU": "none"}
    settings = {"seconds": 1.0, "warmup": 1.0, "repeats": 3, "model": None, "device": device}
    return Results("bench.py", "2026-01-01", machine, {"torch": "2"}, settings, {}, list(rows), complete=True)
