"""decord's arrays, and its names for devices."""

from typing import Any, NamedTuple

import numpy as np


class Device(NamedTuple):
    kind: str
    device_id: int

    def __repr__(self) -> str:
        return f"{self.kind}({self.device_id})"


def cpu(dev_id: int = 0) -> Device:
    """Name the CPU, for `ctx`."""
    return Device("cpu", dev_id)


def gpu(dev_id: int = 0) -> Device:
    """Name a GPU, which `VideoReader` refuses."""
    return Device("gpu", dev_id)


class NDArray:
    """Frames, of which `asnumpy()` gives the uint8 array."""

    ctx = context = cpu()
    dtype = "uint8"

    def __init__(self, frames: np.typing.NDArray[np.uint8]) -> None:
        self._frames = frames

    @property
    def shape(self) -> tuple[int, ...]:
        return self._frames.shape

    def asnumpy(self) -> np.typing.NDArray[np.uint8]:
        """Return a copy, which is yours to change."""
        return self._frames.copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.typing.NDArray[Any]:
        return np.array(self._frames, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"<NDArray {self.shape} on {self.ctx}>"
