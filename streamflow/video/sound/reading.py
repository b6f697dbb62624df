"""Reading a stretch of sound. Each read has a new demuxer and decoder, so its result depends on the file alone."""

import statistics
from collections.abc import Iterator
from contextlib import closing, suppress
from fractions import Fraction
from typing import Any, NamedTuple

import av
import av.filter
import numpy as np
from av.stream import Discard
from numpy.typing import NDArray

from streamflow.errors import VideoError
from streamflow.video.index.model import VideoIndex
from streamflow.video.io.container import Demuxer
from streamflow.video.io.storage import Storage
from streamflow.video.limits import MAX_CLIP_BYTES, rule_out_low_memory
from streamflow.video.sound.clock import FileClock, clock_of

_WARM_UP_S = 0.2  # a decoder is right only after a few packets
_GAP_S = 0.012  # stamps that are further than this from the count of samples mean a gap, and not rounding
_MUXED_AHEAD_S = 2.0  # how far before its picture a transport stream may carry the sound
_RESTART_S = 10.0
_RESTARTING = ("mpegts", "mpeg")
_LISTED_IN_HEADER = ("mov", "matroska")


class SoundFormat(NamedTuple):
    rate: int
    channels: int = 1


class Sound(NamedTuple):
    samples: NDArray[np.float32]  # [channels, samples]
    valid: NDArray[np.bool_]  # [samples]: false where the file has none
    damaged: bool = False


def read_sound(storage: Storage, index: VideoIndex, start_s: float, count: int, format: SoundFormat) -> Sound:
    """Return `count` samples, of which the first falls at `start_s` on the clock of the index's times."""
    if count * format.channels * 4 > MAX_CLIP_BYTES:
        raise VideoError(storage.name, f"{count / format.rate:,.0f} s of sound are past the limit for one clip.")
    samples, valid = np.zeros((format.channels, count), np.float32), np.zeros(count, bool)
    clock = clock_of(storage, index)
    if clock.sound is None:
        return Sound(samples, valid)
    refused: list[str] = []
    with closing(Demuxer(storage, probe=clock.format not in _LISTED_IN_HEADER)) as demuxer:
        if not (streams := demuxer.container.streams.audio):
            return Sound(samples, valid)
        if streams[0].codec_context is None:
            raise VideoError(storage.name, "FFmpeg has no decoder for its sound.")
        begin = _seek(demuxer, streams[0], index, clock, start_s)
        try:
            for run_s, frames in _runs(_decode(demuxer, streams[0], begin, begin + count / format.rate, refused)):
                run, at = _resampled(frames, format), round((run_s - begin) * format.rate)
                first, end = max(0, at), min(count, at + run.shape[1])
                if first < end:
                    samples[:, first:end], valid[first:end] = run[:, first - at : end - at], True
        except av.FFmpegError as error:
            rule_out_low_memory(error)
            raise VideoError(storage.name, f"its sound can't be read ({error.strerror}).") from None
        return Sound(samples, valid, bool(refused or demuxer.damage))


def _seek(demuxer: Demuxer, stream: Any, index: VideoIndex, clock: FileClock, start_s: float) -> float:
    """Go to a little before `start_s`, and return that time on the container's clock."""
    stream.discard, begin, table = Discard.default, clock.start_s + start_s, index.packets
    with suppress(av.FFmpegError):  # then it reads from the start
        if clock.format in _RESTARTING and not table.direct:
            earlier, number = (index.times.searchsorted([start_s - _MUXED_AHEAD_S, start_s], "right") - 1).clip(0)
            stamped = table.stamps[index.frame_packets[number]] * clock.tick_s + start_s - index.times[number]
            if index.from_timestamps or abs(stamped - begin) > _MUXED_AHEAD_S:  # the clock has started again
                begin = float(stamped)
            if earlier:
                offset = int(table.offsets[: index.frame_packets[earlier] + 1].max(initial=0))
                demuxer.container.seek(offset, unsupported_byte_offset=True)
        elif clock.format == "mov" and start_s > 2 * _WARM_UP_S:
            demuxer.container.seek(int((begin - _WARM_UP_S) / stream.time_base), stream=stream)
        elif index.keyframe_for(max(0, int(index.times.searchsorted(start_s - 2 * _WARM_UP_S)) - 1)):
            demuxer.container.seek(int((begin - 2 * _WARM_UP_S) / clock.tick_s), stream=demuxer.stream)
    demuxer.stream.discard = Discard.all
    return begin


def _decode(
    demuxer: Demuxer, stream: Any, begin: float, end: float, refused: list[str]
) -> Iterator[tuple[float | None, av.AudioFrame]]:
    """Yield the frames from a little before `begin` to `end`, each with its time if it has one."""
    tick_s, decoder, near = float(stream.time_base), stream.codec_context, False
    held = None  # the last packet before the warm-up, which may be a long one
    for packet in demuxer.packets(stream):
        if packet.pts is not None:
            at = packet.pts * tick_s
            if at > end + _WARM_UP_S / 2 and (near or at < end + _RESTART_S):
                break
            if at < begin - _WARM_UP_S:
                held = packet
                continue
            if at > end + _RESTART_S:
                continue
            near = True
        for each in [packet] if held is None else [held, packet]:
            yield from _frames_of(decoder, each, tick_s, refused if (each.pts or 0) * tick_s >= begin else [])
        held = None
    for last in [None] if held is None else [held, None]:
        yield from _frames_of(decoder, last, tick_s, [])


def _frames_of(decoder: Any, packet: Any, tick_s: float, refused: list[str]) -> list[tuple[float | None, Any]]:
    try:
        return [(None if frame.pts is None else frame.pts * tick_s, frame) for frame in decoder.decode(packet)]
    except av.FFmpegError as error:
        rule_out_low_memory(error)
        refused.append(error.strerror or "")
        return []


def _runs(frames: Iterator[tuple[float | None, av.AudioFrame]]) -> Iterator[tuple[float, list[av.AudioFrame]]]:
    """Yield each unbroken run of frames and its time, on which all their rounded stamps have a say."""
    run: list[av.AudioFrame] = []
    starts: list[float] = []
    form, length_s = None, 0.0
    for at, frame in frames:
        own = frame.sample_rate, frame.format.name, frame.layout.name
        if starts and (own != form or (at is not None and abs(at - length_s - starts[-1]) > _GAP_S)):
            yield statistics.median(starts), run
            run, starts, length_s = [], [], 0.0
        if at is not None:
            starts.append(at - length_s)
        if starts:
            run.append(frame)
            form, length_s = own, length_s + frame.samples / frame.sample_rate
    if starts:
        yield statistics.median(starts), run


def _resampled(frames: list[av.AudioFrame], format: SoundFormat) -> NDArray[np.float32]:
    """Return [channels, samples]. A mono source stays one channel, which then fills them all."""
    first, fifo = frames[0], av.AudioFifo()
    for frame in frames:
        frame.pts = None
        fifo.write(frame)
    layout = "mono" if min(format.channels, first.layout.nb_channels) == 1 else f"{format.channels}c"
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add_abuffer(
        sample_rate=first.sample_rate,
        format=first.format.name,
        layout=first.layout.name,
        time_base=Fraction(1, first.sample_rate),
    )
    # Left to itself it would mix floats louder than any channel, and past full scale.
    options = f"osr={format.rate}:ochl={layout}:osf=fltp:rematrix_maxval=1"
    graph.link_nodes(source, graph.add("aresample", options), graph.add("abuffersink")).configure()
    graph.push(fifo.read())
    graph.push(None)
    parts = []
    with suppress(av.EOFError):
        while True:
            parts.append(graph.pull().to_ndarray())
    return np.concatenate(parts, axis=1, dtype=np.float32) if parts else np.zeros((1, 0), np.float32)
