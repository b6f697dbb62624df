"""MP4 files that play at whatever moment their writer dies, and that never replace another file."""

import contextlib
import io
import itertools
import logging
import os
import threading
from collections.abc import Callable, Iterator
from fractions import Fraction

import av

from streamflow.errors import StreamflowError
from streamflow.video.write.encoder import CLOCK, USUAL_RATE, EncodedFrame

# It is written in fragments, each of which stands by itself. Closing makes an ordinary MP4 of it, in place.
_MP4 = {
    "movflags": "hybrid_fragmented+default_base_moof",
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
        self._stream: av.stream.Stream | None = None
        self._first_tick = self._last_tick = 0
        self._length = CLOCK // USUAL_RATE  # of the last frame, which only the next would tell
        self._header_bytes: int | None = None
        self._failed = False

    def add(self, frames: list[EncodedFrame]) -> None:
        for frame in frames:
            if self._stream is None:
                self._stream = self._container.add_mux_stream("h264", height=frame.size[0], width=frame.size[1])
                self._stream.time_base, self._first_tick = Fraction(1, CLOCK), frame.tick
            else:
                self._length = frame.tick - self._last_tick
            self._last_tick = frame.tick
            packet = av.Packet(frame.data)
            packet.stream, packet.time_base, packet.is_keyframe = self._stream, Fraction(1, CLOCK), frame.is_keyframe
            packet.pts = packet.dts = frame.tick - self._first_tick
            packet.duration = self._length
            with self._naming_errors():
                self._container.mux(packet)
                if self._header_bytes is None:
                    self._header_bytes = self._sink.tell()
                elif self._sink.tell() > self._header_bytes:
                    self._sink.store()

    def close(self) -> None:
        with self._naming_errors():
            try:
                self._container.close()
                if self._stream is not None and not self._failed:
                    self._sink.store()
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
