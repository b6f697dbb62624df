"""The memory that a pipeline shares with its worker processes: one nameless file, mapped as far as it is used.

With no name there is nothing to leak after a kill, and on Linux the size of /dev/shm is no limit.
"""

import ctypes
import mmap
import os
import sys
import tempfile
import threading
import weakref
from collections import defaultdict, deque
from functools import cache
from typing import Any

import numpy as np

from streamflow.engine.runtime.buffers import Block, Buffers, Lease
from streamflow.errors import StreamflowError
from streamflow.forks import ProcessBound

_WINDOW_BYTES = 32 * 2**20  # small blocks share a mapping of this size, since a process may have only so many
_SMALL_BYTES = _WINDOW_BYTES // 4
_MAP_FIXED = 0x10
_MADV_POPULATE_WRITE = 23


class SharedFile:
    """It stays open for as long as any array over it lives."""

    def __init__(self, descriptor: int | None = None) -> None:
        if descriptor is None and hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("streamflow")
        elif descriptor is None:
            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False


class MappedRange:
    """A mapped part of the file. Python's own `mmap` would cost a descriptor each, and can't be placed."""

    def __init__(self, file: SharedFile, offset: int, size: int) -> None:
        self.file = file
        self.offset = offset
        address = _map(file, offset, size, mmap.MAP_SHARED)
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}
        weakref.finalize(self, _libc().munmap, address, size).atexit = False

    def block(self, offset: int, size: int) -> Block:
        return Block(np.asarray(self)[offset - self.offset :][:size], offset)


def window_around(offset: int, size: int) -> tuple[int, int]:
    """Return the offset and size of the window that holds a block."""
    return (offset - offset % _WINDOW_BYTES, _WINDOW_BYTES) if size <= _SMALL_BYTES else (offset, size)


class Loan:
    """While this lives, a worker process may be reading or writing the lease's block."""

    def __init__(self, lease: Lease) -> None:
        self.lease = lease


class SharedBuffers(Buffers, ProcessBound):
    """Buffers that worker processes map too.

    A forked child would share them as well, and see its frames change when the parent uses a buffer again. So
    before a fork, each buffer in use becomes ordinary memory in the same place, until a worker needs it again.
    """

    def __init__(self) -> None:
        super().__init__()
        self.file: SharedFile | None = SharedFile()
        self._windows = weakref.WeakValueDictionary[tuple[int, int], MappedRange]()
        self._leases = weakref.WeakSet[Lease]()
        self._loans = weakref.WeakSet[Loan]()
        self._private: set[int] = set()
        self._emptied: defaultdict[int, deque[int]] = defaultdict(deque)
        self._end = 0
        self._next_small = 0
        self._lock = threading.RLock()

    def lease(self, nbytes: int) -> Lease:
        with self._lock:
            self._leases.add(lease := super().lease(nbytes))
            return lease

    def lend(self, lease: Lease) -> Loan:
        with self._lock:
            if lease.block.offset in self._private:
                self._share(lease.block, keep=True)
            self._loans.add(loan := Loan(lease))
            return loan

    def give_back(self, block: Block) -> None:
        if self.inherited:
            return
        if block.offset in self._private:
            try:
                self._share(block, keep=False)
            except StreamflowError:
                return
        super().give_back(block)

    def close(self) -> None:
        if not self.inherited:
            super().close()
            self.file = None

    def before_fork(self) -> None:
        if not self.inherited and hasattr(self, "_lock"):
            with self._lock:
                lent = {loan.lease for loan in self._loans}
                for lease in set(self._leases) - lent:
                    if self._make_private(lease.block):
                        _free_pages(lease.block)

    def after_fork(self) -> None:
        if not self.inherited and hasattr(self, "_lock"):
            for lease in list(self._leases):
                self._make_private(lease.block)
        super().after_fork()

    def _make_private(self, block: Block) -> bool:
        memory, offset = block
        if offset in self._private:
            return False
        # Copying and then mapping would lose what another thread wrote in between.
        _map(_file_of(block), offset, memory.size, mmap.MAP_PRIVATE | _MAP_FIXED, memory.ctypes.data)
        self._private.add(offset)
        if sys.platform != "linux" or _libc().madvise(memory.ctypes.data, memory.size, _MADV_POPULATE_WRITE):
            memory[:: mmap.PAGESIZE] |= 0  # a page follows the file until it is written to
        return True

    def _share(self, block: Block, *, keep: bool) -> None:
        memory, offset = block
        if keep or not self._closed:
            _reserve(_file_of(block), offset, memory.size)
        if keep:
            MappedRange(_file_of(block), offset, memory.size).block(offset, memory.size).memory[:] = memory
        _map(_file_of(block), offset, memory.size, mmap.MAP_SHARED | _MAP_FIXED, memory.ctypes.data)
        self._private.discard(offset)

    def _make(self, size: int) -> Block:
        if self.file is None:
            raise _no_memory(size, "the pipeline has been closed")
        offset = self._emptied[size].pop() if self._emptied[size] else self._new_offset(size)
        _reserve(self.file, offset, size)
        if (window := self._windows.get(place := window_around(offset, size))) is None:
            window = self._windows[place] = MappedRange(self.file, *place)
        return window.block(offset, size)

    def _new_offset(self, size: int) -> int:
        if size > _SMALL_BYTES or size > -self._next_small % _WINDOW_BYTES:
            offset, self._end = self._end, self._end + size + -size % _WINDOW_BYTES
        else:
            offset = self._next_small
        if size <= _SMALL_BYTES:
            self._next_small = offset + size
        return offset

    def _discard(self, block: Block) -> None:
        _free_pages(block)
        self._emptied[block.memory.size].append(block.offset)


def _file_of(block: Block) -> SharedFile:
    base: Any = block.memory
    while not isinstance(base, MappedRange):
        base = base.base
    return base.file


def _reserve(file: SharedFile, offset: int, size: int) -> None:
    try:
        if hasattr(os, "posix_fallocate"):  # so that no memory is an error here, not SIGBUS in a worker
            os.posix_fallocate(file.descriptor, offset, size)
        elif os.fstat(file.descriptor).st_size < offset + size:
            os.ftruncate(file.descriptor, offset + size)
    except OSError as error:
        raise _no_memory(size, str(error)) from error


def _free_pages(block: Block) -> None:
    """Give the file's pages back to the system. A private copy of them stays."""
    if sys.platform == "linux":
        punch_hole_and_keep_size = 3
        _libc().fallocate(_file_of(block).descriptor, punch_hole_and_keep_size, block.offset, block.memory.size)


def _map(file: SharedFile, offset: int, size: int, flags: int, at: int | None = None) -> int:
    address: int = _libc().mmap(at, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, file.descriptor, offset)
    if address == ctypes.c_void_p(-1).value:
        raise _no_memory(size, os.strerror(ctypes.get_errno()))
    return address


def _no_memory(size: int, cause: str) -> StreamflowError:
    return StreamflowError(f"can't get {size:,} bytes of shared memory for frames: {cause}")


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    span: list[Any] = [ctypes.c_void_p, ctypes.c_size_t]
    libc.mmap.argtypes = [*span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    libc.mmap.restype = ctypes.c_void_p
    libc.munmap.argtypes = span
    libc.madvise.argtypes = [*span, ctypes.c_int]
    if sys.platform == "linux":
        libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]
    return libc
