"""Reading a stretch of sound. Each read has a new decoder, so its result depends on the file alone."""

import math
import statistics
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain
from typing import Any, NamedTuple

import av
import av.filter
import numpy as np
from numpy.typing import NDArray

from streamflow.errors import VideoError
from streamflow.video.index.model import VideoIndex
from streamflow.video.io.container import Packet
from streamflow.video.io.storage import Storage
from streamflow.video.limits import MAX_CLIP_BYTES, rule_out_low_memory
from streamflow.video.sound.seeking import WARM_UP_S, Track, container_time, track_before

_GAP_S = 0.012  # stamps that are further than this from the count of samples mean a gap, and not rounding
_RESTART_S = 10.0

SoundRuns = list[tuple[float, NDArray[np.float32]]]  # when each unbroken stretch starts, and its samples


class SoundFormat(NamedTuple):
    rate: int
    channels: int = 1


class ClipSound(NamedTuple):
    samples: NDArray[np.float32]  # [channels, samples]
    valid: NDArray[np.bool_]  # [samples]: false where the file has none
    damaged: bool = False


def read_sound(storage: Storage, index: VideoIndex, start_s: float, count: int, format: SoundFormat) -> ClipSound:
    """Return `count` samples, of which the first falls at `start_s` on the clock of the index's times."""
    check_sound_size(storage.name, count, format)
    begin = container_time(index, start_s)
    with track_before(storage, index, start_s) as track:
        runs, damaged = read_runs(track, begin, begin + count / format.rate, format) if track else ([], False)
    return ClipSound(*placed(runs, begin, count, format), damaged)


def check_sound_size(name: str, count: int, format: SoundFormat) -> None:
    if count * format.channels * 4 > MAX_CLIP_BYTES:
        raise VideoError(name, f"{count / format.rate:,.0f} s of sound are past the limit for one clip.")


def read_runs(track: Track, begin: float, end: float, format: SoundFormat) -> tuple[SoundRuns, bool]:
    """Return the sound that covers two times of the container's clock, and whether any was damaged."""
    if track.decoder is None:
        raise VideoError(track.file.name, "FFmpeg has no decoder for its sound.")
    track.file.choose(track.stream)
    refused: list[str] = []
    try:
        runs = []
        for at, frames in _runs(_decode(track, begin, end, refused)):
            skipped = _samples_to_the_grid(track, at, begin, frames, format)
            runs.append((at + skipped / frames[0].sample_rate, _resampled(frames, format, skipped)))
    except av.FFmpegError as error:
        rule_out_low_memory(error)
        raise VideoError(track.file.name, f"its sound can't be read ({error.strerror}).") from None
    return runs, bool(refused or track.file.damage)


def placed(
    runs: SoundRuns, begin: float, count: int, format: SoundFormat
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Return `count` samples from `begin` on, and which of them the runs cover."""
    samples, valid = np.zeros((format.channels, count), np.float32), np.zeros(count, bool)
    for run_s, run in runs if count else ():
        at = round((run_s - begin) * format.rate)
        if (first := max(0, at)) < (end := min(count, at + run.shape[1])):
            samples[:, first:end], valid[first:end] = run[:, first - at : end - at], True
    return samples, valid


def _decode(track: Track, begin: float, end: float, refused: list[str]) -> Iterator[tuple[float | None, av.AudioFrame]]:
    """Yield the frames from a little before `begin` to `end`, each with its time if it has one."""
    tick_s, decoder, near = track.tick_s, track.decoder, False
    held = None  # the last packet before the warm-up, which may be a long one
    for packet in _without_strays(track.file.packets(track.stream)):
        if packet.pts is not None:
            at = packet.pts * tick_s
            if at > end + WARM_UP_S / 2 and (near or at < end + _RESTART_S):
                break
            if at < begin - WARM_UP_S:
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


def _without_strays(packets: Iterator[Packet]) -> Iterator[Packet]:
    """Put a packet whose stamp lies outside those of its neighbours back between them."""
    before, packet = None, next(packets, None)
    for after in chain(packets, [None]):
        if packet is None:
            return
        stamps = [each.pts for each in (before, packet, after) if each is not None and each.pts is not None]
        if len(stamps) == 3 and stamps[0] < stamps[2] and not stamps[0] < stamps[1] < stamps[2]:
            packet.pts = (stamps[0] + stamps[2]) // 2
        yield packet
        before, packet = packet, after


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


def _samples_to_the_grid(
    track: Track, at: float, begin: float, frames: list[av.AudioFrame], format: SoundFormat
) -> int:
    """Return how much of a run's warm-up to leave out, to resample it at the same moments as the whole file."""
    rate = frames[0].sample_rate
    if track.tick_s * rate > 1.001:  # its stamps can't tell one sample from the next
        return 0
    since_start = round((at - (track.stream.start_time or 0) * track.tick_s) * rate)
    skipped: int = -since_start % (rate // math.gcd(rate, format.rate))
    return skipped if skipped < min((begin - at) * rate, sum(frame.samples for frame in frames)) else 0


def _resampled(frames: list[av.AudioFrame], format: SoundFormat, skipped: int) -> NDArray[np.float32]:
    """Return [channels, samples]. A mono source stays one channel, which then fills them all."""
    first, fifo = frames[0], av.AudioFifo()
    for frame in frames:
        frame.pts = None
        fifo.write(frame)
    if skipped:
        fifo.read(skipped)
    channels = first.layout.nb_channels
    graph = av.filter.Graph()
    if hasattr(graph, "threads"):  # from PyAV 17 on
        graph.threads = 1
    source = graph.add_abuffer(
        sample_rate=first.sample_rate,
        format=first.format.name,
        layout=first.layout.name,
        time_base=Fraction(1, first.sample_rate),
    )
    filters, options = [], f"osr={format.rate}:osf=flt"
    if format.channels == 1 < channels:  # FFmpeg's own mix favours the centre, and leaves out the bass
        mean = "mono|c0<" + "+".join(f"c{channel}" for channel in range(channels))
        filters = [graph.add("aformat", "fltp"), graph.add("pan", mean)]
    elif channels not in (1, format.channels):  # left to itself it would mix floats past full scale
        options += f":ochl={format.channels}c:rematrix_maxval=1"
    graph.link_nodes(source, *filters, graph.add("aresample", options), graph.add("abuffersink")).configure()
    graph.push(fifo.read())
    graph.push(None)
    parts = []
    with suppress(av.EOFError):
        while True:
            mixed: Any = graph.pull()
            parts.append(mixed.to_ndarray().reshape(mixed.samples, -1))
    return np.concatenate(parts, dtype=np.float32).T if parts else np.zeros((1, 0), np.float32)
