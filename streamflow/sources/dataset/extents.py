"""How long each video or segment is, kept for a whole dataset in a few files, so that planning reads no index."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import av
import numpy as np
import xxhash
from numpy.typing import NDArray

from streamflow.errors import VideoError
from streamflow.system import cache_folder
from streamflow.video.index.file_format import FORMAT_VERSION
from streamflow.video.io.inputs import VideoInput, identity
from streamflow.video.io.storage import write_cached
from streamflow.video.request import VideoSegment
from streamflow.video.sampling import Span, time_slack

EXTENT = np.dtype([("key", "<u8"), ("frames", "<i8"), ("seconds", "<f8")])  # with no frames it is unknown
LEAST_KEPT = 64  # videos; the indexes of fewer are read as quickly

_VERSION = 1
_FILES = 16
_WHOLE = VideoSegment()

Extents = NDArray[Any]


def extent_key(video: VideoInput, segment: VideoSegment, stream: int = 0) -> int:
    """Return a number that changes when the video does, or 0 if it can't be read."""
    try:
        status = os.stat(video)  # type: ignore[arg-type]
        plain = status.st_mode >> 12 == 8  # a regular file
    except (OSError, ValueError, TypeError):
        plain = False
    try:
        if plain:
            name = str(video).rpartition("/")[2]
            version = f"{name} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        else:
            version = identity(video)
    except VideoError:
        return 0
    part = "" if segment == _WHOLE and not stream else f" {tuple(segment)} {stream}"
    return xxhash.xxh3_64_intdigest((version + part).encode(errors="surrogatepass"))


def extent_of(span: Span) -> tuple[int, float]:
    return span.end - span.first, float(span.end_s - span.times[span.first] - time_slack(span.times))


def lengths_of(extents: Extents, fps: float | None) -> NDArray[np.int64]:
    """Return what `Sampler.length` does."""
    lengths = extents["frames"] if fps is None else np.maximum(1, np.ceil(extents["seconds"] * fps))
    return np.asarray(lengths, np.int64)


def recall(keys: NDArray[np.uint64]) -> Extents:
    """Return an extent for each key, which is unknown unless it was kept."""
    found = np.zeros(len(keys), EXTENT)
    found["key"] = keys
    for number in np.unique(keys % _FILES).tolist():
        if len(kept := _read(number)):
            rows = np.flatnonzero(keys % _FILES == number)
            nearest = kept[np.minimum(np.ascontiguousarray(kept["key"]).searchsorted(keys[rows]), len(kept) - 1)]
            same = nearest["key"] == keys[rows]
            found[rows[same]] = nearest[same]
    return found


def keep(extents: Extents) -> None:
    extents = extents[(extents["frames"] > 0) & (extents["key"] > 0)]
    for number in np.unique(extents["key"] % _FILES).tolist():
        both = np.concatenate([extents[extents["key"] % _FILES == number], _read(number)])
        data = both[np.unique(both["key"], return_index=True)[1]].tobytes()
        write_cached(_path(number), xxhash.xxh3_64_digest(data) + data)


def _read(number: int) -> Extents:
    with suppress(OSError, ValueError):
        stored = memoryview(_path(number).read_bytes())
        if stored[:8] == xxhash.xxh3_64_digest(stored[8:]):
            return np.frombuffer(stored[8:], EXTENT)
    return np.empty(0, EXTENT)


def _path(number: int) -> Path:
    return cache_folder() / "lengths" / f"{_VERSION}-index-{FORMAT_VERSION}-av-{av.__version__}" / f"{number:x}"
