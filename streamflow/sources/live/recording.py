"""What `record` returns, and how recordings are completed when the process ends."""

import atexit
import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from streamflow.engine.runtime.signals import in_thread
from streamflow.forks import ProcessBound
from streamflow.video.live.recording.folder import RecordingFolder
from streamflow.video.live.recording.recorder import Recorder

_EXIT_S = 20.0
_POLL_S = 0.05

_running: set["Recording"] = set()


class Recording(ProcessBound):
    """A recording that runs in the background. `with` and `async with` stop it at the end of their block."""

    def __init__(
        self,
        folder: RecordingFolder,
        on_wait: Callable[["Recording"], None],
        on_stop: Callable[["Recording"], list[threading.Thread]],
    ) -> None:
        self._folder, self._on_wait, self._on_stop = folder, on_wait, on_stop
        self._recorders: list[Recorder] = []
        self._has_begun = self._is_stopped = False
        _running.add(self)
        _take_over_sigterm(signal.SIG_DFL, _on_sigterm)

    @property
    def files(self) -> list[Path]:
        """The files that it has completed and not deleted since, oldest first."""
        return self._folder.written

    def wait(self, timeout_s: float | None = None) -> bool:
        """Wait until it has been stopped, or all its cameras have ended or been removed, and its files are complete.

        Args:
            timeout_s: The longest wait. By default there is no limit, and a real camera never ends.

        Returns:
            False if the time ran out.
        """
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        self._on_wait(self)
        while not self.inherited and (self._unfinished() or not (self._has_begun or self._is_stopped)):
            if deadline is not None and time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_S)
        return True

    def stop(self) -> None:
        """Record up to the last frame that each camera has taken by now, and wait until the files are complete."""
        threads = self._ask_to_stop()
        self.wait()
        deadline = time.monotonic() + 1
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        _running.discard(self)
        if not _running:
            _take_over_sigterm(_on_sigterm, signal.SIG_DFL)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await in_thread(self.stop)

    def _include(self, recorder: Recorder) -> None:
        self._recorders, self._has_begun = [*self._unfinished(), recorder], True

    def _unfinished(self) -> list[Recorder]:
        return [recorder for recorder in self._recorders if not recorder.done.done()]

    def _ask_to_stop(self) -> list[threading.Thread]:
        self._is_stopped = True
        return [] if self.inherited else self._on_stop(self)


@atexit.register
def _complete_all() -> None:
    recordings, deadline = list(_running), time.monotonic() + _EXIT_S
    for recording in recordings:
        recording._ask_to_stop()
    for recording in recordings:
        recording.wait(max(0.0, deadline - time.monotonic()))


def _take_over_sigterm(old: Any, new: Any) -> None:
    """A program that handles SIGTERM itself gets to stop its recordings, or to exit, which stops them too."""
    if signal.getsignal(signal.SIGTERM) == old:
        with contextlib.suppress(ValueError):  # only the main thread can
            signal.signal(signal.SIGTERM, new)


def _on_sigterm(*_: object) -> None:
    def complete_and_die() -> None:
        _complete_all()
        os.kill(os.getpid(), signal.SIGTERM)

    if signal.getsignal(signal.SIGTERM) != _on_sigterm:  # a later handler has called this one, and is in charge
        return
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if any(not recording.inherited for recording in list(_running)):
        threading.Thread(target=complete_and_die, name="streamflow-exit").start()  # this one may hold a lock of theirs
    else:
        os.kill(os.getpid(), signal.SIGTERM)
