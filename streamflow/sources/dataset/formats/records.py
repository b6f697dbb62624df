"""Rows that are Python or JSON values: paths, tuples and dicts, and objects with a key for each video."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from streamflow.sources.dataset.fields import (
    SEGMENT_FIELDS,
    WHOLE_VIDEO,
    Columns,
    find_fields,
    other_columns,
    path_field,
    read_segment,
    segment_of,
    some,
)
from streamflow.sources.dataset.listing import Listing
from streamflow.sources.dataset.locate import first_camera

BYTES_COLUMNS = ("video", "bytes", "video_bytes", "mp4", "webm", "mkv", "mov", "avi")
_DEEPEST = 50


def content_of(cell: Any) -> Any:
    """Return the bytes in a cell, which Hugging Face wraps in a dict, or None."""
    cell = cell.get("bytes") if isinstance(cell, dict) else cell
    return cell if isinstance(cell, bytes | bytearray | memoryview) else None


def add_record(
    listing: Listing, place: int, record: Any, columns: Columns, meta: Any = None, *, own: bool = False
) -> None:
    """Add a row: a path, `(path, label[, start, end])` or a dict. In our `own`, "label" is no column."""
    segment, label, content, by_id = WHOLE_VIDEO, None, None, False
    try:
        if columns.names and isinstance(record, tuple | list):
            record = dict(zip(columns.names, record, strict=True))
        if isinstance(record, dict | Mapping):
            names, values = tuple(record), list(record.values())
            _check_depth(values)
            fields = find_fields(names, columns.chosen or _bytes_column(record))
            if (at := path_field(fields)) is None:
                if (path := first_camera(record.get("cameras"))) is None:
                    raise ValueError(f'there is no "path" among the keys {some(names)}. Name it with columns=')
            elif (content := content_of(path := values[at])) is not None:
                path = f"{listing.origin}, {listing.unit} {place}"
            elif isinstance(path, dict):
                path = path.get("path")
            elif "path" not in fields or (columns.chosen and type(path) is int):
                path, by_id = str(path) if type(path) is int else path, "path" not in fields
            if "label" in fields:
                label, listing.label_column = values[fields["label"]], names[fields["label"]]
            if not fields.keys().isdisjoint(SEGMENT_FIELDS):
                segment = segment_of(values, names, fields, from_end=own)
            meta = {name: values[at] for name, at in other_columns(names, fields) if not (own and name == "label")} | (
                meta or {}
            )
        elif isinstance(record, tuple | list) and len(record) in (2, 4):
            path, label, *bounds = record
            segment = read_segment(*bounds) if bounds else segment
        else:
            path = record
        if isinstance(path, os.PathLike):
            path = os.fspath(path)
        if not isinstance(path, str) or not path or "\0" in path:
            raise ValueError(f"expected a path, (path, label) or a dict with a path, not {path!r:.80}")
    except ValueError as error:
        raise listing.error_at(place, error) from None
    if listing.paths and by_id != listing.by_id:
        cause = 'this row names no video, though others do. Leave it out, or pass columns={"path": "id"}'
        raise listing.error_at(place if by_id else listing.places[0], cause)
    listing.by_id = by_id
    if content is not None and listing.contents is None:
        listing.contents = [None] * len(listing.paths)
    if listing.contents is not None:
        listing.contents.append(content)
    listing.add(place, path, None if isinstance(label, str) and not label else label, segment, meta)


def _check_depth(values: list[Any]) -> None:
    """Whatever copies or sends a row goes through it by recursion."""
    for _ in range(_DEEPEST):
        if not (nested := {id(value): value for value in values if type(value) in (list, dict)}):
            return
        values = [each for value in nested.values() for each in (value.values() if type(value) is dict else value)]
    raise ValueError(f"its lists and dicts are nested more than {_DEEPEST} deep")


def _bytes_column(record: Mapping[Any, Any]) -> tuple[tuple[str, str], ...]:
    return next(((("path", name),) for name in BYTES_COLUMNS if name in record and content_of(record[name])), ())


def is_keyed(whole: Any) -> bool:
    if not isinstance(whole, dict) or not whole:
        return False
    videos = whole["database"] if isinstance(whole.get("database"), dict) else whole
    return "cameras" not in videos and all(isinstance(video, dict) for video in videos.values())


def add_keyed(listing: Listing, whole: dict[str, Any], columns: Columns) -> None:
    """Add a row for each annotation of each video, or for the whole video if it has none."""
    listing.unit = "video"
    for place, (name, video) in enumerate(whole.get("database", whole).items(), 1):
        for record in _annotations(video):
            # An address in such a file is where the video once came from.
            address = {"url": record.pop("url")} if "url" in record else None
            add_record(listing, place, record | {"path": record.get("path", name)}, columns, address)


def _annotations(video: dict[str, Any]) -> Iterator[dict[str, Any]]:
    shared = dict(video)
    notes: Sequence[Any] = []
    if isinstance(video.get("annotations"), list | dict):
        notes = [found] if isinstance(found := shared.pop("annotations"), dict) else found
    elif isinstance(spans := video.get("timestamps"), list) and isinstance(texts := video.get("sentences"), list):
        del shared["timestamps"], shared["sentences"]
        notes = [{"segment": span, "sentence": text} for span, text in zip(spans, texts, strict=True)]
    for note in notes or [{}]:
        record = shared | (note if isinstance(note, dict) else {"annotation": note})
        if isinstance(record.get("segment"), list) and len(record["segment"]) == 2:
            record["start"], record["end"] = record.pop("segment")
        yield record
