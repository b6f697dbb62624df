"""One run, seen from the command: a process that is stopped and continued, with a clock that runs only when it does."""

import contextlib
import pickle
import signal
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray

from streamflow.bench.inside.delivery_log import DeliveryLog
from streamflow.bench.inside.family import ProcessFamily
from streamflow.bench.inside.spec import RunResult, RunSpec, read_pickle
from streamflow.bench.run.process.launcher import Launcher
from streamflow.errors import redact

_POLL_S = 0.005
_CHECK_S = 0.2
_STACKS_S = 5.0
_OUTPUT_KEPT = 20_000


class RunEndedError(Exception):
    """The run can't go on. Its `result` says why."""


class LoaderProcess:
    """It starts out running."""

    def __init__(self, launcher: Launcher, spec: RunSpec, folder: Path, timeout_s: float) -> None:
        self.spec, self.folder = spec, folder
        self.log = DeliveryLog(folder, spec.batches)
        self.result: RunResult | None = None
        self.on_check: Callable[[], None] = lambda: None  # called now and then while it runs
        self._launcher, self._timeout_s = launcher, timeout_s
        self._exit_code: int | None = None
        (folder / "spec").write_bytes(pickle.dumps(spec))
        self.family = ProcessFamily(launcher.start(folder))
        # The wall clock and its own, at each start and stop. An odd length means that it runs.
        self._wall, self._own = [time.monotonic()], [0.0]
        self._checked_at = 0.0

    @property
    def is_running(self) -> bool:
        return len(self._wall) % 2 == 1

    def resume(self) -> None:
        if not self.is_running:
            self._own.append(self._own[-1])
            self._wall.append(time.monotonic())
            self.family.send(signal.SIGCONT)

    def pause(self) -> None:
        if self.is_running:
            self.family.send(signal.SIGSTOP)
            now = time.monotonic()
            self._own.append(self._own[-1] + now - self._wall[-1])
            self._wall.append(now)
            while self.family.look_for_members():
                self.family.send(signal.SIGSTOP)

    def now(self) -> float:
        """Return the seconds for which it has run."""
        return self._own[-1] + (time.monotonic() - self._wall[-1]) * self.is_running

    def on_own_clock(self, moments: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.asarray(np.interp(moments, [*self._wall, time.monotonic()], [*self._own, self.now()]))

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 2 * _CHECK_S:
            time.sleep(_CHECK_S)
            self.check()
        time.sleep(max(0.0, left))

    def wait_until(self, done: Callable[[], object]) -> None:
        while not done():
            time.sleep(_POLL_S)
            self.check()

    def check(self) -> None:
        """Raise `RunEndedError` if it has finished, crashed or hung."""
        if not self.result and self.now() - self._checked_at < _CHECK_S and not (self.folder / "result").exists():
            return
        self._checked_at = self.now()
        self.result = self.result or self._ending()
        if self.result:
            raise RunEndedError
        if self.is_running:
            self.on_check()

    def exit_code(self) -> int | None:
        if self._exit_code is None:
            self._exit_code = self._launcher.exit_code(self.family.leader.pid)
        return self._exit_code

    def forget(self) -> None:
        """Tell the launcher that all its processes have been ended."""
        self._launcher.forget(self.family.leader.pid)

    def outcome(self) -> tuple[str, str]:
        """Return the status and the problem of a run that has ended."""
        assert self.result
        status, problem = self.result.status, redact(self.result.problem)[:300]
        if status == "crashed" and problem.startswith("its process") and (printed := self.printed()):
            problem += f", after printing: {printed.splitlines()[-1][:200]}"
        return status, problem

    def printed(self) -> str:
        if not (output := self.folder / "output").exists():
            return ""
        with output.open("rb") as file:
            file.seek(max(0, output.stat().st_size - _OUTPUT_KEPT))
            return redact(file.read().decode(errors="replace")).strip()

    def _ending(self) -> RunResult | None:
        code = self.exit_code()
        if (self.folder / "result").exists():
            result: RunResult = read_pickle(self.folder / "result")
            return result
        if code is not None:
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            return RunResult("crashed", f"its process {how}")
        last = float(self.on_own_clock(self.log.came_at[-1:]).sum())
        if self.now() - last > self._timeout_s + self.spec.step_s:
            self.resume()
            with contextlib.suppress(psutil.Error):
                self.family.leader.send_signal(signal.SIGUSR1)
            deadline = time.monotonic() + _STACKS_S
            while "most recent call first" not in self.printed() and time.monotonic() < deadline:
                time.sleep(_CHECK_S)
            problem = f"no batch came for {self._timeout_s:g} s, after {self.log.count} had (see --timeout)"
            return RunResult("hung", problem)
        return None
