"""One connection to a live stream, from opening it to its decoded pictures."""

import contextlib
import errno
import threading
import time
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import av
from av.container import InputContainer
from av.stream import Discard

from streamflow.errors import VideoError
from streamflow.video.index.decoding import decode_packet
from streamflow.video.io.container import ANY_METADATA, Demuxer, Packet
from streamflow.video.io.storage import LocalFile
from streamflow.video.limits import MAX_FRAME_PIXELS
from streamflow.video.live.address import Address
from streamflow.video.live.interrupt import interrupted_by
from streamflow.video.live.timing import Pacer, Timeline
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
    decoding_s: float


class _Input(NamedTuple):
    stream: av.VideoStream
    packets: Iterator[Packet]
    recorded: bool  # it has an end, which is no fault
    paced: bool
    timed: bool = True


def read_live(address: Address, settings: StreamSettings, stop: threading.Event) -> Generator[LiveFrame, None, None]:
    """Yield frames as they come, until a recording ends or `stop` is set. All else ends in a `VideoError`."""
    opened = _open_file(address) if address.kind == "file" else _open_stream(address, settings, stop)
    with opened as source:
        rate = float(source.stream.guessed_rate or 0)
        timeline, pacer = Timeline(1 / (rate if 0.1 <= rate <= 240 else _USUAL_RATE)), Pacer()
        time_base, number, time_s = float(source.stream.time_base or 0), -1, 0.0
        for number, (picture, seconds) in enumerate(_pictures(source, address, settings)):
            now, pts = time.monotonic(), picture.frame.pts
            time_s = timeline.place(now if not source.timed else None if pts is None else pts * time_base)
            if source.paced:
                stop.wait(pacer.wait_s(time_s, now))
                now = time.monotonic()
            if stop.is_set():
                return
            yield LiveFrame(picture, number, time_s, now, seconds)
        if number < 0:
            raise VideoError(address.name, "it holds no frame that can be decoded.")
        if not source.recorded:
            raise VideoError(address.name, "the stream has ended.")
        stop.wait(pacer.wait_s(time_s + timeline.interval_s, time.monotonic()))  # the last frame has its time too


def _pictures(source: _Input, address: Address, settings: StreamSettings) -> Iterator[tuple[Picture, float]]:
    decoder = source.stream.codec_context
    decoder.thread_count, decoder.thread_type = settings.threads, "AUTO"
    decoder.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
    patience_s = settings.connect_timeout_s + settings.read_timeout_s
    like: Picture | None = None
    joined = source.recorded
    last_picture = time.monotonic()
    for packet in _then_none(source.packets):
        start = time.monotonic()
        # Before the first keyframe, some decoders paint what changed onto gray.
        joined = joined or packet is None or packet.is_keyframe
        frames = decode_packet(decoder, packet) if joined else None
        if not frames:
            if start - last_picture > patience_s:
                raise VideoError(address.name, f"data comes, but for {patience_s:g} s none of it made a picture.")
            continue
        seconds = (time.monotonic() - start) / len(frames)
        for frame in frames:
            if like is None or (frame.height, frame.width) != (like.frame.height, like.frame.width):
                aspect = decoder.sample_aspect_ratio if like else source.stream.sample_aspect_ratio
                like = Picture.from_frame(frame, pixel_aspect=float(aspect or 1))
            # Asking each frame for its orientation would tie it in a cycle that only the garbage collector frees.
            yield Picture(frame, like.orientation, like.height, like.width, like.pixel_aspect), seconds
        last_picture = time.monotonic()


def _then_none(packets: Iterator[Packet]) -> Iterator["Packet | None"]:
    yield from packets
    yield None  # drains the decoder


@contextlib.contextmanager
def _open_file(address: Address) -> Iterator[_Input]:
    with contextlib.closing(LocalFile(address.target)) as file, contextlib.closing(Demuxer(file)) as demuxer:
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
            yield _Input(stream, packets, recorded, paced, timed=paced or format not in _UNTIMED)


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
