"""Functions of a known cost. Each hands on its item, and can be sent to a process."""

import asyncio
import hashlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

_BLOCK = bytes(2**19)


@dataclass(frozen=True)
class Wait:
    """As a call to another machine or a device would."""

    seconds: float

    def __call__(self, item: Any) -> Any:
        time.sleep(self.seconds)
        return item


@dataclass(frozen=True)
class Interpreted:
    """Computes, and holds the GIL."""

    seconds: float

    def __call__(self, item: Any) -> Any:
        end = time.thread_time() + self.seconds
        while time.thread_time() < end:
            sum(range(500))
        return item


@dataclass(frozen=True)
class Compiled:
    """Computes without the GIL, as NumPy and OpenCV do."""

    seconds: float

    def __call__(self, item: Any) -> Any:
        end = time.thread_time() + self.seconds
        while time.thread_time() < end:
            hashlib.sha256(_BLOCK).digest()
        return item


@dataclass(frozen=True)
class Awaiting:
    seconds: float

    async def __call__(self, item: Any) -> Any:
        await asyncio.sleep(self.seconds)
        return item


@dataclass(frozen=True)
class NeverAwaiting:
    """An async function that makes a blocking call."""

    plain: Callable[[Any], Any]

    async def __call__(self, item: Any) -> Any:
        return self.plain(item)


class Uneven:
    """One call in 25 takes 100 times as long."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._calls = seconds, itertools.count(1)

    def __call__(self, item: Any) -> Any:
        time.sleep(self._seconds * (1 if next(self._calls) % 25 else 100))
        return item


class Hanging:
    """Stops returning after a few items, until it is released."""

    def __init__(self) -> None:
        self.released, self._calls = threading.Event(), itertools.count(1)

    def __call__(self, item: Any) -> Any:
        if next(self._calls) > 5:
            self.released.wait(60)
        return item


@dataclass(frozen=True)
class SlowRows:
    """A map-style dataset."""

    load: Callable[[Any], Any]

    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, number: int) -> Any:
        return self.load(number)


def loaded(load: Callable[[Any], Any]) -> Iterator[Any]:
    return map(load, itertools.count())


def same(item: Any) -> Any:
    return item
