"""A live stream, from opening a connection to its decoded pictures."""

import contextlib
import errno
import logging
import threading
import time
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import av
from av.container import InputContainer
from av.stream import Discard

from streamflow.errors import VideoError
from streamflow.video.index.containers.mp4 import check_sample_counts
from streamflow.video.index.decoding import decode_packet
from streamflow.video.io.container import ANY_METADATA, Demuxer, Packet
from streamflow.video.io.storage import LocalFile
from streamflow.video.limits import MAX_FRAME_PIXELS, NO_FRAME_THREADS
from streamflow.video.live.address import Address
from streamflow.video.live.history import PacketHistory
from streamflow.video.live.interrupt import interrupted_by
from streamflow.video.live.sender import SenderClock
from streamflow.video.live.timing import CaptureClock, Pacer, Timeline, is_plausible
from streamflow.video.pixels.picture import Picture

_NETWORK_OPTIONS = {
    "protocol_whitelist": "http,https,httpproxy,tcp,tls,udp,rtp,crypto,data",  # a playlist can't name a local file
    "rtsp_transport": "tcp",  # UDP loses packets, and with them parts of pictures
    "allowed_media_types": "video",
    "fpsprobesize": "0",
    "analyzeduration": "500000",  # what is read while probing comes late
    "max_pixels": str(MAX_FRAME_PIXELS),
}
_IN_SEGMENTS = ("hls", "dash")  # seconds of frames come at once
_UNTIMED = ("mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc")  # FFmpeg makes their timestamps up
_USUAL_RATE = 25
_FASTEST_RECORDING, _FASTEST_PLAYLIST = 2.0, 1.25  # times real time. A playlist is late at many a segment
_AWAITED_S = 0.005  # a packet that takes longer to read was not in a buffer

_log = logging.getLogger("streamflow")


@dataclass(frozen=True)
class StreamSettings:
    connect_timeout_s: float
    read_timeout_s: float
    threads: int
    options: Mapping[str, str] = field(repr=False)  # headers may hold tokens


class LiveFrame(NamedTuple):
    picture: Picture
    number: int  # among the frames of this connection
    time_s: float
    arrival: float  # on the `time.monotonic` clock
    taken: float  # when the camera took it, on that clock too
    captured_at: float  # the same in Unix seconds
    decoding_s: float


class _Input(NamedTuple):
    stream: av.VideoStream
    packets: Iterator[Packet]
    recorded: bool  # it has an end, which is no fault
    paced: bool
    timed: bool = True
    sender: SenderClock | None = None

    @property
    def interval_s(self) -> float:
        rate = float(self.stream.guessed_rate or 0)
        return 1 / (rate if 0.1 <= rate <= 240 else _USUAL_RATE)


class LiveStream:
    """Connections to one address, one after the other, until `stop` is set."""

    def __init__(
        self, address: Address, settings: StreamSettings, history: PacketHistory | None, stop: threading.Event
    ) -> None:
        self._address = address
        self._settings = settings
        self._history = history
        self._stop = stop
        self._replay: Pacer | None = None  # of a recording that has played to its end
        self._was_growing = False
        self._doubts_sender = False

    def read(self) -> Generator[LiveFrame, None, None]:
        """Yield frames as they come, until a recording ends or `stop` is set. All else ends in a `VideoError`."""
        address = self._address
        opened = _open_file(address) if address.kind == "file" else _open_stream(address, self._settings, self._stop)
        with opened as source:
            was_growing, self._was_growing = self._was_growing, source.paced and not source.recorded
            if was_growing and source.recorded:
                return  # the playlist that was followed has been closed, and its frames are not played twice
            try:
                yield from self._frames(source)
            finally:
                if self._history is not None:
                    self._history.rest()

    def _frames(self, source: _Input) -> Iterator[LiveFrame]:
        pacer = self._replay or Pacer(_FASTEST_RECORDING if source.recorded else _FASTEST_PLAYLIST)
        self._replay = None
        timeline, clock = Timeline(source.interval_s), CaptureClock(source.interval_s)
        time_base, number, time_s = float(source.stream.time_base or 0), -1, 0.0
        for number, (picture, seconds, waited_s) in enumerate(self._pictures(source)):
            now, pts = time.monotonic(), picture.frame.pts
            stamp_s = pts * time_base if source.timed and pts is not None else None
            time_s = timeline.place(stamp_s if source.timed else now)
            if source.paced:
                self._stop.wait(pacer.wait_s(time_s, now))
                pacer.played(time_s, now := time.monotonic())
            if self._stop.is_set():
                return
            if source.recorded:
                taken = pacer.due(time_s, now)
            else:
                taken = clock.place(stamp_s, now, awaited=waited_s > _AWAITED_S)
            # Twice, since the thread may be switched out between the two clocks.
            to_unix = max(time.time() - time.monotonic(), time.time() - time.monotonic())
            captured_at = self._by_sender(source.sender, stamp_s, taken + to_unix)
            yield LiveFrame(picture, number, time_s, now, min(now, captured_at - to_unix), captured_at, seconds)
        if number < 0:
            raise VideoError(self._address.name, "it holds no frame that can be decoded.")
        if not source.recorded:
            raise VideoError(self._address.name, "the stream has ended.")
        length_s = time_s + timeline.interval_s  # the last frame has its time too
        self._stop.wait(pacer.wait_s(length_s, time.monotonic()))
        pacer.start_over(length_s)
        self._replay = pacer

    def _by_sender(self, sender: SenderClock | None, stamp_s: float | None, estimate: float) -> float:
        if sender is None or sender.start is None or stamp_s is None:
            return estimate
        if is_plausible(claimed := sender.start + stamp_s, estimate):
            return claimed
        if not self._doubts_sender:
            self._doubts_sender = True
            message = "The clock of %s is %+.0f s from this machine's, so capture times are estimated. Set both by NTP."
            _log.warning(message, self._address.name, claimed - estimate)
        return estimate

    def _pictures(self, source: _Input) -> Iterator[tuple[Picture, float, float]]:
        """Yield each picture with the seconds that decoding it took, and that its packet was waited for."""
        settings, history, stream = self._settings, self._history, source.stream
        decoder = stream.codec_context
        decoder.thread_count = settings.threads
        decoder.thread_type = "SLICE" if decoder.name in NO_FRAME_THREADS else "AUTO"
        decoder.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
        patience_s = settings.connect_timeout_s + settings.read_timeout_s
        time_base, interval_s = float(stream.time_base or 0), source.interval_s
        like: Picture | None = None
        joined = source.recorded
        last_picture = asked = time.monotonic()
        if history is not None:
            history.connect()
        for packet in _then_none(source.packets):
            start = time.monotonic()
            # Before the first keyframe, some decoders paint what changed onto gray.
            joined = joined or packet is None or packet.is_keyframe
            frames = (decode_packet(decoder, packet) if joined else None) or []
            seconds = (time.monotonic() - start) / (len(frames) or 1)
            if packet is not None and source.sender is not None:
                source.sender.read(packet)
            if packet is not None and history is not None:
                stamp = packet.dts if packet.pts is None else packet.pts
                stamp_s = start if not source.timed else None if stamp is None else stamp * time_base
                history.add(packet, stream, stamp_s, interval_s)
            if not frames and packet is not None and start - last_picture > patience_s:
                cause = f"data comes, but for {patience_s:g} s none of it made a picture."
                raise VideoError(self._address.name, cause)
            for frame in frames:
                if like is None or (frame.height, frame.width) != (like.frame.height, like.frame.width):
                    aspect = decoder.sample_aspect_ratio if like else stream.sample_aspect_ratio
                    like = Picture.from_frame(frame, pixel_aspect=float(aspect or 1))
                # Asking each frame for its orientation would tie it in a cycle that only the garbage collector frees.
                picture = Picture(frame, like.orientation, like.height, like.width, like.pixel_aspect)
                yield picture, seconds, start - asked
            asked = time.monotonic()
            last_picture = asked if frames else last_picture
            if history is not None:
                history.rest()


def _then_none(packets: Iterator[Packet]) -> Iterator["Packet | None"]:
    """None drains the decoder, which holds frames back, also when the connection is lost."""
    try:
        yield from packets
    except VideoError:
        yield None
        raise
    yield None


@contextlib.contextmanager
def _open_file(address: Address) -> Iterator[_Input]:
    with contextlib.ExitStack() as stack:
        check_sample_counts(file := stack.enter_context(contextlib.closing(LocalFile(address.target))))
        demuxer = stack.enter_context(contextlib.closing(Demuxer(file)))
        yield _Input(demuxer.stream, demuxer.packets(), recorded=True, paced=True)
        if demuxer.damage:
            raise VideoError(address.name, f"the rest of the file is damaged ({demuxer.damage}).")
        if (entries := demuxer.stream.index_entries) and entries[-1].pos + entries[-1].size > file.size:
            raise VideoError(address.name, "the file was cut short: its index lists more frames than it holds.")


@contextlib.contextmanager
def _open_stream(address: Address, settings: StreamSettings, stop: threading.Event) -> Iterator[_Input]:
    with interrupted_by(stop), _connect(address, settings) as container:
        stream = next((each for each in container.streams.video if each.codec_context is not None), None)
        if stream is None:
            raise VideoError(address.name, "it has no video stream that FFmpeg can decode.")
        for other in container.streams:
            if other is not stream:
                other.discard = Discard.all
        format = container.format.name.partition(",")[0]
        recorded = address.target.startswith("http") and bool(container.duration)
        paced = recorded or format in _IN_SEGMENTS
        with contextlib.closing(_packets(container, stream, address, settings.read_timeout_s)) as packets:
            sender = SenderClock(container, float(stream.time_base or 0)) if format == "rtsp" else None
            yield _Input(stream, packets, recorded, paced, paced or format not in _UNTIMED, sender)


def _connect(address: Address, settings: StreamSettings) -> InputContainer:
    network = address.kind == "network"
    try:
        return av.open(  # type: ignore[no-any-return]
            address.target,
            "r",
            format=None if network else "v4l2",
            options={**(_network_options() if network else {}), **settings.options},
            timeout=(settings.connect_timeout_s, settings.read_timeout_s),
            **ANY_METADATA,
        )
    except av.ExitError:
        cause = f"no answer within {settings.connect_timeout_s:g} s."
    except (av.HTTPUnauthorizedError, av.HTTPForbiddenError) as error:
        cause = f"the user name or password was refused ({error.strerror})."
    except av.FFmpegError as error:
        cause = f"it can't be opened ({error.strerror})."
        if error.errno == errno.EIO and address.target.startswith(("https", "rtsps")):
            cause += ' If its certificate is self-signed, give live() options={"ca_file": path}.'
    raise VideoError(address.name, cause)  # out here, so that FFmpeg's error, which holds the password, isn't chained


def _network_options() -> dict[str, str]:
    import ssl  # slow to import

    # FFmpeg checks no certificate unless it is told to, and PyAV's build doesn't know where this system keeps its own.
    trusted = ssl.get_default_verify_paths().cafile
    return _NETWORK_OPTIONS | {"tls_verify": "1"} | ({"ca_file": trusted} if trusted else {})


def _packets(
    container: InputContainer, stream: av.VideoStream, address: Address, timeout_s: float
) -> Generator[Packet, None, None]:
    cause = f"it has sent no video for {timeout_s:g} s."
    since = time.monotonic()
    try:
        for packet in container.demux():  # of all streams: sound that goes on must not hide that the video has stopped
            if packet.size and packet.stream_index == stream.index:
                yield packet
                since = time.monotonic()
            elif time.monotonic() - since > timeout_s:
                break
        else:
            return
    except av.FFmpegError as error:
        if time.monotonic() - since < timeout_s:
            cause = f"the connection was lost ({error.strerror})."
    raise VideoError(address.name, cause)
