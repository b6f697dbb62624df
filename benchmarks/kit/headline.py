"""The ten rows of the headline: their inputs, their race, and one row by CPU time."""

import argparse
import functools
import itertools
import resource
import runpy
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.kit.bench import Bench
from streamflow.bench import main as race
from streamflow.bench.command import INTERRUPTED, encoding_for
from streamflow.bench.inside.consumer import uploads
from streamflow.bench.options import parse_options
from streamflow.bench.run.loaders import packaged_folder
from streamflow.bench.workloads import limit
from streamflow.bench.workloads.builder import WorkloadBuilder
from streamflow.bench.workloads.cases import sweep
from streamflow.bench.workloads.videos import BenchVideo, gather
from streamflow.video.index.store import load_index


class HeadlineRow(NamedTuple):
    title: str
    target: float  # against the best peer


ROWS = {
    "sequences-256": HeadlineRow("In order, 256×256", 1.05),
    "sequences-454": HeadlineRow("In order, 454×256 to 224×224", 1.4),
    "streams-720p": HeadlineRow("Streams, 720p to gray", 1.1),
    "clips-454": HeadlineRow("Random clips, H.264", 1.65),
    "clips-unopened": HeadlineRow("Random clips, files never opened", 1.55),
    "clips-hevc": HeadlineRow("Random clips, HEVC", 1.5),
    "clips-av1": HeadlineRow("Random clips, SVT-AV1", 1.55),
    "clips-vp9": HeadlineRow("Random clips, VP9", 1.3),
    "upload-5min": HeadlineRow("Video(bytes), 16 frames of 5 min", 1.6),
    "upload-25s": HeadlineRow("Video(bytes), 64 frames of 25 s", 1.5),
}
LOADERS = ("threads", "torchcodec", "spdl", "decord2", "shared_memory", "kohakuclip")
_QUICK = ["--length", "3", "--warmup", "0", "--gil-seconds", "0", "--copies", "1"]
_WARM_BATCHES = 2
_UNTIMED_S = 3.0  # a first guess at what each loader takes to start, warm up and be checked
_MOST_SECONDS = 8.0


def videos_of(bench: Bench, row: str) -> list[BenchVideo]:
    encoding = encoding_for(sweep([row], {})[0], parse_options(_QUICK * bench.quick, None))
    return gather(bench.footage, encoding, 0, bench.scratch)[0]


def race_rows(bench: Bench, rows: Sequence[str], options: argparse.Namespace, figures: Path) -> int:
    """Race each row by itself, so that any can be taken again. Without `--seconds`, they share `--minutes`."""
    flags = ["--preset", "headline", "--repeats", "1", "--device", "cpu"]
    flags += _QUICK if bench.quick else ["--warmup", "0.3", "--gil-seconds", "2"]
    flags += [f"--python=torchcodec={bench.peer_python}"] * bool(bench.peer_python)
    flags += [f"--python={pair}" for pair in options.python if pair.partition("=")[0] in LOADERS]
    flags += [f"--against={options.against}"] * bool(options.against)
    flags += ["--videos", *bench.footage] if bench.footage else []
    sides, status, untimed_s = 1 + len(LOADERS) + bool(options.against), 0, list[float]()
    deadline = time.monotonic() + 60 * options.minutes
    for done, row in enumerate(rows):
        began_at = time.monotonic()
        spare_s = (deadline - began_at) / (len(rows) - done) - statistics.fmean(untimed_s or [_UNTIMED_S * sides])
        seconds = bench.seconds if options.seconds or bench.quick else min(max(spare_s / sides, 1), _MOST_SECONDS)
        timing = ["--workload", row, "--seconds", f"{seconds:.2f}", "--out", str(figures / row)]
        status = max(status, race([*LOADERS, *flags, *timing], "python bench.py"))
        if status == INTERRUPTED:
            break
        untimed_s.append(time.monotonic() - began_at - seconds * sides)
    return status


def cost_of_row(bench: Bench, row: str, batches: int) -> None:
    """Read one row in this very process, where a profiler sees it, and set its CPU time against bare decoding."""
    (case,), loader = sweep([row], {}), runpy.run_path(str(packaged_folder() / "threads.py"))
    builder = WorkloadBuilder(case, videos_of(bench, row), "cpu")
    unopened = case.never_seen and case.workload != "upload"
    workload: Any = replace(builder, copies_folder=bench.scratch if unopened else None).workload(batches)
    bare: Any = builder.workload(batches)
    read: Callable[[Any], Iterable[Any]] = loader["build"]
    if case.workload == "upload":
        read = functools.partial(uploads, loader["read_upload"])
    for _ in read(builder.workload(1 if case.workload == "upload" else _WARM_BATCHES)):  # imports, and the indexes
        pass
    for path in bare.videos:
        load_index(path)
    decoder, spans = limit.BareDecoder(), limit.packet_spans(bare)
    sides = {
        "streamflow": lambda: read(workload),
        "bare decoding": lambda: itertools.chain.from_iterable(decoder.decode(span, sys.maxsize) for span in spans),
    }
    costs = {name: _cost(side) for name, side in sides.items()}
    frames, least = batches * builder.batch_units, sum(costs["bare decoding"][:2])
    cells = [
        [
            name,
            f"{1e3 * user / frames:.3f}",
            f"{1e3 * system / frames:.3f}",
            f"{faults / frames:.1f}",
            f"{least / (user + system):.2f}",
        ]
        for name, (user, system, faults) in costs.items()
    ]
    header = ["for one frame", "user ms", "system ms", "page faults", "of bare decoding"]
    bench.table(f"{row}: {frames:,} frames", header, cells)


def _cost(side: Callable[[], Iterable[Any]]) -> tuple[float, float, int]:
    before = resource.getrusage(resource.RUSAGE_SELF)
    for _ in side():
        pass
    after = resource.getrusage(resource.RUSAGE_SELF)
    return after.ru_utime - before.ru_utime, after.ru_stime - before.ru_stime, after.ru_minflt - before.ru_minflt
