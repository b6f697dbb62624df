"""The benchmark's flags."""

import argparse
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from streamflow.bench.workloads.cases import DEFAULTS
from streamflow.bench.workloads.items import COLLATES, DATASETS
from streamflow.bench.workloads.videos import ENCODERS

OPT_INS = ("keyframe", "prepare", "cache", "fast", "quality", "fixed", "exporter")
REPORTS = {"json": "json", "csv": "csv", "markdown": "md", "html": "html", "svg": "svg", "log": "log"}
PRESETS: dict[str, dict[str, Any]] = {
    "headline": {
        "workload": [name for name, numbers in DEFAULTS.items() if "video_size" in numbers],
        "no_baselines": True,
        "copies": 128,
        "warm_indexes": True,
        "peers_gil": False,
    },
    "classic": {
        "workload": ["sequences"],
        "batch_size": [1, 10],
        "frames": [8, 16, 32, 64],
        "workers": [1, 4, 8, 16],
        "scale": (256, 256),
        "length": 180.0,
        "seconds": 2.0,
        "repeats": 3,
        "gil_seconds": 0,
    },
    "overhead": {
        "workload": ["items"],
        "item": list(DATASETS),
        "collate": list(COLLATES),
        "batch_size": [4, 32],
        "workers": [1, 4],
        "step": [0.0, 0.005],
        "seconds": 1.0,
        "repeats": 3,
        "gil_seconds": 0,
        "warmup": 0.2,
    },
}
_EPILOG = """workloads:
  streams        4 slots x 10 frames, each slot going on through its video; gray 240x320, TBHWC
  sequences      10 consecutive clips x 16 frames; RGB 256x256
  clips          4 random clips x 8 frames at stride 8; RGB 224x224
  slowfast       4 random clips x 32 frames at 15 fps, every 4th as the slow pathway, and labels
  items          no video: the overhead of source, map and batch, beside DataLoader and SPDL. An --item is looked up
                 (memory, getitems), hashed without the GIL (sha256) or computed with it (python)
  sequences-256, sequences-454, streams-720p, clips-454
                 the same work, from the videos scaled to 256x256, 454x256 or 1280x720
  clips-hevc, clips-av1, clips-vp9, clips-unopened
                 clips-454 in another codec, or from a new copy for each clip
  upload-5min, upload-25s
                 16 or 64 evenly spaced frames of one MP4 of 720p in memory, never seen before

Each loader is judged at its best batch size, frames, workers, prefetch and initial fill. Each value of another number
gets a verdict of its own. Different settings run at different times, so ratios between them need three runs or more.
The presets classic and overhead take about an hour each, and flags override a preset's values.

The baselines are threads and process_pool (ours), dali, iterable_dataset and opencv_loop (OpenCV). The other packaged
loaders are shared_memory (OpenCV), torchcodec, decord2, spdl and kohakuclip. TorchCodec and SPDL need the system's
FFmpeg libraries.

opt-in rows are variants of threads. They are reported apart with their cost, and never win:
  keyframe       in clips: every clip starts on a keyframe
  prepare        in clips: from copies that `streamflow prepare` made, of up to 16 videos
  cache          in clips: from a filled sf.cache, of up to 8 videos
  fast           in streams and sequences: fast_bilinear scaling, which aliases like the peers'
  quality        decode(quality="fast"), which leaves out the deblocking filter
  fixed          half, one and two workers a core, to judge workers="auto"
  exporter       without the Prometheus exporter while the others have it, to show its cost"""


def parse_options(argv: Sequence[str] | None, prog: str | None) -> argparse.Namespace:
    parser = _parser(prog)
    if preset := parser.parse_intermixed_args(argv).preset:
        parser.set_defaults(**PRESETS[preset])
    options = parser.parse_intermixed_args(argv)
    for name in dict.fromkeys(name for numbers in DEFAULTS.values() for name in numbers):
        users = [workload for workload, numbers in DEFAULTS.items() if name in numbers]
        asked = getattr(options, name, None) not in (None, PRESETS.get(preset, {}).get(name))
        if asked and not set(users) & set(options.workload):
            parser.error(f"--{name.replace('_', '-')} applies only to --workload {', '.join(users)}")
    if preset == "headline" and not options.files:
        options.files = ["pipelines"]
    if options.gil_seconds is None:
        options.gil_seconds = int(options.seconds >= 1)
    if options.model and options.step:
        parser.error("--step stands in for a model: give it or --model, not both")
    for name, extension in REPORTS.items():
        if options.out and not getattr(options, name):
            setattr(options, name, options.out / f"bench.{extension}")
    return options


def _parser(prog: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog,
        usage="%(prog)s [FILE ...] [--videos VIDEOS ...] [--workload NAME] [options]",
        description="Race video loaders on the same clips, check their frames, and say which is faster.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.set_defaults(peers_gil=True)
    add = parser.add_argument
    add(
        "files", nargs="*", metavar="FILE", help="a file that defines build(workload), a folder, or a name such as dali"
    )
    add("--no-baselines", action="store_true", help="run only the named files, and the limit")
    add("--workload", **_list(_one_of(*DEFAULTS)), default=["streams"], help="see below (default: streams)")
    add(
        "--preset",
        choices=PRESETS,
        help="headline: every loader on ten kinds of work; classic: the OpenCV-against-DALI grid; overhead: no video",
    )
    add("--opt-in", **_list(_one_of(*OPT_INS)), default=[], help="rows to report apart: see below")
    add("--model", nargs="?", const="small", type=_model, help="train on each batch: small, or FILE.py:FUNCTION")
    add(
        "--python",
        type=lambda text: _matched(r"([^=]+)=(.+)", text, "torchcodec=other-env/bin/python").groups(),
        action="append",
        default=[],
        metavar="LOADER=PYTHON",
        help="run that loader with another Python, as RUN_WITH in its file would",
    )
    add("--against", metavar="PYTHON", help="also run our default in this Python, which has another release of ours")
    add("--device", type=_device, default="auto", help="auto, cpu, cuda or cuda:N")

    add = parser.add_argument_group("input", "Any of --trim to --keyframes re-encodes the videos, once.").add_argument
    add("--videos", nargs="+", action="extend", help="files, folders, globs, manifests or URLs (default: a sample)")
    add("--trim", type=_span, metavar="START:END", help="keep these seconds of each video")
    add("--length", type=_number(float), metavar="SECONDS", help="cut or loop each video to this length")
    add("--scale", type=_size, metavar="WxH", help="scale each video to this size")
    add("--codec", type=_one_of(*ENCODERS), help=f"{', '.join(ENCODERS)} (default: h264)")
    add("--keyframes", type=_number(int), metavar="N", help="a keyframe every N frames")
    add("--copies", type=_number(int), default=1, metavar="N", help="copy the videos until there are N files")
    add("--warm-indexes", action="store_true", help="index the files before the clock starts, as after a first epoch")

    add = parser.add_argument_group("workload numbers", "Each takes a list, such as 1,4,8, for a sweep.").add_argument
    count = _list(_number(int))
    add("--batch-size", "--slots", **count, help="clips, slots or items in a batch")
    add("--frames", **count, help="frames in a clip")
    add("--height", **count)
    add("--width", **count)
    add("--color", **_list(_one_of("rgb", "gray")), help="rgb or gray")
    add("--layout", **_list(_one_of("BTHWC", "TBHWC")), help="BTHWC or TBHWC")
    add("--stride", **count, help="in clips")
    add("--fps", **_list(_number(float)), help="in slowfast")
    add("--slow-stride", **count, help="in slowfast")
    add("--clips-per-video", **count, help="in clips and slowfast")
    add("--workers", "--threads", **count, help="threads or processes (default: one a core; ours tune themselves)")
    add("--prefetch", **count, help="batches kept ready; DALI's prefetch_queue_depth (default: 2)")
    add("--initial-fill", **count, help="the initial_fill of DALI's reader (default: 16)")
    add("--step", **_list(_number(float, zero=True)), help="seconds of sleep that stand in for a training step")
    add("--item", **_list(_one_of(*DATASETS)), help=f"in items: {', '.join(DATASETS)}")
    add("--collate", **_list(_one_of(*COLLATES)), help="in items: sum or concatenate")

    add = parser.add_argument_group("timing").add_argument
    add("--seconds", type=_number(float), default=4.0, help="a loader's timed share of one run (default: 4)")
    add("--warmup", type=_number(float, zero=True), default=0.5, metavar="SECONDS", help="(default: 0.5)")
    add("--repeats", type=_number(int), metavar="N", help="runs (default: 2, and more until the ratios are within 5%%)")
    add(
        "--time-limit",
        type=_number(float),
        default=100.0,
        metavar="SECONDS",
        help="for those further runs of one workload and setting (default: 100)",
    )
    add(
        "--turn",
        type=_number(float, zero=True),
        default=0.04,
        metavar="SECONDS",
        help="how long a loader runs before the next one does (default: 0.04). 0 never stops one while it is timed",
    )
    add(
        "--gil-seconds",
        type=_number(int, zero=True),
        metavar="N",
        help="for which py-spy, if installed, samples each loader's GIL (default: 1)",
    )
    add(
        "--timeout", type=_number(float), default=60.0, metavar="SECONDS", help="the most between batches (default: 60)"
    )
    add("--seed", type=int, default=0, help="chooses the random clips")
    add("--fresh", action="store_true", help="start an interrupted sweep again, and don't go on with it")

    add = parser.add_argument_group("reports").add_argument
    add("--out", type=Path, metavar="FOLDER", help="write every report there, as bench.json and so on")
    for name in REPORTS:
        add(f"--{name}", type=Path, metavar="FILE", help="the throughput plot" if name == "svg" else None)
    add("--compare", type=Path, metavar="OLD.json", help="show what changed, and fail on a regression")
    add("--load", type=Path, nargs="+", metavar="RESULTS.json", help="report on saved results as one, and run nothing")
    add("--metrics-port", type=_port, metavar="PORT", help="serve Prometheus metrics of every loader under test")
    add(
        "--metrics-host",
        default="127.0.0.1",
        metavar="ADDRESS",
        help="the address to serve them on (default: loopback)",
    )
    add("--watch", action="store_true", help="show the running loader and its stages live")
    return parser


def _list(parse: Callable[[str], Any]) -> dict[str, Any]:
    def parse_each(text: str) -> list[Any]:
        return list(dict.fromkeys(parse(part.strip()) for part in text.rstrip(", ").split(",")))

    return {"type": parse_each, "metavar": "LIST"}


def _number(kind: type[float], *, zero: bool = False) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if math.isfinite(value := kind(text)) and (value > 0 or (zero and value == 0)):
                return value
        except ValueError:
            pass
        noun = "whole number" if kind is int else "number"
        raise argparse.ArgumentTypeError(f"{text!r} is not a {noun} {'of 0 or more' if zero else 'above 0'}")

    return parse


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        for choice in choices:
            if text.lower() == choice.lower():
                return choice
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")

    return parse


def _matched(pattern: str, text: str, example: str) -> re.Match[str]:
    if not (match := re.fullmatch(pattern, text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form {example}")
    return match


def _size(text: str) -> tuple[int, int]:
    match = _matched(r"([1-9]\d{0,3}) ?[xX×:] ?([1-9]\d{0,3})", text, "1280x720")
    return int(match[1]), int(match[2])


def _span(text: str) -> tuple[float, float]:
    match = _matched(r"(\d+\.?\d*)?:(\d+\.?\d*)?", text, "2:12.5, in seconds")
    return float(match[1] or 0), float(match[2] or math.inf)


def _device(text: str) -> str:
    return _matched(r"auto|cpu|cuda(:\d+)?", text, "auto, cpu, cuda or cuda:0")[0]


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port, from 0 to 65535")
    return int(text)


def _model(text: str) -> str:
    if text == "small":
        return text
    match = _matched(r"(.+):(\w+)", text, "small or FILE.py:FUNCTION")
    if not Path(match[1]).is_file():
        raise argparse.ArgumentTypeError(f"{match[1]}: there is no such file")
    return f"{Path(match[1]).resolve()}:{match[2]}"
