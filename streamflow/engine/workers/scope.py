"""Thread-local settings, such as a GPU's current stream, under which all the work on some items must run."""

from collections.abc import Awaitable, Callable, Generator
from contextlib import AbstractContextManager
from types import coroutine
from typing import Any

Scope = Callable[[], AbstractContextManager[Any]]


async def await_within(scope: Scope, awaitable: Awaitable[Any]) -> Any:
    """Enter `scope` for each stretch between two pauses, so that it never holds for the loop's other tasks."""
    return await _drive(scope, awaitable)


@coroutine
def _drive(scope: Scope, awaitable: Awaitable[Any]) -> Generator[Any, Any, Any]:
    steps = awaitable.__await__()
    resume: Callable[[Any], Any] = steps.send
    given: Any = None
    while True:
        try:
            with scope():
                paused_on = resume(given)
        except StopIteration as end:
            return end.value
        try:
            resume, given = steps.send, (yield paused_on)
        except BaseException as error:
            resume, given = steps.throw, error
