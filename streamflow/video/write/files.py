"""MP4 files that play at whatever moment their writer dies, and that never replace another file."""

import contextlib
import io
import itertools
import logging
import os
import threading
from collections.abc import Callable, Iterator

import av

from streamflow.errors import StreamflowError
from streamflow.video.write.encoder import CLOCK, EncodedFrame
from streamflow.video.write.muxer import Muxer

# It is written in fragments, each of which stands by itself. Closing makes an ordinary MP4 of it, in place, but not
# before FFmpeg 8.1, which garbles the file in that step.
_PLAIN_AT_LAST = "+hybrid_fragmented" if av.library_versions["libavformat"] >= (62, 12) else ""
_MP4 = {
    "movflags": f"default_base_moof+delay_moov{_PLAIN_AT_LAST}",
    "use_editlist": "1",  # which hides the samples that AAC needs ahead of the first
    "frag_duration": "500000",
    "flush_packets": "1",
    "video_track_timescale": str(CLOCK),
}
_MOST_REMEMBERED = 1024

_log = logging.getLogger("streamflow")


class FileNames:
    """Makes new files. Where a name is taken, it counts on: `a.mp4`, `a_0002.mp4`, `a_0003.mp4`."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[int, str]] = {}  # by the wanted path: the last number, and whose file that was
        self._lock = threading.Lock()

    def create(self, wanted: str, subject: str) -> io.FileIO:
        os.makedirs(os.path.dirname(wanted), exist_ok=True)
        with self._lock:
            last, owner = self._last.pop(wanted, (0, None))
            for number in itertools.count(last + 1):
                path = wanted if number == 1 else f"{wanted[:-4]}_{number:04}{wanted[-4:]}"
                with contextlib.suppress(FileExistsError):
                    file = io.FileIO(path, "x")
                    break
            self._last[wanted] = number, subject
            if len(self._last) > _MOST_REMEMBERED:
                del self._last[next(iter(self._last))]
        if number > 1 and owner != subject:
            _log.warning("%s exists, so %r is written to %s", wanted, subject, os.path.basename(path))
        return file


class _WholeFragments:
    """What FFmpeg writes to. Bytes reach the disk a whole fragment at a time, and the file appears with the first."""

    def __init__(self, create: Callable[[], io.FileIO]) -> None:
        self.file: io.FileIO | None = None
        self._create = create
        self._waiting: list[tuple[int, bytearray]] = []  # by position
        self._position = 0

    def write(self, data: bytes) -> int:
        if not self._waiting or self._waiting[-1][0] + len(self._waiting[-1][1]) != self._position:
            self._waiting.append((self._position, bytearray()))
        self._waiting[-1][1].extend(data)
        self._position += len(data)
        return len(data)

    def seek(self, position: int, whence: int = os.SEEK_SET) -> int:
        self._position = position + (self._position if whence == os.SEEK_CUR else 0)
        return self._position

    def tell(self) -> int:
        return self._position

    @property
    def waits(self) -> bool:
        return bool(self._waiting)

    def store(self) -> None:
        waiting, self._waiting = self._waiting, []
        self.file = file = self.file or self._create()
        for position, data in waiting:
            end = file.seek(0, os.SEEK_END)
            file.seek(position)
            try:
                while data:
                    del data[: file.write(data)]
            except OSError:
                with contextlib.suppress(OSError):
                    file.truncate(end)  # on a full disk, what was there before still plays
                    if not end:
                        os.unlink(file.name)
                raise


class Mp4File:
    """Its time starts at 0, with its first frame."""

    def __init__(self, path: str, subject: str, names: FileNames) -> None:
        self._path = path
        self._sink = _WholeFragments(lambda: names.create(path, subject))
        self._container = av.open(self._sink, "w", format="mp4", container_options=_MP4)
        self._muxer: Muxer | None = None
        self._header_bytes: int | None = None
        self._failed = False
        self.unstored = 0  # frames that wait for their fragment to be whole

    @property
    def is_deleted(self) -> bool:
        return self._sink.file is not None and not os.fstat(self._sink.file.fileno()).st_nlink

    def add(self, frames: list[EncodedFrame]) -> None:
        for frame in frames:
            with self._naming_errors():
                self._muxer = self._muxer or Muxer(self._container, frame)
                self._muxer.add(frame)
                if self._header_bytes is None:
                    self._header_bytes = self._sink.tell()
                elif self._sink.tell() > self._header_bytes and self._sink.waits and not self.is_deleted:
                    self._sink.store()
                    self.unstored = 0
            self.unstored += 1

    def close(self) -> None:
        with self._naming_errors():
            try:
                (self._muxer or self._container).close()
                if self._muxer is not None and not self._failed and not self.is_deleted:
                    self._sink.store()
                    self.unstored = 0
            finally:
                if self._sink.file is not None:
                    self._sink.file.close()

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, av.FFmpegError) as error:
            self._failed = True
            path = self._sink.file.name if self._sink.file else self._path
            raise StreamflowError(f"{path}: can't be written: {error.strerror}") from None
