"""The elements of Matroska and WebM."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from streamflow.video.index.containers.walk import FileBytes, Overlaid, StreamNumbers, StructureError, Walk, broken_at
from streamflow.video.index.model import Margins
from streamflow.video.io.storage import Storage
from streamflow.video.pixels.picture import Orientation

SIGNATURE = b"\x1a\x45\xdf\xa3"

_SEGMENT, _CLUSTER, _BLOCK_GROUP, _BLOCK, _SIMPLE_BLOCK = 0x18538067, 0x1F43B675, 0xA0, 0xA1, 0xA3
_TRACKS, _TRACK, _TRACK_NUMBER, _VIDEO = 0x1654AE6B, 0xAE, 0xD7, 0xE0
_ENCODINGS, _PROJECTION = 0x6D80, 0x7670
_CROPS = (0x54BB, 0x54AA, 0x54CC, 0x54DD)  # top, bottom, left, right
# All else that may stand among clusters and blocks, apart from the top level's elements, whose names are 4 bytes.
_PASSED_OVER = {0xEC, 0xBF, 0xE7, 0xA7, 0xAB, 0xAF, 0x5854, 0xA2, 0x75A1, 0x9B, 0xFA, 0xFB, 0xFD, 0xA4, 0x75A2, 0x8E}
_BLOCK_HEADER_BYTES = 4
_VOID = b"\xec\x01"  # with a size of 7 bytes to follow
_CLUSTER_OPENERS = (0xE7, 0xBF)  # its time, or a checksum
_SEARCHED_BYTES = 2**17


class _Element(NamedTuple):
    name: int
    start: int  # of its content
    end: int  # the same as `start` if its size is unknown, as in a recording


def walk(file: FileBytes, stream: StreamNumbers) -> Walk:
    tracks = list(_tracks(file))
    numbers = {_number(file, track.get(_TRACK_NUMBER)) for track in tracks}
    video = next((_number(file, track.get(_TRACK_NUMBER)) for track in _video_track(file)), None)
    offset = count = segment_end = cluster_end = 0
    while offset < file.size:
        yield offset
        if 0 < offset == segment_end and file.at(offset, 4) != SIGNATURE:
            break  # what follows is no part of the video
        name, start, end = _element(file, offset)
        if offset < cluster_end < end:
            raise broken_at(offset)
        if name == _SEGMENT:
            segment_end = end if end > start else 0
        elif name == _CLUSTER:
            cluster_end = end
        elif name in (_BLOCK, _SIMPLE_BLOCK):
            header = file.whole(start, _BLOCK_HEADER_BYTES)
            length = 9 - header[0].bit_length()
            track = int.from_bytes(header[:length]) & ~(1 << 7 * length)
            if track not in numbers:
                raise broken_at(offset)
            count += track == video and end - start > _BLOCK_HEADER_BYTES
        elif name != _BLOCK_GROUP and name not in _PASSED_OVER and name < 2**24:
            raise broken_at(offset)
        offset = start if name in (_SEGMENT, _CLUSTER, _BLOCK_GROUP) else end
    file.must_reach(max(offset, segment_end, cluster_end))
    return count


def margins(file: FileBytes, track_id: int) -> Margins | None:
    """Return what the video track's header cuts off."""
    for track in _video_track(file):
        settings = {each.name: each for each in _children(file, track[_VIDEO])}
        return Margins(*(_number(file, settings.get(name)) for name in _CROPS))
    return None


def orientation(file: FileBytes, track_id: int) -> Orientation | None:
    """Return None if the video track may be turned, or its packets are packed or encrypted."""
    for track in _video_track(file):
        if _ENCODINGS not in track and all(each.name != _PROJECTION for each in _children(file, track[_VIDEO])):
            return Orientation()
    return None


def without_clusters_before(storage: Storage, offset: int) -> Storage:
    """Return the file with all clusters before the one at `offset` marked as void, so that a demuxer starts there."""
    file = FileBytes(storage)
    first = next((start for start, part in _segment_parts(file) if part.name == _CLUSTER), offset)
    for end in range(offset, first, -_SEARCHED_BYTES):
        block = storage.read(start := max(first, end - _SEARCHED_BYTES), end - start + 3)
        at = len(block)
        while (at := block.rfind(_CLUSTER.to_bytes(4), 0, at)) >= 0 and (skipped := start + at - first - 9) >= 0:
            for cluster in islice(_children(file, _Element(0, start + at, file.size)), 1):
                if int.from_bytes(file.at(cluster.start, 1)) in _CLUSTER_OPENERS:
                    return Overlaid(storage, first, _VOID + skipped.to_bytes(7))
    return storage


def _video_track(file: FileBytes) -> list[dict[int, _Element]]:
    """Return the one that is meant, or none."""
    return [track for track in _tracks(file) if _VIDEO in track][file.stream : file.stream + 1]


def _tracks(file: FileBytes) -> Iterator[dict[int, _Element]]:
    for part in islice((part for _, part in _segment_parts(file) if part.name == _TRACKS), 1):
        tracks = (track for track in _children(file, part) if track.name == _TRACK)
        yield from ({each.name: each for each in _children(file, track)} for track in tracks)


def _segment_parts(file: FileBytes) -> Iterator[tuple[int, _Element]]:
    """Yield the elements of the first segment, each with the offset of its header."""
    for segment in islice((each for each in _children(file, _Element(0, 0, file.size)) if each.name == _SEGMENT), 1):
        start = segment.start
        for part in _children(file, segment._replace(end=file.size)):
            yield start, part
            start = part.end


def _children(file: FileBytes, parent: _Element) -> Iterator[_Element]:
    offset = parent.start
    while offset < parent.end:
        try:
            child = _element(file, offset)
        except StructureError:
            return
        yield child
        offset = child.end


def _element(file: FileBytes, offset: int) -> _Element:
    header = file.at(offset, 12).ljust(12, b"\xff")
    name_bytes = 9 - header[0].bit_length()
    size_bytes = 9 - header[min(name_bytes, 4)].bit_length()
    if name_bytes > 4 or size_bytes > 8:
        raise broken_at(offset)
    start = offset + name_bytes + size_bytes
    file.must_reach(start)
    unknown = (1 << 7 * size_bytes) - 1
    size = int.from_bytes(header[name_bytes : name_bytes + size_bytes]) & unknown
    return _Element(int.from_bytes(header[:name_bytes]), start, start + (size if size != unknown else 0))


def _number(file: FileBytes, element: _Element | None) -> int:
    return int.from_bytes(file.at(element.start, min(element.end - element.start, 8))) if element else 0
