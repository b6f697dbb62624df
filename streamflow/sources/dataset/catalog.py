"""From whatever `videos` is (a file, folder, glob, manifest, table or list) to one ordered list of labelled files."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamflow.errors import UsageError, shown_url
from streamflow.sources.dataset import choice, digests, files, labels
from streamflow.sources.dataset.fields import FRAME_COLUMNS, check_columns
from streamflow.sources.dataset.formats.folders import check_against_other_splits
from streamflow.sources.dataset.formats.text import check_encoding
from streamflow.sources.dataset.gather import gather
from streamflow.sources.dataset.listing import Lazy, Listing, Options, RowMeta, joined, taken
from streamflow.sources.dataset.locate import finished_meta, with_slashes
from streamflow.video.io.inputs import StoredVideo, VideoInput, local_path
from streamflow.video.request import CAMERAS, VideoSegment


class Entry(NamedTuple):
    """One video, or one segment of it. Ends are exclusive."""

    path: str
    label: Any = None
    start_s: float | None = None
    end_s: float | None = None
    start_frame: int | None = None
    end_frame: int | None = None


@dataclass(frozen=True)
class Catalog:
    """A dataset's entries, in order, and the class name of each class number."""

    entries: Sequence[Entry] = field(repr=False)
    classes: tuple[str, ...] | None = None
    metas: Sequence[Any] | None = field(default=None, repr=False)
    contents: Sequence[Any] | None = field(default=None, repr=False)  # of the rows whose path is only a name
    weights: NDArray[np.float64] | None = field(default=None, repr=False)  # they add up to 1
    remote: bool = False
    digest: str | None = None  # of a dataset that is too large to go through
    frame_columns: tuple[str, ...] = ()  # those of the rows' other columns that decide their frames
    formerly: dict[str, Any] = field(default_factory=dict, repr=False)  # classes and labels, in a state of version 1

    def video(self, row: int, path: str) -> VideoInput:
        """Return what to open for the row that has this path."""
        content = None if self.contents is None else self.contents[row]
        return path if content is None else StoredVideo(path, content)

    def part(self, row: int, skip_frames: int = 0) -> tuple[VideoInput, VideoSegment]:
        """Return the video, and the part of it, whose length is the row's."""
        entry = self.entries[row]
        segment = VideoSegment(*entry[2:], skip_frames)
        return self.video(row, entry.path), segment if self.metas is None else segment.for_first_camera(self.metas[row])

    def refuse_unused_frame_columns(self, cure: str) -> None:
        for name in (name for name in FRAME_COLUMNS if name in self.frame_columns):
            raise UsageError(
                f"the rows have {name!r}, which this sampling would ignore. {cure}"
                f'If they don\'t name frames, pass columns={{"{name}": None}}'
            )

    def meta(self, row: int) -> Mapping[str, Any] | None:
        return None if self.metas is None else RowMeta(self.metas, row)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the files, labels and segments that stays the same when the whole dataset moves."""
        return self.digest or digests.of_rows(self.entries, self.classes)

    @cached_property
    def fingerprint_of_details(self) -> str | None:
        """The same of the rows' times, cameras and bytes. `digest` is of every cell already."""
        metas = (self.frame_columns and self.metas) or ()
        return None if self.digest else digests.of_details(self.entries, metas, self.contents or ())

    def had_fingerprint(self, saved: str) -> bool:
        """Return whether a state of version 1 could have saved this for these rows."""
        labels = [None] * len(self.entries) if "unlabelled" in self.formerly else self.formerly.get("labels")
        forms = [(self.classes, None), (self.formerly.get("classes", self.classes), labels)][: 1 + bool(self.formerly)]
        return any(
            saved == digests.of_rows(self.entries, *form, signed=signed) for form in forms for signed in (False, True)
        )


def find_videos(
    videos: Any,
    *,
    classes: labels.Classes | None = None,
    columns: Any = None,
    root: str | os.PathLike[str] | None = None,
    where: choice.Where | None = None,
    weights: choice.Weights | None = None,
    encoding: str = "utf-8",
    may_be_empty: bool = False,
) -> Catalog:
    """Return the catalog of a file, URL, folder, glob, manifest or table, or of a list of those, of tuples or of dicts.

    Class names become their positions in `classes`, which by default are the sorted names. No video is opened.
    """
    if isinstance(videos, Catalog):
        if classes is not None and labels.class_names(classes, encoding) != videos.classes:
            raise UsageError("this catalog's labels are already numbered: pass classes= to find_videos()")
        return videos
    check_encoding(encoding)
    names = None if classes is None else labels.class_names(classes, encoding)
    wanted = choice.wanted_columns(where, weights)
    options = Options(names, check_columns(columns), _checked_root(root), wanted, encoding)
    found, items = gather(videos, options)
    found = [(place, listing) for place, listing in found if listing.paths]
    listings = [listing for _, listing in found]
    if not listings:
        if may_be_empty:
            return Catalog([], names)
        raise UsageError('the list of videos is empty. If that means that all are done, pass shard_by="video"')

    for listing in listings if "label" not in dict(options.columns.chosen) else ():
        labels.drop_actions(listing)
    names, formerly = _name_classes(listings, classes, names)
    if where is not None:
        choice.check_values(listings, where)
    chosen = [None if where is None else choice.chosen_rows(listing, where) for listing in listings]
    if where is not None and not any(rows is None or len(rows) for rows in chosen):
        if may_be_empty:
            return Catalog([], names)
        raise UsageError(f"{shown_url(listings[0].origin)}: no row matches where=")
    chosen = list(map(_in_order, listings, chosen))
    # The classes are those of all rows, so that their numbers are the same in every split.
    names = names or labels.classes_of(listings)
    if names and classes is None:
        check_against_other_splits(listings, names)
    for listing, rows in zip(listings, chosen, strict=True):
        if listing.needs_labels:
            labels.require_all_labels_or_none(listing, rows)
        if names is not None:
            listing.labels = labels.class_numbers(listing, names, rows)
        listing.labels = [list(label) if type(label) is labels.Several else label for label in listing.labels]

    def of_chosen_rows(column_of: Any) -> Sequence[Any]:
        columns = zip(map(column_of, listings), chosen, strict=True)
        return joined([column if rows is None else taken(column, rows) for column, rows in columns])

    if any(listing.former_labels for listing in listings):
        written = of_chosen_rows(lambda listing: listing.former_labels or listing.label_of_each_row())
        formerly["classes"] = old = options.classes or labels.sorted_names({*filter(_is_name, written)}) or None
        numbers = {name: number for number, name in enumerate(old or ())}
        formerly["labels"] = [numbers.get(label) if _is_name(label) else label for label in written]
    shares = None
    if weights is not None:
        parts = [
            (place, listing, np.arange(len(listing.paths)) if rows is None else rows)
            for (place, listing), rows in zip(found, chosen, strict=True)
        ]
        shares = choice.row_weights(weights, parts, items)
    return Catalog(
        of_chosen_rows(_entries),
        names,
        of_chosen_rows(_metas) if any(listing.metas for listing in listings) else None,
        of_chosen_rows(_contents) if any(listing.contents for listing in listings) else None,
        shares,
        any(map(_is_remote, listings)),
        _quick_digest(listings, chosen, names),
        tuple(
            name
            for name in (*FRAME_COLUMNS, CAMERAS)
            if name not in options.columns.plain and _has_column(listings, name)
        ),
        formerly,
    )


def _in_order(listing: Listing, rows: choice.Rows | None) -> choice.Rows | None:
    if (keys := listing.sort_keys) is None:
        return rows
    return keys.argsort(kind="stable") if rows is None else rows[keys[rows].argsort(kind="stable")]


def _is_name(label: Any) -> bool:
    return isinstance(label, str)


def _has_column(listings: list[Listing], name: str) -> bool:
    """Where rows are read on demand, the first stands for all."""
    tops = (listing.metas[: None if isinstance(listing.metas, list) else 1] for listing in listings if listing.metas)
    return any(meta and name in meta and not _is_blank(meta[name]) for metas in tops for meta in metas)


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell)


def _checked_root(root: Any) -> str | None:
    if root is None:
        return None
    if not isinstance(root, str | os.PathLike):
        raise UsageError(f"root= is the folder that holds the videos, not {root!r:.80}")
    root = with_slashes(local_path(root) or os.fsdecode(root))
    if not files.is_url(root) and not os.path.isdir(root := os.path.expanduser(root)):
        raise UsageError(f"root={root!r}: there is no such folder")
    return files.as_prefix(root)


def _name_classes(
    listings: list[Listing], classes: labels.Classes | None, names: tuple[str, ...] | None
) -> tuple[tuple[str, ...] | None, dict[str, Any]]:
    """Write as names the labels that are numbers in a table of classes. Return the classes, and `Catalog.formerly`."""
    formerly: dict[str, Any] = {}
    for listing in listings:
        if listing.classes and listing.needs_labels:  # a Hugging Face dataset's own
            formerly["classes"] = names
            if names is None or set(listing.classes) <= set(names):
                labels.name_labels(listing, dict(enumerate(listing.classes)))
    if names and isinstance(classes, str | os.PathLike) and (numbered := labels.numbered_classes(names, listings)):
        formerly["classes"], names = names, labels.class_names(list(numbered.values()))
        for listing in listings:
            labels.name_labels(listing, numbered)
    if names and all([labels.label_by_folder(listing, names) for listing in listings]):  # noqa: C419  (each must run)
        formerly["unlabelled"] = True
    return names, formerly


def _entries(listing: Listing) -> Sequence[Entry]:
    if not isinstance(listing.paths, list):
        return Lazy(len(listing.paths), partial(_entry, listing.paths, listing.label_of_each_row(), listing.segments))
    rows = zip(listing.paths, listing.labels, listing.segments, strict=True)
    return [tuple.__new__(Entry, (path, label, *segment)) for path, label, segment in rows]


def _entry(paths: Sequence[str], labels: Sequence[Any], segments: Sequence[Any], row: int) -> Entry:
    return Entry(paths[row], labels[row], *segments[row])


def _metas(listing: Listing) -> Sequence[Any]:
    rows = len(listing.paths)
    return Lazy(rows, partial(finished_meta, listing.metas, listing.folder)) if listing.metas else [None] * rows


def _contents(listing: Listing) -> Sequence[Any]:
    return listing.contents or [None] * len(listing.paths)


def _is_remote(listing: Listing) -> bool:
    if listing.remote is None:
        return not listing.contents and any("://" in path and files.is_url(path) for path in listing.paths)
    return listing.remote


def _quick_digest(listings: list[Listing], chosen: list[Any], classes: tuple[str, ...] | None) -> str | None:
    if not any(listing.digest for listing in listings):
        return None
    digest = hashlib.sha256(json.dumps(classes).encode())
    for listing, rows in zip(listings, chosen, strict=True):
        digest.update((listing.digest or Catalog(_entries(listing)).fingerprint).encode())
        digest.update(b"" if rows is None else rows.astype("<i8").tobytes())
    return digest.hexdigest()[:32]
