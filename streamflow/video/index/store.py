"""Indexes are made once, and kept in memory and on disk under the identity of their file."""

from contextlib import closing, suppress

import av

from streamflow.video.index.file_format import FORMAT_VERSION, load, to_bytes
from streamflow.video.index.frame_folder import index_frames
from streamflow.video.index.interrupts import off_the_main_thread
from streamflow.video.index.model import VideoIndex
from streamflow.video.index.scan import build_index
from streamflow.video.io.frame_folder import ImageSeries
from streamflow.video.io.inputs import VideoInput, local_identity, open_storage
from streamflow.video.io.kept import KeptFile
from streamflow.video.io.recent import RecentlyUsed
from streamflow.video.io.storage import Storage
from streamflow.video.io.turns import Turns

_MEMORY_BYTES = 128 * 2**20
_ENTRY_BYTES = 2048  # the Python objects around an index's arrays

_memory: RecentlyUsed[VideoIndex] = RecentlyUsed(_MEMORY_BYTES)
_scanning = Turns()


def load_index(source: VideoInput, stream: int = 0) -> VideoIndex:
    """Return the index of `source`, scanning the file only if this version of it was never seen."""
    if not stream and (key := local_identity(source)) and (index := _memory.get(key)) is not None:
        return index
    with closing(open_storage(source, stream)) as storage:
        return index_of(storage)


def known_index(source: VideoInput, stream: int = 0) -> VideoIndex | None:
    """Return the index of `source` if that takes no scan, and so runs none of FFmpeg on the file."""
    with closing(open_storage(source, stream)) as storage:
        if (index := _memory.get(storage.index_key)) is None and (index := _read(storage)) is not None:
            _remember(storage, index)
        return index


def index_of(storage: Storage) -> VideoIndex:
    if (index := _memory.get(key := storage.index_key)) is not None:
        return index
    with _scanning.of(key):
        if (index := _memory.get(key)) is None:
            index = _scan(storage) if (index := _read(storage)) is None else index
            _remember(storage, index)
        return index


def kept_index(storage: Storage) -> KeptFile:
    # Another FFmpeg may split the same file into other packets.
    return KeptFile("index", f"{storage.place} {storage.stream} av {av.__version__}", FORMAT_VERSION, storage.identity)


def _remember(storage: Storage, index: VideoIndex) -> None:
    _memory.put(storage.index_key, index, _ENTRY_BYTES + sum(array.nbytes for array in index.arrays()))


def _read(storage: Storage) -> VideoIndex | None:
    if storage.lasting and (stored := kept_index(storage).read()):
        with suppress(ValueError):
            return load(stored, storage.identity, storage.size)
    return None


def _scan(storage: Storage) -> VideoIndex:
    if isinstance(storage, ImageSeries):
        return index_frames(storage, build_index)
    if not storage.lasting:
        return build_index(storage)
    index = off_the_main_thread(build_index, storage)
    kept_index(storage).offer(to_bytes(index, storage.identity))
    return index
