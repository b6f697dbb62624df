"""A large text table, checked with pyarrow and left on disk. Only where each row starts, and its label, are kept.

It bears on speed alone: without pyarrow, or at anything unusual, the table is read row by row.
"""

import codecs
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from streamflow.errors import UsageError, VideoError
from streamflow.sources.dataset.fields import SEGMENT_FIELDS, Segment
from streamflow.sources.dataset.files import VIDEO_EXTENSIONS, is_url
from streamflow.sources.dataset.formats.table import Layout, RowReader, find_layout, has_open_quote
from streamflow.sources.dataset.formats.text import lines_of, visible
from streamflow.sources.dataset.listing import Coded, Lazy, Listing, Options
from streamflow.sources.dataset.locate import resolve
from streamflow.video.io.storage import CHANGED, LocalFile

LEAST_BYTES = 8 * 2**20
_BLOCK_BYTES = 2**20
_TOP_BYTES = 2**16  # in which the header lies
_VIDEO_NAME = rf"(?i)\.(?:{'|'.join(sorted(VIDEO_EXTENSIONS))})$"

Numbers = NDArray[np.int64]


class _Unusual(Exception):
    pass


def is_large(name: str) -> bool:
    return not is_url(name) and os.path.isfile(name) and os.path.getsize(name) >= LEAST_BYTES


def digest_of(name: str, layout: Layout) -> str:
    """Return what stands for the rows in a fingerprint. It is the same however they are read."""
    return _pass_over(name, layout).digest


def scan_table(listing: Listing, options: Options) -> bool:
    """Fill `listing`, with labels as text, or return False and leave it as it is."""
    try:
        _scan(listing, options)
    except (_Unusual, ImportError, OSError, ValueError, VideoError):  # pyarrow's errors are among these
        return False
    return True


class _Lines(NamedTuple):
    starts: Numbers  # of each line from the first row on, and then the end of the file
    digest: str


def _pass_over(name: str, layout: Layout) -> _Lines:
    checksum, last = xxhash.xxh3_128(), b"\n"
    with open(name, "rb") as file:
        file.seek(offset := _first_row(name, layout))
        starts = [np.array([offset])]
        while data := file.read(_BLOCK_BYTES):
            checksum.update(data)
            starts.append(np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + (offset + 1))
            offset, last = offset + len(data), data
    if not last.endswith(b"\n"):
        checksum.update(b"\n")
        starts.append(np.array([offset]))
    return _Lines(np.concatenate(starts), f"{checksum.hexdigest()} {sorted(layout.fields.items())}")


def _first_row(name: str, layout: Layout) -> int:
    with open(name, "rb") as file:
        marked = file.peek(3).startswith(codecs.BOM_UTF8)
        return sum(len(file.readline()) for _ in range(layout.first_line)) or 3 * marked


def _scan(listing: Listing, options: Options) -> None:
    import pyarrow

    name = listing.origin
    storage = LocalFile(name)
    top = storage.read(0, _TOP_BYTES).rpartition(b"\n")[0] + b"\n"
    lines = lines_of(top, name, options.encoding)
    layout = find_layout(listing, lines, options.columns)
    reader, width = RowReader(layout), len(layout.names)
    if codecs.lookup(options.encoding).name != "utf-8" or len(lines) != top.count(b"\n") + 1 or b"\0" in top:
        raise _Unusual
    if "path" not in layout.fields or layout.has_rest or layout.first_line >= len(lines) - 1:
        raise _Unusual
    if not layout.header and not layout.given and (width := len(lines[layout.first_line].split(layout.delimiter))) > 2:
        raise _Unusual  # what more numbers mean is judged from all rows
    wanted = {at for column, at in reader.others if column in options.wanted} | {reader.label_at}
    columns = _Columns(layout, width, [at for at in wanted if at is not None and at < width])

    with ThreadPoolExecutor(1, "streamflow-manifest") as pool, pyarrow.OSFile(name) as file:
        passing = pool.submit(_pass_over, name, layout)
        file.seek(_first_row(name, layout))
        for batch in columns.batches(file):
            columns.add(batch)
        line_starts, digest = passing.result()
    storage.check_unchanged()

    heights = np.concatenate(columns.heights)
    line_numbers = np.append(0, heights.cumsum(dtype=np.int64))
    if line_numbers[-1] != len(line_starts) - 1:  # pyarrow has taken something else for the end of a line
        raise _Unusual
    line_numbers = line_numbers[np.append(is_row := np.concatenate(columns.is_row), True)]
    rows = _Rows(storage, layout, line_starts[line_numbers], listing.folder)
    if any(has_open_quote(rows.text(row).split("\n"), layout) for row in np.flatnonzero(heights[is_row] > 1).tolist()):
        raise _Unusual

    count, coded = len(rows.starts) - 1, {at: columns.coded(at) for at in list(columns.chunks)}
    listing.paths, listing.segments = Lazy(count, rows.path), Lazy(count, rows.segment)
    listing.metas = Lazy(count, rows.meta) if reader.others else None
    listing.coded = {reader.names[at]: column for at, column in coded.items() if at != reader.label_at}
    if reader.label_at is not None and reader.label_at in coded:
        listing.labels, listing.label_codes = coded[reader.label_at]
        listing.label_column = reader.names[reader.label_at]
        firsts = np.full(len(listing.labels), count)
        np.minimum.at(firsts, listing.label_codes, np.arange(count))
        listing.places = (line_numbers[firsts] + layout.first_line + 1).tolist()
    else:
        listing.labels, listing.label_codes = [""], np.zeros(count, np.uint8)
    listing.digest, listing.remote = digest, columns.has_urls or is_url(listing.folder)


class _Columns:
    """Checks that pyarrow reads each batch of rows as `read_table` would, and keeps the columns that are `wanted`."""

    def __init__(self, layout: Layout, width: int, wanted: list[int]) -> None:
        self._layout, self._width = layout, width
        self._bounds = {name: at for name, at in layout.fields.items() if name in SEGMENT_FIELDS and at < width}
        self.chunks: dict[int, list[Any]] = {at: [] for at in wanted}
        self.heights: list[NDArray[np.int32]] = []  # in lines
        self.is_row: list[NDArray[np.bool_]] = []  # and no blank line
        self.has_urls = False

    def batches(self, file: Any) -> Any:
        import pyarrow
        from pyarrow import csv

        names, delimiter = list(map(str, range(self._width))), self._layout.delimiter
        return csv.open_csv(
            file,
            csv.ReadOptions(column_names=names, block_size=_BLOCK_BYTES, use_threads=False),
            csv.ParseOptions(
                delimiter=delimiter,
                quote_char=delimiter != " " and '"',
                newlines_in_values=True,
                ignore_empty_lines=False,
            ),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pyarrow.string())),
        )

    def add(self, batch: Any) -> None:
        from pyarrow import compute

        texts = [column.buffers()[2].to_pybytes() for column in batch.columns]  # each has all of a column's cells
        spaced, path_at = self._layout.delimiter == " ", self._layout.fields["path"]
        if any(b"\0" in text or (spaced and (b'"' in text or b"\t" in text)) for text in texts):
            raise _Unusual
        heights = np.ones(len(batch), np.int32)
        for column in (column for column, text in zip(batch.columns, texts, strict=True) if b"\n" in text):
            heights += _as_array(compute.count_substring(column, "\n"))
        is_row = np.asarray(np.any([_as_array(compute.binary_length(column)) for column in batch.columns], axis=0))
        self.heights.append(heights)
        self.is_row.append(is_row)
        batch = batch if is_row.all() else batch.filter(is_row)

        paths = batch.column(path_at)
        usual = compute.ends_with(paths, ".mp4")
        if (
            usual.false_count
            and compute.match_substring_regex(paths.filter(compute.invert(usual)), _VIDEO_NAME).false_count
        ):
            raise _Unusual
        if any(
            mark.encode() in texts[at] and compute.starts_with(batch.column(at), mark).true_count
            for at, mark in {(0, "#"), (path_at, "#"), (path_at, "'")}
        ):
            raise _Unusual
        self.has_urls |= b"://" in texts[path_at]
        self._check_bounds(batch)
        for at, chunks in self.chunks.items():
            chunks.append(batch.column(at).dictionary_encode())

    def _check_bounds(self, batch: Any) -> None:
        if not (bounds := self._bounds):
            return
        in_frames = "start_frame" in bounds
        if sorted(bounds) != (["end_frame", "start_frame"] if in_frames else ["end", "start"]):
            raise _Unusual
        kind = "int64" if in_frames else "double"
        end, start = (_as_array(batch.column(bounds[name]).cast(kind)) for name in sorted(bounds))
        if not ((start >= 0) & (start < end) & (end < np.inf)).all():
            raise _Unusual

    def coded(self, at: int) -> Coded:
        import pyarrow

        column = pyarrow.chunked_array(self.chunks.pop(at)).combine_chunks()
        values = [visible(value).strip() for value in column.dictionary.to_pylist()]
        if any('"' in value[:1] or "\r" in value for value in values):  # a quote after a space opens no cell in pyarrow
            raise _Unusual
        return Coded(values, _as_array(column.indices))


def _as_array(numbers: Any) -> NDArray[Any]:
    return np.from_dlpack(numbers)  # `to_numpy` would import pandas, which takes longer than all else


class _Rows:
    """Reads a row from the file when it is asked for."""

    def __init__(self, storage: LocalFile, layout: Layout, starts: Numbers, folder: str) -> None:
        self.starts = starts
        self._name, self._size = os.path.abspath(storage.name), storage.size
        self._storage: LocalFile | None = storage
        self._layout, self._reader, self._folder = layout, RowReader(layout), folder
        self._last: tuple[int, list[str]] = -1, []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_storage": None}

    def path(self, row: int) -> str:
        return resolve(self._folder, self._cells(row)[self._reader.fields["path"]])

    def segment(self, row: int) -> Segment:
        return self._reader.segment(self._cells(row))

    def meta(self, row: int) -> dict[str, Any]:
        return self._reader.meta(self._cells(row))

    def text(self, row: int) -> str:
        start, end = self.starts[row : row + 2].tolist()
        try:
            self._storage = self._storage or LocalFile(self._name)
            if self._storage.size != self._size:
                raise VideoError(self._name, CHANGED)
            return visible(self._storage.read(start, end - start).decode()).replace("\r\n", "\n").rstrip("\n")
        except VideoError as error:
            raise UsageError(f"{error} A large manifest is read as its rows are needed.") from None

    def _cells(self, row: int) -> list[str]:
        if (last := self._last)[0] != row:
            cells = self._layout.cells(self.text(row))
            last = self._last = row, cells + [""] * (len(self._reader.names) - len(cells))
        return last[1]
