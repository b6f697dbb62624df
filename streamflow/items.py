"""What the consumer receives: a clip, or a batch of clips."""

import dataclasses
import hashlib
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self, TypeVar

import numpy as np

from streamflow.errors import UsageError
from streamflow.geometry import ClipGeometry

IGNORED_LABEL = -100  # the `ignore_index` of torch's losses
BLANK_SEED = "padding"
ORIGINAL = "original"  # extras under this key differ in size and are for drawing on, so they stay a list on the host
AUDIO, AUDIO_VALID = "audio", "audio_valid"  # keys in `extras`

_ON_THE_HOST = frozenset({"meta", "captured_at", "pathways", "stills", "depths", "_draws", "_geometry", "_geometries"})
ROW_FIELDS = ("meta", "last", "captured_at", "_draws", "_geometry", "_geometries")  # which a user may leave out
_PLAIN = frozenset({str, int, float, bool, type(None)})

Array = Any  # a NumPy array or a torch tensor
_Item = TypeVar("_Item", bound="Clip | Batch")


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


def generator_for(seed: str) -> np.random.Generator:
    return np.random.default_rng(np.frombuffer(hashlib.sha256(seed.encode()).digest(), "<u4"))


class Draws:
    """A sample's random numbers, which all copies of its clip share. Until they are needed, the seed stands in."""

    def __init__(self, seed: str) -> None:
        self.seed = seed
        self.generator: np.random.Generator | None = None


def seed_of(draws: Draws | str) -> str:
    return draws if isinstance(draws, str) else draws.seed


def _shared(draws: Draws | str) -> Draws:
    return Draws(draws) if isinstance(draws, str) else draws


class _Meta:
    """Holds any mapping or None, and makes a dict of it when it is read: a dataset parses only the rows in use."""

    def __get__(self, item: Any, owner: type | None = None) -> Any:
        if item is None:
            return None
        meta = vars(item).get("meta")
        if isinstance(item, Clip) and type(meta) is not dict:
            meta = vars(item)["meta"] = dict(meta or ())
        elif isinstance(item, Batch) and type(meta) is not list:
            rows = [None] * len(item) if meta is None else meta
            meta = vars(item)["meta"] = [row if type(row) is dict else dict(row or ()) for row in rows]
        return meta

    def __set__(self, item: Any, meta: Any) -> None:
        item.__dict__["meta"] = meta


class _Precision:
    """A last field, which makes Lightning's true precisions cast the frames and leave the times alone.

    Lightning copies a dataclass and assigns each field, with its float tensors cast, before the batch is moved. This
    field reads as an empty tensor beside the times. If the tensor comes back cast, the arrays that are not tensors
    yet follow it, and the times, which 16 bits can't hold, are put back.
    """

    def __get__(self, item: Any, owner: type | None = None) -> Any:
        torch = sys.modules.get("torch")
        return None if item is None or torch is None else (torch.empty(0, dtype=torch.float32), lambda: item.times)

    def __set__(self, item: Any, value: Any) -> None:
        if value is None or not value[0].is_floating_point() or str(dtype := value[0].dtype) == "torch.float32":
            return

        def cast(array: Array) -> Array:
            return as_tensor(array).to(dtype) if isinstance(array, np.ndarray) and array.dtype.kind == "f" else array

        vars(item).update(vars(convert_arrays(item, cast)), times=value[1]())


def _geometry_of(known: "ClipGeometry | str | None", size: tuple[int, ...] | None) -> ClipGeometry:
    """`known` is a text if the way has been lost. `size` is that of the frames, if they still look like pictures."""
    if isinstance(known, ClipGeometry) and size not in (None, known.size):
        known = lost_geometry(known, size)
    if isinstance(known, str):
        raise UsageError(known)
    if known is None and size is None:
        raise UsageError("these frames are not [T, H, W, C], so they have no geometry")
    return known or ClipGeometry.identity(*size or ())


def lost_geometry(known: ClipGeometry, size: Any) -> str:
    return (
        f"your own code has made frames of {known.size[1]}×{known.size[0]} into {size[1]}×{size[0]}, and the geometry "
        "can't tell how. Use resize() and crop(), or move the annotations before that step"
    )


def _picture_size(frames: Array, layout: str) -> tuple[int, ...] | None:
    shape = dict(zip(layout, frames.shape, strict=True)) if getattr(frames, "ndim", 0) == len(layout) else None
    return (shape["H"], shape["W"]) if shape and shape["C"] <= 4 else None


@dataclass(eq=False, repr=False)
class Clip:
    """Frames of one video or camera.

    Attributes:
        frames: `[T, H, W, C]`. uint8 or uint16 until `normalize`, and NumPy until `to_device`.
        times: `[T]`, seconds from the video's start. -1 for a blank frame.
        indices: `[T]`, frame numbers from 0. -1 for a blank frame.
        valid: `[T]`, false for padding.
        path: The file, or the camera's name.
        video_id: Its place in the pipeline's `videos`.
        label: From the dataset. An integer label of padding is -100, which torch's losses ignore.
        first: A new video or connection starts here.
        extras: Further values: yours, and those that stages such as `model` add. `batch` collates them by key.
        meta: A dict of the other columns of the dataset's row, which stays on the host. Padding has the same keys,
            with blank values.
        last: It is its video's last clip.
        captured_at: When a camera took its last frame, in Unix seconds. None for files.
        pathways: The names of the extras that hold frames too, such as cameras and views.
    """

    frames: Array
    times: Array = None
    indices: Array = None
    valid: Array = None
    path: str = ""
    video_id: int = -1
    label: Any = None
    first: bool = False
    extras: dict[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    meta: Any = _Meta()
    last: bool = False
    captured_at: float | None = None
    pathways: tuple[str, ...] = ()
    stills: tuple[str, ...] = ()  # the pathways that are one frame, and have no time axis in a batch
    depths: tuple[str, ...] = ()  # those of them that are float32 distances, which nothing blends or normalises
    _draws: Draws | str = ""
    _geometry: ClipGeometry | str | None = None
    _geometries: dict[str, ClipGeometry | str] | None = None  # of its views
    _precision: Any = _Precision()

    def __post_init__(self) -> None:
        if self.times is None:
            self.times = np.zeros(len(self.frames))
        if self.indices is None:
            self.indices = np.arange(len(self.frames))
        if self.valid is None:
            self.valid = np.ones(len(self.frames), bool)

    @property
    def rng(self) -> np.random.Generator:
        """Random numbers that depend on the seed, the epoch and the sample alone.

        Later maps go on with the same generator. It starts afresh, as reproducibly, after a `filter`, a `flat_map`, or
        a map that builds a new `Clip` in place of calling `replace`. For a whole batch, use that of its first clip. A
        clip that never passed through `decode` has an unseeded one.
        """
        draws = self._draws = _shared(self._draws)
        if draws.generator is None:
            draws.generator = generator_for(draws.seed) if draws.seed else np.random.default_rng()
        return draws.generator

    @property
    def geometry(self) -> ClipGeometry:
        """The way from the source picture to these frames, for points, boxes and masks.

        It can't see what your own functions do to the pixels. If one changes their size, this raises `UsageError`, and
        if one flips them, you must flip the annotations too.
        """
        return _geometry_of(self._geometry, _picture_size(self.frames, "THWC"))

    @property
    def geometries(self) -> dict[str, ClipGeometry]:
        """The same for each of `views`, by its name."""
        known = (self._geometries or {}).items()
        return {name: _geometry_of(way, _picture_size(self.extras.get(name), "THWC")) for name, way in known}

    def replace(self, **changes: Any) -> Self:
        """Return a clip with these fields changed.

        Args:
            **changes: New values, by field. The first camera or view in `extras` follows `frames`.
        """
        self._draws = _shared(self._draws)
        return _replaced(self, changes)

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        """Return the clip with its arrays as torch tensors on a device.

        Args:
            device: A torch device, or its name.
            non_blocking: As in torch's `Tensor.to`.
        """
        return convert_arrays(self, _mover(device, non_blocking))  # type: ignore[no-any-return]

    __measure__ = _measure

    def __repr__(self) -> str:
        return f"Clip({self.path!r}, frames={tuple(self.frames.shape)}, from_frame={int(self.indices[0])})"


@dataclass(eq=False, repr=False)
class Batch:
    """Clips side by side, with the fields of `Clip` as columns.

    `frames` and the extras in `pathways` are in `layout`. `times`, `indices` and `valid` are `[B, T]` in every layout,
    and the others are `[B]`. `meta` is a list of dicts, and stays on the host, as does `captured_at`. Clips that are
    shorter than the longest are filled up with black frames, whose `valid` is false and whose time and index are -1.
    """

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
    pathways: tuple[str, ...] = ()  # the extras that hold frames, in `layout` too, less the T of a still
    _: KW_ONLY
    meta: Any = _Meta()  # a list of dicts
    last: Array = None
    captured_at: Array = None  # float64, and always on the host. None but for cameras
    _draws: list[Draws | str] | None = None
    _geometry: list[ClipGeometry | str | None] | None = None
    _geometries: list[dict[str, ClipGeometry | str] | None] | None = None
    _precision: Any = _Precision()

    def __post_init__(self) -> None:
        if self.last is None:
            self.last = np.zeros(len(self.paths), bool)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()  # stored pickles may lack some fields

    @property
    def geometry(self) -> list[ClipGeometry]:
        """Each row's way from its source picture to its frames."""
        size = _picture_size(self.frames, self.layout)
        return [_geometry_of(known, size) for known in self._column(self._geometry, None)]

    @property
    def geometries(self) -> dict[str, list[ClipGeometry]]:
        """The same for each of `views`, by its name."""
        rows = [row or {} for row in self._column(self._geometries, None)]
        sizes = {name: _picture_size(self.extras.get(name), self.layout) for row in rows for name in row}
        return {name: [_geometry_of(row.get(name), size) for row in rows] for name, size in sizes.items()}

    def replace(self, **changes: Any) -> Self:
        """Return a batch with these fields changed.

        Args:
            **changes: New values, by field. With other `paths` it has other rows, and forgets their `meta`.
        """
        if "paths" in changes and changes["paths"] != self.paths:
            changes = dict.fromkeys(ROW_FIELDS) | changes
        return _replaced(self, changes)

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        """Return the batch with its arrays as torch tensors on a device.

        Args:
            device: A torch device, or its name.
            non_blocking: As in torch's `Tensor.to`.
        """
        return convert_arrays(self, _mover(device, non_blocking))  # type: ignore[no-any-return]

    def clips(self) -> Iterator[Clip]:
        """Yield each row as a `Clip` that shares the batch's memory."""
        frames = arrange(self.frames, self.layout)
        stills = tuple(key for key in self.pathways if key in self.extras and self.extras[key].ndim == 4)
        extras = {
            key: arrange(with_time_axis(value, self.layout), self.layout) if key in self.pathways else value
            for key, value in self.extras.items()
        }
        twins = twins_of(self)
        rows = split_rows((self.labels, extras), len(self))
        metas, lasts = self._column(vars(self).get("meta"), None), self._column(self.last, False)
        geometries, captured = self._column(self._geometry, None), self._column(self.captured_at, math.nan)
        of_views = self._column(self._geometries, None)
        draws = self._draws = list(map(_shared, self._column(self._draws, "")))
        pathways = tuple(
            key for key in self.pathways if key in stills or (key in extras and extras[key].shape[1] == frames.shape[1])
        )
        for row, (path, (label, own_extras)) in enumerate(zip(self.paths, rows, strict=True)):
            arrays = frames[row], self.times[row], self.indices[row], self.valid[row]
            own_extras |= dict.fromkeys(twins, arrays[0])
            if getattr(label, "ndim", None) == 0:
                label = label.item()
            yield Clip(
                *(*arrays, path, int(self.video_ids[row]), label, bool(self.first[row]), own_extras),
                meta=metas[row],
                last=bool(lasts[row]),
                captured_at=None if math.isnan(captured[row]) else float(captured[row]),
                pathways=pathways,
                stills=stills,
                _draws=draws[row],
                _geometry=geometries[row],
                _geometries=of_views[row],
            )

    def _column(self, values: Any, default: Any) -> Any:
        """Return a field that a program which knows nothing of it may have left out of step with the rows."""
        return values if values is not None and len(values) == len(self) else [default] * len(self)

    def __len__(self) -> int:
        return len(self.paths)

    __measure__ = _measure

    def __repr__(self) -> str:
        return f"Batch({self.layout}={tuple(self.frames.shape)}, {self.frames.dtype}, extras={list(self.extras)})"


def twins_of(item: Any) -> list[str]:
    """Return the extras that are only other names for `frames`, as the first camera's is."""
    if not isinstance(item, Clip | Batch):
        return []
    return [key for key in item.pathways if _is_twin(item.extras.get(key), item.frames)]


def _is_twin(pathway: Any, frames: Array) -> bool:
    if pathway is frames or not (is_array(frames) and type(pathway) is type(frames)):
        return pathway is frames
    if (pathway.ndim, frames.ndim) != (4, 5) or pathway.nbytes != frames.nbytes:
        return False
    if isinstance(frames, np.ndarray):
        return bool(pathway.ctypes.data == frames.ctypes.data)
    return pathway._base is not None and pathway.data_ptr() == frames.data_ptr()


def as_twin(item: Clip | Batch, key: str, frames: Array) -> Array:
    """Return `frames` in the form that the twin `key` has in `item`."""
    is_still = isinstance(item, Batch) and (item.extras[key].ndim, getattr(frames, "ndim", 0)) == (4, 5)
    return without_time_axis(frames, item.layout) if is_still else frames  # type: ignore[union-attr]


def without_time_axis(frames: Array, layout: str) -> Array:
    return frames[(slice(None),) * layout.index("T") + (0,)]


def with_time_axis(pathway: Array, layout: str) -> Array:
    return pathway[(slice(None),) * layout.index("T") + (None,)] if pathway.ndim == 4 else pathway


def holds_distances(clip: Clip, key: str) -> bool:
    """Return whether a pathway is one of the clip's `depths`, or a view of one."""
    return key.rpartition("/")[2] in clip.depths


def rejoin_twins(item: Any, twins: list[str], before: Array) -> None:
    """`frames` and its `twins` were all `before`. If one of them has been replaced, let the others follow it."""
    if isinstance(item, Clip | Batch) and (twins := [key for key in twins if key in item.extras]):
        kept = [key for key in twins if _is_twin(item.extras[key], before)]
        if item.frames is before and (changed := [item.extras[key] for key in twins if key not in kept]):
            item.frames = changed[0]
            if isinstance(item, Batch) and is_array(item.frames) and before.ndim == 5:
                item.frames = with_time_axis(item.frames, item.layout)
        item.extras = item.extras | {key: as_twin(item, key, item.frames) for key in kept}


def _replaced(item: _Item, changes: dict[str, Any]) -> _Item:
    result = dataclasses.replace(item, **{"meta": vars(item).get("meta"), "_precision": None, **changes})
    if item.pathways:
        rejoin_twins(result, twins_of(item), item.frames)
    return result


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
        return _convert_fields(value, convert)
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


def _convert_fields(item: Clip | Batch, convert: Callable[[Array], Any]) -> Clip | Batch:
    fields = {key: part for key, part in vars(item).items() if key not in _ON_THE_HOST}
    if twins := twins_of(item):
        fields["extras"] = item.extras | dict.fromkeys(twins)
    fields = convert_arrays(fields, convert)
    for key in twins:
        fields["extras"][key] = as_twin(item, key, fields["frames"])
    return type(item)(**vars(item) | fields)


def as_tensor(array: Array) -> Any:
    """Return `array` as a torch tensor, sharing its memory wherever torch can."""
    import torch

    if not isinstance(array, np.ndarray):
        return array
    shareable = array.flags.writeable and (not array.ndim or min(array.strides) >= 0)
    return torch.from_numpy(array if shareable else array.copy())


def copy_arrays(value: Any) -> Any:
    """Return `value` with arrays of its own. `copy.copy` would share a tensor's memory, and fails on uint16."""
    return convert_arrays(value, lambda array: array.copy("K") if isinstance(array, np.ndarray) else array.clone())


def move(array: Array, device: Any, non_blocking: bool = False) -> Any:
    """Return `array` as a torch tensor on `device`."""
    tensor = as_tensor(array)
    if str(device).startswith("mps") and str(tensor.dtype) == "torch.float64":  # which that device lacks
        tensor = tensor.float()
    return tensor.to(device, non_blocking=non_blocking)


def _mover(device: Any, non_blocking: bool) -> Callable[[Array], Any]:
    return lambda array: move(array, device, non_blocking)
