"""The live benchmark: streamflow beside one OpenCV thread for each camera. Run `python -m streamflow.bench.live`."""

import argparse
import contextlib
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import av
import numpy as np

from streamflow.bench.live.cameras import Publisher, RtspServer
from streamflow.bench.live.overlap import compare_overlap
from streamflow.bench.live.trial import READERS, LiveFigures, LiveTrial, run_trials
from streamflow.bench.machine import describe_machine, installed_versions
from streamflow.bench.ratios import ratio_of_turns
from streamflow.bench.workloads.sample import camera_bit_rate, scene
from streamflow.errors import StreamflowError, UsageError
from streamflow.video import native

Runs = dict[tuple[str, str], list[LiveFigures]]  # by consumer and reader

_WIDTH, _HEIGHT, _RATE = 640, 360, 15
_KEYFRAMES, _FRAMES = 15, 60
_TOO_SLOW = 5
_SLICE_S = 0.25


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m streamflow.bench.live", description=__doc__)
    parser.add_argument("--cameras", type=int, default=8, help="how many, each 360p H.264 at 15 fps (default 8)")
    parser.add_argument("--source", choices=("rtsp", "files"), default="rtsp", help="rtsp needs mediamtx on the PATH")
    parser.add_argument("--size", type=int, default=224, help="the side of the RGB frames; 0 keeps 360p (default 224)")
    parser.add_argument("--interpolation", choices=("area", "bilinear"), default="area", help="of that resize")
    parser.add_argument("--consumer", choices=("fast", "slow", "both"), default="both")
    parser.add_argument("--cpu", action="store_true", help="compare CPU time alone, with both readers on at once")
    parser.add_argument("--overlap", action="store_true", help="instead, time slow stages with one worker and several")
    parser.add_argument("--seconds", type=float, default=10, help="the length of each timed run (default 10)")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each reader, in turns (default 3)")
    options = parser.parse_args(argv)
    if min(options.cameras, options.repeats) < 1 or options.size < 0 or not 0.1 <= options.seconds <= 86400:
        parser.error("--cameras and --repeats must be from 1 up, --size from 0, and --seconds from 0.1")
    try:
        lines = _overlap(options) if options.overlap else _compare_cpu(options) if options.cpu else _race(options)
    except StreamflowError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(f"{options.cameras} cameras ({options.source}), H.264 {_WIDTH}×{_HEIGHT} at {_RATE} fps")
    print(", ".join(f"{key} {value}" for key, value in (describe_machine([]) | _versions()).items()))
    print(f"streamflow uses {native.describe()}", *lines, sep="\n")
    return 0


def _slow_step_s(cameras: int) -> float:
    return _TOO_SLOW / (cameras * _RATE)


def _versions() -> dict[str, str]:
    return {name: version for name, version in installed_versions().items() if name in ("Python", "PyAV", "OpenCV")}


def _race(options: argparse.Namespace) -> list[str]:
    steps = {"fast": 0.0, "slow": _slow_step_s(options.cameras)}
    resize = options.size or None, options.interpolation
    runs: Runs = {}
    with _cameras(options.cameras, options.source) as cameras:
        for repeat in range(options.repeats):
            for consumer in steps if options.consumer == "both" else [options.consumer]:
                for reader in list(READERS)[:: -1 if repeat % 2 else 1]:
                    trial = LiveTrial(reader, cameras, *resize, steps[consumer], options.seconds)
                    runs.setdefault((consumer, reader), []).extend(run_trials([trial]))
    resized = f"Resized with {options.interpolation} interpolation" if options.size else "Not resized"
    method = f"Medians of {options.repeats} runs of {options.seconds:g} s, each in a new process"
    return [resized, method, "", *table(runs)]


def _overlap(options: argparse.Namespace) -> list[str]:
    with _cameras(options.cameras, options.source) as cameras:
        return [f"One run of {options.seconds:g} s each", "", *compare_overlap(cameras, options.seconds)]


def _compare_cpu(options: argparse.Namespace) -> list[str]:
    """Cameras can't be stopped for turns. So both readers take the same frames at once, and share every slow moment."""
    lines = [
        f"{options.repeats} runs of {options.seconds:g} s, with both readers on at once and a fast consumer",
        "",
        f"{'CPU ms a frame':<22}{'  '.join(READERS)}  ratio",
    ]
    resizes: list[Any] = [(None, "area"), *((options.size, kind) for kind in ("area", "bilinear") if options.size)]
    with _cameras(options.cameras, options.source) as cameras:
        for size, kind in resizes:
            trials = [LiveTrial(reader, cameras, size, kind, 0.0, options.seconds, False) for reader in READERS]
            ours, peer = np.concatenate([shared_slices(run_trials(trials)) for _ in range(options.repeats)], axis=1)
            costs = [1000 * cpu_s / frames for cpu_s, frames in (ours.sum(axis=0), peer.sum(axis=0))]
            cells = "  ".join(f"{cost:{len(reader)}.2f}" for cost, reader in zip(costs, READERS, strict=True))
            name = f"{kind} to {size}×{size}" if size else "no resize"
            lines.append(f"{name:<22}{cells}  {ratio_of_turns(costs[0] / costs[1], ours, peer)}")
    return lines


def shared_slices(runs: Sequence[LiveFigures]) -> Any:
    """Return each reader's CPU seconds and frames, in slices of the time for which all were measured."""
    marks = [np.array(run.marks).T for run in runs]
    start, end = max(times[0] for times, _, _ in marks), min(times[-1] for times, _, _ in marks)
    if end - start < 2 * _SLICE_S:
        raise UsageError("the readers were hardly on at the same time: raise --seconds")
    borders = np.linspace(start, end, round((end - start) / _SLICE_S) + 1)
    # A frame that was decoded and then dropped cost CPU time too.
    slices = [
        [np.diff(np.interp(borders, times, each)) for each in (cpu_s, frames * run.decoded_fps / run.delivered_fps)]
        for run, (times, frames, cpu_s) in zip(runs, marks, strict=True)
    ]
    return np.array(slices).swapaxes(1, 2)


@contextlib.contextmanager
def _cameras(count: int, source: str) -> Iterator[dict[str, str]]:
    names = [f"camera-{number}" for number in range(count)]
    program = shutil.which("mediamtx")
    if source == "rtsp" and program is None:
        raise UsageError("mediamtx, the RTSP server, is not on the PATH. Install it, or pass --source files")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        video = _film(folder / "camera.mp4")
        if source == "files" or program is None:
            yield dict.fromkeys(names, str(video))
            return
        server = stack.enter_context(RtspServer(program, folder))
        for number, name in enumerate(names):
            stack.enter_context(Publisher(server.url(name), video, rate=_RATE, phase=number / count))
        yield {name: server.url(name) for name in names}


def _film(path: Path) -> Path:
    """Encode as a camera does: no B-frames, and a steady bit rate."""
    options = {
        "preset": "veryfast",
        "bf": "0",
        "g": str(_KEYFRAMES),
        "b": str(camera_bit_rate((_WIDTH, _HEIGHT), _RATE)),
    }
    with av.open(f"file:{path}", "w") as file:
        stream: Any = file.add_stream("libx264", _RATE, options)
        stream.width, stream.height, stream.thread_count = _WIDTH, _HEIGHT, 1
        for picture in scene(0, _FRAMES, (_WIDTH, _HEIGHT)):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        file.mux(stream.encode(None))
    return path


def _median(runs: list[LiveFigures], field: str) -> float:
    return float(statistics.median(getattr(run, field) for run in runs))


def table(runs: Runs) -> list[str]:
    columns = {
        "decoded/s": ("decoded_fps", 1),
        "delivered/s": ("delivered_fps", 1),
        "age p50 ms": ("age_p50_s", 1e3),
        "age p99 ms": ("age_p99_s", 1e3),
        "loop lag p99 ms": ("lag_p99_s", 1e3),
        "CPU % of a core": ("cores", 100),
        "MiB grown": ("grown_bytes", 2**-20),
    }
    lines = [f"consumer  {'reader':<14}  {'RGB':<7}  " + "  ".join(columns)]
    for (consumer, reader), each in runs.items():
        cells = (f"{_median(each, field) * unit:{len(title)}.1f}" for title, (field, unit) in columns.items())
        height, width, _ = each[0].shape
        lines.append(f"{consumer:<8}  {reader:<14}  {f'{width}×{height}':<7}  " + "  ".join(cells))
    return lines
