"""`flat_map`: any number of items for each one, taken a part at a time so that memory stays bounded."""

import inspect
import itertools
import time
from collections.abc import AsyncIterable, Callable
from typing import Any, NamedTuple

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import VALUE, Envelope, measure
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.runtime.steps import Step
from streamflow.engine.runtime.worker_step import Executor, Workers, WorkerStep
from streamflow.engine.spec import Spec
from streamflow.engine.workers.pool import Job
from streamflow.engine.workers.work import Task
from streamflow.stages.user.advice import offer_function_advice
from streamflow.stages.user.attach import attached
from streamflow.stages.user.functions import FunctionStage, FunctionWork

_PART_ITEMS = 256
_PART_BYTES = 16 * 2**20
_PART_S = 0.002


def flat_map(
    fn: Callable[[Any], Any],
    workers: Workers = 1,
    executor: Executor = "thread",
    ordered: bool = True,
    *,
    name: str | None = None,
) -> Pipeline:
    """Replace each item by all that `fn(item)` returns or yields. The pipeline then has no `len`, and one rank.

    Args:
        fn: A function or generator of one item. It may be `async`.
        workers: How many calls run at once, or "auto" for the fewest that keep up with your loop.
        executor: Where they run, as in `map`. Outside threads, all the outputs of an item are made at once.
        ordered: False passes each result on as soon as it is ready. The pipeline then has no state to save.
        name: The name in stats and errors.
    """
    return Pipeline(FlatMap(fn, workers, executor, ordered, name=name))


class FlatMap(FunctionStage):
    kind = "flat_map"
    inline_keeps_order = False  # the parts of two items may take turns

    def describe(self, spec: Spec) -> Spec:
        if spec.serving:
            raise self.refuse("serve() gives one answer to each request: return a list from map() instead")
        if spec.ranks > 1:
            raise self.refuse("ranks would get different numbers of items, and training would hang. Use shard=False")
        if spec.slots and not spec.batch:
            raise self.refuse("it would shift the slots of streams()")
        spec = self.describe_order(spec).without_form().without_count(f"{self.title!r} gives any number of items")
        number = next(number for number in itertools.count(1) if number not in spec.splits)
        return spec.but(batch=None, slots=None, splits=(*spec.splits, number))

    def identity(self, output: Spec) -> dict[str, Any]:
        return {}

    def build(self, context: StageContext) -> list[Step]:
        offer_function_advice(context, self.fn)
        # An iterator can't leave another process, so there all of an item's outputs come at once.
        work = _AsyncExpand(self.fn) if self.awaited else _Expand(self.fn, self.executor in ("thread", "inline"))
        return attached(context.input, self.in_workers(context, work, _FlatStep))


class _Rest(NamedTuple):
    iterator: Any


class _Part:
    """Some outputs, and then the rest, an error, or the end."""

    def __init__(self) -> None:
        self.items: list[Any] = []
        self.rest: _Rest | None = None
        self.error: Exception | None = None
        self._bytes = 0
        self._ends = time.monotonic() + _PART_S

    def add(self, item: Any) -> bool:
        """Return whether the part is full."""
        self.items.append(item)
        self._bytes += measure(item)[1]
        return len(self.items) >= _PART_ITEMS or self._bytes >= _PART_BYTES or time.monotonic() > self._ends


class _Expand(FunctionWork):
    def __init__(self, fn: Callable[[Any], Any], in_parts: bool) -> None:
        super().__init__(fn)
        self._in_parts = in_parts

    def run(self, task: Task) -> _Part:
        iterator = task.value.iterator if isinstance(task.value, _Rest) else iter(self.fn(task.value))
        part = _Part()
        if not self._in_parts:
            part.items = list(iterator)
            return part
        try:
            if any(part.add(item) for item in iterator):
                part.rest = _Rest(iterator)
        except Exception as error:
            part.error = error
        return part


class _AsyncExpand(FunctionWork):
    async def run(self, task: Task) -> _Part:
        outputs = task.value.iterator if isinstance(task.value, _Rest) else self.fn(task.value)
        outputs = await outputs if inspect.isawaitable(outputs) else outputs
        part = _Part()
        if not isinstance(outputs, AsyncIterable):
            part.items = list(outputs)
            return part
        iterator = aiter(outputs)
        try:
            async for item in iterator:
                if part.add(item):
                    part.rest = _Rest(iterator)
                    break
        except Exception as error:
            part.error = error
        return part


class _FlatStep(WorkerStep):
    def __init__(self, context: StageContext, *args: Any, **options: Any) -> None:
        super().__init__(context, *args, **options)
        self._number = context.output.splits[-1]
        self._to_skip = context.run.outputs_to_skip.get(self._number, 0)  # of the first item, on resuming

    def _count_items(self, job: Job) -> int:
        assert job.outcome is not None
        return len(job.outcome.value.items)

    def _hand_on(self, job: Job, chunk: list[Envelope]) -> bool:
        parent = job.envelope
        if parent.kind is not VALUE or job.outcome is None:
            return super()._hand_on(job, chunk)
        part: _Part = job.outcome.value
        sample = parent.sample._replace(seed=None, affinity=None, row=None if parent.members else parent.sample.row)
        for item in part.items:
            job.outputs += 1
            if job.outputs > self._to_skip:
                number = [parent.key, self._number, job.outputs - 1]
                child = Envelope(item, 0, parent.arrival, sample._replace(number=number)).carry(item)
                child.start = [parent.start, self._number, job.outputs - 1]
                child.end = [parent.start, self._number, job.outputs]
                chunk.append(child)
        if part.rest is not None:
            job.task, job.outcome, job.ready, job.held = Task(part.rest), None, False, 0
            self._unfinished += 1
            self.pool.submit([job], first=True)
            return False
        if part.error is not None:
            self._fail(parent, part.error, None)
            chunk.append(parent)
        self._to_skip = 0
        return True
