"""The pipelines that ended with an error. Kept by name, since a crashed pipeline is often gone before anyone looks."""

import os
import time
from typing import NamedTuple

from streamflow.forks import ForkSafeLock

_MOST_KEPT = 100


class Crash(NamedTuple):
    error: str  # only its class: its text may name files
    at: float  # by `time.monotonic`
    process: int


_lock = ForkSafeLock()
_latest: dict[str, Crash] = {}


def note_crash(pipeline: str | None, error: BaseException) -> None:
    if pipeline is None or isinstance(error, KeyboardInterrupt):
        return
    with _lock:
        _latest.pop(pipeline, None)
        _latest[pipeline] = Crash(type(error).__name__, time.monotonic(), os.getpid())
        if len(_latest) > _MOST_KEPT:
            del _latest[next(iter(_latest))]


def latest_crashes() -> dict[str, Crash]:
    """Return the last crash of each pipeline of this process, by the pipeline's name."""
    with _lock:
        return {name: crash for name, crash in _latest.items() if crash.process == os.getpid()}
