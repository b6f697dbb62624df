"""FFmpeg's demuxers, over a `Storage`."""

import os
import re
import struct
from collections.abc import Callable, Generator, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeAlias, TypeVar

import av
import av.stream

from streamflow.errors import VideoError
from streamflow.forks import ProcessBound
from streamflow.video.io.storage import Storage
from streamflow.video.limits import MAX_FRAME_PIXELS, check_clip_size, rule_out_low_memory

T = TypeVar("T")
Packet: TypeAlias = "av.Packet[Any]"

# Up to 18, PyAV refuses a title that isn't UTF-8 unless told otherwise. Later ones have no such argument.
ANY_METADATA: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}

# FFmpeg gets its bytes from us. With no protocol allowed, a playlist can open neither the network nor another file.
_OPTIONS = {"protocol_whitelist": "none", "max_pixels": str(MAX_FRAME_PIXELS)}
# Opening a decoder, above all for sound, costs more than the rest. That of HEVC is worth it: it reads the header.
_NO_PROBING = {"probesize": "32", "skip_frame": "all", "codec_whitelist": "hevc"}
_PLAYLISTS = (b"#extm3u", b"ffconcat", b"v=0")
_MOVE = struct.Struct("qq")  # the arguments of `seek`


def opening_with(options: dict[str, str]) -> dict[str, Any]:
    """Return the arguments of `av.open` that give FFmpeg these options.

    Before release 17, PyAV frees memory that isn't its own if it has `options` for decoders and probing finds a further
    stream, as in FLV and MPG. There the decoders that probe go without.
    """
    return {"options" if int(av.__version__.split(".")[0]) >= 17 else "container_options": options}


def pixel_format_of(context: av.VideoCodecContext) -> str | None:
    """PyAV 17 crashes if `pix_fmt` is read before it is known."""
    return context.format.name if context.format else None


class _Cursor:
    """FFmpeg's position in a `Storage`. A failure is kept for later, since FFmpeg would go on past it."""

    def __init__(self, storage: Storage) -> None:
        self.blank = False
        self.failure: BaseException | None = None
        self.storage = storage
        self._offset: int = 0
        self._move = bytearray(_MOVE.pack(0, os.SEEK_CUR))  # the last seek, until it is carried out

    def as_file(self) -> Any:
        """Return the file object that PyAV reads.

        PyAV drops a `KeyboardInterrupt` that is raised in its methods, and Python may raise one on entering a
        function, before any `try`. So the methods are generators, which resume inside theirs, and a C function.
        """
        extension = re.search(r"\.\w{1,8}(?=$|\?)", self.storage.name)
        reads, tells = self._answers(self._read, b""), self._answers(lambda _: self._tell(), 0)
        next(reads), next(tells)
        self.raise_failure()
        return SimpleNamespace(
            name=f"video{extension[0] if extension else ''}",  # a hint for formats that have no signature
            read=reads.send,
            seek=partial(_MOVE.pack_into, self._move, 0),
            tell=tells.__next__,
        )

    def _answers(self, answer: Callable[[Any], T], after_failure: T) -> Generator[T, Any, None]:
        try:
            question = yield after_failure
            while True:
                question = yield answer(question)
        except GeneratorExit:
            raise
        except BaseException as error:
            self.failure = error
        while True:
            yield after_failure

    def _read(self, count: int) -> bytes:
        count = min(count, self.storage.size - self._tell())
        if count <= 0 or self._offset < 0 or self.failure:
            return b""
        data = bytes(count) if self.blank else self.storage.read(self._offset, count)
        self._offset += len(data)
        return data

    def _tell(self) -> int:
        offset, whence = _MOVE.unpack(self._move)
        _MOVE.pack_into(self._move, 0, 0, os.SEEK_CUR)
        self._offset = int(offset) + (0, self._offset, self.storage.size)[whence]
        return self._offset

    def raise_failure(self) -> None:
        if self.failure:
            raise self.failure from None


class Container(ProcessBound):
    """An open file of any streams. Without `probe`, FFmpeg decodes nothing, and knows only what the header says."""

    def __init__(self, storage: Storage, *, probe: bool = True, format: str | None = None) -> None:
        self._cursor = _Cursor(storage)
        self.name, self.size = storage.name, storage.size
        self.damage: str | None = None  # why the packets ended early
        options = _OPTIONS if probe else _OPTIONS | _NO_PROBING
        try:
            self.container = av.open(self._cursor.as_file(), "r", format, **opening_with(options), **ANY_METADATA)
        except (av.FFmpegError, ValueError) as error:
            self._cursor.raise_failure()
            rule_out_low_memory(error)
            raise VideoError(storage.name, _why_unreadable(storage, error)) from None
        try:
            self._cursor.raise_failure()
        except BaseException:
            self.close()
            raise
        self.format = self.container.format.name.partition(",")[0]

    @property
    def videos(self) -> list[av.VideoStream]:
        """The video streams, but for cover art, and for a text file, which FFmpeg would play as a terminal."""
        streams = () if self.format == "tty" else self.container.streams.video
        return [each for each in streams if not each.disposition & av.stream.Disposition.attached_pic]

    def choose(self, *streams: Any) -> None:
        """Let FFmpeg pass over the packets of all other streams."""
        if discard := getattr(av.stream, "Discard", None):  # older PyAV reads them and drops them
            for each in self.container.streams:
                each.discard = discard.default if each in streams else discard.all

    def read_from(self, storage: Storage | None) -> None:
        """Go on with another opening of the same file, or let go of this one."""
        self._cursor.storage = storage  # type: ignore[assignment]

    def blank_the_data(self) -> None:
        """Give zeros from now on, so that a container with a whole index lists its packets without any reading."""
        self._cursor.blank = True

    def packets(self, stream: Any) -> Iterator[Packet]:
        """Yield a stream's packets from the current position, but for empty ones."""
        # Ogg's demuxer fails on a packet of any stream that it dislikes, such as empty sound, and is then past it.
        for _ in range(self.size if self.format == "ogg" else 1):
            try:
                for packet in self.container.demux(stream):
                    self._cursor.raise_failure()
                    if packet.size:
                        yield packet
            except IndexError:  # PyAV's, after the last packet, for a stream that appeared in mid-file
                break
            except av.FFmpegError as error:
                self._cursor.raise_failure()
                rule_out_low_memory(error)
                self.damage = error.strerror
            else:
                self.damage = None
                break
        self._cursor.raise_failure()

    def close(self) -> None:
        if not self.inherited:
            self.container.close()


class Demuxer(Container):
    """An open container and the storage's video stream."""

    def __init__(self, storage: Storage, *, probe: bool = True, format: str | None = None) -> None:
        super().__init__(storage, probe=probe, format=format)
        try:
            self.stream = self._video_stream(storage.stream)
        except BaseException:
            self.close()
            raise

    def packets(self, stream: Any = None) -> Iterator[Packet]:
        return super().packets(stream or self.stream)

    def _video_stream(self, number: int) -> av.VideoStream:
        name, videos = self.name, self.videos
        if not videos:
            sound = self.container.streams.audio
            raise VideoError(name, "the file has no video stream" + (", only audio." if sound else "."))
        if number >= len(videos):
            raise VideoError(name, f"there is no video stream {number}: the file has {len(videos)}, numbered from 0.")
        stream = videos[number]
        if stream.codec_context is None:
            raise VideoError(name, "FFmpeg has no decoder for its video codec.")
        check_clip_size(name, (1, stream.codec_context.height, stream.codec_context.width, 3))
        self.choose(stream)
        return stream


def _why_unreadable(storage: Storage, error: Exception) -> str:
    head = storage.read(0, 256)
    text = head.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if not head:
        return "the file is empty."
    if head[4:8] == b"ftyp":
        return "the file has no readable index (moov atom), so it was probably cut short."
    if text.startswith(_PLAYLISTS) or b"<mpd" in text:
        return "it is a playlist, not a video, and the addresses in it are not followed."
    if text.startswith(b"<"):
        return "it is a web page (HTML or XML), not a video; probably its download failed."
    if text.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not a video. Run `git lfs pull`."
    return f"it is not in a video format that FFmpeg knows ({getattr(error, 'strerror', None) or error})."
