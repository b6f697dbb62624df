"""Puts a camera's packets into files as they are. A file plays whenever its process is killed."""

import contextlib
import heapq
import math
import os
import secrets
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
from av.container import OutputContainer

from streamflow.errors import UsageError, VideoError
from streamflow.video.live.recording.packets import KeptPacket, copy_of

# In fragments while it is written, and a plain MP4 once it is closed. Before 8.1, FFmpeg garbles it in that step.
_PLAIN_AT_LAST = "+hybrid_fragmented" if av.library_versions["libavformat"] >= (62, 12) else ""
_MP4 = {"movflags": f"frag_keyframe+delay_moov{_PLAIN_AT_LAST}", "frag_duration": "500000"}
_CONTAINERS = {".mp4": ("mp4", _MP4), ".mov": ("mov", _MP4), ".mkv": ("matroska", {"cluster_time_limit": "500"})}
_PROMPTLY = {"flush_packets": "1", "max_interleave_delta": "100000"}
_TICKS = 90_000  # a second
_TICK = Fraction(1, _TICKS)
_HOLD_S = 1.0  # longer than a fragment, and than sound and B-frames trail behind


def checked_path(path: Any, what: str) -> str:
    text = os.fsdecode(path) if isinstance(path, str | os.PathLike) else "\0"
    if "://" in text or "\0" in text:
        raise UsageError(f"{what} is saved to a local file: give its path")
    if Path(text).suffix.lower() not in _CONTAINERS:
        raise UsageError(f"{text}: the name of {what} must end in {', '.join(_CONTAINERS)}")
    return text


def why_unwritten(error: Exception) -> str:
    return getattr(error, "cause", None) or f"it can't be written ({getattr(error, 'strerror', None) or error})."


class PacketFile:
    """Holds its first second back, to see if there is sound, and gets its name once that second is on disk."""

    def __init__(self, path: Path, first: KeptPacket, comment: str = "") -> None:
        self.path = path
        self.first = first
        self.frames = 1
        self.exists = False
        self.lacks_sound = False  # which began after its first second
        self.repeats_first = False  # the file before ends with that keyframe, so here it is not shown
        self._comment = comment
        self._held: list[KeptPacket] | None = [first]
        self._container: OutputContainer | None = None
        self._sound: _SoundTrack | None = None
        self._joined_s = first.time_s
        self._last_dts: int | None = None
        self._end = 0
        self._format, self._options = _CONTAINERS[path.suffix.lower()]

    def add(self, packet: KeptPacket) -> None:
        if packet.begins:
            self._joined_s = packet.time_s
        elif packet.key:
            self._joined_s = -math.inf
        elif packet.time_s < self._joined_s and not packet.is_sound:
            return  # in an open group of pictures, it is built on frames that the file lacks
        self.frames += not packet.is_sound
        if self._held is None:
            self._mux(packet)
            return
        self._held.append(packet)
        if packet.time_s - self.first.time_s > _HOLD_S:
            self._begin()

    def close(self) -> None:
        if self._held is not None:
            self._begin(is_whole=True)
        elif self._container is not None:
            self._complete()

    def abandon(self) -> int:
        """Close it after an error, and return how many frames it has."""
        self._held = None
        with contextlib.suppress(Exception):
            self.close()
        with contextlib.suppress(av.FFmpegError, IndexError), av.open(f"file:{self.path}") as file:
            return self.exists and sum(packet.size > 0 for packet in file.demux(video=0))
        return 0

    def _complete(self) -> None:
        container, self._container = self._container, None
        assert container is not None
        with contextlib.closing(container):
            if self._sound is not None:
                self._sound.add(None)

    def _begin(self, *, is_whole: bool = False) -> None:
        held, self._held, first = self._held or [], None, self.first
        self._zero_s = min(
            (each.time_s for each in held[self.repeats_first :] if not each.is_sound), default=first.time_s
        )
        # The n-th packet is decoded when the n-th frame is shown, less the frames held back. Cameras often send no dts.
        times = [each.time_s for each in held if not each.is_sound]
        depth = max(first.format.reorder_depth, *(sum(t > now for t in times[:at]) for at, now in enumerate(times)))
        self._unshown = [self._ticks(first.time_s - back * first.length_s) for back in range(depth, 0, -1)]
        options = self._options | _PROMPTLY
        self.path.parent.mkdir(parents=True, exist_ok=True)
        hidden = self.path.with_name(f".{secrets.token_hex(8)}.part")
        try:
            self._container = file = av.open(f"file:{hidden}", "w", self._format, container_options=options)
            self._add_streams(file, has_sound=any(each.is_sound for each in held))
            for packet in held:
                self._mux(packet)
            if is_whole:
                self._complete()
            hidden.replace(self.path)
            self.exists = True
        finally:
            hidden.unlink(missing_ok=True)

    def _add_streams(self, file: OutputContainer, *, has_sound: bool) -> None:
        format = self.first.format
        if self._comment:
            file.metadata["comment"] = self._comment
        try:
            self._video = video = file.add_stream_from_template(format.video, opaque=True)
        except ValueError:
            raise VideoError(str(self.path), f"such a file can't hold {format.codec} video. Save it as .mkv.") from None
        video.time_base = _TICK
        video.codec_context.width, video.codec_context.height = format.size
        if has_sound and format.sound is not None:  # with a track that stays empty, FFmpeg would write no fragment
            self._sound = _SoundTrack(file, format.sound, self._zero_s)

    def _ticks(self, time_s: float) -> int:
        return round((time_s - self._zero_s) * _TICKS)

    def _mux(self, kept: KeptPacket) -> None:
        if kept.is_sound:
            self.lacks_sound = self._sound is None
            if self._sound is not None:
                self._sound.add(kept)
            return
        assert self._container is not None
        pts = self._ticks(kept.time_s)
        dts = heapq.heappushpop(self._unshown, pts)
        self._last_dts = dts = dts if self._last_dts is None else max(dts, self._last_dts + 1)
        packet = av.Packet(kept.data)
        packet.stream, packet.time_base, packet.is_keyframe = self._video, _TICK, kept.key
        packet.pts, packet.dts = (pts := max(pts, dts)), dts
        end = pts + round(kept.length_s * _TICKS)
        # An MP4 is cut off where the packets of its last fragment end. Those may all be B-frames of a later frame.
        self._end = end if self._format == "matroska" else max(end, self._end)
        packet.duration = self._end - pts
        self._container.mux_one(packet)


class _SoundTrack:
    """Copies the sound, or makes AAC of it where the file can't hold it, as with the G.711 of many cameras in MP4."""

    def __init__(self, file: OutputContainer, sound: av.AudioStream, zero_s: float) -> None:
        self._file, self._zero_s, self._rate = file, zero_s, sound.codec_context.sample_rate
        self._sample = Fraction(1, self._rate)
        self._decoder: av.AudioCodecContext | None = None
        self._next: int | None = None  # the earliest time for the next packet, in samples
        try:
            self._stream = file.add_stream_from_template(sound, opaque=True)
        except ValueError:
            self._decoder = copy_of(sound).codec_context
            layout = "mono" if sound.codec_context.channels == 1 else "stereo"
            self._stream = file.add_stream("aac", self._rate, layout=layout)
        self._stream.time_base = self._sample

    def add(self, kept: KeptPacket | None) -> None:
        if kept is None:
            self._file.mux(self._stream.encode(None) if self._decoder else [])
            return
        packet, pts = av.Packet(kept.data), round((kept.time_s - self._zero_s) * self._rate)
        pts = pts if self._next is None else max(pts, self._next)
        self._next = pts + 1
        if self._decoder is None:
            packet.stream, packet.time_base, packet.is_keyframe = self._stream, self._sample, True
            packet.pts, packet.dts, packet.duration = pts, pts, round(kept.length_s * self._rate)
            self._file.mux_one(packet)
            return
        with contextlib.suppress(av.InvalidDataError):  # damaged sound must not end the video
            for frame in self._decoder.decode(packet):
                frame.pts, frame.time_base = pts, self._sample
                self._next = pts = pts + frame.samples
                self._file.mux(self._stream.encode(frame))


class FileSeries:
    """Begins a new file at the first keyframe after `length_s`, and where the format changes."""

    def __init__(
        self, new_file: Callable[[KeptPacket], PacketFile], on_close: Callable[[PacketFile], None], length_s: float
    ) -> None:
        self.files: list[PacketFile] = []  # those that are open: the one before stays so for what trails behind
        self._new_file, self._on_close, self._length_s = new_file, on_close, length_s

    def add(self, packet: KeptPacket) -> None:
        files = self.files
        if packet.key and (not files or self._is_due(files[-1], packet)):
            goes_on = bool(files) and packet.format is files[-1].first.format and not packet.begins
            self.close(but=goes_on)
            files.append(self._new_file(packet))
            return
        if len(files) == 2:
            before, current = files
            if packet.time_s < current.first.time_s:
                # In an open group of pictures, such a frame is built on both the file before and the keyframe.
                if not packet.is_sound and not current.repeats_first:
                    before.add(current.first)
                    current.repeats_first, current.frames = True, current.frames - 1
                before.add(packet)
                return
            if packet.time_s > current.first.time_s + _HOLD_S:
                self.close(but=1)
        if files:
            files[-1].add(packet)

    def close(self, *, but: int = 0) -> None:
        while len(self.files) > but:
            self.files[0].close()
            self._on_close(self.files.pop(0))

    def _is_due(self, file: PacketFile, keyframe: KeptPacket) -> bool:
        is_full = keyframe.time_s - file.first.time_s > self._length_s - keyframe.length_s / 2
        return is_full or keyframe.format is not file.first.format or (file.lacks_sound and self._length_s < math.inf)
