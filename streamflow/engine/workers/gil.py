"""Finds out whether a function keeps the GIL, by asking for it now and then."""

import sys
import threading
from collections import Counter
from collections.abc import Callable

_INTERVAL_S = 0.03


class GilProbe:
    """Adds to `tallies` how often it looked while `telling()` was true, and how often the GIL was taken then.

    A thread that wakes from a sleep has given up its core once, or more often if it then had to wait for the GIL.
    Unlike the time that it wakes at, that count doesn't depend on how busy the machine is. Only Linux keeps it.
    """

    def __init__(self, name: str, tallies: Counter[str], telling: Callable[[], bool]) -> None:
        self.thread = threading.Thread(target=self._sample, name=f"streamflow-gil-{name}", daemon=True)
        self._tallies = tallies
        self._telling = telling
        self._stopped = threading.Event()

    def start(self) -> None:
        if sys.platform == "linux":
            self.thread.start()

    def stop(self) -> None:
        self._stopped.set()

    def _sample(self) -> None:
        from resource import RUSAGE_THREAD, getrusage

        before = getrusage(RUSAGE_THREAD).ru_nvcsw
        while not self._stopped.wait(_INTERVAL_S):
            waits = getrusage(RUSAGE_THREAD).ru_nvcsw - before
            before += waits
            if waits and self._telling():
                self._tallies["gil_samples"] += 1
                self._tallies["gil_taken"] += waits > 1
