"""Re-encoding a dataset into a folder of its own: names, resuming, and what was gained."""

import hashlib
import json
import math
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from typing import Any, TextIO

from streamflow.errors import StreamflowError, UsageError, VideoError, redact
from streamflow.system import usable_cores
from streamflow.video.decode.reader import Reader
from streamflow.video.io.inputs import identity, local_path
from streamflow.video.pixels.convert import Converter
from streamflow.video.prepare.encode import Encoded, PrepareSettings, encode_video

__all__ = ["PrepareReport", "PrepareSettings", "measure_speedup", "prepare_videos", "psnr_db"]

JOURNAL = ".prepared.jsonl"
_JOURNAL_VERSION = 1
_LONGEST_STEM_BYTES = 200
_BETWEEN_PARTS = r"[/\\]|\.tar#"  # a shard becomes a folder: at a URL, "0.tar#a.mp4" would name a member


@dataclass
class PrepareReport:
    """By source path: its copy and what is known of that, or why there is none."""

    outputs: dict[str, str] = field(default_factory=dict)
    encoded: dict[str, Encoded] = field(default_factory=dict)  # a file under several paths is here once
    failures: dict[str, VideoError] = field(default_factory=dict)
    reused: int = 0

    @property
    def source_bytes(self) -> int:
        return sum(each.source_bytes for each in self.encoded.values())

    @property
    def output_bytes(self) -> int:
        return sum(each.output_bytes for each in self.encoded.values())

    @property
    def psnr_db(self) -> float:
        """The mean over videos of the PSNR in RGB, against the original at the same size."""
        return sum(psnr_db(each.squared_error) for each in self.encoded.values()) / max(1, len(self.encoded))


def psnr_db(squared_error: float) -> float:
    """Return the PSNR of 8-bit pixels, with 100 standing for no error."""
    return min(100.0, 10 * math.log10(255**2 / max(squared_error, 1e-12)))


def prepare_videos(
    sources: Iterable[str],
    folder: str | os.PathLike[str],
    settings: PrepareSettings | None = None,
    *,
    workers: int | None = None,
    on_progress: Callable[[int, int], object] = lambda done, total: None,
) -> PrepareReport:
    """Write a fast-reading copy of each source into `folder`, except where an earlier run left the same one.

    A source that can't be read is listed in the report, and the others go on.
    """
    settings, folder = settings or PrepareSettings(), os.fspath(folder)
    workers = usable_cores() if workers is None else workers
    if workers < 1:
        raise UsageError(f"workers must be at least 1, not {workers}")
    keys = {source: _key(source) for source in sources}
    distinct = {key: source for source, key in reversed(keys.items())}
    inside = os.path.join(os.path.realpath(folder), "")
    for source in keys:
        if local_path(source) and os.path.realpath(source).startswith(inside):
            raise UsageError(f"{folder}: this folder holds the original {source}. Choose one apart from the originals")

    report, stop = PrepareReport(), threading.Event()
    threads = max(1, workers // max(1, len(distinct)))
    with _journal(folder) as (journal, earlier):
        if earlier and earlier.keys().isdisjoint(distinct):
            raise UsageError(f"{folder}: this folder holds the copies of another dataset. Choose another, or delete it")
        names = output_names(sorted(distinct), {key: record["name"] for key, record in earlier.items()})
        writing = threading.Lock()

        def prepare(key: str) -> tuple[Encoded, bool]:
            source, output = distinct[key], os.path.join(folder, names[key])
            recipe = f"{identity(source)} {settings}"
            with suppress(KeyError, TypeError, OSError):
                encoded = Encoded(**earlier[key]["encoded"])
                if earlier[key]["recipe"] == recipe and earlier[key]["stamp"] == _stamp(output):
                    return encoded, True
            encoded = encode_video(source, output, settings, threads=threads, stop=stop)
            record = {"source": key, "name": names[key], "recipe": recipe, "stamp": _stamp(output)}
            with writing:
                print(json.dumps({**record, "encoded": asdict(encoded)}), file=journal, flush=True)
            return encoded, False

        on_progress(0, len(distinct))
        failures = {}
        pool = ThreadPoolExecutor(workers, thread_name_prefix="streamflow-prepare")
        try:
            futures = {pool.submit(prepare, key): key for key in reversed(distinct)}
            for done, future in enumerate(as_completed(futures), 1):
                key = futures[future]
                try:
                    report.encoded[distinct[key]], reused = future.result()
                    report.reused += reused
                except VideoError as error:
                    failures[key] = error
                on_progress(done, len(distinct))
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)

    report.failures = {source: failures[key] for source, key in keys.items() if key in failures}
    report.outputs = {source: os.path.join(folder, names[key]) for source, key in keys.items() if key not in failures}
    return report


def output_names(sources: Sequence[str], earlier: dict[str, str]) -> dict[str, str]:
    """Return a relative name for each source that mirrors its folders, and that no other source has or had."""
    trees = {source: [_safe(part) for part in re.split(_BETWEEN_PARTS, source) if part] for source in sources}
    shared = 0
    for level in zip(*(tree[:-1] for tree in trees.values()), strict=False):
        if len(set(level)) > 1:
            break
        shared += 1

    names = dict(earlier)
    # Compared without case, since the folder may be, or be copied to, a disk that ignores it.
    taken = {name.casefold() for name in earlier.values()}
    taken |= {"/".join(tree[shared:end]).casefold() for tree in trees.values() for end in range(shared, len(tree))}
    for source, tree in trees.items():
        if source not in names:
            stem = "/".join([*tree[shared:-1], os.path.splitext(tree[-1])[0]])
            name, count = f"{stem}.mp4", 1
            while name.casefold() in taken:
                count += 1
                name = f"{stem}-{count}.mp4"
            names[source] = name
            taken.add(name.casefold())
    return names


def measure_speedup(report: PrepareReport, *, seconds: float = 2.0) -> tuple[float, float]:
    """Return the random clips a second (8 frames at stride 8, 224×224) that one core reads, before and after."""
    draw, converter = random.Random(0), Converter()
    sources = draw.sample(sorted(report.encoded), min(8, len(report.encoded)))
    spent, clips = [0.0, 0.0], -len(sources)
    while clips < len(sources) or (sum(spent) < seconds and clips < 50 * len(sources)):
        source = sources[clips % len(sources)]
        count = report.encoded[source].frames
        numbers = range(draw.randrange(max(1, count - 56)), count, 8)[:8]
        for side, path in enumerate((source, report.outputs[source])):
            began = time.perf_counter()
            with Reader(path) as reader:
                for picture in reader.pictures(numbers if clips >= 0 else [0], final=True):
                    converter.convert(picture, size=(224, 224))
            if clips >= 0:  # the first round only loads the indexes
                spent[side] += time.perf_counter() - began
        clips += 1
    return clips / spent[0], clips / spent[1]


def _key(source: str) -> str:
    """Return what stands for a source from one run to the next. A URL's password and query are left out."""
    if local_path(source):
        return os.path.abspath(source) if ".." not in source else os.path.realpath(source)
    address, _, query = source.partition("?")
    address = re.sub(r"(?<=://)[^/]*@", "", redact(address))
    if not query:
        return address
    stem, extension = os.path.splitext(address)
    return f"{stem}-{hashlib.sha256(query.encode()).hexdigest()[:12]}{extension}"


def _safe(part: str) -> str:
    """Return a file or folder name that is visible, stays in its folder and leaves room for a suffix."""
    part = re.sub(r"^\.|:$", "_", part)
    return os.fsencode(part)[:_LONGEST_STEM_BYTES].decode(errors="ignore") or "_"


def _stamp(path: str) -> list[int]:
    status = os.stat(path)
    return [status.st_size, int(status.st_mtime)]


@contextmanager
def _journal(folder: str) -> Iterator[tuple[TextIO, dict[str, dict[str, Any]]]]:
    """Hold the folder's journal open and locked, with the last record of each source that it names."""
    path = os.path.join(folder, JOURNAL)
    try:
        os.makedirs(folder, exist_ok=True)
        if not os.path.exists(path) and any(name[0] != "." and name != "lost+found" for name in os.listdir(folder)):
            raise UsageError(f"{folder}: this folder holds files that prepare did not write. Choose a new or empty one")
        with open(path, "a+", encoding="ascii", errors="replace") as journal:
            _lock(journal, folder)
            journal.seek(0)
            records = {}
            for line in journal:
                with suppress(json.JSONDecodeError, KeyError, TypeError):  # a line that a kill cut short
                    record = json.loads(line)
                    if record.get("version", _JOURNAL_VERSION) != _JOURNAL_VERSION:
                        raise UsageError(f"{folder}: another version of streamflow wrote this folder. Choose a new one")
                    if not os.path.isabs(record["name"]) and ".." not in record["name"].split("/"):
                        records[record["source"]] = record
            print("\n" + json.dumps({"version": _JOURNAL_VERSION}), file=journal, flush=True)
            yield journal, records
    except OSError as error:
        raise StreamflowError(f"{error.filename or folder}: can't be written: {error.strerror}") from None


def _lock(journal: TextIO, folder: str) -> None:
    with suppress(ImportError, OSError):  # not every system or network disk has locks
        import fcntl

        try:
            fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"{folder}: another prepare is writing to this folder") from None
