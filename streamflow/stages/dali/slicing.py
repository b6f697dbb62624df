"""A way round a fault of DALI 2.4: on the CPU, `frames[::4]` of a large sample gives other frames than it names."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from streamflow.errors import UsageError
from streamflow.forks import ForkSafeLock

_MADE_FOR = "2.4."
_RIGHT_UP_TO = 15_000  # elements. DALI cuts a larger slice into blocks, and places those without regard to the step
_patching = ForkSafeLock()


@contextlib.contextmanager
def exact_frame_steps(frames: Any) -> Iterator[None]:
    """While a graph is defined, turn each step along what is made of `frames` into `fn.sequence_rearrange`."""
    from nvidia.dali import fn, types
    from nvidia.dali.data_node import DataNode

    if not _needs_patch():
        yield
        return

    def subscript(node: Any, key: Any) -> Any:
        first, *others = key if isinstance(key, tuple) and key else (key,)
        if node.device != "cpu" or not _is_made_of(node, frames):
            return plain(node, key)
        # A block is never smaller than a row, so a step along the last of a clip's four axes is safe.
        if any(map(_has_step, others[:2])):
            raise UsageError("on the CPU, DALI gives wrong pixels for a step within a frame: use fn.resize or fn.flip")
        if not _has_step(first):
            return plain(node, key)
        numbers = plain(types.Constant(np.arange(_RIGHT_UP_TO, dtype=np.int32)), slice(plain(node.shape(), 0)))
        picked = fn.sequence_rearrange(node, new_order=plain(numbers, first))
        return plain(picked, (slice(None), *others)) if others else picked

    with _patching:
        plain, DataNode.__getitem__ = DataNode.__getitem__, subscript
        try:
            yield
        finally:
            DataNode.__getitem__ = plain


@functools.cache
def _needs_patch() -> bool:
    """The patch reaches into DALI, so another version gets it only on showing the same fault."""
    from nvidia.dali import __version__ as version

    if version.startswith(_MADE_FOR):
        return True
    if faulty := not _steps_rightly():
        warnings.warn(
            f"DALI {version} gives wrong frames for a slice with a step, on the CPU. streamflow's way round that was "
            f"made for {_MADE_FOR}x: check such slices, or use fn.sequence_rearrange.",
            RuntimeWarning,
            stacklevel=1,
        )
    return faulty


def _steps_rightly() -> bool:
    from nvidia.dali import Pipeline, types

    frames = np.arange(16 * 128 * 128 * 3, dtype=np.int32).reshape(16, 128, 128, 3)
    with Pipeline(batch_size=1, num_threads=2, device_id=None) as pipeline:
        pipeline.set_outputs(types.Constant(frames)[::4])
    return np.array_equal(pipeline.run()[0].at(0), frames[::4])


def _has_step(index: Any) -> bool:
    return isinstance(index, slice) and index.step is not None


def _is_made_of(node: Any, frames: Any) -> bool:
    """Tell pixels from shapes and random draws: `sequence_rearrange` refuses those, and they are small enough."""
    waiting, seen = [node], set()
    while waiting:
        if (node := waiting.pop()).name == frames.name:
            return True
        if node.name not in seen and node.source is not None and "Shape" not in node.name:
            seen.add(node.name)
            waiting += node.source.inputs
    return False
