"""What a pipeline keeps from one epoch to the next."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from streamflow.forks import ProcessBound

T = TypeVar("T")


class Resources(ProcessBound):
    """Worker processes, buffers and the like, made on first use and closed together. A forked child makes its own."""

    def __init__(self) -> None:
        self.after_fork()

    def after_fork(self) -> None:
        self._kept: dict[str, Any] = {}
        self._lock = threading.RLock()

    def keep(self, key: str, make: Callable[[], T]) -> T:
        with self._lock:
            if key not in self._kept:
                self._kept[key] = make()
            return self._kept[key]  # type: ignore[no-any-return]

    def close(self) -> None:
        with self._lock:
            kept, self._kept = self._kept, {}
        for resource in reversed(kept.values()):
            if hasattr(resource, "close"):
                resource.close()
