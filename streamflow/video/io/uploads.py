"""Videos that the caller hands over as bytes or as a file object. Only their content can identify them."""

import hashlib
import io
import mmap
import os
import uuid
from functools import cached_property
from typing import Any, BinaryIO
from weakref import WeakValueDictionary

from streamflow.errors import UsageError
from streamflow.forks import ProcessBound
from streamflow.video.io.recent import RecentlyUsed
from streamflow.video.io.storage import Storage, digest, read_at, seeking, unreadable

_HASHED_AT_ONCE = 2**18  # bytes; more would cost about as much as indexing does
_GLANCE_BYTES = 2**12

_met: RecentlyUsed[bool] = RecentlyUsed(2**16)  # the uploads so far, by a glance at each
_open: "WeakValueDictionary[int, BytesFile]" = WeakValueDictionary()  # by the `id` of their bytes


class _Upload(Storage):
    lasting = False

    @cached_property
    def _identity(self) -> str:  # type: ignore[override]
        content = hashlib.sha256()
        for offset in range(0, self.size, 2**20):
            content.update(self.read(offset, 2**20))
        return content.hexdigest()[:32]

    @cached_property
    def _key(self) -> str:
        """Most uploads come once, so a large one gets a key that no other has. One that seems to be back is hashed."""
        if self.size > _HASHED_AT_ONCE:
            glance = digest(self.size, self.read(self.size // 2, _GLANCE_BYTES))
            if _met.get(glance) is None:
                _met.put(glance, True)
                return uuid.uuid4().hex
        return self._identity

    @property
    def index_key(self) -> str:
        return self._of_stream(self._key)

    def close(self) -> None:
        pass


class BytesFile(_Upload):
    def __init__(self, name: str, content: Any) -> None:
        self.name = name
        self.content = content if type(content) is bytes else bytes(content)
        self.size = len(self.content)
        if (twin := _open.setdefault(id(self.content), self)) is not self:  # several readers of one video
            self._key = twin._key

    def read(self, offset: int, count: int) -> bytes:
        return self.content[offset : offset + count]


class FileObject(_Upload, ProcessBound):
    """The caller's own file object, which stays open."""

    def __init__(self, name: str, file: BinaryIO) -> None:
        self.name = name
        self._file = file
        raw = file.raw if type(file) in (io.BufferedReader, io.BufferedRandom) else file  # type: ignore[attr-defined]
        # Not just any object with a descriptor: that of a gzip file holds other bytes.
        self._plain = type(raw) is io.FileIO and hasattr(os, "pread")
        if self._plain:
            file.flush()
            self.size = os.fstat(file.fileno()).st_size
        else:
            with seeking:
                end = file.seek(0, os.SEEK_END)
                self.size = file.tell() if end is None else end

    def read(self, offset: int, count: int) -> bytes:
        if self.inherited and not self._plain and not isinstance(self._file, io.BytesIO | mmap.mmap):
            raise UsageError(
                f"{self.name} was opened before this process was forked, so both would move one position in it. "
                "Open it in this process, or pass a path or bytes."
            )
        count = max(0, min(count, self.size - offset))
        try:
            if self._plain:
                return read_at(self._file.fileno(), offset, count)
            with seeking:
                self._file.seek(min(offset, self.size))
                data = self._file.read(count)
                while len(data) < count and (more := self._file.read(count - len(data))):
                    data += more
        except (OSError, ValueError) as error:
            raise unreadable(self.name, error) from error
        return data
