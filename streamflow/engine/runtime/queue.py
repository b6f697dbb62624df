"""The bounded queue between two segments."""

import threading
from collections import deque

from streamflow.engine.envelope import Envelope
from streamflow.engine.runtime.signals import Signal, ThreadSignal

LIGHT_BYTES = 64 * 1024


class Queue:
    """Holds envelopes for one writer and one reader, on any threads. Nothing here waits: the signals say when to retry.

    While it holds next to no bytes it takes `light_capacity` items, so that small ones don't cost a wake-up each.
    An empty queue takes one item of any size.
    """

    def __init__(self, capacity: int, light_capacity: int, max_bytes: int) -> None:
        self.capacity = capacity
        self.light_capacity = light_capacity
        self.max_bytes = max_bytes
        self.nbytes = 0
        self.closed = False
        self.readable: Signal | ThreadSignal = Signal()
        self.writable: Signal | ThreadSignal = Signal()
        self._items: deque[Envelope] = deque()
        self._lock = threading.Lock()
        self._writer_waits = False

    def __len__(self) -> int:
        return len(self._items)

    @property
    def limit(self) -> int:
        return self.capacity if self.nbytes >= LIGHT_BYTES else max(self.capacity, self.light_capacity)

    @property
    def ended(self) -> bool:
        return self.closed and not self._items

    def room(self) -> int:
        """Return how many more items fit. After a 0, `writable` is set once it is worth asking again."""
        with self._lock:
            room = 0 if self.nbytes >= self.max_bytes else max(0, self.limit - len(self._items))
            self._writer_waits = not room
        return room

    def put(self, pending: deque[Envelope]) -> None:
        """Move as many of `pending` as fit."""
        items = self._items
        with self._lock:
            limit = self.limit
            while pending and len(items) < limit and self.nbytes < self.max_bytes:
                envelope = pending.popleft()
                items.append(envelope)
                if envelope.nbytes:
                    self.nbytes += envelope.nbytes
                    limit = self.limit
            self._writer_waits = bool(pending)
        self.readable.set()

    def add(self, chunk: list[Envelope]) -> None:
        """Add all of `chunk`, for a writer that has seen that there is some room."""
        with self._lock:
            self._items.extend(chunk)
            for envelope in chunk:
                self.nbytes += envelope.nbytes
        self.readable.set()

    def take(self, most: int) -> list[Envelope]:
        items = self._items
        if not items:
            return []
        with self._lock:
            taken = [items.popleft() for _ in range(min(most, len(items)))]
            if self.nbytes:
                for envelope in taken:
                    self.nbytes -= envelope.nbytes
            wake = self._writer_waits and len(items) < max(self.capacity, self.limit // 2)
            if wake:
                self._writer_waits = False
        if wake:
            self.writable.set()
        return taken

    def close(self) -> None:
        self.closed = True
        self.readable.set()

    def clear(self) -> None:
        with self._lock:
            self._items.clear()
            self.nbytes = 0
