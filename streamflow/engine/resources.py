"""What a pipeline keeps from one epoch to the next."""

import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Resources:
    """Worker processes, buffers and the like, made on first use and closed together."""

    def __init__(self) -> None:
        self._kept: dict[str, Any] = {}
        self._lock = threading.RLock()
        self._pid = os.getpid()

    def keep(self, key: str, make: Callable[[], T]) -> T:
        with self._lock:
            if key not in self._kept:
                self._kept[key] = make()
            return self._kept[key]  # type: ignore[no-any-return]

    def close(self) -> None:
        if os.getpid() != self._pid:  # a forked child must leave its parent's workers alone
            return
        with self._lock:
            kept, self._kept = self._kept, {}
        for resource in reversed(kept.values()):
            if hasattr(resource, "close"):
                resource.close()
