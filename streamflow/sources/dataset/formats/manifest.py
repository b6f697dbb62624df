"""Reading a manifest file into paths, labels and segments, and writing streamflow's own."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from streamflow.errors import UsageError, redact
from streamflow.sources.dataset.fields import SEGMENT_FIELDS, Columns
from streamflow.sources.dataset.files import as_prefix, extension, is_url, read_bytes
from streamflow.sources.dataset.formats.large_table import digest_of, is_large, scan_table
from streamflow.sources.dataset.formats.records import add_keyed, add_record, is_keyed
from streamflow.sources.dataset.formats.table import find_layout, read_table
from streamflow.sources.dataset.formats.text import read_lines
from streamflow.sources.dataset.labels import type_labels
from streamflow.sources.dataset.listing import Listing, Options
from streamflow.sources.dataset.locate import folder_of, locate
from streamflow.sources.dataset.stored_values import from_stored, to_stored

OWN_MANIFEST = "manifest.jsonl"
VERSION_KEY = "streamflow_manifest"
_VERSION = 2  # version 1 tags only bytes
_META = "meta"
UNFINISHED_MANIFEST = json.dumps({VERSION_KEY: _VERSION, "unfinished": True}) + "\n"


def read_manifest(name: str, options: Options) -> Listing:
    """Return the rows of the manifest at `name`, with each path made relative to where the manifest lies."""
    try:
        return _read_manifest(name, options)
    except UsageError:
        raise
    except (ValueError, OverflowError, RecursionError) as error:  # such as a number of 5,000 digits
        raise UsageError(redact(f"{name}: the manifest can't be read ({error!s:.200})")) from None


def _read_manifest(name: str, options: Options) -> Listing:
    listing = Listing(name, folder=folder_of(name) if options.root is None else options.root, needs_labels=True)
    is_json = extension(name) in ("json", "jsonl", "ndjson")
    if not is_json and is_large(name) and scan_table(listing, options):
        type_labels(listing, options.classes)
        return listing
    lines = read_lines(name, options.encoding)
    first = next((line for line in lines if line.strip()), "")
    if re.match(r'\s*\[\s*(?:[\[{"\]]|$)', first):
        _read_json_array(listing, "\n".join(lines), options.columns)
    elif is_json or re.match(r'\s*\{\s*"', first):
        if VERSION_KEY in first or not _read_json_object(listing, lines, first, options.columns):
            _read_json_lines(listing, lines, options.columns)
    else:
        read_table(listing, lines, layout := find_layout(listing, lines, options.columns))
        listing.digest = digest_of(name, layout) if is_large(name) else None
        type_labels(listing, options.classes)
    if not listing.paths:
        raise UsageError(redact(f"{name}: the manifest lists no videos"))
    locate(listing, own_folder=options.root is None)
    return listing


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
    return name if VERSION_KEY.encode() in start else None


def manifest_text(rows: Iterable[Sequence[Any]], classes: Sequence[str] | None) -> str:
    """Return JSON Lines under a line with version and classes. A row is an entry, and perhaps then its `meta`."""
    lines = [json.dumps({VERSION_KEY: _VERSION, "classes": classes})]
    for path, label, *rest in rows:
        named = classes[label] if classes and isinstance(label, int) and label >= 0 else label
        fields = zip(("path", "label", *SEGMENT_FIELDS, _META), (path, named, *rest), strict=False)
        record = {key: value for key, value in fields if value is not None}
        try:
            record |= {_META: to_stored(record[_META])} if _META in record else {}
            lines.append(json.dumps(record, default=lambda label: label.tolist()))
        except (ValueError, AttributeError) as error:
            raise UsageError(redact(f"the row of {path} can't be stored: {error}")) from None
    return "\n".join(lines) + "\n"


def _add_own_record(listing: Listing, line: int, record: dict[str, Any], columns: Columns) -> None:
    """The other columns lie under a key of their own, so that none can be taken for a field."""
    meta = from_stored(record.pop(_META, None))
    add_record(listing, line, record, columns, meta if isinstance(meta, dict) else {}, own=True)


def _read_json_object(listing: Listing, lines: list[str], first: str, columns: Columns) -> bool:
    """Read a file that is one object with a key for each video. Return False for any other."""
    if first.rstrip().endswith("}") and sum(bool(line.strip()) for line in lines[:100]) > 1:
        return False
    try:
        whole = json.loads("\n".join(lines))
    except json.JSONDecodeError as error:
        if first.strip() == "{":
            raise listing.error_at(error.lineno, f"this is not JSON ({error.msg} at column {error.colno})") from None
        return False
    if keyed := is_keyed(whole):
        add_keyed(listing, whole, columns)
    return keyed


def _read_json_lines(listing: Listing, lines: list[str], columns: Columns) -> None:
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
        if isinstance(record, dict) and VERSION_KEY in record:
            _read_own_header(listing, number, record)
        elif isinstance(record, dict) and not listing.needs_labels:
            _add_own_record(listing, number, record, columns)
        else:
            add_record(listing, number, record, columns)


def _read_own_header(listing: Listing, line: int, header: dict[str, Any]) -> None:
    if header[VERSION_KEY] not in (1, _VERSION):
        cause = f"the manifest has version {header[VERSION_KEY]!r}, and this streamflow reads up to {_VERSION}"
        raise listing.error_at(line, cause)
    if header.get("unfinished"):
        raise listing.error_at(line, "`streamflow prepare` has not finished this folder. Run it again to go on")
    classes = header.get("classes") or []
    if not isinstance(classes, list) or not all(isinstance(name, str) for name in classes):
        raise listing.error_at(line, '"classes" must be a list of names')
    if listing.paths and listing.classes != (tuple(classes) or None):
        raise listing.error_at(line, "the classes differ from those of the rows above")
    listing.classes, listing.needs_labels = tuple(classes) or None, False


def _read_json_array(listing: Listing, text: str, columns: Columns) -> None:
    try:
        records = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # an array on each line
            return _read_json_lines(listing, text.split("\n"), columns)
        raise listing.error_at(error.lineno, f"this is not JSON ({error.msg} at column {error.colno})") from None
    listing.unit = "item"
    for number, record in enumerate(records, 1):
        add_record(listing, number, record, columns)
