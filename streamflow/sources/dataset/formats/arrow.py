"""Tables in Arrow's memory: Parquet files, DataFrames and Hugging Face datasets."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from streamflow.errors import UsageError, VideoError, redact, shown_url
from streamflow.sources.dataset.fields import (
    SEGMENT_FIELDS,
    WHOLE_VIDEO,
    find_fields,
    no_path_column,
    other_columns,
    path_field,
    segment_of,
)
from streamflow.sources.dataset.files import as_prefix, extension
from streamflow.sources.dataset.formats.records import BYTES_COLUMNS
from streamflow.sources.dataset.listing import Coded, Lazy, Listing, Options, shortened
from streamflow.sources.dataset.locate import first_camera, folder_of, locate, resolve
from streamflow.video.io.inputs import open_storage
from streamflow.video.io.table import ColumnCopy, bytes_of, cell_name, open_parquet

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def as_table(videos: Any) -> Any:
    """Return a DataFrame or a dataset as an Arrow table or else as dicts, and None for anything else."""
    package = type(videos).__module__.partition(".")[0]
    if package == "datasets" and isinstance(videos, dict):
        raise UsageError(f"this holds several datasets. Choose one of {shortened(list(videos))}")
    if package == "datasets" and hasattr(videos, "data"):
        return videos.with_format("arrow")[:]
    if package == "pandas" and hasattr(videos, "columns"):
        with suppress(ImportError, TypeError, ValueError, NotImplementedError):  # such as a column of Paths
            import pyarrow

            return pyarrow.Table.from_pandas(videos, preserve_index=False)
        return videos.astype(object).where(videos.notna(), None).to_dict("records")
    if package == "polars" and hasattr(videos, "columns"):
        return videos.to_arrow()
    return videos if package == "pyarrow" and hasattr(videos, "column_names") else None


def read_arrow(listing: Listing, table: Any, options: Options) -> Listing:
    """Fill `listing` from a table. Its other columns, and its videos' bytes, stay in Arrow's memory."""
    fields = _fields(listing, table.schema, options)
    filled = None
    if (at := path_field(fields)) is not None and _holds_bytes(table.schema.field(at).type):
        cells = bytes_of(table.column(at))
        listing.contents = Lazy(len(cells), partial(_buffer, cells))
        filled = cells.is_valid().to_numpy()
    _read_rows(listing, table, table.schema, fields, options, filled)
    return listing


def read_parquet_folder(folder: str, names: list[str], options: Options) -> Iterator[Listing]:
    """Read a table that is written in parts, as by Spark. A folder such as `split=train` is a column of its parts."""
    prefix = as_prefix(folder)
    # `videos.parquet/` stands where a file of that name would.
    beside = folder_of(prefix[:-1]) if extension(prefix[:-1]) == "parquet" else prefix
    for name in names:
        parts = (part.split("=", 1) for part in name.split("/")[:-1] if "=" in part)
        keys = {unquote(key): unquote(value) for key, value in parts}
        yield read_parquet(prefix + name, options, beside, keys)


def read_parquet(name: str, options: Options, folder: str | None = None, keys: dict[str, str] | None = None) -> Listing:
    try:
        import pyarrow
    except ImportError:
        raise UsageError(f"{shown_url(name)}: Parquet needs pyarrow: pip install pyarrow") from None
    folder = folder_of(name) if folder is None else folder
    listing, filled = Listing(name, folder=folder if options.root is None else options.root), None
    try:
        with closing(open_storage(name)) as storage:
            file = open_parquet(storage)
            schema, rows = file.schema_arrow, file.metadata.num_rows
            wanted = list(schema.names)
            added = {key: _partition_value(text) for key, text in (keys or {}).items() if key not in wanted}
            for key, value in added.items():
                schema = schema.append(pyarrow.field(key, pyarrow.scalar(value).type))
            fields = _fields(listing, schema, options)
            if (at := path_field(fields)) is not None and _holds_bytes(schema.field(at).type):
                column = wanted.pop(at)
                filled = ColumnCopy(storage, column).sizes() >= 0
                listing.contents = Lazy(rows, partial(cell_name, name, column))
                wanted += [f"{column}.path"] * _has_field(schema.field(at).type, "path")
            table = file.read(wanted)
            for key, value in added.items():
                table = table.append_column(key, pyarrow.repeat(value, rows))
    except VideoError as error:
        raise UsageError(str(error)) from None
    except (pyarrow.ArrowException, OSError) as error:
        raise UsageError(f"{shown_url(name)}: it can't be read as Parquet ({shortened(error)})") from None
    _read_rows(listing, table, schema, fields, options, filled)
    return listing


def _partition_value(text: str) -> int | str | None:
    return int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) else None if text == _HIVE_NULL else text


def _fields(listing: Listing, schema: Any, options: Options) -> dict[str, int]:
    chosen = dict(options.columns.chosen)
    if options.columns.names:
        raise UsageError('this table names its columns, so columns= must be a dict, such as {"path": "id"}')
    binary = [field.name for field in schema if _holds_bytes(field.type)]
    try:
        if "path" not in chosen:
            likely = [name for name in BYTES_COLUMNS if name in binary]
            if not likely and path_field(find_fields(tuple(schema.names), options.columns.chosen)) is None:
                likely = binary if len(binary) == 1 else []
            chosen |= {"path": likely[0]} if likely else {}
        fields = find_fields(tuple(schema.names), tuple(chosen.items()))
        if path_field(fields) is None and "cameras" not in schema.names:
            raise ValueError(no_path_column(schema.names))
    except ValueError as error:
        raise UsageError(f"{redact(listing.origin)}: {shortened(error)}") from None
    return fields


def _name_stored_videos(listing: Listing, table: Any, column: str, filled: NDArray[np.bool_]) -> None:
    """Name each video after its row. A Hugging Face row with a path and no bytes stands for the file at that path."""
    listing.paths = [f"{listing.origin}, row {row}" for row in range(len(filled))]
    if filled.all() or column not in table.column_names or not _has_field(table.schema.field(column).type, "path"):
        return
    cells = table.column(column)
    paths, stored = cells.flatten()[cells.type.get_field_index("path")].to_pylist(), filled.copy()
    for row in np.flatnonzero(~filled).tolist():
        listing.paths[row] = resolve(listing.folder, paths[row]) if paths[row] else listing.paths[row]
        stored[row] = not paths[row]
    listing.contents = Lazy(len(filled), partial(_content_if, stored, listing.contents))


def _content_if(stored: NDArray[np.bool_], contents: Sequence[Any], row: int) -> Any:
    return contents[row] if stored[row] else None


def _read_rows(
    listing: Listing,
    table: Any,
    schema: Any,
    fields: dict[str, int],
    options: Options,
    filled: NDArray[np.bool_] | None,
) -> None:
    """`filled` says which rows hold a video's bytes, if the column of videos can."""
    names, rows = schema.names, table.num_rows if filled is None else len(filled)
    listing.unit, listing.needs_labels, listing.places = "row", True, list(range(rows))
    at = path_field(fields)
    if filled is not None and at is not None and (filled.any() or names[at] not in table.column_names):
        _name_stored_videos(listing, table, names[at], filled)
    elif at is None:
        listing.paths = list(map(first_camera, table.column("cameras").to_pylist()))
    else:
        listing.paths, listing.by_id = table.column(names[at]).to_pylist(), "path" not in fields
        listing.contents = None
    for row, path in enumerate(listing.paths):
        if type(path) is not str or not path:
            path = path.get("path") if isinstance(path, dict) else str(path) if type(path) is int else None
            if not path:
                raise listing.error_at(row, "there is no path")
            listing.paths[row] = path

    listing.labels, listing.segments = [None] * rows, [WHOLE_VIDEO] * rows
    if "label" in fields:
        listing.label_column = names[fields["label"]]
        labels = table.column(listing.label_column).to_pylist()
        listing.labels = [None if label == "" or label != label else label for label in labels]
        if classes := _class_label_names(schema, listing.label_column):
            listing.classes = classes
    if bounds := {name: names[at] for name, at in fields.items() if name in SEGMENT_FIELDS}:
        positions, columns = {name: at for at, name in enumerate(bounds)}, list(bounds.values())
        for row, cells in enumerate(zip(*(table.column(name).to_pylist() for name in columns), strict=True)):
            try:
                listing.segments[row] = segment_of(cells, columns, positions)
            except ValueError as error:
                raise listing.error_at(row, error) from None
    if others := {name: table.column(name) for name, _ in other_columns(names, fields)}:
        listing.metas = Lazy(rows, partial(_row_of, others))
    for name in others.keys() & set(options.wanted):
        values: dict[Any, int] = {}
        with suppress(TypeError):  # lists can't be keys, and are compared row by row
            codes = [values.setdefault(cell, len(values)) for cell in others[name].to_pylist()]
            listing.coded[name] = Coded(list(values), np.array(codes, np.intp))
    if listing.contents is None:
        locate(listing, own_folder=options.root is None)


def _class_label_names(schema: Any, column: str) -> tuple[str, ...] | None:
    with suppress(LookupError, TypeError, ValueError):
        return tuple(json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"])
    return None


def _row_of(columns: dict[str, Any], row: int) -> dict[str, Any]:
    return {name: column[row].as_py() for name, column in columns.items()}


def _holds_bytes(kind: Any) -> bool:
    return str(kind) in ("binary", "large_binary", "binary_view") or _has_field(kind, "bytes")


def _has_field(kind: Any, name: str) -> bool:
    return str(kind).startswith("struct<") and kind.get_field_index(name) >= 0


def _buffer(cells: Any, row: int) -> Any:
    return cells[row].as_buffer() or b""
