"""Ways to read a live pipeline that fail, and never hang, when the awaited thing does not happen."""

import asyncio
import time

from tests.footage import frame_numbers

PATIENCE_S = 30


def number_of(clip):
    return frame_numbers(clip.frames)[-1]


async def until(condition):
    async with asyncio.timeout(PATIENCE_S):
        while not condition():
            await asyncio.sleep(0.01)


async def read_until(items, condition):
    """Return the items up to the first for which `condition` holds, and that one."""
    seen = []
    async with asyncio.timeout(PATIENCE_S):
        async for item in items:
            seen.append(item)
            if condition(item):
                return seen
    raise AssertionError(f"the pipeline ended after {len(seen)} items")


async def read(items, count):
    async with asyncio.timeout(PATIENCE_S):
        return [await anext(items) for _ in range(count)]


async def seconds_to_stop(pipeline, ready):
    async with pipeline.open():
        await until(ready)
        start = time.monotonic()
    return time.monotonic() - start


async def read_all(items):
    async with asyncio.timeout(PATIENCE_S):
        return [item async for item in items]
