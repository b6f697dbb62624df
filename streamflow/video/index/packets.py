"""Numbered packets from any point of a file. Each carries its number as its timestamp, and so does its frame."""

import time
from collections.abc import Iterator
from contextlib import suppress

import av
import numpy as np

from streamflow.errors import VideoError
from streamflow.video.index.model import PacketTable
from streamflow.video.io.container import Demuxer, Packet
from streamflow.video.io.storage import Storage

_READ_BYTES = 2**18
_READ_PACKETS = 32
_BYTE_SEEK_FORMATS = ("mpegts", "mpeg")  # their timestamps may wrap or start again
_RUN_UPS = (2, 32, 256)  # packets; a parser needs a few to find its footing


class PacketSource:
    def __init__(self, storage: Storage, table: PacketTable) -> None:
        self.seconds = 0.0
        self._storage = storage
        self._table = table
        self._demuxer: Demuxer | None = None

    def starting_at(self, first: int) -> Iterator[Packet]:
        """Return the packets from number `first` on. This ends any earlier iterator's use."""
        return self._read_directly(first) if self._table.direct else self._demux(first)

    def close(self) -> None:
        if self._demuxer:
            self._demuxer.close()
            self._demuxer = None

    def _read_directly(self, first: int) -> Iterator[Packet]:
        # Opening the container would parse its whole index and decode a frame, which costs more the longer the file.
        block, block_start = memoryview(b""), 0
        for group in range(first, len(self._table.sizes), _READ_PACKETS):
            offsets = self._table.offsets[group : group + _READ_PACKETS].tolist()
            sizes = self._table.sizes[group : group + _READ_PACKETS].tolist()
            keys = self._table.keys[group : group + _READ_PACKETS].tolist()
            for number, (offset, size, key) in enumerate(zip(offsets, sizes, keys, strict=True), group):
                if offset < block_start or offset + size > block_start + len(block):
                    began = time.perf_counter()
                    count = max(size, min(_READ_BYTES, offsets[-1] + sizes[-1] - offset))
                    block, block_start = memoryview(self._storage.read(offset, count)), offset
                    self.seconds += time.perf_counter() - began
                    if len(block) < size:
                        raise VideoError(self._storage.name, "the file is shorter than when it was opened.")
                packet: Packet = av.Packet(size)  # unlike a wrapped buffer, it has the padding that decoders read into
                packet.update(block[offset - block_start : offset - block_start + size])  # type: ignore[arg-type]
                packet.pts, packet.is_keyframe = number, key
                yield packet

    def _demux(self, first: int) -> Iterator[Packet]:
        began = time.perf_counter()
        sizes, offsets, number = self._table.sizes, self._table.offsets, first
        # The last resort is to count packets from the start, which still decodes none.
        for run_up in (*_RUN_UPS, len(sizes)):
            start = max(number - run_up, 0)
            for at, packet in self._after_seek(start) if start else self._from_start():
                if at < number:
                    continue
                if at > number or at >= len(sizes) or packet.size != sizes[at]:
                    break
                if packet.pos not in (None, offsets[at]) and offsets[at] >= 0:
                    break
                packet.pts, packet.dts = at, None
                number += 1
                self.seconds += time.perf_counter() - began
                yield packet
                began = time.perf_counter()
            if number == len(sizes):
                return
        raise VideoError(self._storage.name, f"packet {number} is not where it was when the file was indexed.")

    def _from_start(self) -> Iterator[tuple[int, Packet]]:
        self.close()
        self._demuxer = Demuxer(self._storage)
        return enumerate(self._demuxer.packets())

    def _after_seek(self, start: int) -> Iterator[tuple[int, Packet]]:
        """Seek to about packet `start`, and yield numbered packets from the first one that can be recognised."""
        table = self._table
        demuxer = self._demuxer = self._demuxer or Demuxer(self._storage)
        with suppress(av.FFmpegError):  # then the packets are simply those from wherever it stands
            if demuxer.format in _BYTE_SEEK_FORMATS:
                offset = int(table.offsets[max(start - _RUN_UPS[-1], 0) : start + 1].max(initial=0))
                demuxer.container.seek(offset, unsupported_byte_offset=True)
            else:
                demuxer.container.seek(int(table.stamps[start]), stream=demuxer.stream)
        packets = demuxer.packets()
        for _, packet in zip(range(_RUN_UPS[-1]), packets, strict=False):
            if packet.pos is not None:
                # Packets that share an offset, as on an Ogg page, can't be told apart with certainty.
                same_place = np.flatnonzero(table.offsets == packet.pos)
                matches = same_place[table.sizes[same_place] == packet.size]
                if len(matches) == 1:
                    yield int(matches[0]), packet
                    yield from enumerate(packets, int(matches[0]) + 1)
                    return
