"""The command's handle on the process that forks the runs, in the command's own Python or in a loader's."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from streamflow.bench import inside
from streamflow.bench.inside.spec import ALIAS
from streamflow.errors import StreamflowError, UsageError

_START = """
import importlib, json, sys
package, search_path, scratch = json.loads(sys.argv[1])
sys.path[:] = search_path or [*sys.path, scratch]
importlib.import_module(f"{package}.forking").serve(scratch)
"""


class Launchers:
    """A launcher for each Python, started when it is first asked for. They remove `scratch` when they end."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._started: dict[str | None, Launcher] = {}
        (scratch / ALIAS).symlink_to(Path(inside.__file__).parent)

    def of(self, python: str | None) -> "Launcher":
        if python not in self._started:
            self._started[python] = Launcher(self._scratch, python)
        return self._started[python]

    def close(self) -> None:
        for launcher in self._started.values():
            launcher.close()


class Launcher:
    def __init__(self, scratch: Path, python: str | None) -> None:
        own = inside.__name__, [os.path.abspath(entry) for entry in sys.path]
        start = json.dumps([*((ALIAS, None) if python else own), str(scratch)])
        try:
            self._process = subprocess.Popen(
                [python or sys.executable, "-P", "-u", "-c", _START, start],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                start_new_session=True,  # Ctrl-C reaches the command alone, which then ends the runs
            )
        except OSError as error:
            raise UsageError(f"{python}: this Python can't be run: {error.strerror}") from None
        self._python, self._has_answered = python, False

    def find_gpus(self, number: int) -> tuple[list[str], str]:
        """Return the names of the CUDA devices, and why device `number` can't be used, if it can't."""
        names, problem = self._ask("gpus", number)
        return names, problem

    def versions(self, distributions: Iterable[str]) -> dict[str, str]:
        """Return the versions of "python" and of those of `distributions` that it has."""
        return dict(self._ask("versions", list(distributions)))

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
            problem = f"the process that starts the runs ended with status {self._process.wait()}"
            if self._python and not self._has_answered:
                raise UsageError(f"{self._python}: {problem}. It must be Python 3.11 or later, with NumPy and psutil")
            raise StreamflowError(problem)
        self._has_answered = True
        return json.loads(line)
