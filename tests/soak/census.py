"""What this process holds of the things that a pipeline could leak."""

import contextlib
import ctypes
import gc
import os
import threading
import time
from pathlib import Path

import psutil

_SETTLING_S = 10


def take():
    process = psutil.Process()
    descriptors = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            descriptors.append(os.readlink(f"/proc/self/fd/{name}"))
    mappings = Path("/proc/self/maps").read_text().splitlines()
    return {
        "threads": sorted(thread.name for thread in threading.enumerate()),
        "native threads": process.num_threads(),
        "processes": sorted(child.pid for child in process.children(recursive=True)),
        "descriptors": sorted(descriptors),
        "shared memory": sorted(line for line in mappings if "memfd:" in line or "/dev/shm/" in line),
    }


def leaks_since(before):
    """Return what differs from an earlier census, after giving threads and processes time to end."""
    deadline = time.monotonic() + _SETTLING_S
    while True:
        gc.collect()
        leaks = {kind: (before[kind], now) for kind, now in take().items() if now != before[kind]}
        if not leaks or time.monotonic() > deadline:
            return leaks
        time.sleep(0.02)


def resident_bytes():
    gc.collect()
    with contextlib.suppress(AttributeError):  # only glibc keeps freed memory in a way that it can hand back
        ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss
