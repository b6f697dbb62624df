"""Opening a camera or a file, as far as its packets."""

import contextlib
import errno
import io
import re
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import av
import av.stream
from av.container import InputContainer

from streamflow.errors import VideoError
from streamflow.video.index.containers.mp4 import check_sample_counts
from streamflow.video.io.container import ANY_METADATA, Demuxer, Packet, opening_with
from streamflow.video.io.storage import LocalFile
from streamflow.video.limits import MAX_FRAME_PIXELS
from streamflow.video.live.address import Address
from streamflow.video.live.network.http import Fetcher
from streamflow.video.live.network.interrupt import Interrupter
from streamflow.video.live.network.options import network_options
from streamflow.video.live.network.sender import SenderClock
from streamflow.video.live.network.srt import open_srt

_IN_SEGMENTS = ("hls", "dash")  # seconds of frames come at once
_UNTIMED = ("mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc")  # FFmpeg makes their timestamps up
_USUAL_RATE = 25
_NOT_ABOUT_SOUND = (
    av.ExitError,
    av.HTTPUnauthorizedError,
    av.HTTPForbiddenError,
    av.HTTPNotFoundError,
    ConnectionError,
)
_FROM_MEMORY = {"protocol_whitelist": "none", "max_pixels": str(MAX_FRAME_PIXELS)}


@dataclass(frozen=True)
class StreamSettings:
    connect_timeout_s: float
    read_timeout_s: float
    threads: int
    keyframes_only: bool
    realtime: bool
    options: Mapping[str, str] = field(repr=False)  # headers may hold tokens


class Tracks(NamedTuple):
    video: av.VideoStream
    sound: av.AudioStream | None
    packets: Iterator[Packet]  # of those two, and none is empty
    recorded: bool  # it has an end, which is no fault
    paced: bool  # packets come sooner than they are due
    timed: bool = True
    sender: SenderClock | None = None
    can_wait: bool = False  # packets that are read late lose neither bytes nor their times

    @property
    def interval_s(self) -> float:
        rate = float(self.video.guessed_rate or 0)
        return 1 / (rate if 0.1 <= rate <= 240 else _USUAL_RATE)


@dataclass(frozen=True)
class Connector:
    """Whatever goes wrong is a `VideoError`. FFmpeg's own holds the password, so it is never chained."""

    address: Address
    settings: StreamSettings
    stop: Interrupter
    snapshot_fps: Callable[[], float]

    @contextlib.contextmanager
    def connect(self) -> Iterator[Tracks]:
        with contextlib.ExitStack() as stack:
            if self.address.kind == "file":
                yield stack.enter_context(_open_file(self.address))
                return
            stack.enter_context(self.stop.watched())
            try:
                tracks = self._open(stack)
            except av.FFmpegError as error:
                cause = self._why_not_open(error)
            else:
                yield tracks
                return
        raise VideoError(self.address.name, cause)

    def _open(self, stack: contextlib.ExitStack) -> Tracks:
        target, settings = self.address.target, self.settings
        timeouts_s = settings.connect_timeout_s, settings.read_timeout_s
        options = network_options(settings.options) if self.address.kind == "network" else dict(settings.options)
        fetcher = Fetcher(options, timeouts_s)

        def open_as(file: Any, format: str | None = None, io_open: Any = None, **more: str) -> InputContainer:
            how = {"format": format, "timeout": timeouts_s, "io_open": io_open, **opening_with(options | more)}
            return stack.enter_context(av.open(file, "r", **how, **ANY_METADATA))  # type: ignore[no-any-return]

        if target.startswith("srt:"):
            return self._tracks(open_as(stack.enter_context(open_srt(target, *timeouts_s, self.stop)), "mpegts"), stack)
        if target.startswith("rtsp"):
            try:
                return self._tracks(open_as(target), stack)
            except av.FFmpegError as error:  # a camera that offers sound and then refuses it still has its picture
                if isinstance(error, _NOT_ABOUT_SOUND):
                    raise
            return self._tracks(open_as(target, allowed_media_types="video"), stack)
        if on_loopback := re.match(r"udp://(127[\d.]+|localhost)[:?]", target):  # or FFmpeg listens on every address
            options.setdefault("localaddr", on_loopback[1])
        if not target.startswith("http"):
            return self._tracks(open_as(target, "v4l2" if self.address.kind == "device" else None), stack)
        try:
            container = open_as(target)
            format = container.format.name
            is_loose = format == "mpjpeg" and not container.streams.video[0].codec_context.width
            if not is_loose and not format.endswith(("_pipe", "image2")):
                return self._tracks(container, stack)
            container.close()
            body = fetcher.recognize(target)
        except av.FFmpegError as error:
            unread = isinstance(error, av.InvalidDataError | av.EOFError) or error.errno == errno.EIO
            if not unread or not (body := fetcher.recognize(target)):
                raise
        if body == "picture":
            return self._snapshots(fetcher, stack)
        if body == "playlist":
            container = open_as(target, "hls", fetcher.open_for_playlist, http_persistent="0", http_multiple="0")
        else:
            container = open_as(target, "mjpeg" if body else None, probesize="32")
        return self._tracks(container, stack)

    def _tracks(self, container: InputContainer, stack: contextlib.ExitStack) -> Tracks:
        video = next((each for each in container.streams.video if each.codec_context is not None), None)
        if video is None:
            raise VideoError(self.address.name, "it has no video stream that FFmpeg can decode.")
        sound, format = _keep_with_sound(container, video), container.format.name.partition(",")[0]
        # An endless MP4 has the duration of its first fragments, but no size and no table of its frames.
        has_end = container.duration and (format in _IN_SEGMENTS or (container.size or 0) > 0 or video.frames)
        recorded = self.address.target.startswith("http") and bool(has_end)
        paced = recorded or format in _IN_SEGMENTS
        packets = stack.enter_context(contextlib.closing(self._packets(container, video, sound)))
        has_clock = format == "rtsp" and hasattr(container, "start_time_realtime")  # from PyAV 18 on
        sender = SenderClock(container, float(video.time_base or 0)) if has_clock else None
        over_tcp = format == "rtsp" and self.settings.options.get("rtsp_transport", "tcp") == "tcp"
        return Tracks(video, sound, packets, recorded, paced, paced or format not in _UNTIMED, sender, over_tcp)

    def _packets(
        self, container: InputContainer, video: av.VideoStream, sound: av.AudioStream | None
    ) -> Generator[Packet, None, None]:
        timeout_s, video_index, sound_index = self.settings.read_timeout_s, video.index, sound and sound.index
        cause, since = f"it has sent no video for {timeout_s:g} s.", time.monotonic()
        try:
            for packet in container.demux():  # sound that goes on must not hide that the video has stopped
                if (index := packet.stream_index if packet.size else -1) == video_index:
                    yield packet
                    since = time.monotonic()
                elif time.monotonic() - since > timeout_s:
                    break
                elif index == sound_index:
                    yield packet
            else:
                return
        except IndexError:  # PyAV's, after the last packet, for a stream that appeared on the way
            return
        except av.FFmpegError as error:
            if time.monotonic() - since < timeout_s:
                cause = f"the connection was lost ({error.strerror})."
        raise VideoError(self.address.name, cause)

    def _snapshots(self, fetcher: Fetcher, stack: contextlib.ExitStack) -> Tracks:
        """A URL that gives one picture is asked again and again."""

        def packets(picture: bytes) -> Iterator[Packet]:
            asked = time.monotonic()
            while True:
                if picture:
                    (packet := av.Packet(picture)).is_keyframe = True
                    yield packet
                asked = max(asked + 1 / self.snapshot_fps(), time.monotonic())
                if self.stop.wait(asked - time.monotonic()):
                    return
                try:
                    picture = fetcher.whole(self.address.target)
                except av.FFmpegError as error:
                    cause = self._why_not_open(error)
                    break
            raise VideoError(self.address.name, cause)

        first = fetcher.whole(self.address.target)
        container = stack.enter_context(av.open(io.BytesIO(first), "r", **opening_with(_FROM_MEMORY)))
        return self._tracks(container, stack)._replace(packets=packets(first), recorded=False, paced=False, timed=False)

    def _why_not_open(self, error: av.FFmpegError) -> str:
        if isinstance(error, av.ExitError):
            return f"no answer within {self.settings.connect_timeout_s:g} s."
        if isinstance(error, av.HTTPUnauthorizedError | av.HTTPForbiddenError):
            return f"the user name or password was refused ({error.strerror})."
        if error.errno == errno.EIO and self.address.target.startswith(("https", "rtsps", "rtmps")):
            return f"it can't be opened ({error.strerror}). A self-signed certificate needs the option ca_file."
        return f"it can't be opened ({error.strerror})."


@contextlib.contextmanager
def _open_file(address: Address) -> Iterator[Tracks]:
    with contextlib.ExitStack() as stack:
        check_sample_counts(file := stack.enter_context(contextlib.closing(LocalFile(address.target))))
        demuxer = stack.enter_context(contextlib.closing(Demuxer(file)))
        video, sound = demuxer.stream, _keep_with_sound(demuxer.container, demuxer.stream)
        yield Tracks(video, sound, demuxer.packets([video, sound] if sound else video), recorded=True, paced=True)
        if demuxer.damage:
            raise VideoError(address.name, f"the rest of the file is damaged ({demuxer.damage}).")
        if (entries := getattr(video, "index_entries", None)) and entries[-1].pos + entries[-1].size > file.size:
            raise VideoError(address.name, "the file was cut short: its index lists more frames than it holds.")


def _keep_with_sound(container: InputContainer, video: av.VideoStream) -> av.AudioStream | None:
    """Return the sound that goes with `video`, and have FFmpeg pass over all other streams."""
    usable = [each for each in container.streams.audio if each.codec_context and each.codec_context.sample_rate]
    # A playlist has a stream of each for every size. The sound of another would download that size's video too.
    variants = None, video.metadata.get("variant_bitrate")
    sound = next((each for each in usable if each.metadata.get("variant_bitrate") in variants), None)
    if discard := getattr(av.stream, "Discard", None):  # older PyAV reads them and drops them
        for stream in container.streams:
            stream.discard = discard.default if stream is video or stream is sound else discard.all
    return sound
