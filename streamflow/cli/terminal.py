"""What the commands share: the dataset arguments, the progress bar, and plain output."""

import argparse
import json
import sys
from typing import Any, TextIO

from tqdm import tqdm

from streamflow.engine.stats.table import printable
from streamflow.errors import UsageError
from streamflow.sources.dataset.catalog import Catalog, find_videos


def add_dataset_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "videos", nargs="+", metavar="VIDEOS", help="files, folders, globs, manifests, tables, shards or URLs"
    )
    parser.add_argument(
        "--classes", metavar="FILE", help="class names, one on each line, in the order of their numbers"
    )
    parser.add_argument("--root", metavar="FOLDER", help="where a manifest's videos are (default: beside it)")
    parser.add_argument("--columns", metavar="NAMES", help="as path=id,label=verb, or each column: path,frames,label")
    parser.add_argument("--encoding", default="utf-8", metavar="NAME", help="of manifests (default: utf-8)")
    parser.add_argument("--where", action="append", metavar="COLUMN=VALUE", help="only these rows; may be repeated")
    parser.add_argument("--workers", type=positive, metavar="N", help="videos at once (default: one for each core)")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def catalog_of(arguments: argparse.Namespace) -> Catalog:
    videos = arguments.videos
    options = {"classes": arguments.classes, "root": arguments.root, "columns": _columns(arguments.columns)}
    where: dict[str, list[str]] = {}
    for text in arguments.where or ():
        if "=" not in text:
            raise UsageError(f"--where takes COLUMN=VALUE, such as split=train, not {text!r}")
        where.setdefault(text.partition("=")[0], []).append(text.partition("=")[2])
    return find_videos(
        videos[0] if len(videos) == 1 else videos, where=where or None, encoding=arguments.encoding, **options
    )


def _columns(text: str | None) -> Any:
    """Read `--columns`, also in the JSON form that messages suggest for `columns=`."""
    if text is None:
        return None
    if text.startswith(("[", "{")):
        try:
            return json.loads(text.replace(": None", ": null"))
        except ValueError as error:
            raise UsageError(f"--columns: this is not JSON ({error})") from None
    parts = [part.strip().partition("=") for part in text.split(",")]
    return {name: column or None for name, _, column in parts} if "=" in text else [part[0] for part in parts]


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, not {text!r}")
    return int(text)


def progress_bar(action: str, total: int | None = None) -> "tqdm[Any]":
    """Return a bar on standard error. In a log file it appears only for long work, and seldom."""
    if sys.stderr.isatty():
        return tqdm(desc=action, total=total, unit=" videos", leave=False)
    return tqdm(desc=action, total=total, unit=" videos", delay=5, mininterval=5, maxinterval=60)


def say(text: str = "", *, file: TextIO | None = None) -> None:
    """Print one line, in which a file name can't steer the terminal."""
    print(printable(text), file=file)


def say_field(name: str, value: str) -> None:
    say(f"  {name:<11}{value}")


def say_list(title: str, lines: list[str]) -> None:
    if lines:
        say()
        say(f"{title} ({len(lines):,}):")
        for line in lines:
            say(f"  {line}")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def in_bytes(count: float) -> str:
    for unit in ("kB", "MB", "GB"):
        if (count := count / 1000) < 1000:
            return f"{count:.1f} {unit}"
    return f"{count / 1000:.1f} TB"
