"""For how long the event loop that a pipeline shares with its caller stands still."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator

_TICK_S = 0.05
_LATE_S = 0.1  # less may be no more than a busy machine


class LoopWatch:
    """Counts how late a timer rings. What the consumer spends on an item is its own step, and is left out."""

    def __init__(self, consumer_wait_s: Callable[[], float]) -> None:
        self._consumer_wait_s = consumer_wait_s
        # The total, when the timer is due, and the consumer's wait when it was set. Replaced as one, for readers.
        self._state: tuple[float, float | None, float] = 0.0, None, 0.0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._tick()
        try:
            yield
        finally:
            self._timer.cancel()
            self._state = self.read(), None, 0.0

    def read(self) -> float:
        total_s, due, waited_s = self._state
        late_s = 0.0 if due is None else time.monotonic() - due
        return total_s + min(late_s, self._consumer_wait_s() - waited_s) if late_s > _LATE_S else total_s

    def _tick(self) -> None:
        self._state = self.read(), time.monotonic() + _TICK_S, self._consumer_wait_s()
        self._timer = asyncio.get_running_loop().call_later(_TICK_S, self._tick)
