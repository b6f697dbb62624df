"""MPEG's transport streams, program streams and bare streams."""

import re

from streamflow.video.index.containers.walk import CUT_SHORT, FileBytes, StreamNumbers, StructureError, Walk, broken_at

_BLOCK_BYTES = 2**18
_VIDEO_CD_SECTOR, _VIDEO_CD_TAIL = 2324, 20  # zeros that such a disc has by design
_PES_START = b"\0\0\1"
_LONG_ZEROS = bytes(32)
_NOT_ZERO = re.compile(rb"[^\0]")


def transport_stream(file: FileBytes, stream: StreamNumbers) -> Walk:
    """Check sync bytes, and count timestamps. FFmpeg checks their counters, but those start again after 16 packets."""
    head = file.at(0, 2048)
    layouts = ((first, step) for first in range(204) for step in (188, 192, 204))
    first, step = next(((first, step) for first, step in layouts if set(head[first::step]) == {0x47}), (0, 0))
    if not step:
        raise broken_at(0)
    frames, last_stamp = 0, b""
    for offset in range(first, file.size, step * 1024):
        yield offset
        block = file.at(offset, step * 1024)
        syncs = block[::step]
        if rest := syncs.lstrip(b"\x47"):
            raise broken_at(offset + (len(syncs) - len(rest)) * step)
        for at in range(0, len(block) - 187, step):
            if block[at + 1] & 0x40 and (block[at + 1] & 31) << 8 | block[at + 2] == stream.id:  # a frame starts here
                start = at + (5 + block[at + 4] if block[at + 3] & 0x20 else 4)
                header = block[start : at + 188][:14]
                if not _PES_START.startswith(header[:3]) or (len(header) > 6 and header[6] >> 6 != 2):
                    raise broken_at(offset + at)
                if len(header) == 14 and header[7] & 0x80 and header[9:] != last_stamp:
                    frames, last_stamp = frames + 1, header[9:]
    if (file.size - first) % step not in (0, 188):
        raise StructureError(CUT_SHORT)
    return frames


def program_stream(file: FileBytes, stream: StreamNumbers) -> Walk:
    offset = 0
    if file.at(0, 4) != b"\0\0\1\xba":
        return 0  # it is wrapped in something else, such as a disc's sectors
    while offset < file.size:
        yield offset
        header = file.at(offset, 14).ljust(14, b"\xff")
        if header[:3] != _PES_START:
            zeros = _zeros_at(file, offset)
            padding = zeros if offset + zeros == file.size else zeros - 2
            if padding <= 0 or padding % _VIDEO_CD_SECTOR not in (0, _VIDEO_CD_TAIL):
                raise broken_at(offset)
            offset += padding
        elif header[3] == 0xB9:  # the end, though another file may be joined on
            offset += 4
            if file.at(offset, 4) != b"\0\0\1\xba":
                break
        elif header[3] == 0xBA:
            offset += 14 + (header[13] & 7) if header[4] >> 6 == 1 else 12
        elif header[3] > 0xBA:
            offset += 6 + int.from_bytes(header[4:6])
        else:
            raise broken_at(offset)
    file.must_reach(offset)
    return 0


def bare_stream(file: FileBytes, stream: StreamNumbers) -> Walk:
    """With no container, all that shows is a run of zeros, which may stand only before a start code or the end."""
    offset = 0
    while offset < file.size:
        yield offset
        if (at := file.at(offset, _BLOCK_BYTES + len(_LONG_ZEROS)).find(_LONG_ZEROS)) < 0:
            offset += _BLOCK_BYTES
            continue
        start = offset + at
        offset = start + _zeros_at(file, start)
        if file.at(offset, 1) not in (b"\1", b""):
            raise broken_at(start)
    return 0


def _zeros_at(file: FileBytes, start: int) -> int:
    for offset in range(start, file.size, 4096):
        if found := _NOT_ZERO.search(file.at(offset, 4096)):
            return offset + found.start() - start
    return file.size - start
