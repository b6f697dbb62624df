"""`where=` and `weights=`: which rows are read, and how often."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamflow.errors import UsageError, redact
from streamflow.sources.dataset.fields import some
from streamflow.sources.dataset.listing import Coded, Listing

Where = Mapping[str, Any] | Callable[[dict[str, Any]], Any]
Weights = str | Sequence[float] | NDArray[Any]
Rows = NDArray[np.intp]

BALANCED = "balanced"


def wanted_columns(where: Where | None, weights: Weights | None) -> tuple[str, ...]:
    if where is not None and not isinstance(where, Mapping) and not callable(where):
        raise UsageError('where= is a dict such as {"split": "train"}, or a function of a row')
    return (*(where if isinstance(where, Mapping) else ()), *([weights] if isinstance(weights, str) else ()))


def column(listing: Listing, name: str) -> Coded:
    """Return a column of a listing, with labels as they are written."""
    rows = np.arange(len(listing.paths))
    names = [listing.label_column, *((listing.metas and listing.metas[0]) or ())]
    if name not in names:
        name = next((each for each in names if str(each).casefold() == str(name).casefold()), name)
    if name in listing.coded:
        return listing.coded[name]
    if name in ("label", listing.label_column):
        return Coded(listing.labels, rows if listing.label_codes is None else listing.label_codes)
    if name == "path":
        return Coded(list(listing.paths), rows)
    metas = [meta or {} for meta in listing.metas or ()]
    if len(rows) and not any(name in meta for meta in metas):
        known = some(list(dict.fromkeys(["path", "label", *(metas[0] if metas else ())])))
        raise UsageError(redact(f"{listing.origin}: there is no column {name!r:.80}, only {known}"))
    return Coded([meta.get(name) for meta in metas], rows)


def chosen_rows(listing: Listing, where: Where) -> Rows:
    if not isinstance(where, Mapping):
        metas = listing.metas or [None] * len(listing.paths)
        rows = zip(listing.paths, listing.label_of_each_row(), metas, strict=True)
        return np.flatnonzero(
            [bool(where({**(meta or {}), "path": path, "label": label})) for path, label, meta in rows]
        )
    keep = np.ones(len(listing.paths), bool)
    for name, wanted in where.items():
        values, codes = column(listing, name)
        keep &= np.array(list(map(_test(wanted), values)), bool)[codes]
    return np.flatnonzero(keep)


def check_values(listings: Sequence[Listing], where: Where) -> None:
    """Refuse a value that no row has, which is most likely misspelt."""
    for name, wanted in where.items() if isinstance(where, Mapping) else ():
        cells = [cell for listing in listings for cell in column(listing, name).values]
        members = [each for cell in cells for each in (cell if isinstance(cell, list) else [cell])]
        texts, numbers = set(map(_text, members)), {each for each in members if isinstance(each, int | float)}
        for value in () if callable(wanted) else _choices(wanted):
            if texts.isdisjoint(_spellings(value)) and not (isinstance(value, int | float) and value in numbers):
                seen = some(list(dict.fromkeys(map(str, cells))))
                cause = f"no row matches {value!r:.80} in where=. The column {name!r} has {seen}"
                raise UsageError(redact(f"{listings[0].origin}: {cause}"))


def _choices(wanted: Any) -> list[Any]:
    wanted = wanted.tolist() if hasattr(wanted, "tolist") else wanted
    return list(wanted) if isinstance(wanted, Collection) and not isinstance(wanted, str | bytes) else [wanted]


def _text(cell: Any) -> str:
    return "" if cell is None else str(cell)


def _spellings(value: Any) -> set[str]:
    text = _text(value)
    return {text, text.lower(), text.upper()} if isinstance(value, bool) else {text}


def _test(wanted: Any) -> Callable[[Any], bool]:
    """A text cell is compared as text, so that `1` finds a CSV's "1", and `True` its "true"."""
    if callable(wanted):
        return lambda cell: bool(wanted(cell))
    choices = _choices(wanted)
    texts = {text for each in choices for text in _spellings(each)}
    numbers = {each for each in choices if isinstance(each, int | float)}

    def matches(cell: Any) -> bool:
        if isinstance(cell, list):
            return any(map(matches, cell))
        return _text(cell) in texts or (isinstance(cell, int | float) and cell in numbers)

    return matches


def row_weights(weights: Weights, parts: Sequence[tuple[int, Listing, Rows]], items: int | None) -> NDArray[np.float64]:
    """Return each chosen row's share of the draws. A part is a list item's position, its listing and its rows."""
    counts = [len(rows) for _, _, rows in parts]
    try:
        if isinstance(weights, str) and weights == BALANCED:
            found = _balanced(parts)
        elif isinstance(weights, str):
            columns = [(column(listing, weights), rows) for _, listing, rows in parts]
            found = np.concatenate([_numbers(values, codes[rows]) for (values, codes), rows in columns])
        elif (given := np.array(weights, float, ndmin=1)).shape == (items,):
            item = np.concatenate([_items_of(place, listing)[rows] for place, listing, rows in parts])
            found = given[item] / np.bincount(item)[item]
        elif given.shape == (sum(counts),):
            found = given
        else:
            also = "" if items is None else f", or for each of the list's {items:,} items"
            raise UsageError(
                f"weights= has {len(given):,} numbers. Give one for each of the {sum(counts):,} rows{also}"
            )
    except UsageError:
        raise
    except (TypeError, ValueError) as error:
        raise UsageError(f'weights= is "balanced", a column of numbers or a list of them ({error!s:.100})') from None
    if not (found >= 0).all() or not 0 < found.sum() < np.inf:
        raise UsageError("weights= must be finite, none below 0, and not all 0")
    return np.asarray(found / found.sum())


def _numbers(values: list[Any], codes: NDArray[np.integer]) -> NDArray[np.float64]:
    numbers, used = np.zeros(len(values)), np.unique(codes)
    if any(values[code] in (None, "") for code in used.tolist()):
        raise UsageError("the column that weights= names has blank cells. Give those rows a weight, which may be 0")
    numbers[used] = [float(values[code]) for code in used.tolist()]
    return numbers.take(codes)


def _items_of(place: int, listing: Listing) -> Rows:
    return np.array(listing.places, np.intp) if place < 0 else np.full(len(listing.paths), place)


def _balanced(parts: Sequence[tuple[int, Listing, Rows]]) -> NDArray[np.float64]:
    """Give every class the same share. A row with several labels has the mean of their weights."""
    numbers: dict[Any, int] = {}
    codes = []
    for _, listing, rows in parts:
        keys = [tuple(label) if isinstance(label, list) else label for label in listing.labels]
        own = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.intp)
        codes.append(own[rows if listing.label_codes is None else listing.label_codes[rows]])
    if list(numbers) == [None] or any(isinstance(key, float) for key in numbers):
        raise UsageError('weights="balanced" needs labels that are classes')
    code = np.concatenate(codes)
    members = [key if isinstance(key, tuple) and key else (key,) for key in numbers]
    sizes: dict[Any, int] = {}
    for labels, count in zip(members, np.bincount(code, minlength=len(members)).tolist(), strict=True):
        for label in labels:
            sizes[label] = sizes.get(label, 0) + count
    shares = [sum(1 / max(1, sizes[label]) for label in labels) / len(labels) for labels in members]
    return np.asarray(np.take(shares, code))
