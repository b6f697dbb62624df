"""How long each video or segment is, kept for a whole dataset in a few files, so that planning reads no index."""

import os
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from streamflow.errors import VideoError
from streamflow.video.index.file_format import FORMAT_VERSION
from streamflow.video.index.model import VideoIndex
from streamflow.video.io.inputs import VideoInput, identity, local_path
from streamflow.video.io.kept import KeptFile, max_bytes
from streamflow.video.io.remote.urls import unsigned
from streamflow.video.request import VideoSegment
from streamflow.video.sampling import MAX_TICKS, Span

# With no frames, an extent is unknown.
EXTENT = np.dtype(
    [
        ("key", "<u8"),
        ("frames", "<i8"),
        ("seconds", "<f8"),
        ("height", "<u4"),
        ("width", "<u4"),
        ("pixel_aspect", "<f8"),
    ]
)
LEAST_KEPT = 64  # videos; the indexes of fewer are read as quickly

_VERSION = 2
_FILES = 16
_IDENTITY_BITS = 28  # of a key. The others say which video and segment it is, so that a new version replaces the old

Extents = NDArray[Any]


def extent_key(video: VideoInput, segment: VideoSegment, stream: int = 0, known: str | None = None) -> int:
    """Return a number that changes when the video's identity does, or 0 if it can't be read. It may be `known`."""
    try:
        version = known or identity(video)
    except VideoError:
        return 0
    place = os.path.abspath(path) if (path := local_path(video)) else unsigned(str(video))
    place = f"{place} {tuple(segment)} {stream}"
    upper, lower = (xxh3_64_intdigest(text.encode(errors="surrogatepass")) for text in (place, place + version))
    return upper >> _IDENTITY_BITS << _IDENTITY_BITS | lower >> 64 - _IDENTITY_BITS


def extent_of(index: VideoIndex, span: Span) -> tuple[int, float, int, int, float]:
    """Return every field of an extent but its key."""
    return span.end - span.first, span.seconds, index.height, index.width, float(index.pixel_aspect)


def lengths_of(extents: Extents, fps: float | None) -> NDArray[np.int64]:
    """Return what `Sampler.length` does."""
    lengths = extents["frames"] if fps is None else np.maximum(1, np.ceil(extents["seconds"] * fps))
    return np.where(lengths <= np.maximum(MAX_TICKS, extents["frames"]), lengths, 0).astype(np.int64)


def recall(keys: NDArray[np.uint64]) -> Extents:
    """Return an extent for each key, which is unknown unless it was kept."""
    found, files = np.zeros(len(keys), EXTENT), _place(keys) % _FILES
    found["key"] = keys
    for number in np.unique(files).tolist():
        if len(kept := _read(number)):
            rows, order = np.flatnonzero(files == number), kept["key"].argsort()
            nearest = kept[order[np.minimum(kept["key"][order].searchsorted(keys[rows]), len(kept) - 1)]]
            same = nearest["key"] == keys[rows]
            found[rows[same]] = nearest[same]
    return found


def keep(extents: Extents) -> None:
    """Store these, in place of those of earlier versions. Beyond a quarter of the folder's bound, the oldest go."""
    extents = extents[(extents["frames"] > 0) & (extents["key"] > 0)]
    files, most = _place(extents["key"]) % _FILES, max_bytes() // 4 // _FILES // EXTENT.itemsize
    for number in np.unique(files).tolist():
        new, old = extents[files == number], _read(number)
        old = old[~np.isin(_place(old["key"]), _place(new["key"]))]
        _file(number).offer(new.tobytes() + old[: max(0, most - len(new))].tobytes())


def _place(keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    return keys >> np.uint64(_IDENTITY_BITS)


def _read(number: int) -> Extents:
    return np.frombuffer(_file(number).read() or b"", EXTENT)


def _file(number: int) -> KeptFile:
    return KeptFile("lengths", f"{number} av {av.__version__}", _VERSION, FORMAT_VERSION)
