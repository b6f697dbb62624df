"""From a list of items to one batch."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from streamflow.errors import UsageError
from streamflow.items import (
    AUDIO,
    AUDIO_VALID,
    BLANK_SEED,
    IGNORED_LABEL,
    ORIGINAL,
    Array,
    Batch,
    Clip,
    arrange,
    as_tensor,
    holds_distances,
    is_array,
    rebuild_tuple,
    seed_of,
    without_time_axis,
)
from streamflow.stages.blanks import blank_like
from streamflow.video.pixels.planes import copy_pixels

ROW_MAJOR = "BTHWC"

Allocate = Callable[[tuple[int, ...], DTypeLike], NDArray[Any]]

_NUMBERS = frozenset({int, float, bool})
_COLUMNS = attrgetter(
    *("times", "indices", "valid", "path", "video_id", "label", "first", "last", "captured_at"),
    *("_draws", "_geometry", "_geometries"),
)


def laid_out(size: int, clip_shape: Sequence[Any], layout: str) -> tuple[int, ...]:
    sizes = dict(zip(ROW_MAJOR, (size, *clip_shape), strict=True))
    return tuple(sizes[axis] for axis in layout)


def collate(items: list[Any], layout: str, allocate: Allocate) -> Any:
    if all(isinstance(item, Clip) for item in items):
        return batch_of(items, _stack_clips([clip.frames for clip in items], items, layout, allocate), layout, allocate)
    if layout == ROW_MAJOR:
        return stack(items)
    if not all(is_array(item) and item.ndim == 4 for item in items):
        raise UsageError(f"layout={layout!r} is for clips and arrays [T, H, W, C], not a {type(items[0]).__name__}")
    return _stack_frames(items, layout, allocate, [])


def looks_channels_first(items: list[Any], layout: str) -> bool:
    """Return whether frames that will be taken for `[T, H, W, C]` seem to be `[T, C, H, W]` or `[C, T, H, W]`."""
    frames = items[0].frames if isinstance(items[0], Clip) else items[0] if layout != ROW_MAJOR else None
    shape: tuple[int, ...] = getattr(frames, "shape", ())
    return len(shape) == 4 and shape[3] > 4 and (shape[1] in (1, 3) or shape[0] == 3)


def batch_of(clips: list[Clip], frames: Array, layout: str, allocate: Allocate = np.empty) -> Batch:
    times, indices, valid, paths, video_ids, labels, first, last, captured, draws, geometry, of_views = zip(
        *map(_COLUMNS, clips), strict=True
    )
    keys = dict.fromkeys([key for clip in clips for key in clip.extras])
    pathways = tuple(dict.fromkeys([key for clip in clips for key in clip.pathways if key in clip.extras]))
    count = frames.shape[layout.index("T")]
    batch = Batch(
        frames,
        times=_stack_padded(times, -1, count),
        indices=_stack_padded(indices, -1, count),
        valid=_stack_padded(valid, False, count),
        paths=list(paths),
        video_ids=np.array(video_ids),
        labels=_stack_labels(list(labels)),
        first=np.array(first),
        extras={
            key: _stack_pathway(key, clips, frames, layout, allocate)
            if key in pathways
            else _stack_extra(key, [clip.extras.get(key) for clip in clips])
            for key in keys
        },
        layout=layout,
        pathways=pathways,
        meta=tuple([vars(clip).get("meta") for clip in clips]),
        last=np.array(last),
        captured_at=None if captured.count(None) == len(clips) else np.array(captured, np.float64),
        _draws=list(draws),
        _geometry=[
            None if getattr(own, "seed", own) == BLANK_SEED else way for own, way in zip(draws, geometry, strict=True)
        ],
        _geometries=list(of_views),
    )
    if pathways and (model := next((clip for clip in clips if clip.stills or clip.depths), None)):
        batch.extras |= {key: without_time_axis(batch.extras[key], layout) for key in model.stills if key in pathways}
        batch.pathways = tuple(key for key in pathways if not holds_distances(model, key))
    return batch


def _stack_extra(key: str, column: list[Any]) -> Any:
    is_sound = key in (AUDIO, AUDIO_VALID) and all(is_array(each) and each.ndim for each in column)
    if is_sound and len({tuple(each.shape[:-1]) for each in column}) == 1:
        return _stack_padded(column, 0)
    return column if key == ORIGINAL else stack(column, ragged=True)


def _stack_pathway(key: str, clips: list[Clip], frames: Array, layout: str, allocate: Allocate) -> Array:
    real = [clip for clip in clips if not _is_blank(clip)] or [clip for clip in clips if key in clip.extras]
    if lacking := [clip.path for clip in real if key not in clip.extras]:
        raise UsageError(f"{lacking[0]} has no camera {key!r}, so it can't be in one batch with samples that have")
    if all(clip.extras[key] is clip.frames for clip in real):
        return frames
    return _stack_clips([clip.extras.get(key, real[0].extras[key][:0]) for clip in clips], clips, layout, allocate)


def _is_blank(clip: Clip) -> bool:
    return seed_of(clip._draws) == BLANK_SEED


def _stack_clips(arrays: list[Array], clips: list[Clip], layout: str, allocate: Allocate) -> Array:
    """Stack frames. Shorter clips are filled up with zeros, and padding takes the form of the real clips."""
    if all(array.ndim == 4 for array in arrays) and len({(tuple(array.shape), array.dtype) for array in arrays}) > 1:
        real = [array for array, clip in zip(arrays, clips, strict=True) if not _is_blank(clip)] or arrays[:1]
        longest = max(real, key=len)
        arrays = [
            blank_like(longest) if _is_blank(clip) else _padded(array, 0, len(longest), 0)
            for array, clip in zip(arrays, clips, strict=True)
        ]
    return _stack_frames(arrays, layout, allocate, clips)


def _stack_padded(arrays: Sequence[Array], fill: Any, count: int | None = None) -> Array:
    """Stack arrays, and if their last axes differ, make those `count` long, or as long as the longest."""
    lengths = {array.shape[-1] for array in arrays}
    if len(lengths) > 1:
        arrays = [_padded(array, array.ndim - 1, count or max(lengths), fill) for array in arrays]
    return _stack_arrays(arrays)


def _padded(array: Array, axis: int, length: int, fill: Any) -> Array:
    before = (slice(None),) * axis
    if array.shape[axis] >= length:
        return array[(*before, slice(length))]
    shape = (*array.shape[:axis], length, *array.shape[axis + 1 :])
    padded = np.full(shape, fill, array.dtype) if isinstance(array, np.ndarray) else array.new_full(shape, fill)
    padded[(*before, slice(array.shape[axis]))] = array
    return padded


def stack(values: list[Any], *, ragged: bool = False) -> Any:
    """Stack numbers and arrays, also within tuples and dicts. All else stays a list, as do `ragged` arrays."""
    first, kinds = values[0], set(map(type, values))
    if kinds <= _NUMBERS or all(issubclass(kind, int | float | np.number | np.bool_) for kind in kinds):
        return np.array(values)
    if all(map(is_array, values)):
        alike = all(value.shape == first.shape for value in values)
        return _stack_arrays(values) if alike or not ragged else values
    if all(issubclass(kind, Clip) for kind in kinds):
        return collate(values, ROW_MAJOR, np.empty)
    if all(issubclass(kind, Mapping) for kind in kinds) and all(value.keys() == first.keys() for value in values):
        return {key: stack([value[key] for value in values], ragged=ragged) for key in first}
    if all(issubclass(kind, tuple) for kind in kinds) and all(len(value) == len(first) for value in values):
        return rebuild_tuple(first, [stack(list(column), ragged=ragged) for column in zip(*values, strict=True)])
    return values


def _stack_labels(labels: list[Any]) -> Any:
    known = [label for label in labels if label is not None]
    if not known:
        return None
    if set(map(type, known)) == {int}:
        return np.array([IGNORED_LABEL if label is None else label for label in labels])
    if all(isinstance(label, list) and set(map(type, label)) <= _NUMBERS for label in labels):
        return np.array(labels) if len(set(map(len, labels))) == 1 else labels
    return stack(labels, ragged=True)


def _stack_arrays(arrays: Sequence[Array], clips: Sequence[Clip] = ()) -> Array:
    _check_alike(arrays, clips)
    if all(map(isinstance, arrays, itertools.repeat(np.ndarray))):
        return np.array(arrays)
    import torch

    return torch.stack([as_tensor(array) for array in arrays])


def _stack_frames(arrays: list[Array], layout: str, allocate: Allocate, clips: Sequence[Clip]) -> Array:
    first = arrays[0]
    if first.ndim != 4:
        raise UsageError(f"a clip's frames must be [T, H, W, C], not {list(first.shape)}")
    if not all(isinstance(array, np.ndarray) for array in arrays):
        return arrange(_stack_arrays(arrays, clips), ROW_MAJOR, layout).contiguous()
    _check_alike(arrays, clips)
    frames = allocate(laid_out(len(arrays), first.shape, layout), np.result_type(*{array.dtype for array in arrays}))
    for array, row in zip(arrays, arrange(frames, layout), strict=True):
        for frame, out in zip(array, row, strict=True):
            copy_pixels(frame, out)
    return frames


def _check_alike(arrays: Sequence[Array], clips: Sequence[Clip]) -> None:
    for at, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            one, other = (f"{list(arrays[row].shape)}{f' of {clips[row].path}' if clips else ''}" for row in (0, at))
            cure = (
                "Put resize() before batch(), with one size or buckets" if clips else "Give batch() a collate function"
            )
            raise UsageError(f"{one} and {other} can't be in one batch. {cure}")
