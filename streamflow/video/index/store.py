"""Indexes are made once, and kept in memory and on disk under the identity of their file."""

import json
import os
import threading
import uuid
import zlib
from collections import OrderedDict
from contextlib import closing, suppress
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import av
import numpy as np

from streamflow.system import cache_folder
from streamflow.video.index.model import DecoderSetup, PacketTable, VideoIndex
from streamflow.video.index.scan import build_index
from streamflow.video.io.inputs import VideoInput, identity, local_path, open_storage
from streamflow.video.io.storage import Storage
from streamflow.video.pixels.picture import Orientation

FORMAT_VERSION = 1
MEMORY_BYTES = 128 * 2**20
_ENTRY_BYTES = 2048  # the Python objects around an index's arrays


class _Memory:
    """The most recently used indexes, up to `MEMORY_BYTES`."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, tuple[VideoIndex, int]] = OrderedDict()
        self._bytes = 0
        self.renew_locks()

    def renew_locks(self) -> None:
        self._lock = threading.Lock()
        self._building: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()

    def building(self, key: str) -> "threading.Lock":
        """Return the lock that lets one thread scan a file while the others wait for its result."""
        with self._lock:
            return self._building.setdefault(key, threading.Lock())

    def get(self, key: str) -> VideoIndex | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: str, index: VideoIndex) -> None:
        size = _ENTRY_BYTES + sum(array.nbytes for array in index.arrays())
        with self._lock:
            self._entries[key] = index, size
            self._bytes += size
            while self._bytes > MEMORY_BYTES and len(self._entries) > 1:
                self._bytes -= self._entries.popitem(last=False)[1][1]


_memory = _Memory()
if hasattr(os, "register_at_fork"):  # a DataLoader may fork while another thread holds a lock
    os.register_at_fork(after_in_child=_memory.renew_locks)


def load_index(source: VideoInput) -> VideoIndex:
    """Return the index of `source`, scanning the file only if this version of it was never seen."""
    if local_path(source) is not None and (index := _memory.get(identity(source))) is not None:
        return index
    with closing(open_storage(source)) as storage:
        return index_of(storage)


def index_of(storage: Storage) -> VideoIndex:
    key = storage.identity
    if (index := _memory.get(key)) is not None:
        return index
    with _memory.building(key):
        if (index := _memory.get(key)) is not None:
            return index
        if not storage.lasting:
            index = build_index(storage)
        elif (index := _read(key)) is None:
            index = build_index(storage)
            _write(key, index)
        _memory.put(key, index)
        return index


def _path(key: str) -> Path:
    return cache_folder() / "index" / key[:2] / key


def _header(key: str) -> bytes:
    # Another FFmpeg may split the same file into other packets.
    return f"streamflow index {FORMAT_VERSION} av {av.__version__} {key}\n".encode()


def _write(key: str, index: VideoIndex) -> None:
    """Store a header line, then, compressed with a checksum, a line of JSON and the arrays that it points into."""
    blob = bytearray()

    def encode(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            start = len(blob)
            blob.extend(value.tobytes())
            return {"dtype": value.dtype.str, "start": start, "count": len(value)}
        return vars(value) if is_dataclass(value) else value.hex()

    body = json.dumps(index, default=encode).encode() + b"\n" + blob
    path = _path(key)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(_header(key) + zlib.compress(body, 1))
        draft.replace(path)
    except OSError:  # a read-only or full cache folder only costs the next process a scan
        with suppress(OSError):
            draft.unlink()


def _read(key: str) -> VideoIndex | None:
    def decode(value: dict[str, Any]) -> Any:
        return np.frombuffer(blob, value["dtype"], value["count"], value["start"]) if "dtype" in value else value

    try:
        stored, header = _path(key).read_bytes(), _header(key)
        if not stored.startswith(header):
            return None
        text, _, blob = zlib.decompress(stored[len(header) :]).partition(b"\n")
        values = json.loads(text, object_hook=decode)
        values["decoder"]["extradata"] = bytes.fromhex(values["decoder"]["extradata"])
        values["decoder"] = DecoderSetup(**values["decoder"])
        values["packets"] = PacketTable(**values["packets"])
        values["orientation"] = Orientation(*values["orientation"])
        values["losses"] = tuple(values["losses"])
        return VideoIndex(**values)
    except (OSError, zlib.error, ValueError, KeyError, TypeError):
        return None
