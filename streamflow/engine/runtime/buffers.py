"""Memory for frames, used again once the last view of it has died."""

import math
import mmap
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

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
