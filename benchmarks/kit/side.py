"""The loader file through which the race's stopwatch runs one side of a benchmark."""

import asyncio
import itertools
import pickle
import sys
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from pathlib import Path
from typing import Any


def build(job: dict[str, Any]) -> Iterator[Any]:
    sys.path.append(job["checkout"])  # another Python may not know where the benchmarks are
    items = _again_and_again(pickle.loads(job["side"]))
    first = next(items)
    if job["first_item"]:
        Path(job["first_item"]).write_bytes(pickle.dumps(first))
    return itertools.islice(itertools.chain([first], items), job["skip"], None)


def _again_and_again(side: Callable[[], Any]) -> Iterator[Any]:
    source = side()
    while True:
        items, empty = iter(source) if isinstance(source, Iterable) else _awaited(source), True
        for item in items:
            empty = False
            yield item
        if empty:
            raise ValueError("the side gave no item")
        if items is source or hasattr(source, "__anext__"):
            source = side()


def _awaited(source: AsyncIterable[Any]) -> Iterator[Any]:
    loop, items = asyncio.new_event_loop(), aiter(source)
    while True:
        try:
            yield loop.run_until_complete(anext(items))
        except StopAsyncIteration:
            return loop.close()
