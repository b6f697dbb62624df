"""The user's own stages: `map` and `filter`."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import VALUE, Envelope
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.steps import ITEM_ERRORS, Apply, Operator, Step
from streamflow.engine.runtime.worker_step import Executor, Workers, WorkerStep, check_workers
from streamflow.engine.spec import Spec
from streamflow.engine.stats.counters import StageCounters
from streamflow.engine.workers.pool import Job
from streamflow.engine.workers.work import Task, Work
from streamflow.errors import UsageError
from streamflow.items import rejoin_twins, twins_of
from streamflow.stages.padding import make_hole
from streamflow.stages.user.advice import offer_function_advice
from streamflow.stages.user.attach import attached
from streamflow.stages.user.skipping import (
    AsyncSkippingWork,
    OnError,
    SkippingStep,
    SkippingWork,
    check_on_error,
    describe_skips,
)

Function = Callable[[Any], Any]


def map(
    fn: Function,
    workers: Workers = 1,
    executor: Executor = "thread",
    ordered: bool = True,
    *,
    on_error: OnError = "raise",
    name: str | None = None,
) -> Pipeline:
    """Replace each item by `fn(item)`.

    Before `batch`, the function is never given padding. A clip's `meta`, `geometry` and `rng`, and the extras that
    stages gave it, outlive the function, even one that returns bare frames or a new `Clip`.

    Args:
        fn: A function of one item. It may be `async`, and then runs on the event loop.
        workers: How many calls run at once, or "auto" for the fewest that keep up with your loop.
        executor: "thread"; "process" or "ray" for code that holds the GIL; "inline" for a cheap function, on the
            event loop; or a `concurrent.futures.Executor` of your own.
        ordered: False passes each result on as soon as it is ready. The pipeline then has no state to save.
        on_error: With "skip", an item on which `fn` raises is counted, logged and left out, and so is one that kills
            its process twice. A dataset's clip becomes padding. If `fn` raises on a batch, each row is tried alone
            and then the good rows together, so it may see a row three times. If those fail too, all are skipped.
        name: The name in stats and errors.
    """
    return Pipeline(Map(fn, workers, executor, ordered, check_on_error(on_error), name=name))


def filter(
    fn: Function, workers: Workers = 1, executor: Executor = "thread", ordered: bool = True, *, name: str | None = None
) -> Pipeline:
    """Keep the items for which `fn(item)` is true.

    On one rank the pipeline then has no `len`. Several ranks must stay in step, so there a rejected item counts as
    missing, as `batch` describes. In `serve` its answer is None.

    Args:
        fn: A function of one item. It may be `async`.
        workers: How many calls run at once, or "auto" for the fewest that keep up with your loop.
        executor: Where they run, as in `map`.
        ordered: False passes each item on as soon as it is judged. The pipeline then has no state to save.
        name: The name in stats and errors.
    """
    return Pipeline(Filter(fn, workers, executor, ordered, name=name))


def is_async(fn: Any) -> bool:
    while isinstance(fn, functools.partial):
        fn = fn.func
    forms = (fn, type(fn).__call__)
    return any(inspect.iscoroutinefunction(form) or inspect.isasyncgenfunction(form) for form in forms)


def label_of(fn: Any) -> str:
    return f"the function {getattr(fn, '__qualname__', type(fn).__qualname__)}"


def call_on(fn: Function, item: Any) -> Any:
    """Return `fn(item)`, in which the first camera is still `frames`, whichever of the two the function assigns to."""
    if not (twins := twins_of(item)):
        return fn(item)
    frames = item.frames
    rejoin_twins(result := fn(item), twins, frames)
    return result


@dataclass(frozen=True, eq=False)
class FunctionStage(Stage):
    inline_keeps_order = True

    fn: Callable[..., Any]
    workers: Workers
    executor: Executor
    ordered: bool
    skips: bool = False

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise UsageError(f"{self.kind}() takes a function, not a {type(self.fn).__name__}")
        check_workers(self.workers, self.executor)
        if self.awaited and self.executor not in ("thread", "inline"):
            raise UsageError("an async function runs on the event loop, so it takes no executor")

    @property
    def awaited(self) -> bool:
        return is_async(self.fn)

    @property
    def inline(self) -> bool:
        return self.executor == "inline" and not self.awaited

    def describe_order(self, spec: Spec) -> Spec:
        if self.ordered or (self.inline and self.inline_keeps_order):
            return spec
        if spec.slots:
            raise self.refuse("ordered=False would mix up the slots of streams()")
        return spec.without_order(f"{self.title!r} has ordered=False")

    def describe_errors(self, spec: Spec) -> Spec:
        return describe_skips(spec, self.title) if self.skips else spec

    def in_workers(
        self, context: StageContext, work: Work, step: type[WorkerStep] = WorkerStep, **more: Any
    ) -> WorkerStep:
        options = {"workers": self.workers, "executor": self.executor, "ordered": self.ordered, "awaited": self.awaited}
        if self.skips:
            work = (AsyncSkippingWork if self.awaited else SkippingWork)(work, context.input)
        return step(context, work, **options, **more)  # type: ignore[arg-type]


class FunctionWork(Work):
    runs_user_code = True

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self.label = label_of(fn)

    def run(self, task: Task) -> Any:
        return call_on(self.fn, task.value)


class Map(FunctionStage):
    kind = "map"

    def describe(self, spec: Spec) -> Spec:
        return self.describe_errors(self.describe_order(spec)).without_form()

    def build(self, context: StageContext) -> list[Step]:
        offer_function_advice(context, self.fn)
        step: Step
        if self.inline and not self.skips:
            step = Apply(context.counters, functools.partial(call_on, self.fn))
        else:
            step = self.in_workers(context, FunctionWork(self.fn), SkippingStep if self.skips else WorkerStep)
        return attached(context.input, step)


class Filter(FunctionStage):
    kind = "filter"

    def describe(self, spec: Spec) -> Spec:
        if spec.slots and not spec.batch:
            raise self.refuse("it would shift the slots of streams(). Leave the videos out of the dataset instead")
        spec = self.describe_order(spec)
        return spec.but(holes=True) if _keeps_places(spec) else spec.without_count(f"{self.title!r} drops items")

    def identity(self, output: Spec) -> dict[str, Any]:
        return {}

    def build(self, context: StageContext) -> list[Step]:
        offer_function_advice(context, self.fn)
        step = (
            _InlineFilter(context, self.fn)
            if self.inline
            else self.in_workers(context, FunctionWork(self.fn), _FilterStep)
        )
        return attached(context.input, step, new_rng=True)


def _keeps_places(spec: Spec) -> bool:
    return spec.ranks > 1 or spec.serving


def _reject(envelope: Envelope, spec: Spec) -> list[Envelope]:
    return [make_hole(envelope)] if _keeps_places(spec) else []


class _InlineFilter(Operator):
    stage: StageCounters

    def __init__(self, context: StageContext, fn: Function) -> None:
        super().__init__(context.counters)
        self._fn = fn
        self._spec = context.input

    def push(self, chunk: list[Envelope]) -> list[Envelope]:
        passed = []
        for envelope in chunk:
            try:
                kept = envelope.kind is not VALUE or bool(self._fn(envelope.value))
            except ITEM_ERRORS as error:
                self.stage.errors += 1
                kept = bool(envelope.fail(error, self.stage.name))
            passed += [envelope] if kept else _reject(envelope, self._spec)
        return passed


class _FilterStep(WorkerStep):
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
        kept = job.envelope.kind is not VALUE or (job.outcome is not None and job.outcome.value)
        chunk += [job.envelope] if kept else _reject(job.envelope, self._spec)
        return True
