"""`source`: items from a list, a dataset, an iterable or an async iterable."""

import inspect
import itertools
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamflow.engine.envelope import VALUE, Envelope, hole
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Plan, Stage
from streamflow.engine.runtime.feeds import AsyncFeed, MemoryFeed, ThreadFeed
from streamflow.engine.runtime.worker_step import Call, Executor, Workers, check_workers
from streamflow.engine.stats.counters import StageCounters
from streamflow.engine.stats.diagnosis import NEXT_STEPS, Cause, cores_are_full, holds_the_gil
from streamflow.engine.stats.snapshot import StageStats, Stats
from streamflow.engine.workers.pool import Job
from streamflow.engine.workers.work import Task, Work
from streamflow.errors import UsageError, check_count
from streamflow.items import SCALARS
from streamflow.sources.sharding import Shard, ShardOption, begin_epoch, check_shard, permutation, stand_ins

_IN_MEMORY = (list, tuple, range, np.ndarray)
_FETCHED_TOGETHER = 32  # by `__getitems__`, where no batch says otherwise


def source(
    items: Any,
    *,
    workers: Workers = "auto",
    executor: Executor = "thread",
    shuffle: bool = False,
    seed: int = 0,
    shard: ShardOption = False,
    name: str | None = None,
) -> Pipeline:
    """A source from an iterable, an async iterable, a function that returns either, or a torch dataset.

    A map-style dataset is read by `workers` at once, through `__getitems__` if it has that.
    """
    check_workers(workers, executor)
    if isinstance(items, str | bytes):
        raise UsageError("source() takes a collection of items. For videos use clips(), and for one item a list")
    if not (_is_indexed(items) or isinstance(items, Iterable | AsyncIterable) or callable(items)):
        raise UsageError(f"source() takes an iterable, an async iterable or a dataset, not a {type(items).__name__}")
    if shuffle and not _is_indexed(items):
        raise UsageError("only a list or a map-style dataset can be shuffled")
    options = bool(shuffle), check_count("seed", seed, least=0), check_shard(shard)
    return Pipeline(Source(items, workers, executor, *options, name))


def _is_indexed(items: Any) -> bool:
    # torch's IterableDataset inherits a `__getitem__` that only raises.
    streamed = any(base.__name__ == "IterableDataset" for base in type(items).__mro__)
    return (
        isinstance(items, Sized) and hasattr(items, "__getitem__") and not streamed and not isinstance(items, Mapping)
    )


@dataclass(eq=False, repr=False)
class Source(Stage):
    kind = "source"
    is_source = True

    items: Any
    workers: Workers
    executor: Executor
    shuffle: bool
    seed: int
    shard: ShardOption
    name: str | None
    used_up = False

    def compile(self, plan: Plan) -> None:
        items, shard = self.items, begin_epoch(plan, self.shard, self.seed)
        if isinstance(items, Sized):
            plan.count = lambda: shard.size(len(items))
        plan.identify(length=lambda: _length(items), shuffle=self.shuffle, seed=self.seed)
        if _is_indexed(items):
            indices = _Indices(plan, shard, items, plan.seed if self.shuffle else None)
            if type(items) in _IN_MEMORY:
                plan.add(MemoryFeed(plan, indices.take_items))
            else:
                plan.add(MemoryFeed(plan, indices.take_groups, StageCounters("indices", "indices")))
                plan.counters.advice = _advise_on_dataset
                plan.add(_DatasetCall(plan, _Fetch(items), workers=self.workers, executor=self.executor))
        elif isinstance(items, AsyncIterable) or inspect.isasyncgenfunction(items):
            if shard.world > 1:
                raise plan.refuse("an async iterable can't be sharded: give each rank its own")
            plan.add(AsyncFeed(plan, self._iterable))
        else:
            plan.add(ThreadFeed(plan, lambda: self._envelopes(shard, plan), "the source's iterator"))

    def _iterable(self) -> Any:
        items = self.items
        if isinstance(items, Iterator | AsyncIterator):
            if self.used_up:
                raise UsageError(
                    "an iterator can be read once: for more epochs, give source() a function that makes it"
                )
            self.used_up = True
        return items if isinstance(items, Iterable | AsyncIterable) else items()

    def _envelopes(self, shard: Shard, plan: Plan) -> Iterator[Envelope | None]:
        iterator, seen, start, passed_over = iter(self._iterable()), 0, plan.start, None
        try:
            for seen, item in enumerate(iterator, 1):
                position, rank = divmod(seen - 1, shard.world)
                mine = rank == shard.rank and position >= start
                passed_over = item if position == start and not mine and rank < shard.rank else None
                yield Envelope(item, position, time.monotonic()).carry(item) if mine else None
                del item
        finally:
            if inspect.isgenerator(iterator):
                iterator.close()
        position, ranks_served = divmod(seen, shard.world)
        if 0 < ranks_served <= shard.rank and position >= start:
            yield from stand_ins(plan, lambda: passed_over)
            yield hole(position)


def _advise_on_dataset(stage: StageStats, stats: Stats) -> str:
    if holds_the_gil(stage, stats):
        return NEXT_STEPS[Cause.GIL]
    return NEXT_STEPS[Cause.CORES if cores_are_full(stats) else Cause.WORKERS]


def _length(items: Any) -> int | None:
    try:
        return len(items)
    except TypeError:
        return None


class _Indices:
    """Walks through this rank's part of an indexed collection, and then through its padding."""

    def __init__(self, plan: Plan, shard: Shard, items: Any, seed: str | None) -> None:
        self._plan = plan
        self._shard = shard
        self._items = items
        self._seed = seed
        self._position = plan.start
        self._own: Sequence[int] | None = None

    def take_items(self, most: int) -> list[Envelope]:
        start, now, items = self._position, time.monotonic(), self._items
        chunk = [Envelope(items[index], position, now) for position, index in enumerate(self._next(most), start)]
        for envelope in chunk:
            if type(envelope.value) not in SCALARS:
                envelope.carry(envelope.value)
        return chunk or self._padding(lambda: items[0])

    def take_groups(self, most: int) -> list[Envelope]:
        size = (self._plan.batch_size or _FETCHED_TOGETHER) if hasattr(self._items, "__getitems__") else 1
        start, now, indices = self._position, time.monotonic(), self._next(most * size)
        chunk = [Envelope(list(indices[at : at + size]), start + at, now) for at in range(0, len(indices), size)]
        return chunk or self._padding(lambda: [0])

    def _next(self, most: int) -> Sequence[int]:
        if self._own is None:
            part = self._shard.part(len(self._items))
            self._own = permutation(len(self._items), self._seed)[part.start : part.stop]
        indices = self._own[self._position : self._position + most]
        self._position += len(indices)
        return indices

    def _padding(self, first_item: Callable[[], Any]) -> list[Envelope]:
        start, self._position = self._position, self._shard.size(len(self._items))
        holes = [hole(position) for position in range(start, self._position)]
        return stand_ins(self._plan, first_item) + holes if holes and start == self._plan.start else holes


class _Fetch(Work):
    label = "the dataset"
    runs_user_code = True

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def run(self, task: Task) -> list[Any]:
        if not hasattr(self._dataset, "__getitems__"):
            return [self._dataset[task.value[0]]]
        items = list(self._dataset.__getitems__(task.value))
        if len(items) != len(task.value):
            raise UsageError(f"__getitems__ gave {len(items)} items for {len(task.value)} indices")
        return items


class _DatasetCall(Call):
    def _count_items(self, job: Job) -> int:
        return len(job.task.value)

    def _hand_on(self, job: Job, chunk: list[Envelope]) -> bool:
        group = job.envelope
        if group.kind is not VALUE or job.outcome is None:
            return super()._hand_on(job, chunk)
        if group.stand_in:
            chunk.append(group.carry(job.outcome.value[0]))
            return True
        assert isinstance(group.start, int)
        positions = itertools.count(group.start)
        chunk += [Envelope(item, next(positions), group.arrival).carry(item) for item in job.outcome.value]
        return True
