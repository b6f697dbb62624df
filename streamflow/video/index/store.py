"""Indexes are made once, and kept in memory and on disk under the identity of their file."""

import threading
from collections import OrderedDict
from contextlib import closing
from functools import partial
from pathlib import Path

from streamflow.forks import ProcessBound
from streamflow.system import cache_folder
from streamflow.video.index.file_format import FORMAT_VERSION, from_bytes, to_bytes
from streamflow.video.index.frame_folder import index_frames
from streamflow.video.index.interrupts import off_the_main_thread
from streamflow.video.index.model import VideoIndex
from streamflow.video.index.scan import build_index
from streamflow.video.io.frame_folder import FrameFolder
from streamflow.video.io.inputs import VideoInput, local_identity, open_storage
from streamflow.video.io.storage import Storage, write_cached
from streamflow.video.limits import rule_out_low_memory

MEMORY_BYTES = 128 * 2**20
_ENTRY_BYTES = 2048  # the Python objects around an index's arrays


class _Memory(ProcessBound):
    """The most recently used indexes, up to `MEMORY_BYTES`."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, tuple[VideoIndex, int]] = OrderedDict()
        self._bytes = 0
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        # For each file, the lock that lets one thread scan it while the others wait for the result.
        self.building: dict[str, threading.Lock] = {}

    def get(self, key: str) -> VideoIndex | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: str, index: VideoIndex) -> None:
        size = _ENTRY_BYTES + sum(array.nbytes for array in index.arrays())
        with self._lock:
            self._bytes += size - self._entries.get(key, (index, 0))[1]
            self._entries[key] = index, size
            while self._bytes > MEMORY_BYTES and len(self._entries) > 1:
                self._bytes -= self._entries.popitem(last=False)[1][1]


_memory = _Memory()


def load_index(source: VideoInput, stream: int = 0) -> VideoIndex:
    """Return the index of `source`, scanning the file only if this version of it was never seen."""
    if not stream and (key := local_identity(source)) and (index := _memory.get(key)) is not None:
        return index
    with closing(open_storage(source, stream)) as storage:
        return index_of(storage)


def known_index(source: VideoInput, stream: int = 0) -> VideoIndex | None:
    """Return the index of `source` if that takes no scan, and so runs none of FFmpeg on the file."""
    with closing(open_storage(source, stream)) as storage:
        if (index := _memory.get(storage.identity)) is not None:
            return index
        version, index = _read(storage.identity, storage.size)
    if index is None or version != FORMAT_VERSION:
        return None
    _memory.put(storage.identity, index)
    return index


def index_of(storage: Storage) -> VideoIndex:
    key = storage.identity
    if (index := _memory.get(key)) is not None:
        return index
    try:
        with _memory.building.setdefault(key, threading.Lock()):
            if (index := _memory.get(key)) is None:
                index = _load_or_build(storage) if storage.lasting else _build_anew(storage)
                _memory.put(key, index)
            return index
    finally:
        _memory.building.pop(key, None)


def _build_anew(storage: Storage) -> VideoIndex:
    return index_frames(storage, build_index) if isinstance(storage, FrameFolder) else build_index(storage)


def _load_or_build(storage: Storage) -> VideoIndex:
    version, index = _read(storage.identity, storage.size)
    if index is not None and version == FORMAT_VERSION:
        return index
    if index is None and storage.former_identity:
        _, index = _read(storage.former_identity, storage.size)
    rule_out_low_memory()  # a thread that can't allocate its own variables ends the process
    index = off_the_main_thread(partial(build_index, unchecked=index), storage)
    write_cached(_path(storage.identity), to_bytes(index, storage.identity))
    return index


def _path(key: str) -> Path:
    return cache_folder() / "index" / key[:2] / key


def _read(key: str, file_size: int) -> tuple[int, VideoIndex | None]:
    try:
        return from_bytes(_path(key).read_bytes(), key, file_size)
    except (OSError, ValueError):
        return 0, None
