"""From labels as they are written to class numbers, with nothing retyped by accident."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from decimal import Decimal
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamflow.errors import UsageError
from streamflow.sources.dataset.fields import DECIMAL_COMMA
from streamflow.sources.dataset.formats.text import read_lines
from streamflow.sources.dataset.listing import Listing, parsed, warn
from streamflow.sources.dataset.locate import with_slashes

Classes = Iterable[Any] | str | os.PathLike[str]

_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_DECIMAL = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+(?:[eE][-+]?[0-9]+)?)?")
_NO_VALUE = re.compile(r"(?i)n/?a|nan|null|none|-?inf|[-?]|#[A-Z/0]+[!?]?")
_NUMBERED_CLASS = re.compile(r"([0-9]{1,18})(?: ?[,;:] ?| )(.+)")


class Several(list[Any]):
    """The labels of a row that has several in cells of their own. Unlike in other lists, names become numbers."""


def type_labels(listing: Listing, classes: Sequence[str] | None) -> None:
    """Turn a column of text into numbers, if every label is a plainly written number and none names a class."""
    texts = {text for label in listing.labels for text in _each(label)} - {""}
    values: dict[str, Any] = {text: text for text in texts}
    if not texts or (classes and not texts.isdisjoint(classes)):
        pass
    elif all(map(_INTEGER.fullmatch, texts)):
        values = {text: int(text) for text in texts}
    elif classes:
        pass
    elif all(map(_DECIMAL.fullmatch, texts)):
        if len(set(map(float, texts))) == len(texts):  # "1.1" and "1.10" are two names
            values = {text: float(text) for text in texts}
    else:
        _question_names_among_numbers(listing, texts - {"-1"})
    listing.labels = [
        Several(map(values.get, label)) if type(label) is Several else values.get(label) for label in listing.labels
    ]


def require_all_labels_or_none(listing: Listing, chosen: NDArray[np.intp] | None) -> None:
    if not any(label is None for label in listing.labels):
        return
    used = range(len(listing.labels)) if chosen is None else _labels_used(listing, chosen)
    blank = [row for row in used if listing.labels[row] is None]
    if 0 < len(blank) < len(used):
        cause = "there is no label, though other rows have one. Write -1 for none, or leave such rows out with where="
        raise listing.error_in_row(blank[0], cause)


def drop_actions(listing: Listing) -> None:
    """A column called "action" may hold a class, or a robot's commands. Those are no labels, and stay in `meta`."""

    def is_array(label: Any) -> bool:
        if isinstance(label, str):
            return label.startswith(("[", "{")) or (isinstance(numbers := parsed(label), list) and len(numbers) > 1)
        return isinstance(label, list | tuple | Mapping) or getattr(label, "ndim", 0) > 0

    if tidy(str(listing.label_column)).casefold() == "action" and any(map(is_array, listing.labels[:100])):
        listing.former_labels, listing.label_column = listing.label_of_each_row(), "label"
        listing.labels = [None] * len(listing.labels)


def numbered_classes(lines: Sequence[str], listings: Sequence[Listing]) -> dict[int, str] | None:
    """Return the names by number, if a file of classes has lines such as `1 Archery`."""
    matches = [match for line in lines if (match := _NUMBERED_CLASS.fullmatch(line))]
    names = {int(match[1]): match[2].strip('"') for match in matches}
    if len(matches) < len(lines) or sorted(names) not in ([*range(len(lines))], [*range(1, len(lines) + 1)]):
        return None
    written = {label for listing in listings for label in listing.labels if isinstance(label, str)}
    return dict(sorted(names.items())) if set(lines).isdisjoint(map(tidy, written)) else None


def name_labels(listing: Listing, names: Mapping[int, str]) -> None:
    """Replace each label that is one of these numbers by its name."""

    def name_of(row: int, label: Any) -> Any:
        if type(label) is Several:
            return Several(name_of(row, each) for each in label)
        if type(label) is not int or label == -1:
            return label
        if label not in names:
            raise listing.error_in_row(row, f"the label {label} is not a class's number ({min(names)} to {max(names)})")
        return names[label]

    listing.labels = [name_of(row, label) for row, label in enumerate(listing.labels)]


def label_by_folder(listing: Listing, classes: tuple[str, ...]) -> bool:
    """Label the rows of a manifest that has no labels, if each video is in a folder that is named after a class."""
    if not listing.needs_labels or any(label is not None for label in listing.labels):
        return False
    if tidy(listing.paths[0].rpartition("/")[0].rpartition("/")[2]) not in classes:
        return False
    folders = [tidy(path.rpartition("/")[0].rpartition("/")[2]) for path in listing.paths]
    if found := set(folders) <= set(classes):
        listing.labels, listing.label_codes, listing.places = list(folders), None, []
    return found


def _labels_used(listing: Listing, rows: NDArray[np.intp]) -> Sequence[int]:
    codes = listing.label_codes
    return list((rows if codes is None else np.flatnonzero(np.bincount(codes[rows]))).tolist())


def _each(label: Any) -> Sequence[Any]:
    return label if type(label) is Several else (label,)


def class_names(classes: Classes, encoding: str = "utf-8") -> tuple[str, ...]:
    """Return the names in a `classes=` argument, in the order of their numbers."""
    if isinstance(classes, str | os.PathLike):
        classes = [line.strip() for line in read_lines(with_slashes(os.fspath(classes)), encoding) if line.strip()]
    elif isinstance(classes, Mapping):
        if set(classes.values()) != set(range(len(classes))):
            raise UsageError("a dict given as classes= must map the names to 0, 1, 2 and so on, with no gap")
        classes = sorted(classes, key=classes.__getitem__)
    elif isinstance(classes, Set):
        classes = sorted_names({str(name) for name in classes})
    elif not isinstance(classes, Iterable):
        raise UsageError(f"classes= must be a list of names, or a file with one on each line, not {classes!r}")
    names = tuple(tidy(str(name)) for name in classes)
    if not names:
        raise UsageError("classes= is empty")
    if len(set(names)) < len(names):
        raise UsageError(f"classes= has {Counter(names).most_common(1)[0][0]!r:.80} twice")
    return names


def classes_of(listings: Sequence[Listing]) -> tuple[str, ...] | None:
    """Return the classes that the manifests declare, or else the sorted names among the labels."""
    declared = {listing.classes for listing in listings if listing.classes}
    if len(declared) > 1:
        raise UsageError("these manifests number their classes differently: choose the numbers with classes=")
    if declared:
        return declared.pop()

    written = {
        each for listing in listings for label in listing.labels for each in _each(label) if isinstance(each, str)
    }
    names = sorted_names({tidy(name) for name in written})
    for listing in listings if names else ():
        for row, label in enumerate(listing.labels):
            if not isinstance(label, str | Several) and label is not None:
                cause = f"the label {label!r} is not a name, while others, such as {names[0]!r}, are"
                raise listing.error_in_row(row, f"{cause}. Use one kind, or number the names with classes=")
    look_alikes: dict[str, str] = {}
    for name in names:
        if (other := look_alikes.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)) != name:
            warn(f"{other!r} and {name!r} are counted as two classes. If that is right, list both in classes=")
    return names or None


def class_numbers(listing: Listing, classes: tuple[str, ...], chosen: NDArray[np.intp] | None) -> list[Any]:
    """Return the listing's labels, with each name replaced by its position in `classes`. Only chosen rows need one."""
    used = None if chosen is None else set(_labels_used(listing, chosen))
    numbers = {name: number for number, name in enumerate(classes)}
    named_by_digits = all(name.isdecimal() for name in classes)

    def number_of(row: int, label: Any) -> Any:
        if type(label) is Several:
            return [number_of(row, each) for each in label]
        if isinstance(label, str):
            if tidy(label) in numbers:
                return numbers.setdefault(label, numbers[tidy(label)])
            if label == "-1":
                return -1
        elif not isinstance(label, int | Integral) or int(label) < (0 if named_by_digits else len(classes)):
            return label
        elif str(label) in numbers and named_by_digits:
            return numbers[str(label)]
        if used is not None and row not in used:
            return None
        shown = ", ".join(map(repr, classes[:8])) + ", …" * (len(classes) > 8)
        raise listing.error_in_row(row, f"the label {label!r} is not one of the {len(classes)} classes ({shown})")

    return [
        numbers[label] if isinstance(label, str) and label in numbers else number_of(row, label)
        for row, label in enumerate(listing.labels)
    ]


def _question_names_among_numbers(listing: Listing, texts: Set[str]) -> None:
    """One stray word makes names of a whole column of numbers, and so changes them all. That is never silent."""
    words = {text for text in texts if not _DECIMAL.fullmatch(text) and not (text.isascii() and text.isdecimal())}
    if not words or (2 * len(words) > len(texts) and not all(map(DECIMAL_COMMA.fullmatch, words))):
        return
    row = next(row for row, text in enumerate(listing.labels) if not words.isdisjoint(_each(text)))
    cause = f"the label {listing.labels[row]!r} is not a plain number, while others are"
    if all(_NO_VALUE.fullmatch(word) or DECIMAL_COMMA.fullmatch(word) for word in words):
        raise listing.error_in_row(row, f"{cause}. Mend it, or list the labels in classes= if they are names")
    warn(str(listing.error_in_row(row, f"{cause}, so all are taken as names. If they are, list them in classes=")))


def tidy(name: str) -> str:
    """Return one spelling for names that look the same: macOS writes é as two characters, and web pages pad."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def sorted_names(names: Set[str]) -> tuple[str, ...]:
    names = names - {"-1"}
    # By value when all are digits, so that folders 0 to 10 get the numbers 0 to 10.
    numeric = all(name.isdecimal() for name in names)
    return tuple(sorted(names, key=(lambda name: (Decimal(name), name)) if numeric else None))
