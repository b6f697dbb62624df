"""Folders of videos, with a subfolder for each class, and Hugging Face's `videofolder` layouts around those."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from streamflow.errors import UsageError, redact
from streamflow.sources.dataset import files
from streamflow.sources.dataset.fields import WHOLE_VIDEO, some
from streamflow.sources.dataset.formats.arrow import read_parquet
from streamflow.sources.dataset.formats.manifest import read_manifest
from streamflow.sources.dataset.labels import tidy
from streamflow.sources.dataset.listing import Lazy, Listing, Options, warn

_TRAINING = ("train", "training")
_SPLITS = (*_TRAINING, "val", "valid", "validation", "dev", "test", "testing", "eval", "evaluation")
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_FILE_COLUMN = re.compile(rb"(?:video_)?file_name")


def labelled_by_folder(root: str, names: list[str]) -> Listing:
    """`names` are relative to `root`. Their first folder is the class, or else the split and then the class."""
    tops = list(map(_top, names))
    listing = Listing(root, [root + name for name in names], tops, [WHOLE_VIDEO] * len(names))
    if splits := _splits_among(tops):
        listing.labels, listing.former_labels = [_top(name.partition("/")[2]) for name in names], tops
        listing.metas = list(map({split: {"split": split} for split in splits}.get, tops))  # type: ignore[arg-type]
    elif not files.is_url(root) and os.path.basename(os.path.abspath(root)).lower() in _SPLITS and any(tops):
        listing.split_folder = os.path.abspath(root)
    return listing


def read_video_folder(root: str, names: list[str], metadata: set[str], options: Options) -> Iterator[Listing]:
    """A metadata file, in the folder or in each of its splits, says more of the videos below it."""
    whole = labelled_by_folder(root, names)
    if listing := _described(root, whole, range(len(names)), metadata, options):
        yield listing
        return
    tops = list(map(_top, names))
    rows = {split: [row for row, top in enumerate(tops) if top == split] for split in _splits_among(tops)}
    described = {split: _described(f"{root}{split}/", whole, own, metadata, options) for split, own in rows.items()}
    if not any(described.values()):
        yield whole
        return
    for split, listing in described.items():
        listing = listing or labelled_by_folder(root, [names[row] for row in rows[split]])
        listing.metas = Lazy(len(listing.paths), partial(_with_split, listing.metas, split))
        yield listing


def _described(
    folder: str, whole: Listing, rows: Sequence[int], metadata: set[str], options: Options
) -> Listing | None:
    """Return the rows of the metadata file in `folder`, if it has one. `rows` are those of `whole` that lie there."""
    for name in (folder + each for each in _METADATA):
        column = _FILE_COLUMN.search(files.read_bytes(name)) if name in metadata else None
        if column is None:  # or it is some other table
            continue
        chosen = {"path": column[0].decode(), **dict(options.columns.chosen)}
        own = options._replace(columns=options.columns._replace(chosen=tuple(chosen.items())), root=folder)
        listing = (read_parquet if name.endswith(".parquet") else read_manifest)(name, own)
        place = {os.path.normpath(whole.paths[row]): row for row in rows}
        found = [place.get(os.path.normpath(path)) for path in listing.paths]
        if unlisted := sorted(set(rows) - set(found)):
            warn(f"{name} leaves out {len(unlisted):,} of the folder's videos, such as {whole.paths[unlisted[0]]}")
        former = whole.former_labels or whole.labels
        listing.former_labels = [None if row is None else former[row] for row in found]
        if all(label is None for label in listing.labels) and any(whole.labels):
            listing.labels = [None if row is None else whole.labels[row] for row in found]
            listing.label_codes, listing.places, listing.needs_labels = None, [], False
        listing.split_folder = whole.split_folder
        listing.sort_keys = np.array([len(whole.paths) if row is None else row for row in found])  # as in any folder
        return listing
    return None


def check_against_other_splits(listings: Sequence[Listing], classes: Sequence[str]) -> None:
    """Refuse a validation folder whose class numbers would differ from those of a split beside it that is not read."""
    read = {listing.split_folder for listing in listings if listing.split_folder}
    pairs = (
        (folder, os.path.join(os.path.dirname(folder), name))
        for folder in sorted(read)
        if os.path.basename(folder).lower() not in _TRAINING
        for name in _folders_in(os.path.dirname(folder))
        if name.lower() in _SPLITS
    )
    for folder, other in (pair for pair in pairs if pair[1] not in read):
        theirs = {tidy(name): os.path.join(other, name) for name in _folders_in(other)}
        lacking = [
            name for name in sorted(theirs.keys() - set(classes)) if any(files.videos_and_frame_folders(theirs[name]))
        ]
        is_training, shared = os.path.basename(other).lower() in _TRAINING, theirs.keys() & set(classes)
        # A test split may have a folder such as "unlabelled" in place of the classes.
        if lacking and (is_training or shared):
            cause = f"{folder} has no videos of {some(lacking)}, which {other} has"
        elif is_training and (shifting := [name for name in classes[: len(shared)] if name not in shared]):
            cause = f"{folder} has videos of {some(shifting)}, which {other} lacks"
        else:
            continue
        raise UsageError(
            f"{redact(cause)}, so its class numbers would differ. "
            "Pass the same classes= for both, such as the `classes` of your training loader"
        )


def _folders_in(folder: str) -> list[str]:
    return sorted(name for name in next(os.walk(folder), ("", [], []))[1] if name[0] != ".")


def _top(name: str) -> str | None:
    return name[:slash] if (slash := name.find("/")) > 0 else None


def _splits_among(tops: list[str | None]) -> list[str]:
    distinct = dict.fromkeys(tops)
    return [top for top in distinct if top] if all(top and top.lower() in _SPLITS for top in distinct) else []


def _with_split(metas: Sequence[Any] | None, split: str, row: int) -> dict[str, Any]:
    return {"split": split, **((metas and metas[row]) or {})}
