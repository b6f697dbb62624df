"""Tables in Arrow's memory: Parquet files, DataFrames and Hugging Face datasets."""

import io
import json
import os
import tarfile
import uuid
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any

import numpy as np

from streamflow.errors import UsageError, VideoError, redact
from streamflow.sources.dataset.fields import (
    SEGMENT_FIELDS,
    WHOLE_VIDEO,
    find_fields,
    no_path_column,
    other_columns,
    path_field,
    segment_of,
)
from streamflow.sources.dataset.formats.records import BYTES_COLUMNS
from streamflow.sources.dataset.listing import Coded, Lazy, Listing, Options, shortened
from streamflow.sources.dataset.locate import first_camera, folder_of, locate
from streamflow.system import cache_folder
from streamflow.video.io.archive import member_name
from streamflow.video.io.inputs import open_storage
from streamflow.video.io.storage import Storage, StorageFile, digest

_UNPACKED_VERSION = 1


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
    if (at := path_field(fields)) is not None and _holds_bytes(table.schema.field(at).type):
        cells = _bytes_of(table.column(at))
        listing.contents = None if cells.null_count == len(cells) else Lazy(len(cells), partial(_buffer, cells))
    _read_rows(listing, table, table.schema, fields, options)
    return listing


def read_parquet(name: str, options: Options) -> Listing:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise UsageError(redact(f"{name}: Parquet needs pyarrow: pip install 'streamflow-video[tables]'")) from None
    listing = Listing(name, folder=folder_of(name) if options.root is None else options.root)
    try:
        with closing(open_storage(name)) as storage:
            file = pyarrow.parquet.ParquetFile(StorageFile(storage), buffer_size=2**20, pre_buffer=False)
            schema = file.schema_arrow
            fields, wanted = _fields(listing, schema, options), list(schema.names)
            if (at := path_field(fields)) is not None and _holds_bytes(schema.field(at).type):
                listing.contents = _unpacked(file, wanted[at], storage)
                if listing.contents is not None:
                    del wanted[at]
            table = file.read(wanted)
    except VideoError as error:
        raise UsageError(str(error)) from None
    except (pyarrow.ArrowException, OSError) as error:
        raise UsageError(f"{redact(name)}: it can't be read as Parquet ({shortened(error)})") from None
    _read_rows(listing, table, schema, fields, options)
    return listing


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


def _read_rows(listing: Listing, table: Any, schema: Any, fields: dict[str, int], options: Options) -> None:
    names, rows = schema.names, table.num_rows if listing.contents is None else len(listing.contents)
    listing.unit, listing.needs_labels, listing.places = "row", True, list(range(rows))
    if listing.contents is not None:
        listing.paths = [f"{listing.origin}, row {row}" for row in range(rows)]
    elif (at := path_field(fields)) is None:
        listing.paths = list(map(first_camera, table.column("cameras").to_pylist()))
    else:
        listing.paths, listing.by_id = table.column(names[at]).to_pylist(), "path" not in fields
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
    return str(kind) in ("binary", "large_binary", "binary_view") or (
        str(kind).startswith("struct<") and kind.get_field_index("bytes") >= 0
    )


def _bytes_of(column: Any) -> Any:
    return column.flatten()[column.type.get_field_index("bytes")] if str(column.type).startswith("struct") else column


def _buffer(cells: Any, row: int) -> Any:
    return cells[row].as_buffer() or b""


def _unpacked(file: Any, column: str, storage: Storage) -> list[str] | None:
    """Copy a column of videos into the cache folder once, since Parquet can only give a whole group of rows."""
    folder = cache_folder() / "tables" / digest(_UNPACKED_VERSION, storage.identity, column)
    path = folder / f"{os.path.basename(storage.name.partition('?')[0]).rpartition('.')[0]}.tar"
    if not path.exists():
        draft, any_bytes = folder / uuid.uuid4().hex, False
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tarfile.open(draft, "w") as tar:
                for row, content in enumerate(_each_video(file, column)):
                    entry, any_bytes = tarfile.TarInfo(f"{row}.mp4"), any_bytes or bool(content)
                    entry.size = len(content)
                    tar.addfile(entry, io.BytesIO(content))
            if not any_bytes:
                return None
            if not path.exists():  # another rank may have been quicker, and be reading its copy
                draft.replace(path)
        except OSError as error:
            cure = "Set STREAMFLOW_CACHE_DIR to a folder with room"
            raise UsageError(
                redact(f"{storage.name}: its videos can't be copied to {folder} ({error}). {cure}")
            ) from None
        finally:
            with suppress(OSError):
                draft.unlink()
    return [member_name(str(path), f"{row}.mp4") for row in range(file.metadata.num_rows)]


def _each_video(file: Any, column: str) -> Iterator[bytes]:
    for batch in file.iter_batches(8, columns=[column], use_threads=False):
        yield from (content or b"" for content in _bytes_of(batch.column(0)).to_pylist())
