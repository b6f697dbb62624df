"""Where a video's frames lie on its container's clock, which its sound shares. An index counts from the first frame."""

import weakref
from contextlib import closing
from itertools import islice
from typing import NamedTuple

from streamflow.video.index.model import VideoIndex
from streamflow.video.io.container import Demuxer
from streamflow.video.io.storage import Storage

_OPENING_FRAMES = 8


class FileClock(NamedTuple):
    start_s: float  # of the first frame
    tick_s: float
    format: str
    sound: tuple[int, int] | None  # the rate and the channels of the first sound stream


_known: weakref.WeakKeyDictionary[VideoIndex, FileClock] = weakref.WeakKeyDictionary()


def clock_of(storage: Storage, index: VideoIndex) -> FileClock:
    if (clock := _known.get(index)) is not None:
        return clock
    with closing(Demuxer.sparing(storage, probe=not index.packets.direct)) as demuxer:
        shown = set(index.frame_packets[: 1 if index.from_timestamps else _OPENING_FRAMES].tolist())
        packets = enumerate(islice(demuxer.packets(), max(shown) + 1))
        stamps = [packet.dts if packet.pts is None else packet.pts for number, packet in packets if number in shown]
        first, tick_s = min((stamp for stamp in stamps if stamp is not None), default=0), demuxer.stream.time_base or 0
        decoders = [stream.codec_context for stream in demuxer.container.streams.audio[:1]]
        sound = next(((each.sample_rate, each.channels) if each else (0, 0) for each in decoders), None)
        clock = FileClock(float(first * tick_s), float(tick_s), demuxer.format, sound)
    if clock.sound is None and clock.format not in ("mov", "matroska") and index.packets.direct:
        with closing(Demuxer(storage)) as demuxer:  # such a container may not list its streams in a header
            clock = clock._replace(sound=(0, 0) if demuxer.container.streams.audio else None)
    _known[index] = clock
    return clock
