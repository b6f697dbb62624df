"""Some of a batch's rows, as a batch of the same form."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from streamflow.items import BLANK_SEED, IGNORED_LABEL, Batch, is_array, rebuild_tuple
from streamflow.stages.blanks import blank_like, is_pad_flag

Rows = Sequence[int | None]  # None stands for a row of padding, in a `Batch`


def take_rows(batched: Any, rows: Rows, count: int) -> Any:
    """Return copies of these rows of a batch that has `count`. Raise ValueError if it has no such rows."""
    if isinstance(batched, Batch) and len(batched) == count:
        return _take_clips(batched, rows)
    if isinstance(batched, Mapping):
        return {key: _take_column(column, rows, count, key) for key, column in batched.items()}
    if isinstance(batched, tuple):
        return rebuild_tuple(batched, [_take_column(column, rows, count) for column in batched])
    if isinstance(batched, list) and len(batched) == count:
        return [blank_like(batched[0]) if row is None else batched[row] for row in rows]
    if is_array(batched) and batched.ndim and len(batched) == count:
        is_label = batched.ndim == 1 and str(batched.dtype).removeprefix("torch.").startswith("int")
        return _take_array(batched, rows, IGNORED_LABEL if is_label else 0)
    raise ValueError(f"a {type(batched).__name__} does not have the {count} rows of its batch")


def _take_column(column: Any, rows: Rows, count: int, key: Any = None) -> Any:
    """What has no rows, such as a setting, is for all of them."""
    if is_pad_flag(key) and is_array(column) and column.shape[:1] == (count,):
        return _take_array(column, rows, True)
    try:
        return take_rows(column, rows, count)
    except ValueError:
        return column


def _take_array(array: Any, rows: Rows, blank: Any, axis: int = 0) -> Any:
    before = (slice(None),) * axis
    taken = array[(*before, [row or 0 for row in rows])]
    for at, row in enumerate(rows):
        if row is None:  # one at a time, since torch can't assign to a list of places in uint16
            taken[(*before, at)] = blank
    return taken


def _take_pathway(pathway: Any, batch: Batch, taken_frames: Any, rows: Rows) -> Any:
    if pathway is batch.frames:
        return taken_frames
    return _take_array(
        pathway, rows, 0, (batch.layout.replace("T", "") if pathway.ndim == 4 else batch.layout).index("B")
    )


def _take_clips(batch: Batch, rows: Rows) -> Batch:
    count, axis = len(batch), batch.layout.index("B")
    frames = _take_array(batch.frames, rows, 0, axis)
    extras = {
        key: _take_pathway(column, batch, frames, rows)
        if key in batch.pathways
        else _take_column(column, rows, count, key)
        for key, column in batch.extras.items()
    }

    def listed(column: list[Any] | None, blank: Any) -> list[Any] | None:
        return [blank if row is None else column[row] for row in rows] if column and len(column) == count else None

    return Batch(
        frames,
        _take_array(batch.times, rows, -1),
        _take_array(batch.indices, rows, -1),
        _take_array(batch.valid, rows, False),
        take_rows(batch.paths, rows, count),
        _take_array(batch.video_ids, rows, -1),
        _take_column(batch.labels, rows, count),
        _take_array(batch.first, rows, False),
        extras,
        batch.layout,
        batch.pathways,
        meta=_take_column(batch.meta, rows, count),
        last=_take_column(batch.last, rows, count),
        captured_at=None if batch.captured_at is None else _take_array(batch.captured_at, rows, math.nan),
        _draws=listed(batch._draws, BLANK_SEED),
        _geometry=listed(batch._geometry, None),
        _geometries=listed(batch._geometries, None),
    )
