"""The few facts that an index needs from inside packets, read without decoding them."""

import io
import re
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from streamflow.video.index.codecs.parameter_sets import Bits

NAL_CODECS = ("h264", "hevc")
_START_CODE = re.compile(b"\x00\x00\x01")
_X264_BUILD = re.compile(rb"x264 - core (\d+)")
_H264_IDR, _H264_SEI, _H264_RECOVERY_POINT = 5, 6, 6
_B_SLICE, _I_SLICE = 1, 2
_HEVC_SPS, _HEVC_SEI = 33, 39
_SLICE_START_BYTES = 24


class PacketHead(NamedTuple):
    """What comes up to the first slice of an H.264 or HEVC packet."""

    has_picture: bool
    starts_clean: bool  # decoding can start here, which an intra refresh's "keyframe" does not allow
    reordered: bool  # it may be shown before a frame that was decoded earlier
    parameter_sets: tuple[bytes, ...]
    slice_start: bytes = b""  # enough of its header to place it in display order


class NalParser:
    def __init__(self, codec: str, extradata: bytes) -> None:
        self._hevc = codec == "hevc"
        self._extradata = extradata
        length_at = 21 if self._hevc else 4
        prefixed = len(extradata) > length_at and not extradata.startswith((b"\0\0\1", b"\0\0\0\1"))
        self._length_bytes = (extradata[length_at] & 3) + 1 if prefixed else 0

    def head(self, data: bytes | memoryview) -> PacketHead:
        parameter_sets: tuple[bytes, ...] = ()
        recovery = False
        for unit in self._units(memoryview(data)):
            kind = unit[0] >> 1 & 63 if self._hevc else unit[0] & 31
            if self._hevc and kind < 32:
                return PacketHead(
                    True, 16 <= kind <= 21, not 16 <= kind <= 21, parameter_sets, bytes(unit[:_SLICE_START_BYTES])
                )
            if not self._hevc and 1 <= kind <= _H264_IDR:
                slice_type = _h264_slice_type(unit)
                clean = kind == _H264_IDR or (recovery and slice_type == _I_SLICE)
                return PacketHead(True, clean, slice_type == _B_SLICE, parameter_sets, bytes(unit[:_SLICE_START_BYTES]))
            if kind in ((32, 33, 34) if self._hevc else (7, 8)):
                parameter_sets += (bytes(unit).rstrip(b"\0") or b"\0",)
            elif not self._hevc and kind == _H264_SEI:
                recovery = recovery or _H264_RECOVERY_POINT in _sei_types(bytes(unit))
        return PacketHead(False, False, False, parameter_sets)

    @cached_property
    def parameter_sets(self) -> tuple[bytes, ...]:
        """Those in the container's header."""
        if not self._length_bytes:
            return self.head(self._extradata).parameter_sets
        data, units = io.BytesIO(self._extradata[22 if self._hevc else 5 :]), []

        def number(size: int) -> int:
            return int.from_bytes(data.read(size))

        for _ in range(number(1) if self._hevc else 2):
            for _ in range(number(3) & 63 if self._hevc else number(1) & 31):
                units.append(data.read(number(2)).rstrip(b"\0"))
        return tuple(filter(None, units))

    def is_whole(self, data: bytes) -> bool:
        """Return whether the lengths in a packet add up to its own."""
        end = 0
        while self._length_bytes and end < len(data):
            end += self._length_bytes + (int.from_bytes(data[end : end + self._length_bytes]) or len(data))
        return end == len(data)

    def messages(self, data: bytes) -> Iterator[int]:
        """Yield the type of each supplemental message (SEI) in a packet."""
        for unit in self._units(memoryview(data)):
            if unit[0] >> 1 == _HEVC_SEI if self._hevc else unit[0] & 31 == _H264_SEI:
                yield from _sei_types(bytes(unit[self._hevc :]))

    def is_disposable(self, data: memoryview) -> bool:
        """Return whether an H.264 packet is plainly a picture that no other refers to."""
        return next((unit[0] for unit in self._units(data) if 1 <= unit[0] & 31 <= _H264_IDR), 0) == 1

    def has_unknown_layers(self) -> bool:
        """Return whether an HEVC "non-reference" frame may be a reference for a layer that readers don't know of."""
        if not self._hevc:
            return False
        if self._length_bytes:
            return self._extradata[0] != 1 or not self._extradata[21] >> 3 & 7
        layers = [unit[2] >> 1 & 7 for unit in self._units(memoryview(self._extradata)) if unit[0] >> 1 == _HEVC_SPS]
        return not layers or any(layers)

    def _units(self, data: memoryview) -> Iterator[memoryview]:
        if self._length_bytes:
            end = 0
            while (start := end + self._length_bytes) < len(data):
                end = start + int.from_bytes(data[end:start])
                if end > start:
                    yield data[start:end]
            return
        code = _START_CODE.search(data)
        while code:
            start = code.end()
            code = _START_CODE.search(data, start)
            if len(unit := data[start : code.start() if code else None]) > 2:
                yield unit


def is_from_old_x264(first_packet: bytes) -> bool:
    """Return whether the decoder must learn from this packet to mimic the faults of x264 before build 151."""
    build = _X264_BUILD.search(first_packet, 0, 4096)
    return build is not None and int(build[1]) < 151


def is_hidden(codec: str, data: memoryview) -> bool:
    """Return whether a VP8 or VP9 packet only updates a reference frame."""
    if codec == "vp8":
        return not data[0] & 0x10
    if data[-1] & 0xE0 == 0xC0:  # a superframe, which ends with a shown frame
        return False
    bits = data[0] << 1 if data[0] & 0x30 == 0x30 else data[0]  # profile 3 has one more bit
    return not bits & 0b1010  # neither show_existing_frame nor show_frame


def _h264_slice_type(unit: memoryview) -> int:
    try:
        return Bits(bytes(unit[1:9])).golombs(2)[1] % 5  # after the number of its first macroblock
    except ValueError:
        return -1


def _sei_types(unit: bytes) -> Iterator[int]:
    data, at = unit.replace(b"\0\0\3", b"\0\0"), 1
    while at + 2 < len(data):
        kind_and_size = []
        for _ in range(2):
            start = at
            while at < len(data) - 1 and data[at] == 255:
                at += 1
            at += 1
            kind_and_size.append(sum(data[start:at]))
        yield kind_and_size[0]
        at += kind_and_size[1]
