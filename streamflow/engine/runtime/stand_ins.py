"""How a run that has holes, and no real item, learns what padding must look like."""

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any

from streamflow.engine.envelope import Envelope, hole
from streamflow.engine.runtime.signals import Signal

_MOST_TRIES = 256


class StandIns:
    """Between a source and the first step that fills holes, both on the loop.

    If that step has seen no real item when the source ends, the source sends a hole after its items, to ask. If holes
    wait there when it arrives, the source sends other items of the epoch, one at a time, until one comes through.
    """

    def __init__(self) -> None:
        self.fillers = 0  # the steps that fill holes, counted as they are built
        self.wanted = False
        self.wake = Signal()  # the source's
        self._candidates: Iterator[Any] | None = None
        self._under_way = False

    def send(self, candidates: Iterable[Any], position: int) -> list[Envelope]:
        """Return what a source that has ended sends next. It is done once nothing is `wanted`."""
        if not self.wanted or self._under_way:
            return []
        if self._candidates is None:
            self._candidates, chunk = itertools.islice(candidates, _MOST_TRIES), [hole(position)]
        else:
            chunk = [Envelope(value, position, time.monotonic()) for value in itertools.islice(self._candidates, 1)]
        for envelope in chunk:
            envelope.stand_in = True
        self.wanted = self._under_way = bool(chunk)
        return chunk

    def answer(self, *, wanted: bool) -> None:
        self.wanted, self._under_way = wanted, False
        self.wake.set()
