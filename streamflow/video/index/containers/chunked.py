"""Walks over the containers that are a plain row of chunks, each with a small header."""

import re
import struct
import zlib
from contextlib import closing, suppress

import av

from streamflow.video.index.containers.walk import (
    CUT_SHORT,
    FileBytes,
    Overlaid,
    StreamNumbers,
    StructureError,
    Walk,
    broken_at,
)
from streamflow.video.io.container import Container
from streamflow.video.io.storage import Storage

_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_OGG_LAST_PAGE = 4
_MXF_KEY = b"\x06\x0e\x2b\x34"
_MOST_AFTER_THE_END = 256  # bytes


def avi(file: FileBytes, stream: StreamNumbers) -> Walk:
    offset = count = riff_end = 0
    video = (b"%02ddc" % stream.place, b"%02ddb" % stream.place)
    while offset < file.size:
        yield offset
        if 0 < riff_end <= offset and file.at(offset, 4) != b"RIFF":
            break  # what follows is no part of the video
        name, size = struct.unpack("<4sI", file.whole(offset, 8))
        if not re.fullmatch(rb"[\w ]{4}", name):
            raise broken_at(offset)
        if name == b"RIFF":
            riff_end = offset + 8 + size if 0 < size < 2**32 - 1 else 0  # a recording may not know its size
        if name == b"RIFF" or (name == b"LIST" and file.at(offset + 8, 4) in (b"movi", b"rec ")):
            offset += 12
            continue
        file.must_reach(offset + 8 + size)
        count += name in video and size > 0
        offset += 8 + size + size % 2
        if name == b"idx1" and riff_end:
            offset, riff_end = max(offset, riff_end), offset
    file.must_reach(riff_end - 1)
    return count


def flv(file: FileBytes, stream: StreamNumbers) -> Walk:
    offset = int.from_bytes(file.at(5, 4)) + 4
    stated = re.search(rb"\0\x08filesize\0(.{8})", file.at(offset, 2048), re.DOTALL)
    while offset < file.size:
        yield offset
        header = file.whole(offset, 12)
        kind, size = header[0] & 31, int.from_bytes(header[1:4])
        if kind not in (8, 9, 15, 18) or any(header[8:11]) or (kind == 9 and size and not header[11]):
            raise broken_at(offset)
        file.must_reach(offset + 11 + size)
        # Each tag ends with its size again, which some writers reckon in their own way.
        if int.from_bytes(file.at(offset + 11 + size, 4)) not in (size + 11, size + 10, size, 0):
            raise broken_at(offset)
        offset += 15 + size
    if stated and struct.unpack(">d", stated[1])[0] > file.size:
        raise StructureError(CUT_SHORT)
    return 0


def flv_tag_start(storage: Storage, offset: int, size: int) -> int:
    """Return where the tag starts that holds this packet of video, or 0. Codecs have headers of several lengths."""
    before = storage.read(start := max(0, offset - 20), offset - start)
    starts = (at for at in range(len(before) - 11) if before[at] == 9)
    return next(
        (start + at for at in starts if int.from_bytes(before[at + 1 : at + 4]) + 11 + at == len(before) + size), 0
    )


def ogg(file: FileBytes, stream: StreamNumbers) -> Walk:
    offset, next_pages = 0, dict[int, int]()  # of the streams that have not ended
    while offset < file.size and (next_pages or file.at(offset, 4) == b"OggS"):
        yield offset
        signature, flags, serial, number, checksum, segments = struct.unpack("<4sxB8xII4sB", file.whole(offset, 27))
        if signature != b"OggS":
            raise broken_at(offset)
        page = file.whole(offset, 27 + segments + sum(file.whole(offset + 27, segments)))
        if next_pages.pop(serial, number) != number or _ogg_checksum(page[:22] + bytes(4) + page[26:]) != checksum:
            raise broken_at(offset)
        if not flags & _OGG_LAST_PAGE:
            next_pages[serial] = number + 1
        offset += len(page)
    if next_pages:
        raise StructureError(CUT_SHORT)
    return 0


def _ogg_checksum(page: bytes) -> bytes:
    # Ogg's CRC is zlib's with the bits of each byte in the other order, and without its two inversions.
    return (zlib.crc32(page.translate(_REVERSED_BITS), 2**32 - 1) ^ 2**32 - 1).to_bytes(4).translate(_REVERSED_BITS)


def mxf(file: FileBytes, stream: StreamNumbers) -> Walk:
    offset, has_footer = max(file.at(0, 2**16).find(_MXF_KEY), 0), False
    while offset < file.size:
        yield offset
        header = file.whole(offset, 17) + file.at(offset + 17, 8)
        if not header.startswith(_MXF_KEY):
            raise broken_at(offset)
        has_footer |= header[4:6] == b"\2\5" and header[8:14] == b"\x0d\1\2\1\1\4"
        length_bytes = header[16] - 128 if header[16] > 128 else 0
        offset += 17 + length_bytes + (int.from_bytes(header[17 : 17 + length_bytes]) if length_bytes else header[16])
    file.must_reach(offset + (not has_footer))
    return 0


def ivf(file: FileBytes, stream: StreamNumbers) -> Walk:
    offset, count, stamp = 32, 0, 0
    while offset < file.size:
        yield offset
        size, stamp = struct.unpack("<IQ", file.whole(offset, 12))
        if not size and not stamp:
            raise broken_at(offset)
        offset, count = offset + 12 + size, count + 1
    file.must_reach(offset)
    # The header holds the count or the duration, which are the same where the clock counts frames.
    stated = int.from_bytes(file.at(24, 4), "little", signed=True)  # -1 from a pipe
    return stated if stamp == count - 1 else 0


def gif(file: FileBytes, stream: StreamNumbers) -> Walk:
    def palette_bytes(flags: int) -> int:
        return 6 << (flags & 7) if flags & 128 else 0

    offset = 13 + palette_bytes(file.whole(10, 1)[0])
    while (kind := file.whole(offset, 1)) != b";":
        yield offset
        if kind not in b"!,":
            raise broken_at(offset)
        offset += 2 if kind == b"!" else 11 + palette_bytes(file.whole(offset + 9, 1)[0])
        while size := file.whole(offset, 1)[0]:
            offset += 1 + size
        offset += 1
    if file.size - offset > _MOST_AFTER_THE_END:
        raise broken_at(offset)
    return 0


def nut(file: FileBytes, stream: StreamNumbers) -> Walk:
    """Frame headers can't be told apart without decoding them, but a file ends with its index or a whole frame."""
    yield file.size
    index = file.size - int.from_bytes(file.at(max(file.size - 12, 0), 8))
    if index < 0 or file.at(index, 2) != b"NX":
        longer = Overlaid(file.storage, file.size, bytes(64))  # which only a frame that was cut reaches into
        if _packed_bytes(longer) != _packed_bytes(file.storage):
            raise StructureError(CUT_SHORT)
    return 0


def _packed_bytes(storage: Storage) -> int:
    total = 0
    with closing(Container(storage, probe=False)) as file, suppress(av.FFmpegError):
        for packet in file.container.demux():
            total += packet.size
    return total
