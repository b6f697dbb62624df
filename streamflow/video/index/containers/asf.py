"""The packets of ASF and WMV: all of one size, each with pieces of frames."""

import io
import struct
from collections.abc import Iterator

from streamflow.video.index.containers.walk import FileBytes, StreamNumbers, Walk, broken_at

_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_MOST_HEADER_BYTES = 2**18
_DATA_HEADER_BYTES = 50


def walk(file: FileBytes, stream: StreamNumbers) -> Walk:
    data = int.from_bytes(file.at(16, 8), "little")
    header = file.at(0, min(data, _MOST_HEADER_BYTES))
    if (at := header.find(_FILE_PROPERTIES)) < 0 or len(header) < at + 100:
        return 0
    packets, flags, step = struct.unpack_from("<Q24xII", header, at + 56)
    if flags & 1 or not step:  # a broadcast, whose header knows no count
        return 0
    first, frames = data + _DATA_HEADER_BYTES, 0
    for offset in range(first, first + packets * step, step):
        yield offset
        try:
            frames += sum(each == stream.id for each in _frame_starts(file.whole(offset, step)))
        except ValueError:
            raise broken_at(offset) from None
    return frames


def _frame_starts(packet: bytes) -> Iterator[int]:
    """Yield the stream of each frame that starts in a packet. Raise `ValueError` if its pieces don't fill it."""
    data = io.BytesIO(packet)

    def number(width_code: int) -> int:
        return int.from_bytes(data.read((0, 1, 2, 4)[width_code & 3]), "little")

    data.seek(1 + (packet[0] & 15) if packet[0] & 128 else 0)  # past the error correction
    flags, widths = number(1), number(1)
    length, _, padding = number(flags >> 5) or len(packet), number(flags >> 1), number(flags >> 3)
    data.seek(6, io.SEEK_CUR)  # the times
    several = number(flags & 1)
    for _ in range(several & 63 if flags & 1 else 1):
        stream, _, place_in_frame = number(1) & 127, number(widths >> 4), number(widths >> 2)
        data.seek(number(widths), io.SEEK_CUR)
        size = number(several >> 6) if flags & 1 else length - padding - data.tell()
        if not stream or size < 0:
            raise ValueError
        data.seek(size, io.SEEK_CUR)
        if size and not place_in_frame:
            yield stream
    if data.tell() > length or any(packet[data.tell() : length - padding]):
        raise ValueError
