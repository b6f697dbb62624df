"""The bytes of one version of a video, read by ranges."""

import errno
import hashlib
import os
import stat
import threading
import weakref
from abc import ABC, abstractmethod
from typing import BinaryIO

from streamflow.errors import StreamflowError, VideoError, redact

CHANGED = "the file changed while it was being read."


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def file_identity(path: str, status: os.stat_result) -> str:
    # The change time catches a rewrite that puts the modification time back.
    return digest(os.path.abspath(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class Storage(ABC):
    """An open input. Every failure is a `VideoError`, and so is a change to the bytes."""

    name: str
    identity: str
    size: int
    lasting = True  # whether a later process may meet it again, so that its index belongs on disk
    remote = False

    @abstractmethod
    def read(self, offset: int, count: int) -> bytes:
        """Return `count` bytes from `offset`, or fewer at the end."""

    @abstractmethod
    def close(self) -> None: ...


class LocalFile(Storage):
    def __init__(self, path: str) -> None:
        self.name = path
        try:
            # Without O_NONBLOCK, opening a named pipe waits for a writer.
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except (OSError, ValueError) as error:
            raise unreadable(path, error) from None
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

    def read(self, offset: int, count: int) -> bytes:
        if not self._close.alive:  # the descriptor may by now be another file's
            raise VideoError(self.name, "it was closed.")
        try:
            data = os.pread(self._descriptor, count, offset)  # a forked process shares the position
            status = os.fstat(self._descriptor)
        except OSError as error:
            raise unreadable(self.name, error) from None
        if status.st_mtime_ns != self._modified or status.st_size != self.size:
            raise VideoError(self.name, CHANGED)
        return data

    def close(self) -> None:
        self._close()


class FileObject(Storage):
    """The caller's own file object, which stays open. Only its content can identify it."""

    lasting = False
    _lock = threading.Lock()  # several readers may share one object, and with it one position

    def __init__(self, name: str, file: BinaryIO) -> None:
        self.name = name
        self._file = file
        content = hashlib.sha256()
        self.size = 0
        while block := self.read(self.size, 2**20):
            content.update(block)
            self.size += len(block)
        self.identity = content.hexdigest()[:32]

    def read(self, offset: int, count: int) -> bytes:
        try:
            with self._lock:
                self._file.seek(offset)
                data = self._file.read(count)
                while len(data) < count and (more := self._file.read(count - len(data))):
                    data += more
        except (OSError, ValueError) as error:
            raise unreadable(self.name, error) from error
        return data

    def close(self) -> None:
        pass


def unreadable(name: str, error: Exception) -> StreamflowError:
    if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
        # Not a VideoError: the file may well be sound, so it must not be skipped.
        advice = "Use fewer workers or slots, or raise the process's limits (ulimit)."
        return StreamflowError(redact(f"{name} can't be opened: {getattr(error, 'strerror', error)}. {advice}"))
    if isinstance(error, FileNotFoundError):
        return VideoError(name, "there is no such file.")
    if isinstance(error, IsADirectoryError):
        return VideoError(name, "it is a folder, not a video file.")
    return VideoError(name, f"it can't be read: {getattr(error, 'strerror', None) or error}.")
