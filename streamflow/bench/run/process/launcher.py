"""A process that loads torch once and forks a fresh copy of itself for each run, which saves seconds a run.

It also outlives a command that is killed, and then ends the runs, most of which are stopped at any moment.
"""

import contextlib
import faulthandler
import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from streamflow.bench.run.process.family import ProcessFamily, end_families
from streamflow.errors import StreamflowError

_START = """
import json, sys
sys.path[:] = json.loads(sys.argv[1])
from streamflow.bench.run.process.launcher import serve
serve(sys.argv[2])
"""


class Launcher:
    """The command's handle on that process, which removes `scratch` when it ends."""

    def __init__(self, scratch: Path) -> None:
        search_path = json.dumps([os.path.abspath(entry) for entry in sys.path])
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", _START, search_path, scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,  # Ctrl-C reaches the command alone, which then ends the runs
        )
        self._has_answered = False

    def find_gpus(self, number: int) -> tuple[list[str], str]:
        """Return the names of the CUDA devices, and why device `number` can't be used, if it can't."""
        names, problem = self._ask("gpus", number)
        return names, problem

    def start(self, folder: Path) -> int:
        """Start the run that `folder` specifies, and return the id of its process, which leads a group of its own."""
        return int(self._ask("start", str(folder)))

    def exit_code(self, run: int) -> int | None:
        code: int | None = self._ask("poll", run)
        return code

    def forget(self, run: int) -> None:
        """Say that a run and all its processes have been ended."""
        self._ask("forget", run)

    def close(self) -> None:
        if not self._has_answered:  # it is still loading torch
            self._process.terminate()
        self._process.communicate()

    def _ask(self, *request: object) -> Any:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(f"{json.dumps(request)}\n".encode())
        if not (line := self._process.stdout.readline()):
            raise StreamflowError(f"the process that starts the runs ended with status {self._process.wait()}")
        self._has_answered = True
        return json.loads(line)


def serve(scratch: str) -> None:
    """Answer each request on standard input, until the command closes it or dies."""
    requests, answers = os.fdopen(os.dup(0), "rb", 0), os.fdopen(os.dup(1), "wb", 0)
    os.dup2(2, 1)
    from streamflow.bench.run.process.consumer import consume
    from streamflow.bench.run.process.gpus import probe_gpus

    gc.freeze()  # so that a run's collector neither walks nor copies torch's objects
    runs: dict[int, tuple[ProcessFamily, int]] = {}  # each with our end of its lifeline
    answer: Any
    try:
        for verb, argument in map(json.loads, requests):
            if verb == "gpus":
                answer = probe_gpus(argument)
            elif verb == "start":
                lifeline, ours = os.pipe()
                if (answer := os.fork()) == 0:
                    try:
                        for descriptor in (requests.fileno(), answers.fileno(), ours, *(r[1] for r in runs.values())):
                            os.close(descriptor)
                        _isolate(Path(argument), lifeline)
                        consume(Path(argument))
                    finally:
                        os._exit(0)  # the loader is closed, and taking torch apart would cost as much as a short run
                os.close(lifeline)
                with contextlib.suppress(OSError):
                    os.setpgid(answer, answer)  # the run does so too: either may come first
                runs[answer] = ProcessFamily(answer), ours
            elif verb == "poll":
                ended, status = os.waitpid(argument, os.WNOHANG)
                answer = os.waitstatus_to_exitcode(status) if ended else None
            else:
                answer = None
                _reap(argument)
                os.close(runs.pop(argument)[1])
            answers.write(f"{json.dumps(answer)}\n".encode())
    except BrokenPipeError:
        pass
    finally:
        end_families([family for family, _ in runs.values()])
        for run in runs:
            _reap(run)
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def _reap(run: int) -> None:
    with contextlib.suppress(ChildProcessError):
        os.waitpid(run, os.WNOHANG)


def _isolate(folder: Path, lifeline: int) -> None:
    """Keep what a loader prints out of the report, and let it die with the launcher."""
    import fcntl  # which Windows lacks, where --help and --load still work

    # If the launcher is killed too, the system hangs up on the stopped groups of its session, and the end of the
    # lifeline sends SIGIO to the one that runs.
    os.setpgid(0, 0)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for descriptor, target in ((0, os.open(os.devnull, os.O_RDONLY)), (1, output), (2, output)):
        os.dup2(target, descriptor)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # shows where a run that hangs is stuck
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
