"""A process that loads torch once and forks a fresh copy of itself for each run, which saves seconds a run."""

import contextlib
import faulthandler
import gc
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from streamflow.errors import StreamflowError, UsageError

_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); import streamflow.bench.run.launcher as it; it.serve()"
)


class Launcher:
    """The command's handle on that process."""

    def __init__(self) -> None:
        if not hasattr(os, "fork"):
            raise UsageError("the benchmark needs fork(): run it on Linux, macOS or WSL")
        search_path = json.dumps([os.path.abspath(entry) for entry in sys.path])
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", _START, search_path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,  # Ctrl-C reaches the command alone, which then stops the run
        )
        self.pid = self._process.pid
        self._gpus: list[str] | None = None

    def gpus(self) -> list[str]:
        """Return the names of the CUDA devices. This waits until torch is loaded."""
        if self._gpus is None:
            self._gpus = json.loads(self._answer(None) or "")
        return self._gpus

    def start(self, folder: Path) -> int:
        """Start the job in `folder`, and return the id of its process, which leads a group of its own."""
        self.gpus()
        self._say(json.dumps(str(folder)))
        return int(self._answer(None) or "")

    def release(self) -> None:
        """Let a run that has left its outcome go on to its clean-up."""
        self._say("")

    def exit_code(self, timeout_s: float | None) -> int | None:
        answer = self._answer(timeout_s)
        return None if answer is None else int(answer)

    def close(self) -> None:
        if self._gpus is None:  # it is still loading torch
            self._process.terminate()
        self._process.communicate()

    def _say(self, line: str) -> None:
        assert self._process.stdin
        self._process.stdin.write(f"{line}\n".encode())

    def _answer(self, timeout_s: float | None) -> str | None:
        assert self._process.stdout
        if not select.select([self._process.stdout], [], [], timeout_s)[0]:
            return None
        if not (line := self._process.stdout.readline()):
            raise StreamflowError(f"the process that starts the runs ended with status {self._process.wait()}")
        return line.decode()


def serve() -> None:
    """Start a run for each folder named on standard input, and answer with its id and then its exit code."""
    requests, answers = os.fdopen(os.dup(0), "rb", 0), os.fdopen(os.dup(1), "w", 1)
    os.dup2(2, 1)
    import torch

    from streamflow.bench.run.trial import run_trial

    gc.freeze()  # so that a run's collector neither walks nor copies torch's objects
    if (probe := os.fork()) == 0:  # CUDA can't be used after a fork once the parent has touched it
        try:
            names = [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]
        except (RuntimeError, AssertionError):
            names = []
        print(json.dumps(names), file=answers)
        os._exit(0)
    os.waitpid(probe, 0)

    for line in requests:
        if not line.strip():
            continue
        folder = Path(json.loads(line))
        gate, opener = os.pipe()
        if (run := os.fork()) == 0:
            os.setsid()
            requests.close()
            answers.close()
            os.close(opener)
            _isolate(folder)
            run_trial(folder, gate)
            os._exit(0)  # the loader is closed, and taking torch apart would cost as much as a short run
        os.close(gate)
        print(run, file=answers)
        with os.fdopen(opener, "wb", 0) as door:
            while not (ended := os.waitpid(run, os.WNOHANG))[0]:
                if select.select([requests], [], [], 0.02)[0]:
                    if not requests.readline():  # the command was killed
                        stop_group(run, signal.SIGKILL)
                        os._exit(0)
                    with contextlib.suppress(BrokenPipeError):
                        door.write(b"\n")
        print(os.waitstatus_to_exitcode(ended[1]), file=answers)
    os._exit(0)


def _isolate(folder: Path) -> None:
    """Keep what a loader prints out of the report, and give it empty caches."""
    output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for descriptor, target in ((0, os.open(os.devnull, os.O_RDONLY)), (1, output), (2, output)):
        os.dup2(target, descriptor)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # shows where a run that hangs is stuck
    os.environ["STREAMFLOW_CACHE_DIR"] = str(folder / "cache")
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)


def stop_group(leader: int, how: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, how)
