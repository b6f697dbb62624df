"""What the columns of a manifest, or the keys of a dict, are called, and how their values are read."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from streamflow.errors import UsageError

Segment = tuple[float | None, float | None, int | None, int | None]
WHOLE_VIDEO: Segment = (None, None, None, None)
SEGMENT_FIELDS = ("start", "end", "start_frame", "end_frame")
FRAME_COLUMNS = ("times", "indices")  # which name a row's frames
_FIELDS = ("path", "label", *SEGMENT_FIELDS)


def _time_names(*words: str) -> str:
    endings = ("", "s", "sec", "secs", "seconds", "time", "times", "timesec", "timeseconds", "timestamp")
    return " ".join(f"{word}{end}" for word in words for end in endings) + "".join(f" time{word}" for word in words)


# Spelled without case or punctuation. Where a manifest has several names for one field, the earliest here counts.
_NAMES = {
    "path": "path videopath filepath filename videofile file url videourl video videoname clippath clip",
    "youtube_id": "youtubeid ytid videoid",
    "id": "id",
    "label": "label labels class classname labelname category target action classid labelid classindex",
    "start": _time_names("start", "begin"),
    "end": _time_names("end", "stop"),
    "start_frame": "startframe framestart beginframe",
    "end_frame": "endframe frameend stopframe",
}
_BOUND_WORD = re.compile(r"(?<![A-Za-z])(?:start|end|stop)(?![a-z])|^(?:Start|End|Stop)(?![a-z])")
DECIMAL_COMMA = re.compile(r"-?[0-9]+(?:,[0-9]+)?")
_CLOCK = re.compile(r"(?:([0-9]+):)?([0-9]+):([0-5]?[0-9](?:[.,][0-9]+)?)")


class Columns(NamedTuple):
    """A checked `columns=` argument."""

    chosen: tuple[tuple[str, Any], ...] = ()  # a field and its column, or None for none
    names: tuple[str, ...] = ()  # of a table's columns, in their order
    plain: tuple[str, ...] = ()  # those of `FRAME_COLUMNS` that are said to name no frames


def check_columns(columns: Any) -> Columns:
    if columns is None:
        return Columns()
    if isinstance(columns, Mapping):
        plain = tuple(name for name in FRAME_COLUMNS if columns.get(name, "") is None)
        columns = {name: column for name, column in columns.items() if name not in plain}
        for name, column in columns.items():
            if name not in _FIELDS or not isinstance(column, str | None):
                raise UsageError(f"columns= maps {', '.join(_FIELDS)} to a column's name or None, not {name!r:.40}")
        return Columns(chosen=tuple(columns.items()), plain=plain)
    if not isinstance(columns, list | tuple) or not columns or not all(isinstance(name, str) for name in columns):
        raise UsageError('columns= is a dict such as {"path": "id"}, or a list with the name of each column')
    if any(name.startswith("*") for name in columns[:-1]):
        raise UsageError("only the last name in columns= can start with *, which takes the rest of the row")
    return Columns(names=tuple(columns))


def is_field_name(name: str) -> bool:
    return any(_plain(name) in names.split() for names in _NAMES.values())


@lru_cache(maxsize=64)
def find_fields(names: tuple[Any, ...], chosen: tuple[tuple[str, Any], ...] = ()) -> dict[str, int]:
    """Return the position among `names` of each field that they hold. Raises `ValueError`."""
    plain = [_plain(str(name)) for name in names]
    fields, settled = {}, set(dict(chosen))
    if not settled.isdisjoint(SEGMENT_FIELDS):
        settled.update(SEGMENT_FIELDS)
    if "path" in settled:
        settled.update(("youtube_id", "id"))
    for meaning, column in chosen:
        if column is not None:
            if _plain(column) not in plain:
                raise ValueError(f"columns= names {column!r}, but there are only {some(names)}")
            fields[meaning] = names.index(column) if column in names else plain.index(_plain(column))
    for at in fields.values():
        plain[at] = ""
    for meaning, spellings in _NAMES.items():
        if meaning in settled or (meaning == "id" and not fields.keys().isdisjoint(("path", "youtube_id"))):
            continue
        if spelling := next((spelling for spelling in spellings.split() if spelling in plain), None):
            if plain.count(spelling) > 1:
                raise ValueError(f"there are two columns named {names[plain.index(spelling)]!r}")
            fields[meaning] = plain.index(spelling)
    # Ignoring "start_ms" would quietly give whole videos in place of segments.
    for name in map(str, names) if {*fields, *settled}.isdisjoint(SEGMENT_FIELDS) else ():
        if _BOUND_WORD.search(name.lower() if name.isupper() else name.strip()):
            raise ValueError(
                f"{name!r} looks like a segment's bound, in an unknown unit. Use start and end (in seconds) or "
                'start_frame and end_frame, or read whole videos with columns={"start": None}'
            )
    return fields


def path_field(fields: Mapping[str, int]) -> int | None:
    return fields.get("path", fields.get("youtube_id", fields.get("id")))


def other_columns(names: Sequence[Any], fields: Mapping[str, int]) -> list[tuple[Any, int]]:
    """Return the name and position of each column that goes into `meta`: all but the path and the bounds."""
    used = {at for meaning, at in fields.items() if meaning == "path" or meaning in SEGMENT_FIELDS}
    return [(name, at) for at, name in enumerate(names) if at not in used and name != ""]


def some(names: Sequence[Any]) -> str:
    return ", ".join(f"{name!r:.30}" for name in names[:8]) + (f" and {len(names) - 8:,} more" if names[8:] else "")


def no_path_column(names: Sequence[Any]) -> str:
    return (
        f"none of the columns {some(names)} is named path, file, video or id. "
        'Say which has the videos, with columns={"path": "its name"}'
    )


def segment_of(row: Sequence[Any], names: Sequence[Any], fields: Mapping[str, int], from_end: bool = False) -> Segment:
    """Return the segment in a row of a table. Raises `ValueError`."""
    try:
        return read_segment(
            *(row[fields[name]] if name in fields else None for name in SEGMENT_FIELDS), from_end=from_end
        )
    except TwoUnits as error:
        seconds = {name: str(names[fields[name]]) for name in ("start", "end") if name in fields}
        label = "" if "label" in fields else ', and name the labels\' column there too, as "label"'
        raise ValueError(f"{error}. Choose with columns={json.dumps(seconds)}{label}") from None


class TwoUnits(ValueError):
    pass


def read_segment(
    start: Any = None, end: Any = None, start_frame: Any = None, end_frame: Any = None, *, from_end: bool = False
) -> Segment:
    """Return a checked segment from texts or numbers, where None and "" mean no bound. Raises `ValueError`.

    With `from_end`, negative seconds count from the video's end.
    """
    if type(start) is type(end) is str and start_frame is end_frame is None:  # the usual row, read three times faster
        try:
            if 0 <= (low := float(start)) < (high := float(end)) < math.inf:
                return low, high, None, None
        except ValueError:
            pass
    start_s, end_s = _read_bounds(start, end, partial(_seconds, from_end=from_end), "")
    first, last = _read_bounds(start_frame, end_frame, _frame, "_frame")
    if (first is not None or last is not None) and (start_s is not None or end_s is not None):
        raise TwoUnits("the segment is given both in seconds and in frames")
    return start_s, end_s, first, last


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _read_bounds(start: Any, end: Any, read: Callable[[Any, str], Any], suffix: str) -> tuple[Any, Any]:
    low = None if start is None or not str(start).strip() else read(start, "start")
    high = None if end is None or not str(end).strip() else read(end, "end")
    if high is not None and high <= (low or 0) and (high < 0) == ((low or 0) < 0):
        raise ValueError(f"the segment is empty: end{suffix} ({high:g}) is not after start{suffix} ({low or 0:g})")
    return low, high


def _seconds(value: Any, name: str, from_end: bool) -> float:
    try:
        seconds = float(value)
    except (TypeError, ValueError):
        seconds = _spelled_seconds(str(value).strip(), name)
    if not 0 <= (abs(seconds) if from_end else seconds) < math.inf or isinstance(value, bool):
        raise ValueError(f"{name} must be 0 or more seconds from the video's start, not {value!r}")
    return seconds


def _spelled_seconds(text: str, name: str) -> float:
    if clock := _CLOCK.fullmatch(text):
        return int(clock[1] or 0) * 3600 + int(clock[2]) * 60 + float(clock[3].replace(",", "."))
    if re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", text):
        readings = f"{text.replace(',', '.')} or {text.replace(',', '')}"
        raise ValueError(f"{name} {text!r} could be {readings} seconds; write one of those")
    if DECIMAL_COMMA.fullmatch(text):
        return float(text.replace(",", "."))
    raise ValueError(f"{name} must be seconds, such as 12.5 or 00:00:12.5, not {text!r}")


def _frame(value: Any, name: str) -> int:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    # "1.200" is a thousand and two hundred in much of the world, and "1.000" would pass for 1.
    grouped = isinstance(value, str) and re.fullmatch(r"[1-9][0-9]{0,2}\.000", value.strip())
    if not (number >= 0 and number.is_integer()) or isinstance(value, bool) or grouped:
        raise ValueError(f"{name}_frame must be a whole number, 0 or more, in plain digits, not {value!r}")
    return int(number)
