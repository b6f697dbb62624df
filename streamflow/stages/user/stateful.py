"""`stateful`: an object of the user's for each camera, slot or video."""

import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from streamflow.engine.context import StageContext
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.runtime.steps import Step
from streamflow.engine.runtime.worker_step import Workers
from streamflow.engine.spec import Spec
from streamflow.errors import UsageError, check_choice
from streamflow.stages.batch.unbatch import SplitBatches, describe_rows
from streamflow.stages.user.advice import offer_function_advice
from streamflow.stages.user.facts import keep_facts
from streamflow.stages.user.functions import Function, FunctionStage, is_async
from streamflow.stages.user.lanes import AsyncLaneWork, LaneStep, LaneWork, MarkLaneEnds, takes
from streamflow.stages.user.skipping import OnError, check_on_error


def stateful(
    factory: Callable[..., Function],
    *,
    workers: Workers = "auto",
    executor: Literal["thread", "process", "inline"] | ThreadPoolExecutor = "thread",
    on_error: OnError = "raise",
    name: str | None = None,
) -> Pipeline:
    """Give each slot or camera its own `factory()`, and replace its clips, in order, by what that makes of them.

    A factory that requires an argument gets the camera's name or the video's path. When the video or connection
    ends, the object's `close()` is called, if it has one. After `batch`, the batches are split into clips again.
    """
    if not isinstance(executor, ThreadPoolExecutor):  # Ray and process pools can't keep an object in one place
        check_choice("executor", executor, ("thread", "process", "inline"))
    return Pipeline(Stateful(factory, workers, executor, True, check_on_error(on_error), name=name))


class Stateful(FunctionStage):
    kind = "stateful"

    def __post_init__(self) -> None:
        super().__post_init__()
        if is_async(self.fn):
            raise UsageError("the factory must be a plain function or a class")

    @property
    def awaited(self) -> bool:
        return inspect.isclass(self.fn) and is_async(self.fn.__call__)

    def describe(self, spec: Spec) -> Spec:
        if spec.unordered or spec.serving:
            raise self.refuse(f"it needs items in order, but {spec.unordered or 'requests to serve() have none'}")
        return self.describe_errors(describe_rows(spec) if spec.batch else spec).without_form()

    def build(self, context: StageContext) -> list[Step]:
        offer_function_advice(context, self.fn, ordered=self.ordered, by_lane=True)
        work = (AsyncLaneWork if self.awaited else LaneWork)(_Factory(self.fn))
        work.label = f"the function {getattr(self.fn, '__qualname__', type(self.fn).__qualname__)}"
        work.runs_user_code = True
        return [
            *([SplitBatches(context, counted=False)] if context.input.batch else ()),
            *keep_facts(context.input),
            MarkLaneEnds(context.output),
            self.in_workers(context, work, LaneStep),
            *keep_facts(context.input),
        ]


class _Factory:
    """Calls the user's factory, with the name only if it can't do without: a default, such as a threshold, stays."""

    def __init__(self, factory: Callable[..., Function]) -> None:
        self._factory = factory

    def __call__(self, subject: str) -> Function:
        factory = self._factory
        if takes(factory):
            return factory()
        if takes(factory, subject):
            return factory(subject)
        for parameter in inspect.signature(factory).parameters:  # as after `functools.partial(…, first=1)`
            if takes(factory, **{parameter: subject}):
                return factory(**{parameter: subject})
        raise UsageError("the factory of stateful() may require one argument, the camera's name, but no more")
