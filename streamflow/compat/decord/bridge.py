"""Whether readers give decord's arrays or torch's tensors. As in decord, each thread has its own choice."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from streamflow.compat.decord.arrays import NDArray
from streamflow.errors import check_choice
from streamflow.items import as_tensor


class _Choice(threading.local):
    name = "native"


_choice = _Choice()


def set_bridge(new_bridge: str) -> None:
    """Choose "native" or "torch"."""
    check_choice("the bridge", new_bridge, ("native", "torch"))
    _choice.name = new_bridge


def reset_bridge() -> None:
    """Go back to decord's own arrays."""
    set_bridge("native")


@contextmanager
def use_torch() -> Iterator[None]:
    """Give tensors within a `with` block."""
    before, _choice.name = _choice.name, "torch"
    try:
        yield
    finally:
        _choice.name = before


def bridged(frames: np.typing.NDArray[np.uint8]) -> Any:
    return as_tensor(frames) if _choice.name == "torch" else NDArray(frames)
