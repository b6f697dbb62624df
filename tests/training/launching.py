"""Start a script as users do: alone, or as two ranks under torchrun on loopback."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def launched(script, *arguments, ranks=1):
    """Give the process, with both of its output streams in `stdout`. Leaving the block kills all that still runs."""
    launcher = []
    if ranks > 1:
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--master-port={port}"]
        launcher += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
    settings = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(ROOT),
    }
    command = [sys.executable, *launcher, ROOT / script, *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "env": os.environ | settings}
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        each.kill()


def run(script, *arguments, ranks=1):
    with launched(script, *arguments, ranks=ranks) as process:
        output = process.communicate()[0]
    assert process.returncode == 0, output
    return output


def kill_on(text, script, *arguments, ranks=1):
    """Kill the script without warning as soon as it prints `text`."""
    lines = []
    with launched(script, *arguments, ranks=ranks) as process:
        for line in process.stdout:
            if text in line:
                return
            lines.append(line)
    raise AssertionError(f"it ended without printing {text!r}:\n{''.join(lines)}")
