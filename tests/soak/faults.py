"""Real faults: signals, limits, full disks, and files that change."""

import contextlib
import os
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import psutil

from tests.scale import namespaces

DEADLY_SIGNALS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGTERM, signal.SIGBUS)

_DIE_ON_OPENING = """
import os, resource, signal, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
@sys.addaudithook
def crash(event, details):
    if event == "open" and str(details[0]).endswith({name!r}):
        signal.raise_signal(signal.SIGSEGV)
"""


def ray_workers():
    family = psutil.Process().children(recursive=True)
    return [process for process in family if _title(process).startswith("ray::Streamflow")]


def _title(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def kill_a_worker(choice, *, on_ray):
    if workers := ray_workers() if on_ray else psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            workers[choice % len(workers)].send_signal(DEADLY_SIGNALS[choice // 7 % len(DEADLY_SIGNALS)])


def deadly_environment(name, folder):
    """Return the variables with which a new Python process crashes on opening the file `name`."""
    Path(folder, "sitecustomize.py").write_text(_DIE_ON_OPENING.format(name=name))
    return {"PYTHONPATH": os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])}


def replace_file(path, other):
    os.replace(shutil.copy(other, path.with_suffix(".new")), path)


def overwrite_file(path, other):
    path.write_bytes(other.read_bytes())


@contextlib.contextmanager
def few_open_files(spare):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(3, len(os.listdir("/proc/self/fd")) + spare), limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@contextlib.contextmanager
def small_disk(folder, free_bytes):
    """Cover `folder` with a file system that has this much room."""
    assert namespaces.inside(), "the mount would hide the folder from the whole machine"
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={free_bytes + 4096}", "tmpfs", folder], check=True)
    try:
        Path(folder, "filler").write_bytes(bytes(4096))
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
