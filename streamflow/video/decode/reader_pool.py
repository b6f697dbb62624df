"""Readers that stay open between clips that follow each other."""

import weakref
from collections.abc import Hashable

from streamflow.forks import ForkSafeLock
from streamflow.video.decode.reader import Reader


class ReaderPool:
    """Keeps the readers of the `most` samples that were put back last. A reader that is taken belongs to the taker."""

    def __init__(self, most: int) -> None:
        self.cameras = 1  # the most that one sample has had. Each has a reader of its own
        self._most = most
        self._idle: dict[Hashable, Reader] = {}
        self._lock = ForkSafeLock()
        weakref.finalize(self, _close_all, self._idle)

    def take(self, key: Hashable) -> Reader | None:
        with self._lock:
            return self._idle.pop(key, None)

    def put(self, key: Hashable, reader: Reader) -> None:
        with self._lock:
            spare = self._idle.pop(key, None)
            self._idle[key] = reader
            if len(self._idle) > self._most * self.cameras:
                spare = self._idle.pop(next(iter(self._idle)))
        if spare is not None:
            spare.close()

    def close(self) -> None:
        with self._lock:
            _close_all(self._idle)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._most,)


def _close_all(readers: dict[Hashable, Reader]) -> None:
    while readers:
        readers.popitem()[1].close()
