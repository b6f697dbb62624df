"""Build an index: from timestamps where they can be believed, else by decoding the file once."""

import math
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice, pairwise
from typing import NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from streamflow.errors import StreamflowError, VideoError
from streamflow.video.index.containers.mp4 import check_sample_counts
from streamflow.video.index.containers.walk import FileBytes
from streamflow.video.index.decoding import decode_packet, frame_number, is_corrupt, primed_decoder
from streamflow.video.index.listing import PacketListing, list_packets, list_plain_file, read_heads
from streamflow.video.index.model import (
    DecoderSetup,
    PacketTable,
    VideoIndex,
    frames_of_packets,
    held_back,
)
from streamflow.video.index.order import may_reorder, order_holds
from streamflow.video.index.packets import PacketSource
from streamflow.video.index.timing import (
    MAX_REORDER,
    display_order,
    mean_rate,
    mended_stamps,
    reorder_depth,
    shown_stamps,
)
from streamflow.video.index.validation import check_index
from streamflow.video.io.container import Packet
from streamflow.video.io.storage import Storage
from streamflow.video.limits import MAX_FRAME_PIXELS, check_clip_size, rule_out_low_memory
from streamflow.video.pixels.picture import UNSPECIFIED
from streamflow.video.pixels.planes import view

# Codecs in which a packet is one frame, and a keyframe needs nothing from before it.
_SELF_CONTAINED = {"h264", "hevc", "vp8", "vp9", "av1", "mjpeg", "prores", "dnxhd", "rawvideo", "huffyuv", "png"}
_ONE_FRAME_A_PACKET = _SELF_CONTAINED | {"mpeg1video", "mpeg2video", "mpeg4"}
_STAMPED_FORMATS = {"mov", "matroska", "mpegts", "flv", "nut", "mxf"}  # they store each frame's display time
_RESTARTING_FORMATS = {"mpegts", "mpeg"}
_RESTART_S = 10.0  # the jump at which the ffmpeg command, too, takes such a clock to have restarted
_EMPTY_MPEG4_BYTES = 16  # a packet this small may be a placeholder that gives no frame
_FRAMES_TO_VERIFY = 4


class _Frames(NamedTuple):
    packets: NDArray[np.int64]  # of each frame, in display order
    key_packets: list[int]
    decoder: DecoderSetup


def build_index(storage: Storage) -> VideoIndex:
    try:
        index = _scan(storage)
        check_index(index, storage.size)
    except StreamflowError:
        raise
    except (av.FFmpegError, ValueError, OverflowError, IndexError) as error:
        rule_out_low_memory(error)
        raise VideoError(storage.name, f"it is damaged ({getattr(error, 'strerror', None) or error}).") from error
    return index


def _scan(storage: Storage) -> VideoIndex:
    check_sample_counts(storage, file := FileBytes(storage))
    found = list_plain_file(file)
    from_timestamps = _from_timestamps(found, storage) if found else None
    if found is None or from_timestamps is None:
        found = list_packets(file)
        from_timestamps = _from_timestamps(found, storage)
    if found.first is None:
        rule_out_low_memory(pixels=found.decoder.width * found.decoder.height)
        raise VideoError(
            storage.name,
            f"none of its {found.codec} frames can be decoded: it is damaged or encrypted, "
            f"or its frames are past the limit of {MAX_FRAME_PIXELS:,} pixels.",
        )
    first = found.first
    width, height = (first.height, first.width) if first.orientation.transpose else (first.width, first.height)
    check_clip_size(storage.name, (1, height, width, 3))
    stamps = np.array(found.stamps, np.float64)
    table = PacketTable(
        offsets=np.array(found.data_offsets or found.offsets, np.int64),
        sizes=np.array(found.sizes, np.int64),
        keys=np.bincount(found.keys, minlength=len(stamps)) > 0,
        stamps=np.empty(0, np.int64) if found.data_offsets else np.nan_to_num(stamps).astype(np.int64),
        frames=np.empty(0, np.int64),
        direct=bool(found.data_offsets),
    )
    frames = from_timestamps or _by_decoding(found, storage, table)
    numbers = frames_of_packets(frames.packets, len(stamps))
    keyframes, key_packets = [0], [0]
    for packet in frames.key_packets:
        if numbers[packet] == 0:  # what comes before is never shown
            key_packets[0] = packet
        elif numbers[packet] > keyframes[-1]:
            keyframes.append(int(numbers[packet]))
            key_packets.append(packet)

    if from_timestamps and found.format not in _RESTARTING_FORMATS:
        shown = stamps[frames.packets]
    else:
        shown = mended_stamps(
            shown_stamps(stamps, frames.packets),
            step=1 / found.stated_rate / found.tick_s,
            max_gap=_RESTART_S / found.tick_s if found.format in _RESTARTING_FORMATS else math.inf,
        )
    times = (shown - shown[0]) * found.tick_s
    rate = mean_rate(times, found.stated_rate)
    return VideoIndex(
        times=times,
        duration=float(times[-1]) + (found.durations[frames.packets[-1]] * found.tick_s or 1 / rate),
        keyframes=np.array(keyframes, np.int64),
        width=width,
        height=height,
        pixel_aspect=1 / found.pixel_aspect if first.orientation.transpose else found.pixel_aspect,
        rate=rate,
        codec=found.codec,
        orientation=first.orientation,
        decoder=replace(frames.decoder, pix_fmt=frames.decoder.pix_fmt or first.pix_fmt),
        packets=replace(table, frames=numbers),
        frame_packets=frames.packets,
        key_packets=np.array(key_packets, np.int64),
        from_timestamps=from_timestamps is not None,
        losses=tuple(found.losses),
        crop=first.crop,
        container=found.format,
        time_base=found.time_base,
        has_strays=not from_timestamps and _was_out_of_order(stamps, frames.packets),
        start_tick=round(shown[0]),
        transfer=found.transfer if first.transfer == UNSPECIFIED else first.transfer,
        primaries=found.primaries if first.transfer == UNSPECIFIED else first.primaries,
    )


def _was_out_of_order(stamps: NDArray[np.float64], frame_packets: NDArray[np.int64]) -> bool:
    """Return whether stamps that look sound would give these frames in another order."""
    return display_order(stamps) is not None and bool((np.diff(shown_stamps(stamps, frame_packets)) < 0).any())


def _is_one_to_one(found: PacketListing) -> bool:
    """Return whether each packet that isn't hidden should give one frame."""
    if found.first is None or found.irregular or found.codec not in _ONE_FRAME_A_PACKET:
        return False
    if found.nal and found.first.interlaced:  # each field may have its own packet
        return False
    return found.codec != "mpeg4" or not (found.decoder.reorder_depth or min(found.sizes) <= _EMPTY_MPEG4_BYTES)


def _from_timestamps(found: PacketListing, storage: Storage) -> _Frames | None:
    """Return the frames that the packets promise, or None if there is any reason to doubt them."""
    if not _is_one_to_one(found) or not found.keys:
        return None
    stamps = np.array(found.stamps, np.float64)
    visible = np.delete(np.arange(len(stamps)), found.hidden) if found.hidden else np.arange(len(stamps))
    order = display_order(stamps[visible])
    if order is None or not len(order):
        return None
    depth = reorder_depth(order)
    if found.format not in _STAMPED_FORMATS and (depth or found.decoder.reorder_depth):
        return None
    if not depth and may_reorder(found, storage):  # the stamps may be in decoding order
        return None
    if depth and not order_holds(found, storage, visible, order):
        return None

    # A stream that starts in mid-GOP has packets that give no frame, and the opening shows which.
    packets = visible[order]
    opening = found.opening
    if not opening or any(stamps[one] >= stamps[other] for one, other in pairwise(opening)):
        return None
    shown = stamps > stamps[opening[-1]]
    shown[opening] = True
    packets = packets[shown[packets]]
    if not len(packets):
        return None
    if len(packets) < len(visible):
        rule_out_low_memory(pixels=found.decoder.width * found.decoder.height)
        found.losses.append(f"its first {len(visible) - len(packets)} frames can't be decoded, and are not counted.")

    keys, setup = _seek_points(found, storage)
    setup = replace(setup, reorder_depth=max(depth, setup.reorder_depth), may_skip=depth > 0 and _may_skip(found))
    return _Frames(packets, keys, setup)


def _may_skip(found: PacketListing) -> bool:
    assert found.first
    if found.nal:
        return not found.first.interlaced and not found.nal.has_unknown_layers()
    return found.codec in ("mpeg1video", "mpeg2video")


def _seek_points(found: PacketListing, storage: Storage) -> tuple[list[int], DecoderSetup]:
    """Return the keyframes at which decoding can start, and what the decoder needs for that."""
    primed = found.codec not in _SELF_CONTAINED or found.from_old_x264
    if not found.nal:
        return found.keys, replace(found.decoder, stateless=not primed, needs_first_packet=primed)
    key_heads = dict(zip(found.keys, read_heads(found, storage, found.keys), strict=True))
    opening_sets = found.heads[0].parameter_sets
    keys, changed = [], False
    heads = {number: head for number, head in enumerate(found.heads) if head.parameter_sets} | key_heads
    for number, head in sorted(heads.items()):
        changed = changed or head.parameter_sets not in ((), opening_sets)
        if number in key_heads and head.starts_clean and (head.parameter_sets or not changed):
            keys.append(number)
            primed = primed or (bool(opening_sets) and not head.parameter_sets)
    return keys, replace(found.decoder, stateless=not (primed or opening_sets or changed), needs_first_packet=primed)


def _by_decoding(found: PacketListing, storage: Storage, table: PacketTable) -> _Frames:
    """Decode every packet, then keep the keyframes from which decoding gives the same pixels again."""
    hidden = set(found.hidden)
    packets: list[int] = []
    checksums: list[int] = []
    with closing(PacketSource(storage, table)) as source:
        decoder = found.decoder.create()
        refused: list[int] = []
        concealed = False
        for frame in _decode_all(decoder, source.starting_at(0), refused):
            concealed |= is_corrupt(frame)
            packet = frame.pts if frame.pts is not None else packets[-1] if packets else 0
            if packet not in hidden and 0 <= packet < len(table.sizes):
                packets.append(packet)
                checksums.append(_checksum(frame))
        if not packets:
            raise VideoError(storage.name, f"none of its {found.codec} frames can be decoded.")
        missing = _is_one_to_one(found) and len(packets) + len(hidden) < len(table.sizes)
        if (refused or concealed or missing) and not found.losses:
            rule_out_low_memory(pixels=decoder.width * decoder.height)
            found.losses.append("some of its packets are damaged; frames that can't be decoded are not counted.")
        keys, setup = _seek_points(found, storage)
        setup = replace(
            setup,
            stateless=False,
            reorder_depth=max(held_back(decoder), reorder_depth(np.array(packets))),
            may_skip=_may_skip(found) and not found.irregular and len(set(packets)) == len(packets),
        )
        frame_packets = np.array(packets, np.int64)
        numbers = frames_of_packets(frame_packets, len(table.sizes))

        def repeats(key: int, following: int) -> bool:
            first = expected = int(numbers[key])
            count = min(_FRAMES_TO_VERIFY, following - key, len(packets) - first)
            frames = _decode_all(primed_decoder(setup, source, key), source.starting_at(key), [])
            for frame in islice(frames, MAX_REORDER):
                number = frame_number(frame, numbers, frame_packets, expected - 1)
                if number < first:
                    continue
                if number != expected or _checksum(frame) != checksums[number]:
                    return False
                expected += 1
                if expected == first + count:
                    return True
            return False

        keys = [key for key in keys if numbers[key] > 0]
        ends = [*keys[1:], len(numbers)]
        return _Frames(frame_packets, [key for key, end in zip(keys, ends, strict=False) if repeats(key, end)], setup)


def _decode_all(
    decoder: av.VideoCodecContext, packets: Iterable[Packet], refused: list[int]
) -> Iterator[av.VideoFrame]:
    for number, packet in enumerate(chain(packets, [None])):
        if (frames := decode_packet(decoder, packet)) is None:
            refused.append(number)
        yield from frames or ()


def _checksum(frame: av.VideoFrame) -> int:
    checksum = zlib.crc32(view(frame.planes[0])[::2].tobytes())
    return zlib.crc32(bytes(frame.planes[1]), checksum) if frame.format.has_palette else checksum
