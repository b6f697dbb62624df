"""Opening a video's sound near a time, at a cost that doesn't grow with the length of the file."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple

import av

from streamflow.forks import ForkSafeLock
from streamflow.video.index.containers import chunked, matroska
from streamflow.video.index.model import VideoIndex
from streamflow.video.io.container import Container
from streamflow.video.io.storage import Storage

WARM_UP_S = 0.2  # a decoder is right only after a few packets
MUXED_AHEAD_S = 2.0  # how far before its picture a file may carry the sound

_RESTARTING = ("mpegts", "mpeg")
_LISTED_IN_HEADER = ("mov", "matroska")
_WHOLE_TABLES = ("mov", "avi")  # opening one parses an entry for every packet
_PLAIN_CODECS = ("aac", "opus", "mp3", "ac3", "eac3", "flac", "alac", "pcm_s16le", "pcm_s16be", "pcm_s24le")
_MOST_PARKED = 8

_parked: list[tuple[VideoIndex, Container]] = []  # the last used last
_parking = ForkSafeLock()


class Track(NamedTuple):
    """A sound stream of an open container, and a decoder that has seen none of it."""

    file: Container
    stream: Any
    decoder: Any
    tick_s: float  # of its stamps


def first_track(file: Container, number: int = 0) -> Track | None:
    streams = file.container.streams.audio[number:]
    return Track(file, streams[0], streams[0].codec_context, float(streams[0].time_base or 0)) if streams else None


def container_time(index: VideoIndex, time_s: float) -> float:
    """Return a time of the index on the container's clock, which in MPEG's streams may have started again."""
    if index.container in _RESTARTING and not index.packets.direct:
        number = _frame_at(index, time_s)
        stamp = index.packets.stamps.item(index.frame_packets[number])
        stamped = float(stamp * index.time_base) + time_s - index.times.item(number)
        if stamp and abs(stamped - index.start_s - time_s) > WARM_UP_S and not _is_stray(index, number):
            return stamped
    return index.start_s + time_s


def _is_stray(index: VideoIndex, number: int) -> bool:
    near = slice(max(0, number - 1), number + 2)
    leads = index.packets.stamps[index.frame_packets[near]] * float(index.time_base) - index.times[near]
    return len(leads) == 3 and abs(leads[0] - leads[2]) < WARM_UP_S < abs(leads[1] - leads[0])


@contextmanager
def track_before(storage: Storage, index: VideoIndex, time_s: float) -> Iterator[Track | None]:
    """Open the first sound stream a little before a time of the index."""
    format, table, probe = index.container, index.packets, index.container not in _LISTED_IN_HEADER
    packet = index.frame_packets.item(_frame_at(index, time_s - MUXED_AHEAD_S))
    if format in _WHOLE_TABLES and time_s > 2 * WARM_UP_S:
        file = _unpark(index, storage) or Container(storage, probe=probe)
        spare: Container | None = file
        try:
            track = first_track(file)
            if track is None or _is_plain(track.decoder):
                yield track and _sought(track._replace(decoder=_like(track.stream)), index, storage, time_s)
                spare = _park(index, file)
            else:
                yield _sought(track, index, storage, time_s)
        finally:
            if spare is not None:
                spare.close()
        return
    # FFmpeg would find a time in these by reading all that comes before, or a table of it.
    offset = int(table.offsets[max(0, packet - 256) : packet + 1].max(initial=0)) if packet else 0
    if format == "matroska" and offset:
        storage = matroska.without_clusters_before(storage, offset)
    with closing(Container(storage, probe=probe)) as file:
        if (track := first_track(file)) is None or format == "matroska" or not offset:
            yield track
        elif format in (*_RESTARTING, "flv"):
            if format == "flv" and table.direct:
                offset = chunked.flv_tag_start(storage, offset, table.sizes.item(packet))
            with suppress(av.FFmpegError):  # then it reads from the start
                file.container.seek(offset, unsupported_byte_offset=True)
            yield track
        else:
            yield _sought(track, index, storage, time_s)


def _frame_at(index: VideoIndex, time_s: float) -> int:
    return max(0, int(index.times.searchsorted(time_s, "right")) - 1)


def _sought(track: Track, index: VideoIndex, storage: Storage, time_s: float) -> Track:
    stream: Any = track.stream if index.container == "mov" else track.file.videos[storage.stream]
    track.file.choose(track.stream, stream)
    lead_s = WARM_UP_S if index.container == "mov" else 2 * WARM_UP_S
    if index.container in _WHOLE_TABLES or index.keyframe_for(_frame_at(index, time_s - lead_s)):
        for target_s in (index.start_s + time_s - lead_s, 0):  # a parked container must not stay where it was
            with suppress(av.FFmpegError):
                track.file.container.seek(int(target_s / stream.time_base), stream=stream)
                break
    return track


def _is_plain(decoder: Any) -> bool:
    """Return whether `_like` can make another such decoder."""
    return bool(decoder and decoder.codec.canonical_name in _PLAIN_CODECS and decoder.channels and decoder.sample_rate)


def _like(stream: Any) -> Any:
    """Return a new decoder. One that is flushed keeps state, such as that of AAC's noise, from earlier reads."""
    model = stream.codec_context
    decoder: Any = av.CodecContext.create(model.name, "r")
    decoder.extradata, decoder.sample_rate, decoder.layout = model.extradata, model.sample_rate, model.layout
    decoder.options = {"pkt_timebase": f"{stream.time_base.numerator}/{stream.time_base.denominator}"}
    return decoder


def _unpark(index: VideoIndex, storage: Storage) -> Container | None:
    with _parking:
        at = next((at for at, (each, file) in enumerate(_parked) if each is index and not file.inherited), None)
        if at is None:
            return None
        file = _parked.pop(at)[1]
    file.read_from(storage)
    return file


def _park(index: VideoIndex, file: Container) -> Container | None:
    """Keep a container's tables for the next clip, but not its file. Return one that is to be closed, if any."""
    if file.damage:
        return file
    file.read_from(None)
    with _parking:
        _parked.append((index, file))
        return _parked.pop(0)[1] if len(_parked) > _MOST_PARKED else None
