"""Decoded frames on disk, by video and frame number.

Each video has one file, `frames-v1/<settings>/<video>.frames`:

    header   16 bytes     a digest of the format's version, the key, the frame count and the shape
    table    16 a frame   the frame's offset (0 if it is absent) and its XXH3 checksum
    frames                raw pixels, in order of arrival

Pixels are written before their row of the table, and never overwritten. So reading takes no lock, a verified
frame can't change under its reader, and a write that is cut short is simply absent. `frames-v1/ledger` counts the
folder's bytes, under a file lock that only writers take.
"""

import logging
import math
import mmap
import os
import struct
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest, xxh3_128_digest

from streamflow.errors import UsageError
from streamflow.forks import ProcessBound
from streamflow.video.cache.budget import ENTRY_SUFFIX, Budget, open_for_writing

VERSION = 1
MOST_OPEN_FILES = 64
RETRY_S = 1.0

_HEADER_BYTES = 16
_ROW = struct.Struct("<QQ")
_ROWS_PER_READ = 512
_ALIGNMENT = 64
# A new mapping costs twice what reading a frame does, in page faults; a used one is a third faster.
_READS_BEFORE_MAPPING = 48

_log = logging.getLogger("streamflow")


class FrameCache(ProcessBound):
    """A folder of at most `max_bytes` of frames, which threads, processes and jobs may all use at once."""

    def __init__(self, folder: str | os.PathLike[str], max_bytes: int) -> None:
        if isinstance(max_bytes, bool) or not isinstance(max_bytes, int | float) or not 1 <= max_bytes < math.inf:
            raise UsageError(f"max_bytes must be a positive number of bytes, such as 50 * 2**30, not {max_bytes!r}")
        if not hasattr(os, "pread"):
            raise UsageError("the frame cache needs Linux or macOS")
        self.__setstate__((os.path.abspath(os.path.expanduser(folder)), int(max_bytes), time.time()))
        try:
            os.makedirs(self._root, exist_ok=True)
        except OSError as error:
            raise UsageError(f"{self.folder}: can't be used as a cache folder: {error.strerror}") from None

    def __getstate__(self) -> tuple[str, int, float]:
        return self.folder, self.max_bytes, self._started

    def __setstate__(self, state: tuple[str, int, float]) -> None:
        self.folder, self.max_bytes, self._started = state
        self._root = f"{self.folder}/frames-v{VERSION}"
        self._budget = Budget(self._root, self.max_bytes, self._started)
        self._lock = threading.Lock()
        self._entries: OrderedDict[tuple[Any, ...], CacheEntry] = OrderedDict()
        self._refused = (0, 0.0)  # a size that didn't fit, and until when not to ask again
        self._has_warned = False

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def entry(
        self,
        key: str,
        frame_count: int,
        frame_shape: tuple[int, int, int],
        *,
        settings: str = "",
        path: str = "",
        stream: int = 0,
        dtype: Any = np.uint8,
    ) -> "CacheEntry":
        """Return the frames kept under `key`, which must cover everything that their pixels depend on.

        The others say what is out of date. Entries of `settings` that nobody uses any more give way when the
        budget is spent, and an entry replaces the one that the same `path` and `stream` had under another key.
        """
        identity = (key, frame_count, frame_shape, settings, path, stream, dtype)
        with self._lock:
            if entry := self._entries.get(identity):
                self._entries.move_to_end(identity)
            else:
                entry = self._entries[identity] = CacheEntry(self, *identity)
                if len(self._entries) > MOST_OPEN_FILES:
                    self._entries.popitem(last=False)[1]._file = None
        self._budget.mark_in_use(entry._group)
        return entry

    def close(self) -> None:
        """Let go of every open file. Frames already returned stay valid, and later calls open files anew."""
        with self._lock:
            for entry in self._entries.values():
                entry._file = None
            self._entries.clear()

    def _was_refused(self, size: int) -> bool:
        refused, until = self._refused
        return size >= refused and time.monotonic() < until

    def _make_room(self, size: int) -> bool:
        if not (fits := self._budget.make_room(size)):
            self._refused = (size, time.monotonic() + RETRY_S)
        return fits

    def _pause_writing(self, error: OSError) -> None:
        if isinstance(error, TimeoutError):
            self._refused = (0, time.monotonic() + 10 * RETRY_S)
            return
        self._refused = (0, time.monotonic() + RETRY_S)
        if not self._has_warned:
            self._has_warned = True
            _log.warning("%s: frames can't be cached for now (%s), so they will be decoded again", self.folder, error)


class _OpenFile:
    """An entry's file, open for reading. It closes with its last reference, so never under another thread."""

    __slots__ = ("descriptor", "mapping", "reads", "rows")

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.mapping: mmap.mmap | None = None
        self.reads = 0
        self.rows = (-1, b"")

    def __del__(self, close: Any = os.close) -> None:
        close(self.descriptor)

    def row(self, number: int, *, fresh: bool) -> tuple[int, int]:
        """Return a frame's offset and checksum. A row is written once, so only an absent one can be out of date."""
        block, place = divmod(number, _ROWS_PER_READ)
        known, rows = self.rows
        if fresh or known != block:
            size = _ROWS_PER_READ * _ROW.size
            rows = os.pread(self.descriptor, size, _HEADER_BYTES + block * size).ljust(size, b"\0")
            self.rows = (block, rows)
        return _ROW.unpack_from(rows, place * _ROW.size)

    def pixels(self, offset: int, size: int, out: NDArray[Any] | None) -> bytes | memoryview:
        """Return up to `size` bytes: fewer where the file ends too soon. They may be read into `out`."""
        self.reads += 1
        mapping, end = self.mapping, offset + size
        if (mapping is None or end > len(mapping)) and self.reads > _READS_BEFORE_MAPPING:
            self.reads = 0
            with suppress(OSError, ValueError):
                mapping = self.mapping = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)
        # Touching a mapping beyond the end of a file that has since been cut short would be a SIGBUS.
        if mapping is not None and end <= len(mapping) and end <= mapping.size():
            return memoryview(mapping)[offset:end]
        if end >= 2**62:
            return b""
        if out is None or not out.flags.c_contiguous:
            return os.pread(self.descriptor, size, offset)
        into = out.data.cast("B")
        return into[: os.preadv(self.descriptor, [into], offset)]


class CacheEntry:
    """The frames of one video under one set of settings."""

    def __init__(
        self,
        cache: FrameCache,
        key: str,
        frame_count: int,
        frame_shape: tuple[int, int, int],
        settings: str,
        path: str,
        stream: int,
        dtype: Any,
    ) -> None:
        self._cache = cache
        self._count = int(frame_count)
        self._shape = tuple(map(int, frame_shape))
        self._dtype = np.dtype(dtype)
        self._frame_bytes = math.prod(self._shape) * self._dtype.itemsize
        self._slot_bytes = _aligned(self._frame_bytes)
        self._table_end = _aligned(_HEADER_BYTES + self._count * _ROW.size)
        self._header = xxh3_128_digest(ascii((VERSION, key, self._count, self._shape, settings)).encode())
        # Seeding each checksum with key and number makes sound pixels in the wrong place fail too.
        self._seed = int.from_bytes(self._header[:8], "little")
        self._group = f"{cache._root}/{xxh3_64_hexdigest(ascii(settings).encode())}"
        name = xxh3_128_digest(ascii(path).encode()) if path else self._header
        self._path = f"{self._group}/{name.hex()}{ENTRY_SUFFIX}"
        if path and stream and not self._is_at(self._path):  # where earlier releases kept a file's one cached stream
            self._path = f"{self._group}/{name.hex()}-{stream}{ENTRY_SUFFIX}"
        self._file: _OpenFile | None = None

    def _is_at(self, path: str) -> bool:
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            return file.read(_HEADER_BYTES) == self._header
        return False

    def get(self, number: int, out: NDArray[Any] | None = None) -> NDArray[Any] | None:
        """Return a frame, verified, or None if it has to be decoded. It is `out`, or else read-only."""
        number = int(number)
        if not 0 <= number < self._count:
            return None
        try:
            file = self._file
            offset, checksum = file.row(number, fresh=False) if file else (0, 0)
            if file is None or not offset:
                if (file := self._current_file()) is None:
                    return None
                offset, checksum = file.row(number, fresh=True)
                if not offset:
                    return None
            pixels = file.pixels(offset, self._frame_bytes, out)
            if len(pixels) == self._frame_bytes and xxh3_64_intdigest(pixels, self._seed ^ number) == checksum:
                is_out = isinstance(pixels, memoryview) and pixels.obj is out  # type: ignore[comparison-overlap]
                return out if is_out else np.ndarray(self._shape, self._dtype, pixels)
            self._discard(file)
        except OSError:
            self._file = None
        return None

    def expect(self, numbers: Iterable[int]) -> None:
        """Have the disk fetch these frames all at once, where `get` would wait for one after another."""
        with suppress(OSError):
            if hasattr(os, "posix_fadvise") and (file := self._file or self._current_file()) and not file.mapping:
                for number in numbers:
                    if 0 < (offset := file.row(number, fresh=False)[0]) < 2**62:
                        os.posix_fadvise(file.descriptor, offset, self._frame_bytes, os.POSIX_FADV_WILLNEED)

    def missing(self, numbers: Iterable[int]) -> list[int]:
        """Return those of `numbers` that aren't stored. The others are unverified, so `get` may still miss."""
        wanted = [int(number) for number in numbers]
        with suppress(OSError):
            if (file := self._file) and not self._absent(file, wanted):
                return []
            if file := self._current_file():
                file.rows = (-1, b"")
                return self._absent(file, wanted)
        return wanted

    def exists(self) -> bool:
        return self._file is not None or os.path.exists(self._path)

    def has_room(self) -> bool:
        """Return whether one more frame is likely to be stored."""
        cache = self._cache
        size = self._slot_bytes + (0 if self.exists() else self._table_end)
        if cache._was_refused(size):
            return False
        try:
            with cache._budget.locked():
                return cache._make_room(size)
        except OSError as error:
            cache._pause_writing(error)
            return False

    def put(self, number: int, frame: NDArray[Any]) -> bool:
        """Store a frame. Return whether it is there now, which it isn't when the budget or the disk is full."""
        number = int(number)
        if frame.shape != self._shape or frame.dtype != self._dtype or not 0 <= number < self._count:
            wanted = f"{self._count} {self._dtype} frames of shape {self._shape}"
            raise ValueError(f"frame {number}, {frame.dtype} of shape {frame.shape}, is not one of {wanted}")
        if not self.missing([number]):
            return True
        if self._cache._was_refused(self._slot_bytes):
            return False
        try:
            return self._append(number, np.ascontiguousarray(frame).data.cast("B"))
        except OSError as error:
            self._cache._pause_writing(error)
            return False

    def _append(self, number: int, pixels: memoryview) -> bool:
        cache, budget = self._cache, self._cache._budget
        descriptor = -1
        try:
            with budget.locked():
                size = self._size_on_disk()
                if not cache._make_room(self._slot_bytes + (0 if size else self._table_end)):
                    return False
                descriptor = open_for_writing(self._path)
                size = os.fstat(descriptor).st_size  # making room may have removed this very entry
                offset = max(_aligned(size), self._table_end)
                if not cache._make_room(offset + self._slot_bytes - size):
                    return False
                budget.add(offset + self._slot_bytes - size)
                if not size:
                    _write(descriptor, memoryview(self._header), 0)
                os.ftruncate(descriptor, offset + self._slot_bytes)
            # Written, not mapped, so that a full disk is an error and not a SIGBUS.
            try:
                _write(descriptor, pixels, offset)
                row = _ROW.pack(offset, xxh3_64_intdigest(pixels, self._seed ^ number))
                _write(descriptor, memoryview(row), _HEADER_BYTES + number * _ROW.size)
            except OSError:
                with budget.locked():
                    status = os.fstat(descriptor)
                    if status.st_nlink and status.st_size == offset + self._slot_bytes:
                        os.ftruncate(descriptor, offset)
                        budget.add(-self._slot_bytes)
                raise
            return True
        finally:
            if descriptor >= 0:
                os.close(descriptor)

    def _size_on_disk(self) -> int:
        """Return the size of this entry's file, after removing one that is damaged or of another key."""
        try:
            descriptor = os.open(self._path, os.O_RDONLY)
        except FileNotFoundError:
            return 0
        try:
            size = os.fstat(descriptor).st_size
            if size >= self._table_end and os.pread(descriptor, _HEADER_BYTES, 0) == self._header:
                return size
        finally:
            os.close(descriptor)
        self._remove()
        return 0

    def _absent(self, file: _OpenFile, numbers: list[int]) -> list[int]:
        return [n for n in numbers if not 0 <= n < self._count or not file.row(n, fresh=False)[0]]

    def _current_file(self) -> _OpenFile | None:
        """Return the open file, opening it anew if it has been removed since."""
        file = self._file
        if file is not None and os.fstat(file.descriptor).st_nlink:
            return file
        self._file = None
        try:
            file = _OpenFile(os.open(self._path, os.O_RDONLY))
        except FileNotFoundError:
            if file is not None:
                self._cache._budget.recount_when_full()
            return None
        if os.pread(file.descriptor, _HEADER_BYTES, 0) != self._header:
            with self._cache._budget.locked():
                self._size_on_disk()
            return None
        with suppress(OSError):  # a read-only cache still serves
            os.utime(file.descriptor)
        self._file = file
        return file

    def _discard(self, file: _OpenFile) -> None:
        """Remove a damaged file whole. Mending it in place could change pixels that a reader has just verified."""
        self._file = None
        with self._cache._budget.locked():
            if os.path.samestat(os.fstat(file.descriptor), os.stat(self._path)):
                self._remove()

    def _remove(self) -> None:
        self._cache._budget.remove(self._path)
        self._cache._budget.recount_when_full()
        self._cache._refused = (0, 0.0)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _write(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written
