"""What the consumer receives: a clip, or a batch of clips."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

IGNORED_LABEL = -100  # the `ignore_index` of torch's losses
ORIGINAL = "original"  # extras under this key differ in size and are for drawing on, so they stay a list on the host

_PLAIN = frozenset({str, int, float, bool, type(None)})

Array = Any  # a NumPy array or a torch tensor


def _measure(item: "Clip | Batch", measure: Callable[[Any], tuple[int, int]]) -> tuple[int, int]:
    """Return the real frames and the bytes of a clip or a batch, which the engine counts."""
    frames, valid = item.frames, item.valid
    if type(valid) is np.ndarray:
        count = valid.tobytes().count(1) if valid.dtype == bool else int(np.count_nonzero(valid))
    elif getattr(valid, "is_cpu", False):
        count = int(np.count_nonzero(valid.numpy()))
    else:  # reading a mask back from a GPU would wait for the device
        count = math.prod(np.shape(valid))
    nbytes = frames.nbytes if type(frames) is np.ndarray else measure(frames)[1]
    return count, nbytes + measure(item.extras)[1] if item.extras else nbytes


@dataclass(eq=False, repr=False)
class Clip:
    """Frames of one video or camera, `[T, H, W, C]`. Padding has `valid` false, and index and time -1."""

    frames: Array
    times: Array = None
    indices: Array = None
    valid: Array = None
    path: str = ""
    video_id: int = -1
    label: Any = None
    first: bool = False
    extras: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.times is None:
            self.times = np.zeros(len(self.frames))
        if self.indices is None:
            self.indices = np.arange(len(self.frames))
        if self.valid is None:
            self.valid = np.ones(len(self.frames), bool)

    def replace(self, **changes: Any) -> Self:
        """Return a clip with these fields changed."""
        return dataclasses.replace(self, **changes)

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        """Return the clip with its arrays as torch tensors on `device`."""
        return convert_arrays(self, _mover(device, non_blocking))  # type: ignore[no-any-return]

    __measure__ = _measure

    def __repr__(self) -> str:
        return f"Clip({self.path!r}, frames={tuple(self.frames.shape)}, from_frame={int(self.indices[0])})"


@dataclass(eq=False, repr=False)
class Batch:
    """Clips side by side. `frames` is in `layout`; `times`, `indices` and `valid` are `[B, T]`; the rest `[B]`."""

    frames: Array
    times: Array
    indices: Array
    valid: Array
    paths: list[str]
    video_ids: Array
    labels: Any
    first: Array
    extras: dict[str, Any] = field(default_factory=dict)
    layout: str = "BTHWC"
    pathways: tuple[str, ...] = ()  # the extras that hold frames, in `layout` too

    def replace(self, **changes: Any) -> Self:
        """Return a batch with these fields changed."""
        return dataclasses.replace(self, **changes)

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        """Return the batch with its arrays as torch tensors on `device`."""
        return convert_arrays(self, _mover(device, non_blocking))  # type: ignore[no-any-return]

    def clips(self) -> Iterator[Clip]:
        """Yield each row as a `Clip` that shares the batch's memory."""
        frames = arrange(self.frames, self.layout)
        extras = {
            key: arrange(value, self.layout) if key in self.pathways else value for key, value in self.extras.items()
        }
        rows = split_rows((self.labels, extras), len(self))
        for row, (path, (label, own_extras)) in enumerate(zip(self.paths, rows, strict=True)):
            arrays = frames[row], self.times[row], self.indices[row], self.valid[row]
            if getattr(label, "ndim", None) == 0:
                label = label.item()
            yield Clip(*arrays, path, int(self.video_ids[row]), label, bool(self.first[row]), own_extras)

    def __len__(self) -> int:
        return len(self.paths)

    __measure__ = _measure

    def __repr__(self) -> str:
        return f"Batch({self.layout}={tuple(self.frames.shape)}, {self.frames.dtype}, extras={list(self.extras)})"


def is_array(value: Any) -> bool:
    """Tell a NumPy array or a torch tensor from anything else, without importing torch."""
    return isinstance(value, np.ndarray) or hasattr(type(value), "new_zeros")


def arrange(array: Array, layout: str, wanted: str = "BTHWC") -> Array:
    """Return a view of `array`, which is in `layout`, with its axes in the `wanted` order."""
    axes = [layout.index(axis) for axis in wanted]
    return array.transpose(axes) if isinstance(array, np.ndarray) else array.permute(axes)


def rebuild_tuple(like: tuple[Any, ...], parts: list[Any]) -> tuple[Any, ...]:
    return type(like)(*parts) if hasattr(like, "_fields") else tuple(parts)


def split_rows(batched: Any, count: int) -> list[Any]:
    """Return the `count` items that a collated value stands for."""
    rows: list[Any]
    if isinstance(batched, Batch):
        rows = list(batched.clips())
    elif isinstance(batched, Mapping):
        columns = {key: _split_column(column, count) for key, column in batched.items()}
        rows = [{key: column[row] for key, column in columns.items()} for row in range(count)]
    elif isinstance(batched, tuple):
        parts = [_split_column(column, count) for column in batched]
        rows = [rebuild_tuple(batched, [part[row] for part in parts]) for row in range(count)]
    else:
        rows = list(batched) if isinstance(batched, list) or (is_array(batched) and batched.ndim) else []
    if len(rows) != count:
        raise ValueError(f"a batch of {count} items must give {count} results, but gave a {_outline(batched)}")
    return rows


def _split_column(column: Any, count: int) -> list[Any]:
    shared = isinstance(column, int | float | str | None) or (is_array(column) and not column.ndim)
    return [column] * count if shared else split_rows(column, count)


def _outline(value: Any) -> str:
    size = tuple(value.shape) if is_array(value) else len(value) if isinstance(value, list | Batch) else None
    return type(value).__name__ + ("" if size is None else f" of {size}")


def convert_arrays(value: Any, convert: Callable[[Array], Any]) -> Any:
    """Return `value` with `convert` applied to each numeric array in it."""
    if isinstance(value, np.ndarray):
        return convert(value) if value.dtype.kind in "biufc" else value
    if isinstance(value, Clip | Batch):
        return type(value)(**convert_arrays(vars(value), convert))
    if isinstance(value, dict):
        return {
            key: part
            if type(part) in _PLAIN or (key == ORIGINAL and isinstance(part, list))
            else convert_arrays(part, convert)
            for key, part in value.items()
        }
    if isinstance(value, tuple):
        return rebuild_tuple(value, [convert_arrays(part, convert) for part in value])
    if isinstance(value, list):
        return [part if type(part) in _PLAIN else convert_arrays(part, convert) for part in value]
    return convert(value) if is_array(value) else value


def as_tensor(array: Array) -> Any:
    """Return `array` as a torch tensor, sharing its memory wherever torch can."""
    import torch

    if not isinstance(array, np.ndarray):
        return array
    shareable = array.flags.writeable and (not array.ndim or min(array.strides) >= 0)
    return torch.from_numpy(array if shareable else array.copy())


def blank_like(value: Any) -> Any:
    """Return the padding that stands in for a missing item like `value`. Its NumPy arrays take no memory."""
    if isinstance(value, np.ndarray):
        return np.broadcast_to(np.zeros((), value.dtype) if value.ndim else _blank_label(value), value.shape)
    if is_array(value):
        return value.new_zeros(value.shape) if value.ndim else _blank_label(value)
    if isinstance(value, Clip | Batch):
        return _blank_clips(value)
    if isinstance(value, dict):
        return {key: blank_like(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return rebuild_tuple(value, [blank_like(part) for part in value])
    if isinstance(value, list):
        return [blank_like(part) for part in value]
    if isinstance(value, int | np.signedinteger) and not isinstance(value, bool):
        return IGNORED_LABEL if isinstance(value, int) else type(value)(IGNORED_LABEL)
    return type(value)() if isinstance(value, bool | float | str | bytes | np.generic) else None


def _blank_label(label: Any) -> Any:
    if not is_array(label):
        return blank_like(label)
    signed = str(label.dtype).removeprefix("torch.").startswith("int")
    fill = IGNORED_LABEL if signed else 0
    return np.full_like(label, fill) if isinstance(label, np.ndarray) else label.new_full(label.shape, fill)


def _blank_clips(value: Clip | Batch) -> Clip | Batch:
    blank = value.replace(
        frames=blank_like(value.frames),
        times=value.times * 0 - 1,
        indices=value.indices * 0 - 1,
        valid=value.valid & False,
        extras=blank_like(value.extras),
    )
    if isinstance(blank, Batch):
        blank.labels = _blank_label(blank.labels)
    else:
        blank.label = _blank_label(blank.label) if getattr(blank.label, "ndim", 0) == 0 else blank_like(blank.label)
    return blank


def move(array: Array, device: Any, non_blocking: bool = False) -> Any:
    """Return `array` as a torch tensor on `device`."""
    tensor = as_tensor(array)
    if str(device).startswith("mps") and str(tensor.dtype) == "torch.float64":  # which that device lacks
        tensor = tensor.float()
    return tensor.to(device, non_blocking=non_blocking)


def _mover(device: Any, non_blocking: bool) -> Callable[[Array], Any]:
    return lambda array: move(array, device, non_blocking)
