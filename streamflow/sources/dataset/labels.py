"""From labels as they are written to class numbers, with nothing retyped by accident."""

import os
import re
import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Sequence, Set
from numbers import Integral
from typing import Any

from streamflow.errors import UsageError, redact
from streamflow.sources.dataset.fields import Listing
from streamflow.sources.dataset.files import read_lines

Classes = Iterable[Any] | str | os.PathLike[str]

_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_DECIMAL = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+(?:[eE][-+]?[0-9]+)?)?")
_DECIMAL_COMMA = re.compile(r"-?[0-9]+(?:,[0-9]+)?")
_NO_VALUE = re.compile(r"(?i)n/?a|nan|null|none|-?inf|[-?]|#[A-Z/0]+[!?]?")


def type_labels(listing: Listing, classes: Sequence[str] | None) -> None:
    """Turn a column of text into numbers, if every label is a plainly written number and none names a class."""
    texts = set(listing.labels)
    values: dict[str, Any]
    if texts <= {""}:
        values = {"": None}
    elif classes and not texts.isdisjoint(classes):
        return
    elif all(map(_INTEGER.fullmatch, texts)):
        values = {text: int(text) for text in texts}
    elif classes:
        return
    elif all(map(_DECIMAL.fullmatch, texts)):
        values = {text: float(text) for text in texts}
        if len(set(values.values())) < len(texts):  # "1.1" and "1.10" are two names
            return
    else:
        return _question_names_among_numbers(listing, texts - {"-1"})
    listing.labels = [values[text] for text in listing.labels]


def require_all_labels_or_none(listing: Listing) -> None:
    blank = [row for row, label in enumerate(listing.labels) if label is None or label == ""]
    if 0 < len(blank) < len(listing.labels):
        raise listing.error_in_row(blank[0], "there is no label, though other rows have one. Write -1 for none")


def class_names(classes: Classes) -> tuple[str, ...]:
    """Return the names in a `classes=` argument, in the order of their numbers."""
    if isinstance(classes, str | os.PathLike):
        classes = [line.strip() for line in read_lines(os.fspath(classes)) if line.strip()]
    elif isinstance(classes, Mapping):
        if set(classes.values()) != set(range(len(classes))):
            raise UsageError("a dict given as classes= must map the names to 0, 1, 2 and so on, with no gap")
        classes = sorted(classes, key=classes.__getitem__)
    elif isinstance(classes, Set):
        classes = _sorted_names({str(name) for name in classes})
    elif not isinstance(classes, Iterable):
        raise UsageError(f"classes= must be a list of names, or a file with one on each line, not {classes!r}")
    names = tuple(_tidy(str(name)) for name in classes)
    if not names:
        raise UsageError("classes= is empty")
    if len(set(names)) < len(names):
        raise UsageError(f"classes= has {next(name for name in names if names.count(name) > 1)!r} twice")
    return names


def classes_of(listings: Sequence[Listing]) -> tuple[str, ...] | None:
    """Return the classes that the manifests declare, or else the sorted names among the labels."""
    declared = {listing.classes for listing in listings if listing.classes}
    if len(declared) > 1:
        raise UsageError("these manifests number their classes differently: choose the numbers with classes=")
    if declared:
        return declared.pop()

    written = {label for listing in listings for label in listing.labels if isinstance(label, str)}
    names = _sorted_names({_tidy(name) for name in written})
    for listing in listings if names else ():
        for row, label in enumerate(listing.labels):
            if not isinstance(label, str) and label is not None:
                cause = f"the label {label!r} is not a name, while others, such as {names[0]!r}, are"
                raise listing.error_in_row(row, f"{cause}. Use one kind, or number the names with classes=")
    look_alikes: dict[str, str] = {}
    for name in names:
        if (other := look_alikes.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)) != name:
            _warn(f"{other!r} and {name!r} are counted as two classes. If that is right, list both in classes=")
    return names or None


def class_numbers(listing: Listing, classes: tuple[str, ...]) -> list[Any]:
    """Return the listing's labels, with each name replaced by its position in `classes`."""
    numbers = {name: number for number, name in enumerate(classes)}
    named_by_digits = all(name.isdecimal() for name in classes)

    def number_of(row: int, label: Any) -> Any:
        if isinstance(label, str):
            if _tidy(label) in numbers:
                return numbers.setdefault(label, numbers[_tidy(label)])
            if label == "-1":
                return -1
        elif not isinstance(label, int | Integral) or int(label) < (0 if named_by_digits else len(classes)):
            return label
        elif str(label) in numbers and named_by_digits:
            return numbers[str(label)]
        shown = ", ".join(map(repr, classes[:8])) + ", …" * (len(classes) > 8)
        raise listing.error_in_row(row, f"the label {label!r} is not one of the {len(classes)} classes ({shown})")

    return [
        numbers[label] if isinstance(label, str) and label in numbers else number_of(row, label)
        for row, label in enumerate(listing.labels)
    ]


def _question_names_among_numbers(listing: Listing, texts: Set[str]) -> None:
    """One stray word makes names of a whole column of numbers, and so changes them all. That is never silent."""
    words = {text for text in texts if not _DECIMAL.fullmatch(text) and not (text.isascii() and text.isdecimal())}
    if not words or (2 * len(words) > len(texts) and not all(map(_DECIMAL_COMMA.fullmatch, words))):
        return
    row = next(row for row, text in enumerate(listing.labels) if text in words)
    cause = f"the label {listing.labels[row]!r} is not a plain number, while others are"
    if all(_NO_VALUE.fullmatch(word) or _DECIMAL_COMMA.fullmatch(word) for word in words):
        raise listing.error_in_row(row, f"{cause}. Mend it, or list the labels in classes= if they are names")
    _warn(str(listing.error_in_row(row, f"{cause}, so all are taken as names. If they are, list them in classes=")))


def _tidy(name: str) -> str:
    """Return one spelling for names that look the same: macOS writes é as two characters, and web pages pad."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def _sorted_names(names: Set[str]) -> tuple[str, ...]:
    names = names - {"-1"}
    # By value when all are digits, so that folders 0 to 10 get the numbers 0 to 10.
    numeric = all(name.isdecimal() for name in names)
    return tuple(sorted(names, key=(lambda name: (int(name), name)) if numeric else None))


def _warn(message: str) -> None:
    warnings.warn(redact(message), stacklevel=2)
