"""Whether an item is the one that the oracle expects."""

import numpy as np

import streamflow as sf
from tests.chains.samples import CHOSEN, is_array, is_clips, is_depth, split, take_rows

IGNORED_LABEL = -100
SHARED = ("frames", "times", "indices", "valid", "first", "last", "extras", "meta")
FIELDS = {
    sf.Clip: (*SHARED, "path", "video_id", "label"),
    sf.Batch: (*SHARED, "paths", "video_ids", "labels", "layout"),
}
FACTS = ("extras/view", "extras/scale", "extras/offset")  # each stage that writes them has its own type of number
MODEL_RESULTS = ("result", "score", CHOSEN)
LEVELS = 2.5  # of 255: how far a scaler may be from the oracle's, in the median of each frame


def leaves(value, where=""):
    """Return every array and plain value in an item, by its path."""
    if type(value) in FIELDS:
        parts = {field: getattr(value, field) for field in FIELDS[type(value)]}
    elif isinstance(value, dict | tuple | list):
        parts = value if isinstance(value, dict) else dict(enumerate(value))
    else:
        return {where: value}
    found = {where: type(value).__name__}
    for key, part in parts.items():
        found |= leaves(part, f"{where}/{key}")
    return found


def form(value, *, sized_below=99):
    """Of an array with `sized_below` axes or more, only their number counts."""
    return {where: _form_of_leaf(where, leaf, sized_below) for where, leaf in leaves(value).items()}


def _form_of_leaf(where, leaf, sized_below):
    if where.endswith(FACTS):
        return f"numbers {tuple(np.shape(leaf))}"
    if not is_array(leaf):
        return type(leaf).__name__
    return f"{type(leaf).__name__} {leaf.dtype} {tuple(leaf.shape) if leaf.ndim < sized_below else leaf.ndim}"


def check_form(item, sample, line):
    """Where the forms of real items differ, padding may have that of any."""

    def parts(value):
        unsized = 1 if "lengths" in line.steps[0].options else 3
        found = form(value, sized_below=99 if line.one_size or sample.all_real else unsized).items()
        return {part for part in found if sample.all_real or f"/{CHOSEN}" not in part[0]}

    got, wanted, what = parts(item), parts(sample.value), "an item" if sample.real else "padding"
    assert got == wanted, f"{what} has another form: {sorted(got - wanted)} in place of {sorted(wanted - got)}"


def check_values(item, expected, *, exact, ignore=()):
    wanted = leaves(expected)
    for where, leaf in leaves(item).items():
        if where.endswith(ignore):
            continue
        if not is_array(leaf) and not isinstance(leaf, float | np.floating):
            assert leaf == wanted[where], f"wrong value: {where} is {leaf!r}, not {wanted[where]!r}"
            continue
        got = np.asarray(leaf)
        error = np.abs(got.astype(float) - np.asarray(wanted[where]))
        by_nearest = where.endswith("/depth") and is_depth(got, wanted[where.replace("extras/depth", "frames")])
        if got.ndim >= 3 and not exact and not by_nearest:
            median = np.median(error, axis=(-3, -2, -1)).max()
            level = {"uint8": 1, "uint16": 257}.get(got.dtype.name, 1 / 127)
            assert median <= LEVELS * level, f"wrong pixels: {where} is off by {median}"
        else:
            most = 0.03 if where.endswith(MODEL_RESULTS) and not exact else 1e-4
            shown = f"is off by {error.max()}" if got.ndim >= 3 else f"is {got.tolist()}, not {wanted[where]}"
            assert error.max() <= most, f"wrong {'pixels' if got.ndim >= 3 else 'value'}: {where} {shown}"


def check_marks(item, sample, expected):
    if isinstance(item, sf.Clip | sf.Batch):
        assert np.array_equal(item.last, expected.last), f"padding has last={item.last}"
        assert not item.valid.any(), "padding has valid frames"
        label = item.label if isinstance(item, sf.Clip) else item.labels
        assert label is None or np.all(np.asarray(label) == IGNORED_LABEL), f"padding has the label {label}"
    else:
        parts = [np.asarray(leaf) for leaf in leaves(item).values() if not isinstance(leaf, str | None)]
        assert not any((part == IGNORED_LABEL).any() for part in parts), "a repeat has a label that was made up"
        for picture in (part for part in parts if part.ndim >= 3):
            is_flat = len(np.unique(picture)) <= picture.shape[-1]
            assert is_flat if sample.own_padding else picture.any(), "this is no repeat, nor the user's padding"


def as_delivered(sample):
    """Return the sample without the rows that its batch leaves out."""
    rows = [at for at, member in enumerate(sample.members or ()) if not member.left_out]
    if len(rows) == len(sample.members or ()):
        return sample
    return sample.but(value=take_rows(sample.value, rows), members=tuple(sample.members[row] for row in rows))


def check_item(item, sample, line, ignore=()):
    if sample.members and not sample.real and not is_clips(sample.value):  # a repeat of a batch of any length
        assert type(item) is type(sample.value)
        return
    sample = as_delivered(sample)
    check_form(item, sample, line)
    _check_content(item, sample, sample.value, exact=line.exact_pixels, ignore=ignore)


def _check_content(item, sample, expected, **options):
    if sample.members is not None:
        count = len(sample.members)
        for row, member, wanted in zip(split(item, count), sample.members, split(expected, count), strict=True):
            _check_content(row, member, wanted, **options)
    elif sample.real:
        check_values(item, expected, **options)
    else:
        check_marks(item, sample, expected)
