"""What a clip of padding holds."""

from typing import Any

import numpy as np

from streamflow.items import BLANK_SEED, IGNORED_LABEL, Batch, Clip, as_twin, is_array, rebuild_tuple, twins_of


def blank_like(value: Any) -> Any:
    """Return padding for a clip or a batch like `value`, or for a part of one. Its NumPy arrays take no memory."""
    if isinstance(value, np.ndarray):
        return np.broadcast_to(np.zeros((), value.dtype) if value.ndim else _blank_label(value), value.shape)
    if is_array(value):
        return value.new_zeros(value.shape) if value.ndim else _blank_label(value)
    if isinstance(value, Clip | Batch):
        return _blank_clips(value)
    if isinstance(value, dict):
        return {key: _all_true(part) if is_pad_flag(key) else blank_like(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return rebuild_tuple(value, [blank_like(part) for part in value])
    if isinstance(value, list):
        return [blank_like(part) for part in value]
    if isinstance(value, int | np.signedinteger) and not isinstance(value, bool):
        return IGNORED_LABEL if isinstance(value, int) else type(value)(IGNORED_LABEL)
    return type(value)() if isinstance(value, bool | float | str | bytes | np.generic) else None


def is_pad_flag(key: Any) -> bool:
    return isinstance(key, str) and key.endswith("_is_pad")


def _all_true(flags: Any) -> Any:
    if isinstance(flags, list):
        return [_all_true(flag) for flag in flags]
    if isinstance(flags, np.ndarray):
        return np.ones_like(flags)
    return flags.new_ones(flags.shape) if is_array(flags) else True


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
        meta=blank_like(value.meta),
        last=value.last & False,
        captured_at=None,
    )
    blank.extras |= {key: as_twin(value, key, blank.frames) for key in twins_of(value)}
    if isinstance(blank, Batch):
        blank.labels, blank._draws = _blank_label(blank.labels), [BLANK_SEED] * len(blank)
    else:
        blank._draws = BLANK_SEED
        blank.label = _blank_label(blank.label) if getattr(blank.label, "ndim", 0) == 0 else blank_like(blank.label)
    return blank
