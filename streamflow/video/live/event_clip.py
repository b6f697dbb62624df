"""Writes a camera's packets to a file as they are, on a thread of its own."""

import asyncio
import contextlib
import heapq
import itertools
import logging
import math
import re
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av

from streamflow.errors import VideoError
from streamflow.video.io.container import Packet

# In fragments while it is written, so that a killed process leaves a file that plays. Once closed, it is a plain one.
_MP4_OPTIONS = {"movflags": "hybrid_fragmented+frag_keyframe+delay_moov", "flush_packets": "1"}
CONTAINERS = {".mp4": ("mp4", _MP4_OPTIONS), ".mov": ("mov", _MP4_OPTIONS), ".mkv": ("matroska", {})}

_IDR_SLICE = {"h264": re.compile(b"\0\0\1[\x25\x45\x65]"), "hevc": re.compile(b"\0\0\1[\x26\x28]")}
_TICKS = 90_000  # a second
_SILENCE_S = 2.0  # for which a clip whose time is up still waits for late packets
_PACKET_OVERHEAD = 200  # bytes of Python's objects

_log = logging.getLogger("streamflow")


class StreamFormat:
    """What a muxer must know of a stream. It outlives the connection, which PyAV's own stream doesn't."""

    def __init__(self, stream: av.VideoStream, key: tuple[Any, ...]) -> None:
        self.key = key
        self.size = stream.codec_context.width, stream.codec_context.height
        self.reorder_depth = 0
        self.template = av.open("-", "w", format="null").add_stream_from_template(stream, opaque=True)

    @classmethod
    def of(cls, stream: av.VideoStream, last: "StreamFormat | None") -> "StreamFormat":
        decoder = stream.codec_context
        key = decoder.name, decoder.width, decoder.height, decoder.extradata
        return last if last is not None and last.key == key else cls(stream, key)


def can_follow_a_cut(keyframe: Packet, stream: av.VideoStream) -> bool:
    """The keyframe of an open group of pictures goes on counting frames, which puts them out of order after a cut."""
    decoder = stream.codec_context
    from_a_file = (decoder.extradata or b"").startswith(b"\1")  # which has no start codes, and begins at its beginning
    return from_a_file or decoder.name not in _IDR_SLICE or bool(_IDR_SLICE[decoder.name].search(bytes(keyframe)))


class KeptPacket(NamedTuple):
    data: bytes
    time_s: float  # when it is shown
    interval_s: float  # the usual time between frames
    key: bool
    begins: bool  # a connection
    format: StreamFormat

    @property
    def nbytes(self) -> int:
        return len(self.data) + _PACKET_OVERHEAD


class SavedFiles(Future[list[Path]]):
    """A future that can be awaited too."""

    def __await__(self) -> Generator[Any, None, list[Path]]:
        return asyncio.wrap_future(self).__await__()


class EventClip:
    """Takes packets up to the time `end_s`. If the camera is silent, it ends `wait_s` from now all the same."""

    def __init__(self, camera: str, path: Path, end_s: float, wait_s: float, most_bytes: int) -> None:
        self.path = path
        self.saved = SavedFiles()
        self.saved.set_running_or_notify_cancel()  # a caller who gives up waiting doesn't cancel it
        self.thread = threading.Thread(target=self._run, name="streamflow-save", daemon=True)
        self._camera = camera
        self._end_s = end_s
        self._deadline = time.monotonic() + wait_s
        self._most_bytes = most_bytes
        self._changed = threading.Condition()
        self._packets: deque[KeptPacket] = deque()
        self._nbytes = 0
        self._joined = self._ended = self._overflowed = False

    def offer(self, packet: KeptPacket) -> None:
        """Never waits, since the camera's thread calls it."""
        with self._changed:
            self._joined |= packet.key
            self._overflowed |= not self._ended and self._nbytes > self._most_bytes
            self._ended |= self._overflowed or packet.time_s > self._end_s
            if not self._ended:
                self._deadline = max(self._deadline, time.monotonic() + _SILENCE_S)
                if self._joined:
                    self._packets.append(packet)
                    self._nbytes += packet.nbytes
            self._changed.notify()

    def await_keyframe(self) -> None:
        self._joined = False

    def end(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify()

    def _run(self) -> None:
        try:
            files = self._write()
        except Exception as error:
            self.end()
            self._packets.clear()
            cause = (
                getattr(error, "cause", None) or f"it can't be written ({getattr(error, 'strerror', None) or error})."
            )
            _log.error("The clip %s of camera %r was not saved whole: %s", self.path, self._camera, cause)
            self.saved.set_exception(VideoError(str(self.path), cause))
        else:
            self.saved.set_result(files)

    def _write(self) -> list[Path]:
        files: list[Path] = []
        for format, packets in itertools.groupby(self._take(), lambda packet: packet.format):
            files.append(self.path.with_stem(f"{self.path.stem}.part{len(files) + 1}") if files else self.path)
            _mux(files[-1], format, packets)
        if not files:
            raise VideoError(str(self.path), f"the camera {self._camera!r} sent no keyframe in that time.")
        if self._overflowed:
            raise VideoError(str(self.path), "the disk is slower than the camera, so the clip ends early.")
        return files

    def _take(self) -> Iterator[KeptPacket]:
        while True:
            with self._changed:
                while not self._packets and not self._ended:
                    self._changed.wait(min(self._deadline - time.monotonic(), threading.TIMEOUT_MAX))
                    self._ended |= time.monotonic() >= self._deadline
                if not self._packets:
                    return
                packet = self._packets.popleft()
                self._nbytes -= packet.nbytes
            yield packet


def _mux(path: Path, format: StreamFormat, packets: Iterable[KeptPacket]) -> None:
    container, options = CONTAINERS[path.suffix.lower()]
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(av.open(f"file:{path}", "w", format=container, container_options=options)) as file:
        try:
            stream = file.add_stream_from_template(format.template, opaque=True)
        except ValueError:
            raise VideoError(str(path), f"such a file can't hold {format.key[0]} video. Save it as .mkv.") from None
        stream.time_base = Fraction(1, _TICKS)
        stream.codec_context.width, stream.codec_context.height = format.size
        for kept, pts, dts in _stamped(packets):
            packet = av.Packet(kept.data)
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, _TICKS), kept.key
            packet.pts, packet.dts, packet.duration = pts, dts, round(kept.interval_s * _TICKS)
            file.mux(packet)


def _stamped(packets: Iterable[KeptPacket]) -> Iterator[tuple[KeptPacket, int, int]]:
    """Yield each packet with its pts, from 0, and a dts that rises. Live streams often come without one."""
    zero_s = joined_s = last_dts = None
    waiting: list[int] = []  # the n-th packet is decoded when the n-th frame is shown, less the frames held back
    for packet in packets:
        if zero_s is None:
            zero_s, step = packet.time_s, round(packet.interval_s * _TICKS)
            waiting = [-step * back for back in range(packet.format.reorder_depth, 0, -1)]
        if joined_s is None or packet.begins:
            joined_s = packet.time_s
        elif packet.key:
            joined_s = -math.inf
        elif packet.time_s < joined_s:
            continue  # in an open group of pictures, it is built on frames that the clip lacks
        pts = round((packet.time_s - zero_s) * _TICKS)
        dts = heapq.heappushpop(waiting, pts)
        last_dts = dts = dts if last_dts is None else max(dts, last_dts + 1)
        yield packet, max(pts, dts), dts
