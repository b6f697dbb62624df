"""FFmpeg's demuxers, over a `Storage`."""

import os
import re
from collections.abc import Iterator
from typing import Any, TypeAlias

import av
from av.stream import Discard, Disposition

from streamflow.errors import VideoError
from streamflow.video.io.storage import Storage
from streamflow.video.limits import MAX_FRAME_PIXELS, check_clip_size

Packet: TypeAlias = "av.Packet[Any]"

# PyAV 18 refuses a title that isn't UTF-8 unless told otherwise. PyAV 19 takes it, and has no such argument.
ANY_METADATA: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}

# FFmpeg gets its bytes from us. With no protocol allowed, a playlist can open neither the network nor another file.
_OPTIONS = {"protocol_whitelist": "none", "max_pixels": str(MAX_FRAME_PIXELS)}
_NO_PROBING = {"probesize": "32", "skip_frame": "all"}
_PLAYLISTS = (b"#extm3u", b"ffconcat", b"v=0")


class _File:
    """The file object that PyAV reads. A failure is kept for later, since FFmpeg would go on past it."""

    def __init__(self, storage: Storage) -> None:
        extension = re.search(r"\.\w{1,8}(?=$|\?)", storage.name)
        self.name = f"video{extension[0] if extension else ''}"  # a hint for formats that have no signature
        self.blank = False
        self.failure: BaseException | None = None
        self._storage = storage
        self._offset = 0

    def read(self, count: int) -> bytes:
        count = min(count, self._storage.size - self._offset)
        if count <= 0 or self.failure:
            return b""
        try:
            data = bytes(count) if self.blank else self._storage.read(self._offset, count)
        except BaseException as error:
            self.failure = error
            return b""
        self._offset += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        offset += (0, self._offset, self._storage.size)[whence]
        if offset < 0:
            return -1
        self._offset = offset
        return offset

    def tell(self) -> int:
        return self._offset


class Demuxer:
    """An open container and its first video stream that is not cover art.

    Without `probe`, FFmpeg decodes nothing, and knows of the stream only what the container's header says.
    """

    def __init__(self, storage: Storage, *, probe: bool = True) -> None:
        self._file = _File(storage)
        self.damage: str | None = None  # why the packets ended early
        options = _OPTIONS if probe else _OPTIONS | _NO_PROBING
        try:
            self.container = av.open(self._file, "r", options=options, **ANY_METADATA)
        except (av.FFmpegError, ValueError) as error:
            self._raise_failure()
            raise VideoError(storage.name, _why_unreadable(storage, error)) from None
        try:
            self._raise_failure()
            self.stream = self._video_stream(storage.name)
        except BaseException:
            self.close()
            raise
        self.format = self.container.format.name.partition(",")[0]

    def _video_stream(self, name: str) -> av.VideoStream:
        videos = [each for each in self.container.streams.video if not each.disposition & Disposition.attached_pic]
        if not videos or self.container.format.name == "tty":  # FFmpeg would play a text file as a terminal
            sound = self.container.streams.audio
            raise VideoError(name, "the file has no video stream" + (", only audio." if sound else "."))
        stream = videos[0]
        if stream.codec_context is None:
            raise VideoError(name, "FFmpeg has no decoder for its video codec.")
        check_clip_size(name, (1, stream.codec_context.height, stream.codec_context.width, 3))
        for other in self.container.streams:
            if other is not stream:
                other.discard = Discard.all
        return stream

    def blank_the_data(self) -> None:
        """Give zeros from now on, so that a container with a whole index lists its packets without any reading."""
        self._file.blank = True

    def packets(self) -> Iterator[Packet]:
        """Yield the video's packets from the current position. An empty one holds no frame, and is left out."""
        try:
            for packet in self.container.demux(self.stream):
                self._raise_failure()
                if packet.size:
                    yield packet
        except av.FFmpegError as error:
            self.damage = error.strerror
        self._raise_failure()

    def _raise_failure(self) -> None:
        if self._file.failure:
            raise self._file.failure from None

    def close(self) -> None:
        self.container.close()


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
