"""The user's own stages: `map`, `filter` and `stateful`."""

import functools
import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from streamflow.engine.envelope import HOLE, VALUE, Envelope, Lane
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Plan, Stage
from streamflow.engine.runtime.steps import Apply, Operator
from streamflow.engine.runtime.worker_step import Call, Executor, Workers, check_workers
from streamflow.engine.stats.counters import StageCounters
from streamflow.engine.workers.pool import Job
from streamflow.engine.workers.work import Task, Work
from streamflow.errors import UsageError
from streamflow.items import Clip, blank_like
from streamflow.stages.batch.unbatch import split_batches

Function = Callable[[Any], Any]


def map(
    fn: Function, workers: Workers = 1, executor: Executor = "thread", ordered: bool = True, *, name: str | None = None
) -> Pipeline:
    """Replace each item by `fn(item)`. `fn` may be `async`; `executor="inline"` runs a cheap one on the event loop."""
    return Pipeline(Map(fn, workers, executor, ordered, name))


def filter(
    fn: Function, workers: Workers = 1, executor: Executor = "thread", ordered: bool = True, *, name: str | None = None
) -> Pipeline:
    """Keep the items for which `fn(item)` is true. When sharded, the others become padding, so ranks stay in step."""
    return Pipeline(Filter(fn, workers, executor, ordered, name))


def stateful(factory: Callable[[], Function], *, workers: Workers = "auto", name: str | None = None) -> Pipeline:
    """Give each slot or camera its own `factory()`, and replace its clips, in order, by what that makes of them.

    It is made anew at each new video or connection. After `batch`, the batches are split into clips again.
    """
    return Pipeline(Stateful(factory, workers, "thread", True, name))


def is_async(fn: Any) -> bool:
    while isinstance(fn, functools.partial):
        fn = fn.func
    forms = (fn, type(fn).__call__)
    return any(inspect.iscoroutinefunction(form) or inspect.isasyncgenfunction(form) for form in forms)


@dataclass(eq=False)
class FunctionStage(Stage):
    fn: Callable[..., Any]
    workers: Workers
    executor: Executor
    ordered: bool
    name: str | None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise UsageError(f"{self.kind}() takes a function, not a {type(self.fn).__name__}")
        check_workers(self.workers, self.executor)
        self.awaited = is_async(self.fn)
        if self.awaited and self.executor not in ("thread", "inline"):
            raise UsageError("an async function runs on the event loop, so it takes no executor")

    @property
    def inline(self) -> bool:
        return self.executor == "inline" and not self.awaited

    def add_call(self, plan: Plan, work: Work, kind: type[Call] = Call) -> None:
        if plan.slots and not self.ordered:
            raise plan.refuse("ordered=False would mix up the slots of streams()")
        plan.add(
            kind(plan, work, workers=self.workers, executor=self.executor, ordered=self.ordered, awaited=self.awaited)
        )


class FunctionWork(Work):
    runs_user_code = True

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self.label = f"the function {getattr(fn, '__qualname__', type(fn).__qualname__)}"

    def run(self, task: Task) -> Any:
        return self.fn(task.value)


class Map(FunctionStage):
    kind = "map"

    def compile(self, plan: Plan) -> None:
        if self.inline:
            plan.add(Apply(plan.counters, self.fn))
        else:
            self.add_call(plan, FunctionWork(self.fn))
        plan.lose_shape()


class Filter(FunctionStage):
    kind = "filter"

    def compile(self, plan: Plan) -> None:
        if plan.slots and not plan.batched:
            raise plan.refuse("it would shift the slots of streams(). Leave the videos out of the dataset instead")
        if self.inline:
            plan.add(_InlineFilter(plan.counters, self.fn, _keeps_places(plan)))
        else:
            self.add_call(plan, FunctionWork(self.fn), _FilterCall)
        plan.identify()
        if _keeps_places(plan):
            plan.has_holes = True
        else:
            plan.lose_count(f"{plan.counters.name!r} drops items")


def _keeps_places(plan: Plan) -> bool:
    return plan.ranks > 1 or plan.serving


def _reject(envelope: Envelope, keeps_place: bool) -> list[Envelope]:
    if not keeps_place:
        return []
    envelope.kind, envelope.frames, envelope.nbytes = HOLE, 0, 0
    if not hasattr(envelope.value, "padding"):
        envelope.value = blank_like(envelope.value)
    return [envelope]


class _InlineFilter(Operator):
    stage: StageCounters

    def __init__(self, stage: StageCounters, fn: Function, keeps_places: bool) -> None:
        super().__init__(stage)
        self._fn = fn
        self._keeps_places = keeps_places

    def push(self, chunk: list[Envelope]) -> list[Envelope]:
        passed = []
        for envelope in chunk:
            try:
                kept = envelope.kind is not VALUE or envelope.stand_in or bool(self._fn(envelope.value))
            except (Exception, SystemExit) as error:
                self.stage.errors += 1
                kept = bool(envelope.fail(error, self.stage.name))
            passed += [envelope] if kept else _reject(envelope, self._keeps_places)
        return passed


class _FilterCall(Call):
    def _count_items(self, job: Job) -> int:
        assert job.outcome is not None
        try:
            job.outcome.value = bool(job.outcome.value)
        except Exception as error:
            self._fail(job.envelope, error, None)
            return 0
        job.frames, job.nbytes = job.envelope.frames, job.envelope.nbytes
        return int(job.outcome.value)

    def _hand_on(self, job: Job, chunk: list[Envelope]) -> bool:
        judged = job.envelope.kind is VALUE and not job.envelope.stand_in
        kept = not judged or (job.outcome is not None and job.outcome.value)
        chunk += [job.envelope] if kept else _reject(job.envelope, _keeps_places(self._plan))
        return True


class Stateful(FunctionStage):
    kind = "stateful"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.awaited:
            raise UsageError("the factory must be a plain function or a class")
        self.awaited = inspect.isclass(self.fn) and is_async(self.fn.__call__)

    def compile(self, plan: Plan) -> None:
        if plan.unordered or plan.serving:
            raise plan.refuse(f"it needs items in order, but {plan.unordered or 'requests to serve() have none'}")
        if plan.batched:
            split_batches(plan, None)
        self.add_call(plan, _StatefulWork(self.fn))
        plan.lose_shape()


class _StatefulWork(FunctionWork):
    stateful = True

    def __init__(self, factory: Callable[[], Function]) -> None:
        super().__init__(factory)
        self._instances: weakref.WeakKeyDictionary[Lane, Function] = weakref.WeakKeyDictionary()
        self._only_lane = Lane(None)

    def run(self, task: Task) -> Any:
        lane = task.lane or self._only_lane
        if lane not in self._instances or (isinstance(task.value, Clip) and task.value.first):
            self._instances[lane] = self.fn()
        return self._instances[lane](task.value)
