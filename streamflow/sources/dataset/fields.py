"""What the columns of a manifest, or the keys of a dict, are called, and how their values are read."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from streamflow.errors import UsageError, redact

Segment = tuple[float | None, float | None, int | None, int | None]
WHOLE_VIDEO: Segment = (None, None, None, None)
SEGMENT_FIELDS = ("start", "end", "start_frame", "end_frame")


def _time_names(*words: str) -> str:
    endings = ("", "s", "sec", "secs", "seconds", "time", "times", "timesec", "timeseconds", "timestamp")
    return " ".join(f"{word}{end}" for word in words for end in endings) + "".join(f" time{word}" for word in words)


# Spelled without case or punctuation. Where a manifest has several names for one field, the earliest here counts.
_NAMES = {
    "path": "path videopath filepath filename videofile file url videourl video videoname clippath clip",
    "youtube_id": "youtubeid ytid videoid",
    "label": "label labels class classname labelname category target action classid labelid classindex",
    "start": _time_names("start", "begin"),
    "end": _time_names("end", "stop"),
    "start_frame": "startframe framestart beginframe",
    "end_frame": "endframe frameend stopframe",
}
_BOUND_WORD = re.compile(r"(?<![A-Za-z])(?:start|end|stop)(?![a-z])|^(?:Start|End|Stop)(?![a-z])")
_DECIMAL_COMMA = re.compile(r"-?[0-9]+(?:,[0-9]+)?")
_CLOCK = re.compile(r"(?:([0-9]+):)?([0-9]+):([0-5]?[0-9](?:[.,][0-9]+)?)")


@dataclass(slots=True)
class Listing:
    """The rows of one folder, manifest or list, as columns, with labels that are not yet class numbers."""

    origin: str
    paths: list[str] = field(default_factory=list)
    labels: list[Any] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    places: list[int] = field(default_factory=list)
    unit: str = "line"
    classes: tuple[str, ...] | None = None

    def add(self, place: int, path: str, label: Any = None, segment: Segment = WHOLE_VIDEO) -> None:
        self.places.append(place)
        self.paths.append(path)
        self.labels.append(label)
        self.segments.append(segment)

    def error_at(self, place: int, cause: object) -> UsageError:
        return UsageError(redact(f"{self.origin}, {self.unit} {place}: {cause}"))

    def error_in_row(self, row: int, cause: str) -> UsageError:
        if self.places:
            return self.error_at(self.places[row], cause)
        return UsageError(redact(f"{self.paths[row]}: {cause}"))


def is_field_name(name: str) -> bool:
    return any(_plain(name) in names.split() for names in _NAMES.values())


@lru_cache(maxsize=64)
def find_fields(names: tuple[Any, ...]) -> dict[str, int]:
    """Return the position among `names` of each field that they hold. Raises `ValueError`."""
    plain = [_plain(str(name)) for name in names]
    fields = {}
    for meaning, spellings in _NAMES.items():
        if spelling := next((spelling for spelling in spellings.split() if spelling in plain), None):
            if plain.count(spelling) > 1:
                raise ValueError(f"there are two columns named {names[plain.index(spelling)]!r}")
            fields[meaning] = plain.index(spelling)
    # Ignoring "start_ms" would quietly give whole videos in place of segments.
    for name in map(str, names) if fields.keys().isdisjoint(SEGMENT_FIELDS) else ():
        if _BOUND_WORD.search(name.lower() if name.isupper() else name.strip()):
            raise ValueError(
                f"{name!r} looks like a segment's bound, in an unknown unit. Use start and end (in seconds) or "
                "start_frame and end_frame, or rename it"
            )
    return fields


def read_segment(start: Any = None, end: Any = None, start_frame: Any = None, end_frame: Any = None) -> Segment:
    """Return a checked segment from texts or numbers, where None and "" mean no bound. Raises `ValueError`."""
    if type(start) is type(end) is str and start_frame == end_frame == "":  # the usual row, read three times faster
        try:
            if 0 <= (low := float(start)) < (high := float(end)) < math.inf:
                return low, high, None, None
        except ValueError:
            pass
    start_s, end_s = _read_bounds(start, end, _seconds, "")
    first, last = _read_bounds(start_frame, end_frame, _frame, "_frame")
    if (first is not None or last is not None) and (start_s is not None or end_s is not None):
        raise ValueError("the segment is given both in seconds and in frames; keep one of the two")
    return start_s, end_s, first, last


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _read_bounds(start: Any, end: Any, read: Callable[[Any, str], Any], suffix: str) -> tuple[Any, Any]:
    low = None if start is None or not str(start).strip() else read(start, "start")
    high = None if end is None or not str(end).strip() else read(end, "end")
    if high is not None and high <= (low or 0):
        raise ValueError(f"the segment is empty: end{suffix} ({high:g}) is not after start{suffix} ({low or 0:g})")
    return low, high


def _seconds(value: Any, name: str) -> float:
    try:
        seconds = float(value)
    except (TypeError, ValueError):
        seconds = _spelled_seconds(str(value).strip(), name)
    if not 0 <= seconds < math.inf or isinstance(value, bool):
        raise ValueError(f"{name} must be 0 or more seconds from the video's start, not {value!r}")
    return seconds


def _spelled_seconds(text: str, name: str) -> float:
    if clock := _CLOCK.fullmatch(text):
        return int(clock[1] or 0) * 3600 + int(clock[2]) * 60 + float(clock[3].replace(",", "."))
    if re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", text):
        readings = f"{text.replace(',', '.')} or {text.replace(',', '')}"
        raise ValueError(f"{name} {text!r} could be {readings} seconds; write one of those")
    if _DECIMAL_COMMA.fullmatch(text):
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
