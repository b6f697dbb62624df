"""When each batch was asked for and when it came. A run writes it to a mapped file, which the command reads."""

import mmap
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

# The run writes the first two, and the command the others.
DELIVERED, BUILD_AT, STEPPING, FINISH, HEADER = range(5)


class DeliveryLog:
    """`values` holds the header, then two readings of `time.monotonic()` for each batch."""

    def __init__(self, folder: Path, batches: int) -> None:
        with (folder / "deliveries").open("a+b") as file:
            file.truncate(8 * (HEADER + 2 * batches))
            self.values = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        self._times = np.asarray(self.values)[HEADER:].reshape(-1, 2)

    @property
    def count(self) -> int:
        return int(self.values[DELIVERED])

    @property
    def asked_at(self) -> NDArray[np.float64]:
        return self._times[: self.count, 0]

    @property
    def came_at(self) -> NDArray[np.float64]:
        return self._times[: self.count, 1]
