"""The rows of one folder, manifest or table, as columns. A large one makes each cell when it is asked for."""

import json
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from streamflow.errors import UsageError, redact
from streamflow.sources.dataset.fields import WHOLE_VIDEO, Columns, Segment

T = TypeVar("T")

_LONGEST_CAUSE = 500


class Options(NamedTuple):
    """What the user has said on how to read a dataset."""

    classes: tuple[str, ...] | None = None
    columns: Columns = Columns()
    root: str | None = None  # ready for a name to be appended
    wanted: tuple[str, ...] = ()  # the columns by which rows are chosen or weighed
    encoding: str = "utf-8"


class Lazy(Sequence[T]):
    def __init__(self, length: int, get: Callable[[int], T]) -> None:
        self._rows = range(length)
        self._get = get

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, at: Any) -> Any:
        return list(map(self._get, self._rows[at])) if isinstance(at, slice) else self._get(self._rows[at])

    def __iter__(self) -> Iterator[T]:
        return map(self._get, self._rows)


def taken(column: Sequence[T], rows: NDArray[np.integer]) -> Sequence[T]:
    if isinstance(column, list):
        return [column[row] for row in rows.tolist()]
    return Lazy(len(rows), partial(_taken, column, rows))


def _taken(column: Sequence[T], rows: NDArray[np.integer], at: int) -> T:
    return column[int(rows[at])]


def joined(columns: Sequence[Sequence[T]]) -> Sequence[T]:
    if len(columns) == 1:
        return columns[0]
    if all(isinstance(column, list) for column in columns):
        return [cell for column in columns for cell in column]
    starts = [0, *accumulate(map(len, columns))]
    return Lazy(starts[-1], partial(_joined, columns, starts))


def _joined(columns: Sequence[Sequence[T]], starts: list[int], at: int) -> T:
    part = bisect_right(starts, at) - 1
    return columns[part][at - starts[part]]


class Coded(NamedTuple):
    """A column as its distinct values, and for each row the position of its own."""

    values: list[Any]
    codes: NDArray[np.integer]


@dataclass(slots=True)
class Listing:
    """Its labels are not yet class numbers. With `label_codes`, `labels` and `places` have each label just once."""

    origin: str
    paths: Any = field(default_factory=list)
    labels: list[Any] = field(default_factory=list)
    segments: Any = field(default_factory=list)
    places: list[int] = field(default_factory=list)
    unit: str = "line"
    classes: tuple[str, ...] | None = None
    label_codes: NDArray[np.integer] | None = None
    metas: Any = None  # each row's other columns, as a dict or None
    contents: Any = None  # each row's bytes or their copy on disk, where a path is only a name
    coded: dict[str, Coded] = field(default_factory=dict)  # those of `Options.wanted` that were quick to read
    label_column: str = "label"
    folder: str = ""  # that its paths are relative to
    by_id: bool = False  # its paths are ids, to be looked for
    needs_labels: bool = False  # for all rows or for none
    digest: str | None = None  # stands for the paths and segments, where those are too many to go through
    remote: bool | None = None  # likewise
    sort_keys: NDArray[np.intp] | None = None  # of each row, if they are to come in another order
    split_folder: str | None = None  # such as "/data/val", whose classes must be those of the splits beside it
    former_labels: Sequence[Any] | None = None  # of each row, as the fingerprint in a state of version 1 has them

    def add(self, place: int, path: str, label: Any = None, segment: Segment = WHOLE_VIDEO, meta: Any = None) -> None:
        if meta and self.metas is None:
            self.metas = [None] * len(self.paths)
        if self.metas is not None:
            self.metas.append(meta)
        self.places.append(place)
        self.paths.append(path)
        self.labels.append(label)
        self.segments.append(segment)

    def label_of_each_row(self) -> Sequence[Any]:
        if self.label_codes is None:
            return self.labels
        return Lazy(len(self.label_codes), partial(_taken, self.labels, self.label_codes))

    def error_at(self, place: int, cause: object) -> UsageError:
        return UsageError(f"{redact(self.origin)}, {self.unit} {place}: {shortened(cause)}")

    def error_in_row(self, row: int, cause: str) -> UsageError:
        if self.places:
            return self.error_at(self.places[row], cause)
        return UsageError(f"{redact(self.paths[row])}: {shortened(cause)}")


def shortened(cause: object) -> str:
    """Cut the middle out of a long message, which starts with what is wrong and ends with what to do."""
    text, half = redact(str(cause)), _LONGEST_CAUSE // 2
    return text if len(text) <= _LONGEST_CAUSE else f"{text[:half]} … {text[-half:]}"


def warn(message: object) -> None:
    warnings.warn(shortened(message), stacklevel=2)


class RowMeta(Mapping[str, Any]):
    """A row's other columns, which are read when they are first asked for."""

    __slots__ = ("_metas", "_row", "_values")

    def __init__(self, metas: Sequence[Any], row: int) -> None:
        self._metas, self._row = metas, row
        self._values: Mapping[str, Any] | None = None

    def _read(self) -> Mapping[str, Any]:
        if self._values is None:
            self._values = self._metas[self._row] or {}
        return self._values

    def __getitem__(self, key: str) -> Any:
        return self._read()[key]

    def __contains__(self, key: object) -> bool:
        return key in self._read()

    def __iter__(self) -> Iterator[str]:
        return iter(self._read())

    def __len__(self) -> int:
        return len(self._read())

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self._read()),)


def parsed(cell: Any) -> Any:
    """Return the list or dict that a text cell holds as JSON, or its numbers as a list, or else the cell."""
    if isinstance(cell, str):
        try:
            if cell.lstrip().startswith(("[", "{")):
                return json.loads(cell)
            return [int(word) if word.isdecimal() else float(word) for word in cell.replace(",", " ").split()] or None
        except (ValueError, RecursionError):
            pass
    return cell
