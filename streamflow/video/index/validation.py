"""What every reader takes for granted about an index. The native core reads and writes by its numbers, unchecked."""

import math
from functools import lru_cache
from typing import Any

import av
import numpy as np

from streamflow.video.index.model import NO_FRAME, DecoderSetup, PacketTable, VideoIndex
from streamflow.video.limits import MAX_FRAME_PIXELS

_C_INT = 2**31
_LARGEST_PACKET = _C_INT - 1024  # FFmpeg adds padding
_DEEPEST_REORDER = 16
_LONGEST_S = 1e12


def check_index(index: VideoIndex, file_size: int) -> None:
    """Raise `ValueError`, with the part that is wrong, unless `index` could be that of a file of this size."""
    if not _picture_is_sound(index):
        raise ValueError("the picture's size or shape makes no sense")
    if not _times_are_sound(index):
        raise ValueError("the frames' times make no sense")
    if not _packets_are_sound(index.packets, file_size):
        raise ValueError("its packets don't lie within it")
    if not _frames_are_sound(index):
        raise ValueError("its frames and packets don't match")
    if not _decoder_is_sound(index.decoder):
        raise ValueError("the decoder's settings make no sense")
    if not _all_are(str, index.codec, index.container, *index.losses) or not _all_are(
        bool, index.from_timestamps, index.has_strays
    ):
        raise ValueError("its description makes no sense")


def _picture_is_sound(index: VideoIndex) -> bool:
    return (
        _within(1, _C_INT, index.width, index.height)
        and index.width * index.height <= MAX_FRAME_PIXELS
        and _positive(index.pixel_aspect)
        and 1 / _C_INT <= index.pixel_aspect <= _C_INT
        and _all_are(bool, *index.orientation)
        and _within(0, _C_INT, index.transfer, index.primaries, *(index.crop or ()))
    )


def _times_are_sound(index: VideoIndex) -> bool:
    times = index.times
    return (
        _is_array(times, np.float64)
        and len(times) > 0
        and _positive(index.rate, index.duration)
        and _within(1, _C_INT, *index.time_base.as_integer_ratio())
        and _within(-(2**63), 2**63, index.start_tick)
        and bool(times[0] == 0 and (times[1:] > times[:-1]).all() and times[-1] <= index.duration <= _LONGEST_S)
    )


def _packets_are_sound(packets: PacketTable, file_size: int) -> bool:
    sizes, offsets = packets.sizes, packets.offsets
    if not _all_are(bool, packets.direct) or not _is_table(sizes, 1, _LARGEST_PACKET):
        return False
    if not _is_table(offsets, 0 if packets.direct else -1, file_size + 1, len(sizes)):
        return False
    return (
        _is_array(packets.keys, np.bool_, len(sizes))
        and _is_array(packets.stamps, np.int64, 0 if packets.direct else len(sizes))
        and not (packets.direct and (offsets + sizes).max() > file_size)
    )


def _frames_are_sound(index: VideoIndex) -> bool:
    frames, packets, keys = len(index.times), len(index.packets.sizes), index.keyframes
    if not (
        _is_table(index.frame_packets, 0, packets, frames)
        and _is_table(index.packets.frames, NO_FRAME, frames, packets)
        and _is_table(keys, 0, frames)
        and _is_table(index.key_packets, 0, packets, len(keys))
    ):
        return False
    firsts = index.packets.frames[index.frame_packets]
    shown = np.flatnonzero(index.packets.frames != NO_FRAME)
    return bool(
        keys[0] == 0
        and (keys[1:] > keys[:-1]).all()
        and (index.key_packets[1:] == index.frame_packets[keys[1:]]).all()
        and ((firsts != NO_FRAME) & (firsts <= np.arange(frames))).all()
        and (index.frame_packets[index.packets.frames[shown]] == shown).all()
    )


def _decoder_is_sound(setup: DecoderSetup) -> bool:
    return (
        _all_are(str, setup.name, setup.tag, "" if setup.pix_fmt is None else setup.pix_fmt)
        and len(setup.tag) == 4
        and setup.tag.isascii()
        and _within(0, _C_INT, setup.width, setup.height, setup.colorspace, setup.color_range)
        and _within(-_C_INT, _C_INT, setup.bits_per_coded_sample)
        and _within(0, _DEEPEST_REORDER + 1, setup.reorder_depth)
        and _all_are(bool, setup.may_skip, setup.stateless, setup.needs_first_packet)
        and _ffmpeg_knows(setup.name, setup.pix_fmt)
    )


@lru_cache(maxsize=64)
def _ffmpeg_knows(decoder: str, pix_fmt: str | None) -> bool:
    try:
        av.VideoFormat(pix_fmt or "gray")
        return av.Codec(decoder, "r").type == "video"
    except ValueError:
        return False


def _all_are(kind: type, *values: Any) -> bool:
    return all(type(value) is kind for value in values)


def _within(least: int, end: int, *values: Any) -> bool:
    return all(type(value) is int and least <= value < end for value in values)


def _positive(*values: Any) -> bool:
    return all(isinstance(value, float) and 0 < value < math.inf for value in values)


def _is_array(value: Any, dtype: type, length: int | None = None) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == dtype and value.ndim == 1 and length in (None, len(value))


def _is_table(value: Any, least: int, end: int, length: int | None = None) -> bool:
    return _is_array(value, np.int64, length) and len(value) > 0 and bool(least <= value.min() and value.max() < end)
