"""The pipeline of a case, and its plainest form, which says what it should deliver."""

import asyncio
import dataclasses
import functools
import os
import threading
import zlib
from typing import NamedTuple

import numpy as np

import streamflow as sf

NUMBERS = 40


class Row(NamedTuple):
    """What is compared of a clip. Padding has no indices."""

    name: str
    indices: tuple[int, ...]
    pixels: int


class Unpicklable(Exception):
    def __init__(self, what, why):
        super().__init__(f"{what} {why}")
        self.lock = threading.Lock()


ERRORS = (ValueError, StopIteration, SystemExit, MemoryError, functools.partial(Unpicklable, "a"))


def rows_of(item):
    rows = []
    for clip in item.clips() if isinstance(item, sf.Batch) else [item]:
        indices = tuple(clip.indices[clip.valid].tolist())
        pixels = zlib.crc32(np.ascontiguousarray(clip.frames[clip.valid]))
        rows.append(Row(os.path.basename(clip.path), indices, pixels) if indices else Row("", (), 0))
    return rows


def make_clip(frames, number):
    pixels = np.random.default_rng(number).integers(0, 256, (frames, 64, 96, 3), np.uint8)
    return sf.Clip(pixels, path=f"number {number}")


def invert(clip):
    return clip.replace(frames=255 - clip.frames)


async def invert_later(clip):
    await asyncio.sleep(0.001 * (clip.indices[0] % 3))
    return invert(clip)


def is_wanted(clip):
    return (zlib.crc32(os.path.basename(clip.path).encode()) + clip.indices[0]) % 5 != 0


def is_rare(clip):
    return not is_wanted(clip)


def twice(clip):
    yield clip
    yield invert(clip)


def if_rare(clip):
    return [clip] * is_rare(clip)


FUNCTIONS = {"map": (invert, invert), "filter": (is_wanted, is_rare), "flat_map": (twice, if_rare)}


def fail_on(row, error, clip):
    if (os.path.basename(clip.path), clip.indices[0]) == (row.name, row.indices[0]):
        raise error("planned failure")
    return clip


class InOrder:
    """Fails if a slot's clips don't follow each other."""

    def __init__(self):
        self.next = None

    def __call__(self, clip):
        assert self.next in (None, clip.indices[0]), f"frame {clip.indices[0]} came in place of {self.next}"
        self.next = clip.indices[-1] + 1
        return clip


def build(case, videos, *, cache=None, futures=None, fatal_row=None):
    def options(step):
        return {"workers": step.workers, "executor": futures if step.executor == "futures" else step.executor}

    if case.source in ("numbers", "generator"):
        numbers = range(NUMBERS) if case.source == "numbers" else _Numbers()
        pipeline = sf.source(numbers) | sf.map(functools.partial(make_clip, case.frames), **options(case.head))
    else:
        pipeline = _source(case, videos) | sf.decode(on_error="skip" if case.skip else "raise", **options(case.head))
    pipeline |= sf.resize(48, 64)
    if case.cache:
        pipeline |= sf.cache(cache)
    if case.augment:
        pipeline = pipeline | sf.crop(40, 56, "random") | sf.flip()
    for step in case.steps:
        if step.kind == "async map":
            pipeline |= sf.map(invert_later, step.workers, ordered=step.ordered)
        elif step.kind == "stateful":
            pipeline |= sf.stateful(InOrder, workers=step.workers)
        elif step.kind != "failing":
            function = FUNCTIONS[step.kind][case.choice // 11 % 2]
            pipeline |= getattr(sf, step.kind)(function, ordered=step.ordered, **options(step))
        elif fatal_row is not None:
            failing = functools.partial(fail_on, fatal_row, ERRORS[case.choice % len(ERRORS)])
            pipeline |= sf.map(failing, name="failing", **options(step))
    if case.batch:
        pipeline |= sf.batch(None if case.source == "streams" else case.batch, case.layout)
    return pipeline.configure(**case.settings)


def expected(case, videos):
    """Return the rows of each item of the first epoch, read by one thread with no cache and no fault."""
    head, *steps = (step._replace(executor="thread", workers=1, ordered=True) for step in (case.head, *case.steps))
    plain = dataclasses.replace(case, head=head, steps=tuple(steps), cache=False, settings={})
    with build(plain, videos) as pipeline:
        return [rows_of(item) for item in pipeline]


class _Numbers:
    def __iter__(self):
        yield from range(NUMBERS)


def _source(case, videos):
    common = {"frames": case.frames, "shuffle": case.shuffle, "seed": case.number, "shard": case.shard}
    if case.source == "streams":
        return sf.streams(videos, case.batch or 2, **common)
    return sf.clips(videos, sampling=case.source, clips_per_video=1 if case.source == "sequential" else 4, **common)
