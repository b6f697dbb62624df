"""Functions of a known cost. Each hands on its item, and can be sent to a process."""

import asyncio
import hashlib
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

_BLOCK = bytes(2**19)


def wait(seconds: float, item: Any) -> Any:
    """As a call to another machine or a device would."""
    time.sleep(seconds)
    return item


def compute(seconds: float, item: Any, *, holds_gil: bool) -> Any:
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(500)) if holds_gil else hashlib.sha256(_BLOCK).digest()
    return item


async def awaiting(seconds: float, item: Any) -> Any:
    return await asyncio.sleep(seconds, item)


async def never_awaiting(plain: Callable[[Any], Any], item: Any) -> Any:
    return plain(item)


@dataclass(frozen=True)
class SlowRows:
    """A map-style dataset."""

    load: Callable[[Any], Any]

    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, number: Any) -> Any:
        return self.load(number)


def loaded(load: Callable[[Any], Any]) -> Iterator[Any]:
    return map(load, itertools.count())


def same(item: Any) -> Any:
    return item
