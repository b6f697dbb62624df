"""A process that loads torch once and forks a fresh copy of itself for each run, which saves seconds a run.

It also outlives a command that is killed, and then ends the runs, most of which are stopped at any moment.
"""

import contextlib
import faulthandler
import fcntl
import gc
import importlib
import json
import os
import platform
import shutil
import signal
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

from .consumer import consume
from .family import ProcessFamily, end_families
from .spec import ALIAS


def serve(scratch: str) -> None:
    """Answer each request on standard input, until the command closes it or dies."""
    requests, answers = os.fdopen(os.dup(0), "rb", 0), os.fdopen(os.dup(1), "wb", 0)
    os.dup2(2, 1)
    for package in ("torch", "streamflow") if __package__ != ALIAS else ("torch",):
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(package)
    gc.freeze()  # so that a run's collector neither walks nor copies torch's objects
    runs: dict[int, tuple[ProcessFamily, int]] = {}  # each with our end of its lifeline
    answer: Any
    try:
        for verb, argument in map(json.loads, requests):
            if verb == "gpus":
                answer = importlib.import_module("streamflow.bench.run.process.gpus").probe_gpus(argument)
            elif verb == "versions":
                answer = {"python": platform.python_version()}
                for name in argument:
                    with contextlib.suppress(metadata.PackageNotFoundError):
                        answer[name] = metadata.version(name)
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
