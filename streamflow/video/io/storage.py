"""The bytes of one version of a video, read by ranges."""

import errno
import hashlib
import io
import os
import stat
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TypeAlias

from streamflow.errors import StreamflowError, VideoError, redact
from streamflow.forks import ForkSafeLock

ByteSpan: TypeAlias = tuple[int, int]  # an offset and a count

OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
CHANGED = "the file changed while it was being read."

_MAY_GROW_S = 3600.0  # since a file was last written
_SAMPLE_BYTES = 2**10

seeking = ForkSafeLock()  # several readers may share one file, and with it one position


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def file_identity(path: str, status: os.stat_result) -> str:
    # The change time catches a rewrite that puts the modification time back.
    changed = 0 if os.name == "nt" else status.st_ctime_ns  # on Windows, `stat` and `fstat` may disagree on it
    return digest(os.path.abspath(path), status.st_ino, status.st_size, status.st_mtime_ns, changed)


class Storage(ABC):
    """An open input. Every failure is a `VideoError`, and so is a change to the bytes."""

    name: str
    place: str  # where it lies, if it is `lasting`: what is kept of one version gives way to that of the next
    _identity: str
    former_identity: str | None = None  # what stored frames of it may also be cached under
    size: int
    lasting = True  # whether a later process may meet it again, so that its index belongs on disk
    remote = False
    stream = 0  # which of its video streams is meant

    @property
    def identity(self) -> str:
        """A digest that changes when the video does. All that is stored of a video depends on it."""
        return self._of_stream(self._identity)

    @property
    def index_key(self) -> str:
        """What its index is remembered under, which may be quicker to find than its identity."""
        return self.identity

    def _of_stream(self, key: str) -> str:
        return digest(key, self.stream) if self.stream else key

    @abstractmethod
    def read(self, offset: int, count: int) -> bytes:
        """Return `count` bytes from `offset`, or fewer at the end."""

    def expect(self, spans: Iterable[ByteSpan]) -> None:  # noqa: B027
        """Say what is going to be read next, so that a remote file fetches just that, in few requests at once."""

    def check_unchanged(self) -> None:  # noqa: B027
        """Raise if the file has changed. Only reading that goes round `read` has to ask."""

    @abstractmethod
    def close(self) -> None: ...


class LocalFile(Storage):
    """A file as long as it was when it was opened. One that is still being written may grow meanwhile."""

    def __init__(self, path: str) -> None:
        self.name = path
        try:
            # Without O_NONBLOCK, opening a named pipe waits for a writer. Without O_BINARY, Windows reads text.
            flags = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
            self._descriptor = os.open(path, flags)
        except (OSError, ValueError) as error:  # Windows calls a folder a matter of permission
            raise unreadable(path, IsADirectoryError() if os.path.isdir(path) else error) from None
        self._close = weakref.finalize(self, os.close, self._descriptor)
        self._close.atexit = False  # a daemon thread may still be reading
        status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode):
            self.close()
            if stat.S_ISDIR(status.st_mode):
                raise unreadable(path, IsADirectoryError())
            raise VideoError(path, "it is a pipe or a device, not a file.")
        self._identity = file_identity(path, status)
        self.size = status.st_size
        self._seen = status.st_size, status.st_mtime_ns
        self._samples = self._sample() if time.time() - status.st_mtime < _MAY_GROW_S else None

    @property
    def place(self) -> str:  # type: ignore[override]
        return os.path.abspath(self.name)

    @property
    def descriptor(self) -> int:
        """For reading at an offset, with `check_unchanged` afterwards. Forked processes share its position."""
        if not self._close.alive:  # the number may by now be another file's
            raise VideoError(self.name, "it was closed.")
        return self._descriptor

    def check_unchanged(self) -> None:
        try:
            status = os.fstat(self.descriptor)
        except OSError as error:
            raise unreadable(self.name, error) from None
        if (now := (status.st_size, status.st_mtime_ns)) != self._seen:
            if status.st_size <= self.size or self._samples != self._sample():
                raise VideoError(self.name, CHANGED)
            self._seen = now

    def _sample(self) -> list[bytes]:
        """Return bytes that tell growth from a rewrite. A muxer may still fill in the header."""
        ends = [self.size * quarter // 4 for quarter in (2, 3, 4)]
        count = min(_SAMPLE_BYTES, self.size // 4)
        try:
            return [read_at(self.descriptor, end - count, count) for end in ends]
        except OSError as error:
            raise unreadable(self.name, error) from None

    def read(self, offset: int, count: int) -> bytes:
        try:
            data = read_at(self.descriptor, offset, min(count, self.size - offset))
        except OSError as error:
            raise unreadable(self.name, error) from None
        self.check_unchanged()
        return data

    def close(self) -> None:
        self._close()


class StorageFile(io.RawIOBase):
    """A storage as a file object, for libraries that read one."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._offset = 0

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        data = self._storage.read(self._offset, self._storage.size if size < 0 else size)
        self._offset += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._storage.size)[whence]
        return self._offset

    def tell(self) -> int:
        return self._offset


def read_at(descriptor: int, offset: int, count: int) -> bytes:
    """Return `count` bytes from `offset`, or fewer at the end, whatever other threads and processes read."""
    data = b""
    while len(data) < count:
        if hasattr(os, "pread"):
            more = os.pread(descriptor, count - len(data), offset + len(data))
        else:  # Windows, which doesn't fork
            with seeking:
                os.lseek(descriptor, offset + len(data), os.SEEK_SET)
                more = os.read(descriptor, count - len(data))
        if not more:
            break
        data += more
    return data


def unreadable(name: str, error: Exception) -> StreamflowError:
    if getattr(error, "errno", None) in OUT_OF_RESOURCES:
        # Not a VideoError: the file may well be sound, so it must not be skipped.
        advice = "Use fewer workers or slots, or raise the process's limits (ulimit)."
        return StreamflowError(redact(f"{name} can't be opened: {getattr(error, 'strerror', error)}. {advice}"))
    if isinstance(error, FileNotFoundError):
        return VideoError(name, "there is no such file.")
    if isinstance(error, IsADirectoryError):
        return VideoError(name, "it is a folder, not a video file.")
    return VideoError(name, f"it can't be read: {getattr(error, 'strerror', None) or error}.")
