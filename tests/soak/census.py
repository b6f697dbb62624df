"""What this process holds of the things that a pipeline could leak."""

import contextlib
import ctypes
import gc
import os
import threading
import time
from pathlib import Path

import psutil

from tests.soak.faults import ray_workers

_SETTLING_S = 10


def take(on_ray=False):
    if on_ray:  # whose own threads, processes and connections come and go
        ours = sorted(thread.name for thread in threading.enumerate() if thread.name.startswith("streamflow"))
        return {"threads": ours, "actors": sorted(process.pid for process in ray_workers())}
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
        leaks = {kind: (before[kind], now) for kind, now in take("actors" in before).items() if now != before[kind]}
        if not leaks or time.monotonic() > deadline:
            return leaks
        time.sleep(0.02)


class _HeapStatus(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("used", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def memory():
    """Return the resident bytes, and those that malloc has lent out: a steadier figure, which needs glibc."""
    gc.collect()
    libc, lent = ctypes.CDLL(None), 0
    if hasattr(libc, "mallinfo2"):
        libc.malloc_trim(0)
        libc.mallinfo2.restype = _HeapStatus
        status = libc.mallinfo2()
        lent = status.used + status.mapped
    return psutil.Process().memory_info().rss, lent
