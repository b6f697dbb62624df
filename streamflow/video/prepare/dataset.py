"""Re-encoding a dataset into a folder of its own: names, resuming, and what was gained."""

import hashlib
import math
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, dataclass, field, replace

from streamflow.errors import UsageError, VideoError, shown_url
from streamflow.system import usable_cores
from streamflow.video.decode.reader import Reader
from streamflow.video.header import header_of
from streamflow.video.io.inputs import identity, is_data_uri, local_path
from streamflow.video.prepare.encode import Encoded, PrepareSettings, encode_video, read_rgb
from streamflow.video.prepare.journal import Record, journal_of

__all__ = ["PrepareReport", "PrepareSettings", "measure_speedup", "prepare_videos", "psnr_db"]

_LONGEST_STEM_BYTES = 200
_BETWEEN_PARTS = r"[/\\]|\.tar#"  # a shard becomes a folder: at a URL, "0.tar#a.mp4" would name a member


@dataclass
class PrepareReport:
    """By source path: its copy and what is known of that, and why it could not be read."""

    outputs: dict[str, str] = field(default_factory=dict)
    encoded: dict[str, Encoded] = field(default_factory=dict)  # a file under several paths is here once
    failures: dict[str, VideoError] = field(default_factory=dict)
    set_aside: set[str] = field(default_factory=set)  # copies that were changed since, and so were left as they are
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
    on_start: Callable[[dict[str, str]], object] = lambda earlier: None,
    on_progress: Callable[[int, int], object] = lambda done, total: None,
) -> PrepareReport:
    """Write a fast-reading copy of each source into `folder`, except where an earlier run left the same one.

    A source that can't be read is listed in the report, and the others go on. `on_start` is given the names that
    earlier runs gave these sources, before anything is encoded, and may raise.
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
    with journal_of(folder) as journal:
        if journal.names and journal.names.keys().isdisjoint(distinct):
            raise UsageError(f"{folder}: this folder holds the copies of another dataset. Choose another, or delete it")
        on_start({source: journal.names[key] for source, key in keys.items() if key in journal.names})
        own = {key: name for key, name in journal.names.items() if key not in distinct or not journal.is_foreign(name)}
        names = output_names(sorted(distinct), own, lambda name: os.path.lexists(os.path.join(folder, name)))

        def prepare(key: str) -> tuple[Encoded, bool]:
            source, name = distinct[key], names[key]
            if (record := journal.record_of(name)) and _is_current(record, source, settings):
                return Encoded(**record["encoded"]), True
            recipe = f"{identity(source)} {settings}"
            with encode_video(source, os.path.join(folder, name), settings, threads=threads, stop=stop) as (
                draft,
                made,
            ):
                journal.add(draft, {"source": key, "name": name, "recipe": recipe, "encoded": asdict(made)})
            return made, False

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

        kept = {key for key in failures if journal.record_of(names[key])}  # its original is away, or broken since

    for source, key in keys.items():
        if key in failures:
            report.failures[source] = failures[key]
        if key in kept or key not in failures:
            report.outputs[source] = os.path.join(folder, names[key])
        if key in journal.names and key not in own:
            report.set_aside.add(os.path.join(folder, journal.names[key]))
    return report


def _is_current(record: Record, source: str, settings: PrepareSettings) -> bool:
    """Return whether a copy was made of the source as it is now, with settings that are as good as these."""
    made_of, _, recipe = record["recipe"].partition(" ")
    if made_of != identity(source):
        return False
    if recipe == str(settings):
        return not any("not tone-mapped" in warning for warning in record["encoded"]["warnings"])
    # Other defaults give a copy of the same quality, which is not worth days of encoding again.
    alike = [settings, *[replace(settings, keyframe_every=4, crf=22)] * settings.has_default_quality]
    with Reader(source) as reader:
        sounds = (settings.audio,) if header_of(reader.storage).best_sound is not None else (False, True)
        return not reader.tone_curve and any(recipe == str(replace(each, audio=on)) for each in alike for on in sounds)


def output_names(sources: Sequence[str], earlier: dict[str, str], exists: Callable[[str], bool]) -> dict[str, str]:
    """Return a relative name for each source that mirrors its folders, and that no other source or file has."""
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
            while name.casefold() in taken or exists(name):
                count += 1
                name = f"{stem}-{count}.mp4"
            names[source] = name
            taken.add(name.casefold())
    return names


def measure_speedup(report: PrepareReport, *, seconds: float = 2.0) -> tuple[float, float]:
    """Return the random clips a second (8 frames at stride 8, 224×224) that one core reads, before and after."""
    draw = random.Random(0)
    sources = draw.sample(sorted(report.encoded), min(8, len(report.encoded)))
    spent, clips = [0.0, 0.0], -len(sources)
    while clips < len(sources) or (sum(spent) < seconds and clips < 50 * len(sources)):
        source = sources[clips % len(sources)]
        count = report.encoded[source].frames
        numbers = range(draw.randrange(max(1, count - 56)), count, 8)[:8]
        for side, path in enumerate((source, report.outputs[source])):
            began = time.perf_counter()
            with Reader(path) as reader:
                read_rgb(reader, numbers if clips >= 0 else [0], (224, 224), final=True)
            if clips >= 0:  # the first round only loads the indexes
                spent[side] += time.perf_counter() - began
        clips += 1
    return clips / spent[0], clips / spent[1]


def _key(source: str) -> str:
    """Return what stands for a source from one run to the next. A URL's password and query are left out."""
    if local_path(source):
        return os.path.abspath(source) if ".." not in source else os.path.realpath(source)
    if is_data_uri(source):
        return f"video-{hashlib.sha256(source.encode()).hexdigest()[:12]}"
    address = shown_url(source).replace("://***@", "://")
    if not address.endswith("***"):
        return address
    hidden = source.partition("?")[2] if address.endswith("?***") else source
    stem, extension = os.path.splitext(address.removesuffix("***").removesuffix("?"))
    return f"{stem}-{hashlib.sha256(hidden.encode()).hexdigest()[:12]}{extension}"


def _safe(part: str) -> str:
    """Return a file or folder name that is visible, stays in its folder and leaves room for a suffix."""
    part = re.sub(r"^\.|:$", "_", part)
    return os.fsencode(part)[:_LONGEST_STEM_BYTES].decode(errors="ignore") or "_"
