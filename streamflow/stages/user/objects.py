"""The objects of a `KeyedStep`, where they live: how each is made, called, timed and closed."""

import asyncio
import contextlib
import inspect
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, NamedTuple

import anyio

from streamflow.engine.workers.backends import Backend
from streamflow.engine.workers.work import Outcome, Outcomes, Task, Work, perform
from streamflow.stages.user.functions import call_on, label_of
from streamflow.stages.user.skipping import Fault, Spoiled

CLOSE_S = 30.0  # that is waited for an object that is closing, which may have a file to complete


class ObjectKey(NamedTuple):
    """A task's `lane`."""

    key: Hashable
    subject: str  # the camera's name or the video's path


class _Order(NamedTuple):
    """The value of a task that is no item."""

    doing: str

    def __repr__(self) -> str:
        return self.doing


CLOSE, _MAKE = _Order("closing the object that began with it"), _Order("making its object")
CLOSE_ALL = Task(_Order("closing all objects that are not in a call"))


class KeyedWork(Work):
    """Makes an object with `make(the camera's name or the video's path)`, and calls it with each item of that lane."""

    stateful = True

    def __init__(self, make: Callable[[str], Any], *, users_factory: Any = None) -> None:
        if users_factory is not None:
            self.label, self.runs_user_code = label_of(users_factory), True
        self._make = make
        self._resting: dict[Hashable, Any] = {}  # an object is out of here during a call, so nobody closes it then

    def run(self, task: Task) -> Any:
        is_order = type(task.value) is _Order
        if is_order and task.value != _MAKE:
            return [fault for each in self._to_close(task) if (fault := self._close(each, quietly=task.lane is None))]
        instance = self._take(task.lane)
        try:
            return None if is_order else call_on(instance, task.value)
        finally:
            self._resting[task.lane.key] = instance

    def _take(self, lane: ObjectKey) -> Any:
        instance = self._resting.pop(lane.key, None)
        return self._make(lane.subject) if instance is None else instance

    def _to_close(self, task: Task) -> list[Any]:
        keys = list(self._resting) if task.lane is None else [task.lane.key]
        return [instance for key in keys if (instance := self._resting.pop(key, None)) is not None]

    def _close(self, instance: Any, *, quietly: bool) -> Fault | None:
        try:
            if inspect.iscoroutine(closing := _call_close(instance)):
                asyncio.run(closing)
        except Exception as error:
            if not quietly:
                raise
            return Fault.of(error)
        return None


class AsyncKeyedWork(KeyedWork):
    """The same on the event loop, where a call that takes longer than `timeout_s` is cancelled."""

    def __init__(self, make: Callable[[str], Any], timeout_s: float | None, *, users_factory: Any) -> None:
        super().__init__(make, users_factory=users_factory)
        self._timeout_s = timeout_s

    async def run(self, task: Task) -> Any:
        if type(task.value) is _Order:
            return await self._close_all(self._to_close(task), quietly=task.lane is None)
        instance = self._resting[task.lane.key] = self._take(task.lane)
        with anyio.move_on_after(self._timeout_s):
            return await instance(task.value)
        with anyio.move_on_after(self._timeout_s):
            await self._close_all(self._to_close(task), quietly=True)
        return _timed_out(task, self._timeout_s)

    async def _close_all(self, instances: list[Any], *, quietly: bool) -> list[Fault]:
        faults = []
        for instance in instances:
            try:
                if inspect.isawaitable(closing := _call_close(instance)):
                    await closing
            except Exception as error:
                if not quietly:
                    raise
                faults.append(Fault.of(error))
        return faults


class TimedBackend(Backend):
    """Gives up on a call after `timeout_s`. Each worker calls from a second thread, which it can leave behind.

    Starting a process and making an object don't count. A thread that is left behind closes its object if it returns.
    """

    def __init__(self, inner: Backend, timeout_s: float) -> None:
        super().__init__(inner.work)
        self.sticky = inner.sticky
        self._inner = inner
        self._timeout_s = timeout_s
        self._callers: dict[int, _Caller] = {}
        self._timeouts = Counter[Hashable]()  # by key. Its next object has a key of its own, with this number
        self._made: dict[Hashable, int] = {}  # the worker that made each object

    def run(self, worker: int, tasks: list[Task]) -> Outcomes:
        (task,), caller = tasks, self._callers.get(worker) or self._callers.setdefault(worker, _Caller())
        if task.lane is None:  # the worker's last task, which closes all
            call = caller.call(self._inner.run, worker, tasks)
            self._callers.pop(worker).end()
            return call.result()  # type: ignore[no-any-return]
        key, closes = task.lane.key, type(task.value) is _Order
        task = task._replace(lane=task.lane._replace(key=(key, self._timeouts[key])))
        if closes:
            self._made.pop(key, None)
        elif key not in self._made:
            (made,) = caller.call(self._inner.run, worker, [task._replace(value=_MAKE)]).result()
            if made.error is not None or made.value is not None:
                return [made]
            self._made[key] = worker
        limit_s = max(self._timeout_s, CLOSE_S * closes)
        if wait([call := caller.call(self._inner.run, worker, [task])], limit_s).done:
            return call.result()  # type: ignore[no-any-return]
        if self._inner.kill(worker):
            wait([call])
            for lost in [other for other, maker in list(self._made.items()) if maker == worker]:
                del self._made[lost]
        else:
            self._made.pop(key, None)
            self._timeouts[key] += 1
            caller.call(perform, self.work, [task._replace(value=CLOSE)])
            self._callers.pop(worker).end()
        return [Outcome(_timed_out(task, limit_s), seconds=limit_s)]

    def interrupt(self) -> None:
        self._inner.interrupt()

    def finish(self) -> None:
        for caller in list(self._callers.values()):
            caller.end()
        self._inner.finish()


class _Caller:
    """An executor with one thread, which doesn't keep Python from exiting."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]] | None] = SimpleQueue()
        threading.Thread(target=self._serve, name="streamflow-timed", daemon=True).start()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        self._calls.put((future := Future[Any](), function, arguments))
        return future

    def end(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        for future, function, arguments in iter(self._calls.get, None):
            try:
                future.set_result(function(*arguments))
            except BaseException as error:
                future.set_exception(error)


def _timed_out(task: Task, seconds: float | None) -> Spoiled:
    error = TimeoutError(f"the call for {task.lane.subject!r} took over {seconds:g} s, so that gets a new object")
    return Spoiled({None: Fault.of(error)}, timed_out=True)


def _call_close(instance: Any) -> Any:
    close = getattr(instance, "close", None)
    return close() if callable(close) and takes(close) else None


def takes(function: Callable[..., Any], *arguments: Any, **named: Any) -> bool:
    """Return whether a function can be called with these arguments. One that won't say is taken to want none."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return not arguments and not named
    with contextlib.suppress(TypeError):
        signature.bind(*arguments, **named)
        return True
    return False
