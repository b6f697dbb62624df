"""Stages on whole batches, wherever those lie: `normalize` and `pathway`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamflow.engine.context import StageContext
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.steps import Apply, Step
from streamflow.engine.runtime.worker_step import WorkerStep
from streamflow.engine.spec import Spec
from streamflow.engine.workers.work import Task, Work
from streamflow.errors import UsageError, check_count
from streamflow.items import Array, Batch, Clip, as_tensor, holds_distances, is_array, twins_of
from streamflow.stages.checks import need_decoded
from streamflow.stages.device import deliver_from_gpu, move_arrays
from streamflow.video.pixels.deep import is_depth

Channels = float | Sequence[float]

_LOOKS_AT_RANGE = 16  # each may wait for a GPU
_SCALED_ALREADY = (
    "normalize() divides by 255, but its input is floats up to 1, so it comes out almost constant. "
    "Give it values from 0 to 255."
)


def normalize(mean: Channels = 0.0, std: Channels = 1.0, *, dtype: Any = None, name: str | None = None) -> Pipeline:
    """Turn frames and pathways into `(frames / 255 - mean) / std`, as float32 or the torch `dtype`.

    16-bit frames are divided by 65,535, and depth beside colour is left alone. Put it after `to_device`, so that bytes
    cross the bus and not floats.

    Args:
        mean: One number, or one for each channel, on the scale from 0 to 1.
        std: The same for the standard deviation.
        dtype: A torch dtype. With one, NumPy frames become tensors.
        name: The name in stats and errors.
    """
    means, deviations = np.atleast_1d(np.asarray(mean, np.float64)), np.atleast_1d(np.asarray(std, np.float64))
    if means.ndim > 1 or deviations.ndim > 1 or len({len(means), len(deviations)} - {1}) > 1:
        raise UsageError(f"mean and std must each be one number, or one for each channel, not {mean!r} and {std!r}")
    if not (np.isfinite(means).all() and (deviations > 0).all()):
        raise UsageError(f"std must be above 0 and mean finite, not {std!r} and {mean!r}")
    if means.max() > 1:
        raise UsageError(f"mean and std are on the scale from 0 to 1: divide {mean!r} and {std!r} by 255")
    means, deviations = np.broadcast_arrays(means, deviations)
    return Pipeline(Normalize(means.tolist(), deviations.tolist(), dtype, name=name))


def pathway(key: str, stride: int, *, name: str | None = None) -> Pipeline:
    """After `batch`: add every `stride`th frame to `extras[key]`, as a view in the batch's layout.

    Nothing is decoded or copied again. It is for models such as SlowFast, which see a clip at two rates.

    Args:
        key: The key in `extras`.
        stride: 4 takes frames 0, 4, 8 and so on.
        name: The name in stats and errors.
    """
    return Pipeline(Pathway(key, check_count("stride", stride), name=name))


@dataclass(frozen=True, eq=False)
class Normalize(Stage):
    kind = "normalize"

    mean: list[float]
    std: list[float]
    dtype: Any

    def describe(self, spec: Spec) -> Spec:
        need_decoded(self, spec)
        return spec

    def build(self, context: StageContext) -> list[Step]:
        deliver_from_gpu(context)
        return [WorkerStep(context, _Normalize(self), jobs_per_worker=2)]


def _is_deep(frames: Array) -> bool:
    return str(frames.dtype).endswith("uint16")


class _Normalize(Work):
    label = "normalizing"
    always_returns = True

    def __init__(self, stage: Normalize) -> None:
        self._gain = (1 / (255 * np.array(stage.std))).astype(np.float32)
        self._bias = (-np.array(stage.mean) / stage.std).astype(np.float32)
        self._dtype = stage.dtype
        self._terms: dict[Any, Any] = {}  # the two, by device
        self._looks_left = _LOOKS_AT_RANGE

    def doubt(self, value: Any) -> str | None:
        frames = value.frames if isinstance(value, Batch | Clip) else value
        if not self._looks_left or not is_array(frames) or "float" not in str(frames.dtype) or 0 in frames.shape:
            return None
        highest = 0.0 if getattr(frames, "is_meta", False) else float(frames.max())
        self._looks_left = 0 if highest else self._looks_left - 1  # black frames say nothing
        return _SCALED_ALREADY if 0 < highest <= 1 else None

    def run(self, task: Task) -> Any:
        item = task.value
        if isinstance(item, Batch | Clip):
            axis = item.layout.index("C") if isinstance(item, Batch) else -1
            frames, extras = self._normalize(item.frames, axis), dict(item.extras)
            for key in extras.keys() & set(item.pathways) - set(twins_of(item)):  # twins follow `frames`
                pathway = extras[key]
                if isinstance(item, Batch) and pathway.ndim == 4:  # a still
                    extras[key] = self._normalize(pathway, item.layout.replace("T", "").index("C"))
                elif not is_depth(pathway, item.frames, axis) and not (
                    isinstance(item, Clip) and holds_distances(item, key)
                ):
                    extras[key] = self._normalize(pathway, axis)  # depth beside colour keeps its units
            return item.replace(frames=frames, extras=extras)
        if not is_array(item):
            raise UsageError(f"normalize() takes a Batch, a Clip or an array, not a {type(item).__name__}")
        return self._normalize(item, -1)

    def _normalize(self, frames: Array, axis: int) -> Array:
        if len(self._gain) not in (1, frames.shape[axis]):
            raise UsageError(f"mean and std are for {len(self._gain)} channels, but frames have {frames.shape[axis]}")
        shape = [1] * frames.ndim
        shape[axis] = -1
        if _is_deep(frames):
            frames = (frames.astype(np.float32) if isinstance(frames, np.ndarray) else frames.float()) / 257
        if isinstance(frames, np.ndarray) and self._dtype is None:
            result = np.multiply(frames, self._gain.reshape(shape), dtype=np.float32)
            return np.add(result, self._bias.reshape(shape), out=result)
        tensor = as_tensor(frames)
        if tensor.device not in self._terms:
            self._terms[tensor.device] = move_arrays((self._gain, self._bias), tensor.device)
        gain, bias = self._terms[tensor.device]
        scaled = tensor.contiguous() * gain.reshape(shape)
        return scaled.add_(bias.reshape(shape)).to(self._dtype or scaled.dtype)


@dataclass(frozen=True, eq=False)
class Pathway(Stage):
    kind = "pathway"

    key: str
    stride: int

    def describe(self, spec: Spec) -> Spec:
        if spec.item not in (Batch, object):
            raise self.refuse(
                "it goes after batch(), and best after to_device(), so that its frames cross the bus once"
            )
        return spec

    def build(self, context: StageContext) -> list[Step]:
        return [Apply(context.counters, self._add)]

    def _add(self, item: Any) -> Batch:
        if not isinstance(item, Batch):
            raise UsageError(f"pathway() takes a Batch, not a {type(item).__name__}")
        thinned = item.frames[(slice(None),) * item.layout.index("T") + (slice(None, None, self.stride),)]
        return item.replace(extras=item.extras | {self.key: thinned}, pathways=(*item.pathways, self.key))
