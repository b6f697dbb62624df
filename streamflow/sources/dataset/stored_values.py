"""A row's `meta` as JSON and back, with the types that JSON lacks. Each of those is an object with one tagged key."""

import base64
import datetime
import decimal
import io
import uuid
import zoneinfo
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

_TAG = "streamflow_"


class _Form(NamedTuple):
    kind: Any
    store: Callable[[Any], Any]  # may return values that are tagged in turn
    restore: Callable[[Any], Any]


def _npy(array: Any) -> bytes:
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return file.getvalue()


def _moment(stored: list[Any]) -> datetime.datetime:
    moment = datetime.datetime.fromisoformat(stored[0])
    return moment.astimezone(zoneinfo.ZoneInfo(stored[1])) if stored[1] else moment


_FORMS = {
    "bytes": _Form(bytes | bytearray | memoryview, lambda data: base64.b64encode(data).decode(), base64.b64decode),
    "array": _Form(np.ndarray, _npy, lambda data: np.load(io.BytesIO(data))),
    "scalar": _Form(np.generic, _npy, lambda data: np.load(io.BytesIO(data))[()]),
    "tuple": _Form(tuple, list, tuple),
    "pairs": _Form(Mapping, lambda mapping: list(map(list, mapping.items())), dict),
    "datetime": _Form(datetime.datetime, lambda at: [at.isoformat(), getattr(at.tzinfo, "key", None)], _moment),
    "date": _Form(datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": _Form(datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "timedelta": _Form(
        datetime.timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    "decimal": _Form(decimal.Decimal, str, decimal.Decimal),
    "uuid": _Form(uuid.UUID, str, uuid.UUID),
}


def to_stored(value: Any) -> Any:
    """Return what `json` can write, or raise `ValueError` for a value that would not come back as it is."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list):
        return [to_stored(part) for part in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) and not key.startswith(_TAG) for key in value):
        return {key: to_stored(part) for key, part in value.items()}
    if not getattr(value, "nanosecond", 0) and not getattr(value, "nanoseconds", 0):  # as in pandas' own times
        for name, form in _FORMS.items():
            if isinstance(value, form.kind):
                return {_TAG + name: to_stored(form.store(value))}
    raise ValueError(f"{value!r:.80} can't be kept in a manifest")


def from_stored(stored: Any) -> Any:
    """Undo `to_stored`. What a tag holds in another form raises `ValueError`."""
    if isinstance(stored, list):
        return [from_stored(part) for part in stored]
    if not isinstance(stored, dict):
        return stored
    restored = {key: from_stored(part) for key, part in stored.items()}
    if len(restored) != 1 or not (key := next(iter(restored))).startswith(_TAG):
        return restored
    if (form := _FORMS.get(key.removeprefix(_TAG))) is None:
        return restored
    try:
        return form.restore(restored[key])
    except (TypeError, LookupError, ArithmeticError, AttributeError, EOFError, MemoryError) as error:
        raise ValueError(f"{key} is damaged: {error}") from None
