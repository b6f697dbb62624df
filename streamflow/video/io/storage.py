"""The bytes of one version of a video, read by ranges."""

import errno
import hashlib
import io
import mmap
import os
import stat
import uuid
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from streamflow.errors import StreamflowError, UsageError, VideoError, redact
from streamflow.forks import ForkSafeLock, ProcessBound

ByteSpan: TypeAlias = tuple[int, int]  # an offset and a count

OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
CHANGED = "the file changed while it was being read."

_seeking = ForkSafeLock()  # several readers may share one file, and with it one position


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def file_identity(path: str, status: os.stat_result) -> str:
    # The change time catches a rewrite that puts the modification time back.
    changed = 0 if os.name == "nt" else status.st_ctime_ns  # on Windows, `stat` and `fstat` may disagree on it
    return digest(os.path.abspath(path), status.st_ino, status.st_size, status.st_mtime_ns, changed)


class Storage(ABC):
    """An open input. Every failure is a `VideoError`, and so is a change to the bytes."""

    name: str
    identity: str
    former_identity: str | None = None  # what version 1 stored its index and frames under, if that is another
    size: int
    lasting = True  # whether a later process may meet it again, so that its index belongs on disk
    remote = False
    stream = 0  # which of its video streams is meant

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
        self.identity = file_identity(path, status)
        self.size = status.st_size
        self._modified = status.st_mtime_ns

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
        if status.st_mtime_ns != self._modified or status.st_size != self.size:
            raise VideoError(self.name, CHANGED)

    def read(self, offset: int, count: int) -> bytes:
        try:
            data = read_at(self.descriptor, offset, min(count, self.size - offset))
        except OSError as error:
            raise unreadable(self.name, error) from None
        self.check_unchanged()
        return data

    def close(self) -> None:
        self._close()


class FileObject(Storage, ProcessBound):
    """The caller's own file object, which stays open. Only its content can identify it."""

    lasting = False

    def __init__(self, name: str, file: BinaryIO) -> None:
        self.name = name
        self._file = file
        raw = file.raw if type(file) in (io.BufferedReader, io.BufferedRandom) else file  # type: ignore[attr-defined]
        # Not just any object with a descriptor: that of a gzip file holds other bytes.
        self._plain = type(raw) is io.FileIO and hasattr(os, "pread")
        if self._plain:
            file.flush()
        content = hashlib.sha256()
        self.size = 0
        while block := self.read(self.size, 2**20):
            content.update(block)
            self.size += len(block)
        self.identity = content.hexdigest()[:32]

    def read(self, offset: int, count: int) -> bytes:
        if self.inherited and not self._plain and not isinstance(self._file, io.BytesIO | mmap.mmap):
            raise UsageError(
                f"{self.name} was opened before this process was forked, so both would move one position in it. "
                "Open it in this process, or pass a path or bytes."
            )
        try:
            if self._plain:
                return read_at(self._file.fileno(), offset, count)
            with _seeking:
                self._file.seek(offset)
                data = self._file.read(count)
                while len(data) < count and (more := self._file.read(count - len(data))):
                    data += more
        except (OSError, ValueError) as error:
            raise unreadable(self.name, error) from error
        return data

    def close(self) -> None:
        pass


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
            with _seeking:
                os.lseek(descriptor, offset + len(data), os.SEEK_SET)
                more = os.read(descriptor, count - len(data))
        if not more:
            break
        data += more
    return data


def write_cached(path: Path, data: bytes) -> None:
    """Write a file of the cache folder, whole or not at all."""
    temporary = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_bytes(data)
        temporary.replace(path)
    except BaseException as error:
        with suppress(OSError):
            temporary.unlink()
        if not isinstance(error, OSError):  # a read-only or full cache folder only costs the next process a scan
            raise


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
