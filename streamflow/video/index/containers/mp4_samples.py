"""An MP4's tables of samples, as arrays. A demuxer would hand them to Python one packet at a time."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamflow.video.index.containers.mp4 import Box, children, find, find_track
from streamflow.video.index.containers.walk import FileBytes

Column = NDArray[np.int64]

_LONGEST_STEP = 2**28  # ticks. FFmpeg has rules of its own for what is longer, or negative
_NORMAL_SPEED = 0x10000


class SampleTable(NamedTuple):
    offsets: Column
    sizes: Column
    keys: NDArray[np.bool_]
    stamps: Column | None  # but for a constant. None unless all samples are plainly shown
    durations: Column
    descriptions: int  # of the codec's settings


def sample_table(file: FileBytes, track_id: int) -> SampleTable | None:
    """Return None if the tables are missing, of a rare form, or at odds with each other."""
    try:
        track = find_track(file, track_id)[0]
        table = find(file, track, b"mdia", b"minf", b"stbl")[0]
        parts: dict[bytes, bytes] = {}
        for box in children(file, table):
            data = file.at(box.start, box.end - box.start)
            parts.setdefault(data[4:8] if box.kind == b"sbgp" else box.kind, data)
        offsets, sizes = _places(parts)
        durations = _runs(parts[b"stts"], len(sizes))
        delays = _runs(parts[b"ctts"], len(sizes)) if b"ctts" in parts else durations[:1] * 0
        stamps = durations.cumsum() - durations + delays
        plain = (durations + np.abs(delays)).max() < _LONGEST_STEP and durations[:-1].min(initial=1) > 0 <= durations[
            -1
        ]
        plain = plain and _shows_all(file, track, stamps)
        keys, descriptions = _keys(parts, len(sizes)), int.from_bytes(parts[b"stsd"][4:8])
    except (LookupError, ValueError):
        return None
    return SampleTable(offsets, sizes, keys, stamps if plain else None, durations, descriptions)


def _rows(data: bytes, columns: int = 1, dtype: str = ">u4", start: int = 4) -> Column:
    """Return a table that follows its count."""
    count = int.from_bytes(data[start : start + 4])
    return np.frombuffer(data, dtype, count * columns, start + 4).astype(np.int64).reshape(count, columns).T


def _runs(data: bytes, count: int, start: int = 4) -> Column:
    """Return a value for each sample, from runs of one value. Only those of a group may end early."""
    lengths, values = _rows(data, 2, ">i4", start)
    if not 0 < (total := lengths.sum()) <= count or (start == 4 and total < count):
        raise ValueError("the runs don't fit the samples")
    return np.repeat(values, lengths)


def _places(parts: dict[bytes, bytes]) -> tuple[Column, Column]:
    size, count = int.from_bytes(parts[b"stsz"][4:8]), int.from_bytes(parts[b"stsz"][8:12])
    (chunks,) = _rows(parts[b"co64"], dtype=">i8") if b"co64" in parts else _rows(parts[b"stco"])
    firsts, lengths, _ = _rows(parts[b"stsc"], 3)
    if firsts[0] != 1 or firsts.max() > len(chunks):
        raise ValueError("there is no such chunk")
    lengths = lengths.repeat(np.concatenate([firsts[1:], [len(chunks) + 1]]) - firsts)
    if lengths.sum() != count or not lengths.all():
        raise ValueError("the chunks don't fit the samples")
    sizes = np.full(count, size, np.int64) if size else _rows(parts[b"stsz"], start=8)[0]
    before = sizes.cumsum() - sizes
    return before + (chunks - before[lengths.cumsum() - lengths]).repeat(lengths), sizes


def _keys(parts: dict[bytes, bytes], count: int) -> NDArray[np.bool_]:
    keys = np.full(count + 1, not parts.keys() & {b"stss", b"rap "})
    for kind in parts.keys() & {b"stss", b"stps"}:
        (numbers,) = _rows(parts[kind])
        keys[np.minimum(numbers - numbers[:1].any(), count)] = True  # a few files count from 0
    if b"rap " in parts:  # places to start at within an open GOP
        keys[np.flatnonzero(_runs(parts[b"rap "], count, 12 if parts[b"rap "][0] else 8))] = True
    keys[0] |= not keys[:count].any()
    return keys[:count]


def _shows_all(file: FileBytes, track: Box, stamps: Column) -> bool:
    """Return whether an edit list, if there is one, only moves the samples in time."""
    for box in find(file, track, b"edts", b"elst"):
        data = file.at(box.start, min(box.end - box.start, 64))
        wide = ">i8" if data[0] else ">i4"
        edits = np.frombuffer(data, f"{wide},{wide},>i4", min(2, int.from_bytes(data[4:8])), 8).tolist()
        shown = edits[1:] if edits and edits[0][1] == -1 else edits  # the first may be a wait
        if len(shown) != 1 or len(edits) != int.from_bytes(data[4:8]):
            return False
        ((length, start, speed),) = shown
        movie, media = _scale(file, None, b"moov", b"mvhd"), _scale(file, track, b"mdia", b"mdhd")
        last = int(stamps.max()) + 1 - start
        return bool(speed == _NORMAL_SPEED and 0 <= start <= stamps.min() and 0 < last * movie <= length * media)
    return True


def _scale(file: FileBytes, within: Box | None, *path: bytes) -> int:
    header = file.at(find(file, within, *path)[0].start, 24)
    return int.from_bytes(header[20:24] if header[0] else header[12:16], signed=True)
