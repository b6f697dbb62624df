"""`stateful`: an object of the user's for each camera, slot or video."""

import functools
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

from streamflow.engine.context import StageContext
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.runtime.steps import Step
from streamflow.engine.runtime.worker_step import Workers
from streamflow.engine.spec import Spec
from streamflow.errors import UsageError, check_choice, check_positive
from streamflow.stages.batch.unbatch import SplitBatches, describe_rows
from streamflow.stages.user.advice import offer_function_advice
from streamflow.stages.user.attach import attached
from streamflow.stages.user.functions import Function, FunctionStage, is_async
from streamflow.stages.user.keyed import KeyedStep
from streamflow.stages.user.objects import AsyncKeyedWork, KeyedWork, takes
from streamflow.stages.user.skipping import OnError, check_on_error, describe_skips


def stateful(
    factory: Callable[..., Function],
    *,
    workers: Workers = "auto",
    executor: Literal["thread", "process", "inline"] | ThreadPoolExecutor = "thread",
    on_error: OnError = "raise",
    timeout_s: float | None = None,
    name: str | None = None,
) -> Pipeline:
    """Give each slot or camera its own `factory()`, and replace its clips, in order, by what that makes of them.

    After `batch`, the batches are split into clips again. An object's `close()`, if it has one, is called once: when
    its video ends, its camera is lost or removed, or the pipeline stops, which waits up to 30 s for it. Objects start
    anew after a resume. While one camera's call hangs, the others go on, if they have a worker.

    Args:
        factory: A class or function that returns a function of one item. If it requires an argument, it gets the
            camera's name or the video's path. A class may have an `async def __call__`.
        workers: How many calls run at once. With "auto" and threads, a call that hangs is not counted.
        executor: "thread", "process", "inline", or a `ThreadPoolExecutor` of your own. Cameras that share a process
            wait for each other, so give it as many workers as cameras to keep them apart.
        on_error: With "skip", an item on which the object raises is counted, logged and left out. Its state stays.
        timeout_s: The longest that one call may take, without the making of its object. The item is then skipped,
            `stats()` counts a time-out, and the camera gets a new object. A thread is left to end by itself. A process
            is killed, so all its cameras get new objects.
        name: The name in stats and errors.
    """
    if not isinstance(executor, ThreadPoolExecutor):  # Ray and process pools can't keep an object in one place
        check_choice("executor", executor, ("thread", "process", "inline"))
    timeout_s = None if timeout_s is None else check_positive("timeout_s", timeout_s)
    return Pipeline(Stateful(factory, workers, executor, True, check_on_error(on_error), timeout_s, name=name))


@dataclass(frozen=True, eq=False)
class Stateful(FunctionStage):
    kind = "stateful"

    timeout_s: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if is_async(self.fn):
            raise UsageError("the factory must be a plain function or a class")
        if self.inline and self.timeout_s is not None:
            raise UsageError('nothing can end a call on the event loop, so executor="inline" takes no timeout_s')

    @property
    def awaited(self) -> bool:
        return inspect.isclass(self.fn) and is_async(self.fn.__call__)

    def describe(self, spec: Spec) -> Spec:
        if spec.unordered or spec.serving:
            raise self.refuse(f"it needs items in order, but {spec.unordered or 'requests to serve() have none'}")
        spec = describe_rows(spec) if spec.batch else spec
        return (describe_skips(spec, self.title) if self.skips or self.timeout_s else spec).without_form()

    def build(self, context: StageContext) -> list[Step]:
        offer_function_advice(context, self.fn, by_lane=True)
        make = functools.partial(_make_object, self.fn)
        work = KeyedWork(make, users_factory=self.fn)
        if self.awaited:
            work = AsyncKeyedWork(make, self.timeout_s, users_factory=self.fn)
        return [
            *([SplitBatches(context, counted=False)] if context.input.batch else ()),
            *attached(context.input, self.in_workers(context, work, KeyedStep, timeout_s=self.timeout_s)),
        ]


def _make_object(factory: Callable[..., Function], subject: str) -> Function:
    """Call the user's factory, with the name only if it can't do without: a default, such as a threshold, stays."""
    if takes(factory):
        return factory()
    if takes(factory, subject):
        return factory(subject)
    for parameter in inspect.signature(factory).parameters:  # as after `functools.partial(…, first=1)`
        if takes(factory, **{parameter: subject}):
            return factory(**{parameter: subject})
    raise UsageError("the factory of stateful() may require one argument, the camera's name, but no more")
