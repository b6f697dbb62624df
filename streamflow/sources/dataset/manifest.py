"""Reading a manifest file into paths, labels and segments, and writing streamflow's own."""

import json
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from streamflow.errors import UsageError, redact
from streamflow.sources.dataset.fields import (
    SEGMENT_FIELDS,
    WHOLE_VIDEO,
    Listing,
    find_fields,
    read_segment,
)
from streamflow.sources.dataset.files import (
    as_prefix,
    extension,
    is_http,
    is_url,
    is_video_name,
    read_bytes,
    read_lines,
    videos_in,
)
from streamflow.sources.dataset.labels import require_all_labels_or_none, type_labels
from streamflow.sources.dataset.table import read_table

OWN_MANIFEST = "manifest.jsonl"
_VERSION_KEY = "streamflow_manifest"
_VERSION = 1
UNFINISHED_MANIFEST = json.dumps({_VERSION_KEY: _VERSION, "unfinished": True}) + "\n"


def read_manifest(name: str, classes: Sequence[str] | None = None) -> Listing:
    """Return the rows of the manifest at `name`, with each path made relative to where the manifest lies."""
    try:
        return _read_manifest(name, classes)
    except UsageError:
        raise
    except (ValueError, OverflowError, RecursionError) as error:  # such as a number of 5,000 digits
        raise UsageError(redact(f"{name}: the manifest can't be read ({error!s:.200})")) from None


def _read_manifest(name: str, classes: Sequence[str] | None) -> Listing:
    listing = Listing(name)
    lines = read_lines(name)
    first = next((line for line in lines if line.strip()), "")
    by_id = False
    if re.match(r'\s*\[\s*(?:[\[{"\]]|$)', first):
        _read_json_array(listing, "\n".join(lines))
    elif extension(name) in ("json", "jsonl", "ndjson") or re.match(r'\s*\{\s*"', first):
        _read_json_lines(listing, lines)
    else:
        by_id = read_table(listing, lines)
        require_all_labels_or_none(listing)
        type_labels(listing, classes)
    if _VERSION_KEY not in first:
        require_all_labels_or_none(listing)
    if not listing.paths:
        raise UsageError(redact(f"{name}: the manifest lists no videos"))
    _locate(listing, by_id=by_id)
    return listing


def add_record(listing: Listing, place: int, record: Any) -> None:
    """Add a row that is given as a path, as `(path, label[, start, end])` or as a dict."""
    try:
        if isinstance(record, dict | Mapping):
            fields, values = find_fields(tuple(record)), list(record.values())
            if "path" not in fields:
                raise ValueError(f'there is no "path" among the keys {list(record)}')
            path = values[fields["path"]]
            label = values[fields["label"]] if "label" in fields else None
            has_bounds = len(fields) > 1 + ("label" in fields)
            bounds = [values[fields[name]] if name in fields else None for name in SEGMENT_FIELDS] if has_bounds else []
        elif isinstance(record, tuple | list) and len(record) in (2, 4):
            path, label, *bounds = record
        else:
            path, label, bounds = record, None, []
        if isinstance(path, os.PathLike):
            path = os.fspath(path)
        if not isinstance(path, str) or not path or "\0" in path:
            raise ValueError(f"expected a path, (path, label) or a dict with a path, not {path!r:.80}")
        label = None if isinstance(label, str) and not label else label
        listing.add(place, path, label, read_segment(*bounds) if bounds else WHOLE_VIDEO)
    except ValueError as error:
        raise listing.error_at(place, error) from None


def own_manifest_in(folder: str) -> str | None:
    """Return the manifest that `streamflow prepare` left in `folder`, if there is one."""
    name = as_prefix(folder) + OWN_MANIFEST
    try:
        if is_url(name):
            start = read_bytes(name)[:64]
        else:
            with open(name, "rb") as file:
                start = file.read(64)
    except (OSError, UsageError):
        return None
    return name if _VERSION_KEY.encode() in start else None


def manifest_text(rows: Iterable[Sequence[Any]], classes: Sequence[str] | None) -> str:
    """Return JSON Lines for rows of path, label and the four segment bounds, under a line with version and classes."""
    lines = [json.dumps({_VERSION_KEY: _VERSION, "classes": classes})]
    for path, label, *bounds in rows:
        named = classes[label] if classes and isinstance(label, int) and label >= 0 else label
        record = zip(("path", "label", *SEGMENT_FIELDS), (path, named, *bounds), strict=True)
        lines.append(json.dumps({key: value for key, value in record if value is not None}))
    return "\n".join(lines) + "\n"


def _read_json_lines(listing: Listing, lines: list[str]) -> None:
    decode = json.JSONDecoder().raw_decode
    for number, line in enumerate(lines, 1):
        line = line.strip()
        if not line or line.startswith(("#", "//")):
            continue
        try:
            record, end = decode(line)
            if line[end:] not in ("", ","):
                raise json.JSONDecodeError("Extra data", line, end)
        except json.JSONDecodeError as error:
            cause = f"this is not one JSON value on one line ({error.msg} at column {error.colno})"
            raise listing.error_at(number, cause) from None
        if isinstance(record, dict) and _VERSION_KEY in record:
            _read_own_header(listing, number, record)
        else:
            add_record(listing, number, record)


def _read_own_header(listing: Listing, line: int, header: dict[str, Any]) -> None:
    if header[_VERSION_KEY] != _VERSION:
        cause = f"the manifest has version {header[_VERSION_KEY]!r}, and this streamflow reads version {_VERSION}"
        raise listing.error_at(line, cause)
    if header.get("unfinished"):
        raise listing.error_at(line, "`streamflow prepare` has not finished this folder. Run it again to go on")
    classes = header.get("classes") or []
    if not isinstance(classes, list) or not all(isinstance(name, str) for name in classes):
        raise listing.error_at(line, '"classes" must be a list of names')
    if listing.paths and listing.classes != (tuple(classes) or None):
        raise listing.error_at(line, "the classes differ from those of the rows above")
    listing.classes = tuple(classes) or None


def _read_json_array(listing: Listing, text: str) -> None:
    try:
        records = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # an array on each line
            return _read_json_lines(listing, text.split("\n"))
        raise listing.error_at(error.lineno, f"this is not JSON ({error.msg} at column {error.colno})") from None
    listing.unit = "item"
    for number, record in enumerate(records, 1):
        add_record(listing, number, record)


def _locate(listing: Listing, *, by_id: bool) -> None:
    """Replace each path as written by the path of its file. Ordinary rows cost no look at the disk."""
    origin = listing.origin.partition("?")[0] if is_http(listing.origin) else listing.origin
    folder = origin[: origin.replace(os.sep, "/").rfind("/") + 1]
    local = not is_url(folder)
    if by_id:
        return _locate_by_stem(listing, range(len(listing.paths)), folder, by_id=True)
    site = "/".join(folder.split("/")[:3]) if is_http(folder) else ""
    paths, unnamed = listing.paths, []
    for row, path in enumerate(paths):
        if "://" in path and is_url(path):
            continue
        if path.startswith("~/"):
            path = os.path.expanduser(path)
        located = site + path if path[0] == "/" or (os.name == "nt" and os.path.isabs(path)) else folder + path
        if "\\" in path or not path.isascii():
            located = _respell(located) if local else located.replace("\\", "/")
        if not (is_video_name(path) or not local or os.path.isfile(located)):
            unnamed.append(row)
        else:
            paths[row] = located
    if unnamed:
        _locate_by_stem(listing, unnamed, folder, by_id=False)


def _respell(path: str) -> str:
    """Return the spelling under which a path from Windows or macOS exists here."""
    forward = path.replace("\\", "/")
    spellings = (path, forward, unicodedata.normalize("NFC", forward), unicodedata.normalize("NFD", forward))
    return next(filter(os.path.lexists, spellings), forward)


def _locate_by_stem(listing: Listing, rows: Sequence[int], folder: str, *, by_id: bool) -> None:
    """Find the files of rows that give an id, or a name with no extension."""
    if len(rows) < len(listing.paths) / 2:
        for row in rows:
            if not re.fullmatch(r"\w{1,5}", extension(name := listing.paths[row])):
                raise listing.error_in_row(row, f"{name!r} is not a file, nor the name of a video")
            listing.paths[row] = os.path.join(folder, name)
        return

    if not is_url(folder) and os.path.basename(os.path.abspath(folder)).lower() == "annotations":
        folder = as_prefix(os.path.dirname(os.path.abspath(folder)))
    files: dict[str, str] = {}
    twins: dict[str, str] = {}
    for name in [] if is_http(folder) else videos_in(folder):
        stem = name[: name.rfind(".")]
        short = stem[stem.rfind("/") + 1 :]
        if files.setdefault(short, name) is not name:
            twins[short] = name
        if not by_id:
            files.setdefault(stem, name)

    found, first_name = 0, ""
    for row in rows:
        name = stem = listing.paths[row]
        start_s, end_s = listing.segments[row][:2]
        if by_id and start_s is not None and end_s is not None:
            # Kinetics' downloads are already cut to the segment, and say so in their names.
            trimmed = f"{name}_{int(start_s):06d}_{int(end_s):06d}"
            if trimmed in files or name not in files:
                stem, listing.segments[row] = trimmed, WHOLE_VIDEO
        if stem in twins and not os.path.samefile(folder + files[stem], folder + twins[stem]):
            raise listing.error_in_row(row, f"{name!r} could be {files[stem]} or {twins[stem]}. List the full paths")
        found += stem in files
        first_name = first_name or stem
        listing.paths[row] = folder + (files.get(stem) or (f"{stem}.mp4" if by_id else stem))
    if not found:
        cause = f"no video named {first_name!r} is under {folder or './'}, nor are those of the other rows"
        raise listing.error_in_row(rows[0], f"{cause}. Keep the manifest in a folder that holds the videos")
