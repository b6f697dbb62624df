"""The sides of a benchmark on the race's stopwatch: in turns for speed, or all at once for CPU time."""

import contextlib
import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from streamflow.bench.results import TimedRun
from streamflow.bench.run.heat import Heat
from streamflow.bench.run.process.loader_process import RunEndedError
from streamflow.bench.run.stopwatch import Stopwatch

_SLICES = 16
_FEWEST_ITEMS = 2


def run_together(
    heat: Heat, watches: Sequence[Stopwatch], warmup_s: float, seconds: float
) -> list[NDArray[np.float64]]:
    """Return each side's units and CPU seconds in slices of the same time, and leave its sample in `heat`.

    None is ever stopped, so all share every slow moment, and a camera's frames don't pile up.
    """

    def wait_for(counts: Sequence[int]) -> None:
        for watch, count in zip(watches, counts, strict=True):
            with contextlib.suppress(RunEndedError):
                watch.process.wait_until(lambda watch=watch, count=count: watch.log.count >= count)  # type: ignore[misc]

    def read() -> list[tuple[float, float]]:
        for watch in watches:
            watch.process.family.look_for_members()
        return [(watch.log.count, watch.process.family.cpu_seconds()) for watch in watches]

    wait_for([1] * len(watches))
    time.sleep(warmup_s)
    began_at, readings = time.monotonic(), [read()]
    for number in range(1, _SLICES + 1):
        time.sleep(seconds / _SLICES)
        if number == _SLICES:
            wait_for([int(count) + _FEWEST_ITEMS for count, _ in readings[0]])
        readings.append(read())
    elapsed, slices = time.monotonic() - began_at, list(np.diff(readings, axis=0).swapaxes(0, 1))
    for watch, own in zip(watches, slices, strict=True):
        batches, cpu_s = own.sum(axis=0).tolist()
        own[:, 0] *= watch.spec.batch_units
        watch.read_memory()
        figures = int(own[:, 0].sum()), int(batches), elapsed, elapsed, 0.0, max(cpu_s, 1e-3), []
        heat.samples[watch] = TimedRun(*figures, memory_bytes=watch.memory_bytes) if batches else None
    return slices
