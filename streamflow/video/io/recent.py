"""What a process remembers of files, within a bound."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

from streamflow.forks import ForkSafeLock

V = TypeVar("V")


class RecentlyUsed(Generic[V]):
    """Keeps the values that were used last, while their costs add up to at most `most`. The newest always stays."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._entries: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()
        self._cost = 0
        self._lock = ForkSafeLock()

    def get(self, key: Hashable) -> V | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: V, cost: int = 1) -> None:
        with self._lock:
            self.forget(key)
            self._entries[key] = value, cost
            self._cost += cost
            while self._cost > self._most and len(self._entries) > 1:
                self.forget(next(iter(self._entries)))

    def forget(self, key: Hashable) -> None:
        with self._lock:
            self._cost -= self._entries.pop(key, (None, 0))[1]

    def clear(self) -> None:
        with self._lock:
            self._entries, self._cost = OrderedDict(), 0
