"""Memory for frames, used again once the last view of it has died."""

import math
import mmap
import os
import tempfile
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from streamflow.errors import StreamflowError

Bytes = NDArray[np.uint8]

_IDLE_BYTES = 256 * 2**20


class Block(NamedTuple):
    memory: Bytes
    offset: int = 0  # in the shared file


class Lease:
    """The base of every array over a block. NumPy and torch keep it alive for as long as any view."""

    def __init__(self, block: Block, owner: "Buffers | None") -> None:
        self.block = block
        self.owner = owner
        self.__array_interface__ = block.memory.__array_interface__

    def __del__(self) -> None:
        if self.owner is not None:
            self.owner.give_back(self.block)


def lease_of(array: NDArray[Any]) -> Lease | None:
    base: Any = array
    while isinstance(base, np.ndarray):
        base = base.base
    return base if isinstance(base, Lease) else None


class Buffers:
    """A pool that never waits: when the consumer holds every buffer, it makes another.

    It takes no lock on the way back, since a lease can die in any thread at any point.
    """

    def __init__(self, allocate: Callable[[int], Bytes] = lambda size: np.empty(size, np.uint8)) -> None:
        self._allocate = allocate
        self._idle: defaultdict[int, deque[Block]] = defaultdict(deque)
        self._closed = False

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.uint8) -> NDArray[Any]:
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        return np.asarray(self.lease(nbytes))[:nbytes].view(dtype).reshape(shape)

    def lease(self, nbytes: int) -> Lease:
        # Eight sizes to an octave, so that items of mixed sizes still find a buffer to reuse.
        grain = max(mmap.PAGESIZE, 1 << max(0, nbytes.bit_length() - 4))
        size = max(1, -(-nbytes // grain)) * grain
        try:
            return Lease(self._idle[size].pop(), self)
        except IndexError:
            return Lease(self._make(size), self)

    def give_back(self, block: Block) -> None:
        idle_bytes = sum(size * len(blocks) for size, blocks in list(self._idle.items()))
        if self._closed or idle_bytes >= _IDLE_BYTES:
            self._discard(block)
        else:
            self._idle[block.memory.size].append(block)

    def close(self) -> None:
        self._closed = True
        for blocks in list(self._idle.values()):
            while blocks:
                self._discard(blocks.pop())

    def _make(self, size: int) -> Block:
        return Block(self._allocate(size))

    def _discard(self, block: Block) -> None:
        pass


class SharedBuffers(Buffers):
    """Buffers in one sparse, nameless file that worker processes map too.

    With no name there is nothing to leak after a kill, and on Linux the size of /dev/shm is no limit.
    """

    def __init__(self) -> None:
        super().__init__()
        self.size = 4 * os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE  # address space only
        self.file = _nameless_file()
        self.file.truncate(self.size)
        mapping = mmap.mmap(self.file.fileno(), self.size)
        self._map = weakref.ref(mapping)  # it holds a descriptor, so only arrays may keep it alive
        self._memory: Bytes | None = np.frombuffer(mapping, np.uint8)
        self._end = 0
        self._emptied: defaultdict[int, deque[int]] = defaultdict(deque)
        self._lock = threading.Lock()
        self._pid = os.getpid()

    def close(self) -> None:
        super().close()
        with self._lock:
            self.file.close()
            self._memory = None  # the mapping goes with the last array that the consumer still holds

    def _make(self, size: int) -> Block:
        with self._lock:
            if self._emptied[size]:
                offset = self._emptied[size].pop()
            else:
                offset, self._end = self._end, self._end + size
            try:
                if self._memory is None or offset + size > self.size:
                    raise OSError("the pool is closed or full")
                if hasattr(os, "posix_fallocate"):  # so that no memory is an error here, not SIGBUS in a worker
                    os.posix_fallocate(self.file.fileno(), offset, size)
            except OSError as error:
                raise StreamflowError(f"can't get {size:,} bytes of shared memory for frames: {error}") from error
            return Block(self._memory[offset : offset + size], offset)

    def _discard(self, block: Block) -> None:
        if os.getpid() == self._pid:  # a forked child would wipe its parent's frames
            if hasattr(mmap, "MADV_REMOVE") and (mapping := self._map()) is not None:
                mapping.madvise(mmap.MADV_REMOVE, block.offset, block.memory.size)
            self._emptied[block.memory.size].append(block.offset)


def _nameless_file() -> Any:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("streamflow"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)
