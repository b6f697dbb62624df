"""The boxes of MP4 and MOV."""

import struct
from collections.abc import Iterator
from fractions import Fraction
from itertools import islice
from typing import Any, NamedTuple

from streamflow.errors import VideoError
from streamflow.video.index.containers.walk import FileBytes, StreamNumbers, Walk, broken_at
from streamflow.video.index.model import Margins
from streamflow.video.io.storage import Storage
from streamflow.video.pixels.picture import Orientation

_SAMPLE_ENTRY_BYTES = 78  # of a video's, before the boxes in it
_FIRST_FRAGMENT_WITHIN = 16  # boxes
_UNCHANGED = struct.pack(">9i", 2**16, 0, 0, 0, 2**16, 0, 0, 0, 2**30)  # a display matrix
_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"wide", b"skip")
_MOST_MISSING_SAMPLES = 2**22  # a file that was cut short lists more than it holds, and is still read


class Box(NamedTuple):
    kind: bytes
    start: int  # of its content
    end: int


def boxes(file: FileBytes, start: int, end: int) -> Iterator[Box]:
    """Yield the boxes from `start`, up to one that makes no sense. The last may claim to go past `end`."""
    while start + 8 <= end and len(header := file.at(start, 16)) >= 8:
        size, content = int.from_bytes(header[:4]), start + 8
        if size == 1:
            size, content = int.from_bytes(header[8:]), start + 16
        elif size == 0 and header[4:8].isalpha():
            size = end - start
        if start + size < content:
            return
        yield Box(header[4:8], content, start + size)
        start += size


def find(file: FileBytes, within: Box | None, *path: bytes) -> list[Box]:
    """Return the boxes at the end of `path`, which starts in a box or at the top of the file."""
    found: list[Any] = [within]
    for kind in path:
        found = [box for parent in found for box in children(file, parent) if box.kind == kind]
    return found


def children(file: FileBytes, within: Box | None) -> list[Box]:
    """Return the boxes in a box, cut to its end. Of those at the top of the file, return only the first movie."""
    if within not in file.parsed:
        start, end = (within.start, within.end) if within else (0, file.size)
        found = (box if box.end <= end else box._replace(end=end) for box in boxes(file, start, end))
        file.parsed[within] = list(found if within else islice((box for box in found if box.kind == b"moov"), 1))
    return file.parsed[within]


def check_sample_counts(storage: Storage, file: FileBytes | None = None) -> None:
    """Refuse a count of samples that the file can't hold, before FFmpeg makes tables of 36 bytes for each.

    Only samples of one size can be counted without being listed. FFmpeg makes no such tables for raw sound.
    """
    if storage.read(4, 4) not in _FIRST_BOXES:
        return
    file = file or FileBytes(storage)
    for media in find(file, None, b"moov", b"trak", b"mdia"):
        for table in find(file, media, b"minf", b"stbl"):
            sizes = _head(file, table, b"stsz")
            size, count = int.from_bytes(sizes[4:8]), int.from_bytes(sizes[8:12])
            if count <= _MOST_MISSING_SAMPLES or size * count <= file.size:
                continue
            times = _head(file, table, b"stts")
            one_tick_each = int.from_bytes(times[4:8]) == int.from_bytes(times[12:16]) == 1
            if not one_tick_each or _head(file, media, b"hdlr")[8:12] != b"soun":
                raise VideoError(
                    storage.name, f"its index is damaged: it lists {count:,} packets in {file.size:,} bytes."
                )


def _head(file: FileBytes, within: Box, kind: bytes) -> bytes:
    found = find(file, within, kind)
    return file.at(found[0].start, 24) if found else b""


def is_fragmented(file: FileBytes) -> bool:
    """Return whether there is more index after the first data."""
    first = list(islice(boxes(file, 0, file.size), _FIRST_FRAGMENT_WITHIN))
    return len(first) == _FIRST_FRAGMENT_WITHIN or any(box.kind == b"moof" for box in first)


def walk(file: FileBytes, stream: StreamNumbers) -> Walk:
    """Only fragments need a walk: a file with one index is checked against that."""
    if not any(find(file, None, b"moov", b"mvex")):
        return 0
    reached, last = 0, b""
    for box in boxes(file, 0, file.size):
        yield box.start
        if not box.kind.isalnum() or (box.kind == last == b"mdat"):
            raise broken_at(reached)
        file.must_reach(box.end)
        if box.kind == b"moof":
            for part in (box, *find(file, box, b"traf")):
                if max((each.end for each in boxes(file, part.start, part.end)), default=0) != part.end:
                    raise broken_at(part.start)
        reached, last = box.end, box.kind
    if last == b"moof" or 0 < file.size - reached < 8:
        file.must_reach(reached + 8)
    if reached < file.size and last != b"mfra":
        raise broken_at(reached)
    return 0


def find_track(file: FileBytes, track_id: int) -> list[Box]:
    """Return the track with this number, or none."""
    if track_id not in file.parsed:
        file.parsed[track_id] = [track for track in find(file, None, b"moov", b"trak") if _id(file, track) == track_id]
    return file.parsed[track_id]


def _id(file: FileBytes, track: Box) -> int:
    header = _head(file, track, b"tkhd")
    return int.from_bytes(header[20:24] if header[:1] == b"\1" else header[12:16])


def orientation(file: FileBytes, track_id: int) -> Orientation | None:
    """Return how a track is turned, or None if the whole movie is too, or the track is encrypted."""
    for track in find_track(file, track_id):
        movie, own = (
            next((file.at(box.start + at + 12 * any(file.at(box.start, 1)), 36) for box in found), b"")
            for found, at in ((find(file, None, b"moov", b"mvhd"), 36), (find(file, track, b"tkhd"), 40))
        )
        entries = find(file, track, b"mdia", b"minf", b"stbl", b"stsd")
        if movie == _UNCHANGED and len(own) == 36 and all(file.at(box.start + 12, 4) != b"encv" for box in entries):
            return Orientation.of_matrix(struct.unpack_from(">5i", own))
    return None


def margins(file: FileBytes, track_id: int) -> Margins | None:
    """Return what a track's clean aperture cuts off, rounded as FFmpeg rounds it."""
    for track in find_track(file, track_id):
        for table in find(file, track, b"mdia", b"minf", b"stbl", b"stsd"):
            for entry in islice(boxes(file, table.start + 8, table.end), 1):
                inside = Box(entry.kind, entry.start + _SAMPLE_ENTRY_BYTES, min(entry.end, table.end))
                for aperture in find(file, inside, b"clap"):
                    return _aperture_margins(file.at(entry.start + 24, 4) + file.at(aperture.start, 32))
    return None


def _aperture_margins(data: bytes) -> Margins | None:
    try:
        stored_width, stored_height, *ratios = struct.unpack(">2H8i", data)
        width, height, across, down = map(Fraction, ratios[::2], ratios[1::2])
    except (struct.error, ZeroDivisionError):
        return None
    top, left = (stored_height - height) / 2 + down, (stored_width - width) / 2 + across
    found = Margins(int(top), stored_height - int(top + height), int(left), stored_width - int(left + width))
    return found if min(found) >= 0 else None
