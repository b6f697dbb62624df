"""`streamflow prepare`: copies of a dataset that read fast, with a manifest of its labels and segments."""

import argparse
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from streamflow.cli import terminal
from streamflow.cli.terminal import counted, in_bytes, positive, say, say_field, say_list
from streamflow.errors import StreamflowError, UsageError, redact
from streamflow.sources.dataset.catalog import Catalog, Entry
from streamflow.sources.dataset.files import is_url
from streamflow.sources.dataset.formats.manifest import OWN_MANIFEST, UNFINISHED_MANIFEST, VERSION_KEY, manifest_text
from streamflow.video.pixels.deep import DEEP_COLORS
from streamflow.video.prepare.dataset import PrepareReport, PrepareSettings, measure_speedup, prepare_videos, psnr_db
from streamflow.video.request import CAMERAS, CameraFile, cameras_of

JSON_VERSION = 1


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Re-encode a dataset at training size, with close keyframes, keeping its frame counts, times, sound, labels "
        "and segments. The originals are only read. Run it again to go on after an interruption."
    )
    terminal.add_dataset_arguments(parser)
    parser.add_argument("out", metavar="OUT", help="a new folder for the copies and their manifest")
    default = PrepareSettings()
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--size", type=_size, metavar="HxW", help="stretch every video to this height and width")
    for group, flag, value, meaning in (
        (size, "--short-side", default.short_side, "shrink larger videos to this many pixels"),
        (parser, "--keyframe-every", default.keyframe_every, "frames between keyframes: fewer is faster and larger"),
        (parser, "--crf", default.crf, "x264's quality: lower is better and larger"),
    ):
        group.add_argument(flag, type=positive, default=value, metavar="N", help=f"{meaning} (default: {value})")
    parser.add_argument("--audio", action=argparse.BooleanOptionalAction, default=True, help="keep the sound, as AAC")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    settings = PrepareSettings(
        short_side=arguments.short_side,
        size=arguments.size,
        keyframe_every=arguments.keyframe_every,
        crf=arguments.crf,
        audio=arguments.audio,
    )
    out = os.path.expanduser(arguments.out)
    manifest = os.path.join(out, OWN_MANIFEST)
    _check_apart(out, arguments.videos)
    catalog = terminal.catalog_of(arguments)
    rows = [_Row.of(catalog, number) for number in range(len(catalog.entries))]
    paths = [path for row in rows for path in row.files]

    def manifest_with(copies: dict[str, str]) -> str:
        listed = [row.with_copies(copies) for row in rows if all(path in copies for path in row.files)]
        return manifest_text(listed, catalog.classes)

    def begin(earlier: dict[str, str]) -> None:
        if os.path.lexists(manifest):
            _check_nothing_is_lost(manifest, manifest_with(earlier))
        else:  # half a dataset must not pass for a whole one
            _write(manifest, UNFINISHED_MANIFEST)

    manifest_with(dict(zip(paths, paths, strict=True)))  # refuses a row that can't be kept, before days of encoding
    try:
        with terminal.progress_bar("Encoding") as bar:

            def show(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n)

            report = prepare_videos(paths, out, settings, workers=arguments.workers, on_start=begin, on_progress=show)
    except KeyboardInterrupt:
        say("Stopped. Run the same command again to go on.", file=sys.stderr)
        raise
    skip = len(os.path.join(out, ""))
    _write(manifest, manifest_with({path: copy[skip:] for path, copy in report.outputs.items()}))
    result = _result(report, manifest)
    if originals := sorted({path for row in rows for path in row.originals}):
        result["warnings"].append(
            f"The manifest names the originals of {counted(len(originals), 'camera file')}, such as "
            f"{redact(originals[0])}, since a copy has neither 16 bits nor a second stream. Keep those files, and "
            "resize before you crop, as their size may differ from the copies'."
        )
    if arguments.json:
        print(json.dumps(result, indent=2))
    else:
        _show(result)
    return 1 if report.failures else 0


class _Row(NamedTuple):
    entry: Entry
    meta: dict[str, Any]
    files: list[str]  # to be copied: its own, or those of its cameras
    originals: list[str]  # of the cameras that a copy can't stand for

    @classmethod
    def of(cls, catalog: Catalog, number: int) -> "_Row":
        entry, meta = catalog.entries[number], dict(catalog.meta(number) or {})
        if cameras := cameras_of(meta):
            files = ([str(each.video) for each in cameras if _is_copied(each) == copied] for copied in (True, False))
            return cls(entry, meta, *files)
        return cls(
            entry, meta, [entry.path if catalog.contents is None else catalog.contents[number] or entry.path], []
        )

    def with_copies(self, copies: dict[str, str]) -> tuple[Any, ...]:
        cameras = {camera.name: _path_of(camera, copies) for camera in cameras_of(self.meta)}
        if not cameras:
            return _literal(copies[self.files[0]]), *self.entry[1:], self.meta or None
        given = self.meta[CAMERAS]
        listed = {
            name: {**given[name], "path": to} if isinstance(given[name], Mapping) else to
            for name, to in cameras.items()
        }
        return next(iter(cameras.values())), *self.entry[1:], self.meta | {CAMERAS: listed}


def _is_copied(camera: CameraFile) -> bool:
    """A copy has 8 bits, and only the first video stream."""
    return camera.color not in DEEP_COLORS and not camera.stream


def _path_of(camera: CameraFile, copies: dict[str, str]) -> str:
    path = str(camera.video)
    return _literal(copies[path]) if _is_copied(camera) else path if is_url(path) else os.path.abspath(path)


def _literal(name: str) -> str:
    """Return a copy's name in a form that can't be taken for a home folder or a URL."""
    return f"./{name}" if re.match(r"~|[^/]*:", name) else name


def _check_nothing_is_lost(manifest: str, planned: str) -> None:
    """Refuse to replace a manifest that has rows which the planned one lacks, such as those of another split."""
    try:
        with open(manifest, encoding="utf-8-sig") as file:
            lines = file.readlines()
        # Version 1 has fewer columns in `meta`, and some of them as text, so the same rows would seem to have changed.
        with_meta = not lines or json.loads(lines[0]).get(VERSION_KEY) != 1
        lost = _rows_in(lines, with_meta) - _rows_in(planned.splitlines(), with_meta)
    except (ValueError, AttributeError, TypeError):
        raise UsageError(f"{manifest}: prepare did not write this file as it is. Move it away first") from None
    if lost:
        raise UsageError(
            f"{manifest}: this run would drop or change {counted(lost.total(), 'row')} of it, such as "
            f"{next(iter(lost)):.200}. Give each split a folder of its own. To replace the manifest, delete it: "
            "the copies are kept, and used again"
        )


def _rows_in(lines: Iterable[str], with_meta: bool) -> Counter[str]:
    rows = (json.loads(line) for line in lines if line.strip())
    return Counter(json.dumps(_comparable(row, with_meta), sort_keys=True) for row in rows if VERSION_KEY not in row)


def _comparable(row: dict[str, Any], with_meta: bool) -> dict[str, Any]:
    """Return a row without the parts that name its copies in more than one way."""
    meta = {key: value for key, value in row.get("meta", {}).items() if with_meta and key != CAMERAS}
    return row | {"path": row.get("path", "").removeprefix("./"), "meta": meta}


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([0-9]+)[xX×]([0-9]+)", text)):
        raise argparse.ArgumentTypeError(f"must be a height and a width, such as 224x224, not {text!r}")
    return int(match[1]), int(match[2])


def _check_apart(out: str, videos: list[str]) -> None:
    """Refuse a place where the copies would later be found as originals."""
    if not out or is_url(out):
        raise UsageError(f"OUT must be a local folder, not {redact(out)!r}")
    place = Path(out).resolve()
    for name in videos:
        root = os.path.expanduser(name.partition("**")[0]) or "."
        if os.path.isdir(root) and place.is_relative_to(Path(root).resolve()):
            raise UsageError(f"{out}: this folder is inside {root}. Choose one apart from the originals")


def _write(manifest: str, text: str) -> None:
    draft = os.path.join(os.path.dirname(manifest), f".{OWN_MANIFEST}.part")
    try:
        with open(draft, "w", encoding="utf-8") as file:
            file.write(text)
        os.replace(draft, manifest)
    except OSError as error:
        raise StreamflowError(f"{manifest}: can't be written: {error.strerror}") from None


def _result(report: PrepareReport, manifest: str) -> dict[str, Any]:
    result: dict[str, Any] = {
        "version": JSON_VERSION,
        "manifest": manifest,
        "videos": len(report.encoded),
        "reused": report.reused,
    }
    if report.encoded:
        before, after = measure_speedup(report)
        result |= {
            "source_bytes": report.source_bytes,
            "output_bytes": report.output_bytes,
            "psnr_db": report.psnr_db,
            "lowest_psnr_db": min(psnr_db(each.squared_error) for each in report.encoded.values()),
            "clips_per_s_before": before,
            "clips_per_s_after": after,
            "speedup": after / before,
        }
    result["warnings"] = sorted(text for each in report.encoded.values() for text in each.warnings)
    result["warnings"] += [
        f"{path} is not as prepare wrote it. It was left alone, and the manifest names a new copy."
        for path in sorted(report.set_aside)
    ]
    result["broken"] = [
        {"path": error.path, "error": error.cause + " Its earlier copy stays listed." * (source in report.outputs)}
        for source, error in report.failures.items()
    ]
    return result


def _show(result: dict[str, Any]) -> None:
    reused = f" ({result['reused']:,} of them by an earlier run)" if result["reused"] else ""
    say(f"Prepared {counted(result['videos'], 'video')}{reused}")
    if result["videos"]:
        before, after = result["source_bytes"], result["output_bytes"]
        rates = f"{result['clips_per_s_after']:.1f} random clips a second on one core"
        say_field("manifest", result["manifest"])
        say_field("size", f"{in_bytes(after)}, which is {after / before:.0%} of the originals' {in_bytes(before)}")
        say_field("quality", f"{result['psnr_db']:.1f} dB PSNR, and {result['lowest_psnr_db']:.1f} dB at the lowest")
        say_field("speed-up", f"{result['speedup']:.1f}x: {rates}, against {result['clips_per_s_before']:.1f}")
    say_list("Warnings", result["warnings"])
    say_list("Broken, and not copied", [f"{file['path']}: {file['error']}" for file in result["broken"]])
