"""`streamflow probe`: what a dataset holds, and which of its files are broken."""

import argparse
import json
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from statistics import median
from typing import Any

import numpy as np

from streamflow.cli import probe_lerobot
from streamflow.cli.terminal import add_dataset_arguments, catalog_of, counted, progress_bar, say, say_field, say_list
from streamflow.errors import VideoError, redact
from streamflow.sources.dataset import extents
from streamflow.sources.dataset.catalog import Catalog, Entry
from streamflow.system import usable_cores
from streamflow.video.decode.reader import Reader
from streamflow.video.index.containers.check import structure_fault
from streamflow.video.index.model import VideoIndex

JSON_VERSION = 1
_MOST_SHOWN = 6
_FAR_KEYFRAMES = 48


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.description = "Check a dataset: codecs, sizes, rates, keyframe spacing, and the files that are broken."
    add_dataset_arguments(parser)
    parser.add_argument("--decode", action="store_true", help="also decode every frame, to find damage inside files")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    robot = probe_lerobot.dataset_in(arguments.videos)
    catalog = probe_lerobot.videos_of(robot) if robot else catalog_of(arguments)
    entries: dict[str, list[int]] = defaultdict(list)
    for row, entry in enumerate(catalog.entries):
        entries[entry.path].append(row)
    measured = np.zeros(len(catalog.entries), extents.EXTENT)
    stop = threading.Event()
    pool = ThreadPoolExecutor(arguments.workers or usable_cores(), thread_name_prefix="streamflow-probe")
    files = []
    try:
        with progress_bar("Probing", len(entries)) as bar:
            for file in pool.map(
                lambda rows: _probe(catalog, rows, measured, arguments.decode, stop), entries.values()
            ):
                files.append(file)
                bar.update()
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
        extents.keep(measured)

    videos = [file for file in files if "error" not in file]
    broken = [file for file in files if "error" in file]
    summary = _summary(catalog, videos, broken)
    result = {"version": JSON_VERSION, "summary": summary, "videos": videos, "broken": broken}
    episodes = probe_lerobot.check_episodes(robot) if robot else None
    if arguments.json:
        print(json.dumps(result | ({"lerobot": episodes} if episodes else {}), indent=2))
    else:
        _show(summary, videos, broken)
        if episodes:
            probe_lerobot.show_episodes(episodes)
    return 1 if broken or (episodes and episodes["disagreeing"]) else 0


def _probe(
    catalog: Catalog, rows: Sequence[int], measured: extents.Extents, decode: bool, stop: threading.Event
) -> dict[str, Any]:
    entries = [catalog.entries[row] for row in rows]
    path = entries[0].path
    parts = [catalog.part(row) for row in rows]
    keys = [extents.extent_key(*part) if len(measured) >= extents.LEAST_KEPT else 0 for part in parts]
    try:
        with Reader(parts[0][0]) as reader:
            index = reader.index
            # One frame always: a file can have a sound index over data that no decoder accepts.
            for _ in reader.pictures(range(len(index) if decode else 1), final=True):
                if stop.is_set():
                    break
            warnings = [text.removeprefix(f"{reader.name}: ") for text in reader.take_warnings()]
        if (fault := structure_fault(parts[0][0])) and not any(fault in text for text in warnings):
            warnings.append(fault)
    except VideoError as error:
        return {"path": redact(path), "error": error.cause}
    for row, key, (_, segment) in zip(rows, keys, parts, strict=True):
        with suppress(VideoError):
            measured[row] = key, *extents.extent_of(index, segment.span(index, path))
    steps = np.diff(index.times)
    gaps = np.diff(index.keyframes, append=len(index))
    return {
        "path": redact(path),
        "codec": index.codec,
        "width": index.width,
        "height": index.height,
        "pixel_aspect": index.pixel_aspect,
        "frames": len(index),
        "duration_s": float(index.duration),
        "rate": float(index.rate),
        "variable_rate": bool(len(steps) and np.ptp(steps) > 0.0021),  # many containers round to a millisecond
        "keyframe_spacing": float(gaps.mean()),
        "longest_keyframe_spacing": int(gaps.max()),
        "warnings": warnings + [problem for entry in entries if (problem := _segment_problem(entry, index))],
    }


def _segment_problem(entry: Entry, index: VideoIndex) -> str | None:
    if entry.start_s is not None and entry.start_s >= index.duration:
        return f"a segment starts at {entry.start_s:g} s, but the video ends at {index.duration:g} s."
    if entry.start_frame is not None and entry.start_frame >= len(index):
        return f"a segment starts at frame {entry.start_frame}, but the video has {len(index)} frames."
    return None


def _summary(catalog: Catalog, videos: list[dict[str, Any]], broken: list[dict[str, Any]]) -> dict[str, Any]:
    labels = Counter(entry.label for entry in catalog.entries if isinstance(entry.label, int))
    return {
        "videos": len(videos),
        "broken": len(broken),
        "frames": sum(video["frames"] for video in videos),
        "duration_s": sum(video["duration_s"] for video in videos),
        "codecs": _tally(video["codec"] for video in videos),
        "sizes": _tally(f"{video['width']}x{video['height']}" for video in videos),
        "rates": _tally("variable" if video["variable_rate"] else f"{video['rate']:.4g}" for video in videos),
        "classes": {name: labels[number] for number, name in enumerate(catalog.classes or ())},
    }


def _tally(values: Iterable[str]) -> dict[str, int]:
    return dict(Counter(values).most_common())


def _show(summary: dict[str, Any], videos: list[dict[str, Any]], broken: list[dict[str, Any]]) -> None:
    minutes, seconds = divmod(round(summary["duration_s"]), 60)
    length = f"{counted(summary['frames'], 'frame')}, {minutes // 60}:{minutes % 60:02}:{seconds:02}"
    say(f"{counted(len(videos), 'readable video')} ({length}), {len(broken):,} broken")
    for name in ("codecs", "sizes", "rates", "classes"):
        if tally := list(summary[name].items()):
            shown = ", ".join(f"{value} ({count:,})" for value, count in tally[:_MOST_SHOWN])
            say_field(name, shown + (f" and {len(tally) - _MOST_SHOWN:,} more" if len(tally) > _MOST_SHOWN else ""))
    if videos:
        frames = [video["frames"] for video in videos]
        spacing = median(video["keyframe_spacing"] for video in videos)
        longest = max(video["longest_keyframe_spacing"] for video in videos)
        say_field("lengths", f"{min(frames):,} to {max(frames):,} frames, median {median(frames):,.0f}")
        say_field("keyframes", f"every {spacing:,.0f} frames (median), at most {longest:,} apart")
        if spacing > _FAR_KEYFRAMES:
            say_field("", "That makes random clips slow: see `streamflow prepare` and sf.cache.")
    say_list("Warnings", [f"{video['path']}: {text}" for video in videos for text in video["warnings"]])
    say_list("Broken", [f"{file['path']}: {file['error']}" for file in broken])
