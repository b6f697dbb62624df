"""The videos to race on: found, fetched, re-encoded and copied as the flags ask, each once."""

import hashlib
import http.client
import itertools
import math
import os
import shutil
import urllib.parse
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray
from tqdm import tqdm

from streamflow.bench.workloads.sample import SAMPLE_RATES, camera_bit_rate, scene
from streamflow.errors import UsageError, VideoError, redact
from streamflow.sources.dataset.catalog import find_videos
from streamflow.sources.dataset.files import is_http, is_url
from streamflow.system import cache_folder, same_priority, usable_cores
from streamflow.video.index.store import load_index
from streamflow.video.video import Video

_SAMPLE_FRAMES = 140  # enough for a clip of `slowfast` at 60 fps
_LONG_RATE, _LONGEST_LAP_S = 30, 60
# The encoder, file extension and options of each codec. The four in common use are at their encoder's defaults.
ENCODERS: dict[str, tuple[str, str, dict[str, str]]] = {
    "h264": ("libx264", "mp4", {}),
    "hevc": ("libx265", "mp4", {"x265-params": "log-level=none"}),
    "vp8": ("libvpx", "webm", {"crf": "31", "cpu-used": "5", "b": "8M"}),
    "vp9": ("libvpx-vp9", "webm", {"row-mt": "1"}),
    "av1": ("libsvtav1", "mp4", {}),
    "mpeg4": ("mpeg4", "mp4", {"qmin": "3", "qmax": "3"}),
    "mjpeg": ("mjpeg", "avi", {"qmin": "3", "qmax": "3"}),
}
_QUICK = {"libx264": {"preset": "veryfast"}, "libvpx-vp9": {"cpu-used": "5"}, "libsvtav1": {"preset": "10"}}


class BenchVideo(NamedTuple):
    path: str
    origin: str  # the file that it is a copy of, or itself
    times: NDArray[np.float64]
    keyframes: list[int]
    codec: str
    width: int
    height: int
    rate: float
    frame_packets: Sequence[int] = ()

    @property
    def has_constant_rate(self) -> bool:
        return bool(np.allclose(self.times, np.arange(len(self.times)) / self.rate, rtol=0, atol=1e-6))


@dataclass(frozen=True)
class Encoding:
    """How to re-encode. With nothing set, the files are read as they are."""

    trim: tuple[float, float] | None = None
    length: float | None = None
    scale: tuple[int, int] | None = None
    codec: str | None = None
    keyframes: int | None = None
    joined: bool = False  # one MP4 of `length` seconds, from all the videos

    def __str__(self) -> str:
        parts = [
            self.joined and "joined into one",
            self.trim and f"trimmed to {self.trim[0]:g}–{self.trim[1]:g} s",
            self.length and f"cut or looped to {self.length:g} s",
            self.scale and f"scaled to {self.scale[0]}×{self.scale[1]}",
            f"re-encoded with {ENCODERS[self.codec or 'h264'][0]}",
            self.keyframes and f"with a keyframe every {self.keyframes} frames",
        ]
        return ", ".join(part for part in parts if part)


def gather(
    names: Sequence[str], encoding: Encoding, copies: int, scratch: Path
) -> tuple[list[BenchVideo], dict[str, Any]]:
    """Return the videos, and the facts about them that a report states."""
    if names:
        paths = [entry.path for name in names for entry in find_videos(name).entries]
        paths = list(dict.fromkeys(fetch(path) if is_url(path) else os.path.abspath(path) for path in paths))
        origin = redact(", ".join(names[:3])) + f" and {len(names) - 3} more" * (len(names) > 3)
        if encoding != Encoding():
            paths = [_join(paths, encoding)] if encoding.joined else [reencode(path, encoding) for path in paths]
            origin += f"; {encoding}"
    else:
        paths = [_join([], encoding)] if encoding.joined else _samples(encoding)
        origin = "a generated sample with texture and motion, at a camera's bit rate"
    sources = [probe(path) for path in tqdm(paths, "indexing", unit="file", leave=False, delay=1, disable=None)]
    facts = {"origin": origin, **_facts(sources), "files": max(copies, len(sources))}
    return with_copies(sources, copies, scratch), facts


def probe(path: str) -> BenchVideo:
    index = load_index(path)
    keyframes = [int(number) for number in index.keyframes]
    picture = index.codec, index.width, index.height
    return BenchVideo(path, path, index.times, keyframes, *picture, index.rate, index.frame_packets.tolist())


def with_copies(sources: Sequence[BenchVideo], count: int, folder: Path) -> list[BenchVideo]:
    """Return `sources`, then real copies of them in turn up to `count` files: links would share a cached index."""
    extended = list(sources)
    for number in range(len(sources), count):
        source = sources[number % len(sources)]
        extended.append(source._replace(path=str(folder / f"{number}-{Path(source.path).name}")))
        if not os.path.exists(extended[-1].path):
            shutil.copyfile(source.path, extended[-1].path)
    return extended


def _facts(sources: Sequence[BenchVideo]) -> dict[str, Any]:
    frames = sum(len(source.times) for source in sources)
    seconds = sum(len(source.times) / source.rate for source in sources)
    kinds = Counter(f"{source.codec} {source.width}×{source.height} at {source.rate:.4g} fps" for source in sources)
    return {
        "videos": len(sources),
        "frames": frames,
        "kinds": [kind for kind, _ in kinds.most_common()],
        "keyframe_spacing": round(frames / max(1, sum(len(source.keyframes) for source in sources)), 1),
        "megabits_per_second": round(sum(os.path.getsize(source.path) for source in sources) * 8 / seconds / 1e6, 2),
    }


def fetch(url: str) -> str:
    """Return the local copy of a URL, and download it if there is none."""
    if not is_http(url):
        raise UsageError(redact(f"{url}: the benchmark fetches only http and https URLs. Copy the files here first"))
    parts = urllib.parse.urlsplit(url)
    address = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    passwords = urllib.request.HTTPPasswordMgrWithPriorAuth()
    if parts.username:
        user, password = urllib.parse.unquote(parts.username), urllib.parse.unquote(parts.password or "")
        passwords.add_password(None, address, user, password)
    opener = urllib.request.build_opener(urllib.request.HTTPBasicAuthHandler(passwords))

    def download(target: Path) -> None:
        try:
            with opener.open(address, timeout=30) as reply, target.open("wb") as file:
                with tqdm.wrapattr(file, "write", reply.length, desc="fetching", leave=False, disable=None) as counted:
                    shutil.copyfileobj(reply, counted)
                if reply.length:
                    raise VideoError(url, f"the download ended {reply.length} bytes short")
        except (OSError, http.client.HTTPException) as error:
            raise VideoError(url, f"can't be fetched: {error}") from None
        try:
            load_index(str(target))  # so that an error page isn't kept as the video
        except VideoError as error:
            raise VideoError(url, error.cause) from None

    return _made_once(Path(parts.path).name[-80:] or "video", url, download)


def reencode(path: str, encoding: Encoding) -> str:
    def write(target: Path) -> None:
        with Video(path) as video:
            start_s, end_s = encoding.trim or (0, math.inf)
            numbers = np.flatnonzero((video.times >= start_s) & (video.times < end_s))
            if not len(numbers):
                raise VideoError(path, f"--trim leaves no frame of its {video.duration:.1f} s")
            if encoding.length:
                numbers = np.resize(numbers, max(1, round(encoding.length * video.rate)))
            pictures = _pictures(video, numbers.tolist())
            size = encoding.scale or (video.width, video.height)
            _encode(target, pictures, len(numbers), size, video.rate, encoding)

    name = f"{Path(path).stem[-80:]}.{ENCODERS[encoding.codec or 'h264'][1]}"
    return _made_once(name, (_stamp(path), str(encoding)), write)


def _join(paths: Sequence[str], encoding: Encoding) -> str:
    """Return one long video. At most a minute is encoded, and its packets are repeated."""
    assert encoding.length and encoding.scale
    size, laps = encoding.scale, math.ceil(encoding.length / _LONGEST_LAP_S)
    count = max(1, round(encoding.length * _LONG_RATE / laps))

    def footage() -> Iterator[NDArray[np.uint8]]:
        for path in itertools.cycle(paths):
            with Video(path) as video:
                yield from _pictures(video, range(len(video)))

    def write_lap(target: Path) -> None:
        pictures = itertools.islice(footage(), count) if paths else scene(0, count, size)
        _encode(target, pictures, count, size, _LONG_RATE, encoding, None if paths else camera_bit_rate(size, 30))

    lap = _made_once("lap.mp4", ([*map(_stamp, paths)], count, str(replace(encoding, length=None))), write_lap)
    return _made_once("long.mp4", (lap, laps), lambda target: repeat_packets(lap, target, laps))


def repeat_packets(source: str, target: Path, laps: int) -> None:
    """Write a video again and again, without encoding it anew."""
    with av.open(f"file:{source}") as reading, av.open(f"file:{target}", "w") as file:
        original = reading.streams.video[0]
        stream = file.add_stream_from_template(original, opaque=True)
        packets = [packet for packet in reading.demux(original) if packet.size]
        for shift, packet in itertools.product((lap * (original.duration or 0) for lap in range(laps)), packets):
            copy = av.Packet(bytes(packet))
            copy.stream, copy.time_base, copy.is_keyframe = stream, packet.time_base, packet.is_keyframe
            copy.pts, copy.dts, copy.duration = (packet.pts or 0) + shift, (packet.dts or 0) + shift, packet.duration
            file.mux(copy)


def _pictures(video: Video, numbers: Iterable[int]) -> Iterator[NDArray[np.uint8]]:
    return (video.read([number])[0] for number in numbers)


def _stamp(path: str) -> tuple[str, int, int]:
    status = os.stat(path)
    return os.path.realpath(path), status.st_size, status.st_mtime_ns


def _samples(encoding: Encoding) -> list[str]:
    if encoding.trim:
        raise UsageError("--trim needs --videos. The sample's length is set with --length")
    encoding = replace(encoding, keyframes=encoding.keyframes or 60)
    size = encoding.scale or (1280, 720)

    def sample(seed: int, rate: int) -> str:
        count = max(1, round(encoding.length * rate)) if encoding.length else _SAMPLE_FRAMES

        def write(target: Path) -> None:
            _encode(target, scene(seed, count, size), count, size, rate, encoding, camera_bit_rate(size, rate))

        return _made_once(
            f"sample-{rate}fps.{ENCODERS[encoding.codec or 'h264'][1]}", (seed, count, str(encoding)), write
        )

    rates = SAMPLE_RATES[:1] if (encoding.length or 0) >= 60 else SAMPLE_RATES
    with ThreadPoolExecutor(usable_cores()) as pool:
        return list(pool.map(sample, range(len(rates)), rates))


def _encode(
    target: Path,
    pictures: Iterable[NDArray[np.uint8]],
    count: int,
    size: tuple[int, int],
    rate: float,
    encoding: Encoding,
    bit_rate: int | None = None,
) -> None:
    encoder, _, options = ENCODERS[encoding.codec or "h264"]
    if bit_rate:  # a sample, which is made while the user waits
        options = {**options, **_QUICK.get(encoder, {}), **({"b": str(bit_rate)} if encoder == "libx264" else {})}
    if encoding.keyframes:
        options = {**options, "g": str(encoding.keyframes), "keyint_min": str(encoding.keyframes), "sc_threshold": "0"}
    os.environ.setdefault("SVT_LOG", "1")  # or it prints its settings for every file
    with same_priority(), av.open(f"file:{target}", "w") as file:
        stream: Any = file.add_stream(encoder, Fraction(rate).limit_denominator(1001), options)
        stream.width, stream.height = (max(2, side - side % 2) for side in size)
        stream.pix_fmt = "yuvj420p" if encoder == "mjpeg" else "yuv420p"
        stream.thread_type = "FRAME"  # PyAV's default would cut every picture into slices, which x264's doesn't
        converter = VideoReformatter()  # a new one for each frame would cost as much as the encoding
        progress: Iterator[Any] = iter(tqdm(pictures, "encoding", count, leave=False, unit="frame", disable=None))
        for number, picture in enumerate(progress):
            frame = av.VideoFrame.from_ndarray(picture, "rgb24")
            frame = converter.reformat(frame, stream.width, stream.height, stream.pix_fmt, interpolation="BICUBIC")
            frame.pts = number
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))


def _made_once(name: str, key: object, write: Callable[[Path], None]) -> str:
    target = cache_folder() / "bench" / "videos-v2" / hashlib.sha256(ascii(key).encode()).hexdigest()[:16] / name
    if not target.is_file():
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{os.getpid()}-{name}")
        try:
            write(partial)
            os.replace(partial, target)
        except av.FFmpegError as error:
            raise VideoError(name, f"can't be encoded with these flags: {error.strerror}") from error
        finally:
            partial.unlink(missing_ok=True)
    return str(target)
