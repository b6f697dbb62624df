"""`source`: items from a list, a dataset, an iterable or an async iterable."""

import inspect
import time
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from streamflow.engine.context import StageContext
from streamflow.engine.dealing import FIXED, Dealing
from streamflow.engine.envelope import SCALARS, VALUE, Envelope, Sample, hole
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.feeds import AsyncFeed, MemoryFeed, ThreadFeed
from streamflow.engine.runtime.steps import Step
from streamflow.engine.runtime.worker_step import Executor, Workers, WorkerStep, check_workers
from streamflow.engine.spec import Spec
from streamflow.engine.stats.counters import StageCounters
from streamflow.engine.stats.remedies import WorkerAdvice, is_importable
from streamflow.engine.workers.pool import Job
from streamflow.engine.workers.work import Task, Work
from streamflow.errors import UsageError, check_count
from streamflow.sources.sharding import Shard, ShardOption, check_shard, describe_epoch, own_runs, permutation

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

    A sample gets the same random crop and flip whichever rank reads it. On resuming, an iterable is read again from
    its start, and what came before is passed over.

    Args:
        items: The collection. An iterator lasts for one epoch, so for more give a function that makes it.
        workers: How many items of a map-style dataset are read at once. If it has `__getitems__`, it is asked for
            whole batches. An iterable is read by one thread.
        executor: Where a map-style dataset is read, as in `map`.
        shuffle: Give a list or a map-style dataset another order in each epoch.
        seed: Decides the order, and the draws of later stages.
        shard: "auto" asks `torch.distributed` for this rank's part, and `(rank, ranks)` names it.
        name: The name in stats and errors.
    """
    check_workers(workers, executor)
    if isinstance(items, str | bytes):
        raise UsageError("source() takes a collection of items. For videos use clips(), and for one item a list")
    if not (_is_indexed(items) or isinstance(items, Iterable | AsyncIterable) or callable(items)):
        raise UsageError(f"source() takes an iterable, an async iterable or a dataset, not a {type(items).__name__}")
    if shuffle and not _is_indexed(items):
        raise UsageError("only a list or a map-style dataset can be shuffled")
    options = bool(shuffle), check_count("seed", seed, least=0), check_shard(shard)
    return Pipeline(Source(items, workers, executor, *options, name=name))


def _is_indexed(items: Any) -> bool:
    # torch's IterableDataset inherits a `__getitem__` that only raises.
    streamed = any(base.__name__ == "IterableDataset" for base in type(items).__mro__)
    return (
        isinstance(items, Sized) and hasattr(items, "__getitem__") and not streamed and not isinstance(items, Mapping)
    )


@dataclass(frozen=True, eq=False, repr=False)
class Source(Stage):
    kind = "source"
    is_source = True

    items: Any
    workers: Workers
    executor: Executor
    shuffle: bool
    seed: int
    shard: ShardOption
    fetched_together: int = _FETCHED_TOGETHER
    readings: list[None] = field(default_factory=list)  # so far, of an iterator. Every plan's copy shares the list
    spare: list[Any] = field(default_factory=list)  # an iterator's item that was another rank's, to repeat if need be

    def __getstate__(self) -> dict[str, Any]:
        if inspect.isgenerator(self.items) or inspect.isasyncgen(self.items):
            raise self.refuse("a generator can't be pickled or copied: give source() the function that makes it")
        return vars(self)

    def describe(self, spec: Spec) -> Spec:
        spec = describe_epoch(spec, self.shard, self.seed)
        if self._is_async and spec.ranks > 1:
            raise self.refuse("an async iterable can't be sharded: give each rank its own")
        sized, dealing = isinstance(self.items, Sized), FIXED if self._is_async else Dealing()
        return spec.but(count=(lambda: Shard.of(spec).size(len(self.items))) if sized else None, dealing=dealing)

    def identity(self, output: Spec) -> dict[str, Any]:
        return {"length": lambda: _length(self.items), "shuffle": self.shuffle, "seed": self.seed}

    def build(self, context: StageContext) -> list[Step]:
        items = self.items
        if self._is_async:
            return [AsyncFeed(context, self._iterable)]
        if not _is_indexed(items):
            return [ThreadFeed(context, lambda: self._envelopes(context), "the source's iterator")]
        indices = _Indices(items, context, self.shuffle)
        if type(items) in _IN_MEMORY:
            return [MemoryFeed(context, indices.take_items)]
        context.counters.advice = WorkerAdvice(importable=is_importable(items))
        size = self.fetched_together if hasattr(items, "__getitems__") else 1
        feed = MemoryFeed(context, lambda most: indices.take_groups(most, size), StageCounters("indices", "indices"))
        fetching = replace(context, input=context.output)
        return [feed, _DatasetStep(fetching, _Fetch(items), workers=self.workers, executor=self.executor)]

    @property
    def _is_async(self) -> bool:
        items = self.items
        return not _is_indexed(items) and (isinstance(items, AsyncIterable) or inspect.isasyncgenfunction(items))

    def _iterable(self) -> Any:
        items = self.items
        if isinstance(items, Iterator | AsyncIterator):
            if self.spare and self.shard is False:  # a rank that has no real item is looking for one
                return self.spare
            if self.readings:
                raise UsageError(
                    "an iterator can be read once: for more epochs, give source() a function that makes it"
                )
            self.readings.append(None)
        return items if isinstance(items, Iterable | AsyncIterable) else items()

    def _envelopes(self, context: StageContext) -> Iterator[Envelope | None]:
        items, shard, run = self._iterable(), Shard.of(context.output), context.run
        if shard.world > 1 and isinstance(items, set | frozenset) and not set(map(type, items)) <= SCALARS:
            items = sorted(items, key=repr)  # the order of a set of strings differs from process to process
        iterator, seen, start = iter(items), 0, run.start
        taken = sum(deal.ranks * deal.position for deal in run.past.deals)  # by the ranks of earlier runs
        try:
            for seen, item in enumerate(iterator, 1):
                position, rank = divmod(seen - 1 - taken, shard.world)
                mine = rank == shard.rank and position >= start
                if not mine and shard.world > 1 and iterator is self.items and not self.spare:
                    self.spare.append(item)
                number = position if run.past.numbers_by_rank else seen - 1
                yield _numbered(item, position, number, time.monotonic()) if mine else None
                del item
        finally:
            if inspect.isgenerator(iterator):
                iterator.close()
        position, ranks_served = divmod(seen - taken, shard.world)
        if 0 < ranks_served <= shard.rank and position >= start:
            yield hole(position)


def _numbered(item: Any, position: int, number: int, arrival: float) -> Envelope:
    return Envelope(item, position, arrival, Sample(number)).carry(item)


def _length(items: Any) -> int | None:
    try:
        return len(items)
    except TypeError:
        return None


class _Indices:
    """Walks through this rank's part of an indexed collection, and then through its padding."""

    def __init__(self, items: Any, context: StageContext, shuffle: bool) -> None:
        self._items = items
        self._context = context
        self._seed = context.output.seed if shuffle else None
        self._position = self._end = context.run.start
        self._runs: list[range] | None = None  # of numbers in the epoch of all ranks
        self._order: Sequence[int] = ()

    def take_items(self, most: int) -> list[Envelope]:
        start, now, items, (first, indices) = self._position, time.monotonic(), self._items, self._next(most)
        chunk = [Envelope(items[index], position, now) for position, index in enumerate(indices, start)]
        for envelope in chunk:
            if type(envelope.value) not in SCALARS:
                envelope.carry(envelope.value)
        return self._number(chunk, first - start) or self._padding()

    def take_groups(self, most: int, size: int) -> list[Envelope]:
        start, now, (first, indices) = self._position, time.monotonic(), self._next(most * size)
        chunk = [Envelope(list(indices[at : at + size]), start + at, now) for at in range(0, len(indices), size)]
        return self._number(chunk, first - start) or self._padding()

    def _number(self, chunk: list[Envelope], offset: int) -> list[Envelope]:
        for envelope in chunk if offset and not self._context.run.past.numbers_by_rank else ():
            envelope.sample = Sample(offset + envelope.position)
        return chunk

    def _next(self, most: int) -> tuple[int, Sequence[int]]:
        """Return the first of some numbers that follow each other, and the indices that they stand for."""
        if self._runs is None:
            self._runs, self._end = own_runs(len(self._items), self._context)
            self._order = permutation(len(self._items), self._seed)
        numbers, rest = (self._runs[0][:most], self._runs[0][most:]) if self._runs else (range(0), None)
        self._runs[:1] = [rest] if rest else []
        self._position += len(numbers)
        return numbers.start, self._order[numbers.start : numbers.stop]

    def _padding(self) -> list[Envelope]:
        start, self._position = self._position, self._end
        return [hole(position) for position in range(start, self._position)]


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


class _DatasetStep(WorkerStep):
    def _count_items(self, job: Job) -> int:
        return len(job.task.value)

    def _hand_on(self, job: Job, chunk: list[Envelope]) -> bool:
        group = job.envelope
        if group.kind is not VALUE or job.outcome is None:
            return super()._hand_on(job, chunk)
        position, number = group.position, group.key
        assert isinstance(number, int)
        chunk += [
            _numbered(item, position + at, number + at, group.arrival) for at, item in enumerate(job.outcome.value)
        ]
        return True
