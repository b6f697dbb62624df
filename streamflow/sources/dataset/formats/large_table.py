"""A large text table, checked with NumPy and left on disk. Only where each row starts, and its label, are kept.

It bears on speed alone: at anything unusual it gives up, and the table is read row by row.
"""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from streamflow.errors import UsageError, VideoError
from streamflow.sources.dataset.fields import SEGMENT_FIELDS, Segment
from streamflow.sources.dataset.files import is_url
from streamflow.sources.dataset.formats.table import Layout, RowReader, find_layout, has_open_quote
from streamflow.sources.dataset.listing import Coded, Lazy, Listing, Options
from streamflow.sources.dataset.locate import resolve
from streamflow.system import usable_cores
from streamflow.video.io.storage import CHANGED, LocalFile

LEAST_BYTES = 8 * 2**20
_BLOCK_BYTES = 2**20  # its passes stay within the processor's cache
_MOST_THREADS = 4  # each rank of a machine has as many
_WIDEST_CODED = 128
_NEWLINE, _RETURN, _QUOTE, _SPACE = b'\n\r" '
_ENDINGS = np.frombuffer(b".mp4.mkv.avi.movwebm.m4v.MP4.MOV.AVI", np.uint32)
_UNUSUAL = (b"\0", b"\x1a")
_INVISIBLE = ("\ufeff", "\u200b")
_MIXERS = np.random.RandomState(0).randint(0, 2**63, _WIDEST_CODED // 8, np.uint64) * np.uint64(2) + np.uint64(1)

T = TypeVar("T")
Positions = NDArray[np.intp]


class _Unusual(Exception):
    pass


def scan_table(listing: Listing, options: Options) -> bool:
    """Fill `listing`, with labels as text, or return False and leave it as it is."""
    name = listing.origin
    if is_url(name) or not os.path.isfile(name) or os.path.getsize(name) < LEAST_BYTES:
        return False
    try:
        with open(name, "rb") as file:
            _scan(listing, file, options)
    except (_Unusual, OSError, ValueError, VideoError):
        return False
    return True


def _scan(listing: Listing, file: BinaryIO, options: Options) -> None:
    storage = LocalFile(listing.origin)
    np.empty(2**24, np.uint8)  # once this is freed, glibc keeps the memory of each block's arrays for the next
    top = file.read(2**16).split(b"\n")[:-1]
    lines = [line.decode("utf-8-sig").removesuffix("\r") for line in top]
    layout = find_layout(listing, lines, options.columns)
    reader, spaced = RowReader(layout), layout.delimiter == " "
    if "path" not in layout.fields or layout.has_rest or layout.first_line >= len(lines):
        raise _Unusual
    width = len(layout.names)
    if (
        not layout.header
        and not layout.given
        and (width := len(lines[layout.first_line].split(layout.delimiter))) not in (1, 2)
    ):
        raise _Unusual  # what more numbers mean is judged from all rows
    wanted = {at for name, at in reader.others if name in options.wanted} | {reader.label_at}
    coders = {at: _Coder() for at in wanted if at is not None and at < width}
    bounds = {name: at for name, at in layout.fields.items() if name in SEGMENT_FIELDS and at < width}

    file.seek(
        offset := sum(len(line) + 1 for line in top[: layout.first_line]) or 3 * top[0].startswith(b"\xef\xbb\xbf")
    )
    starts, checksum, remote, line = [], xxhash.xxh3_128(), False, layout.first_line + 1

    def examine(data: bytes) -> tuple[_Block, bool, list[_Column]]:
        block = _Block(data, layout, width)
        block.check_bounds(bounds)
        return block, block.check_paths(layout.fields["path"], spaced), [block.column(at) for at in coders]

    with closing(_side_by_side(examine, _whole_rows(file))) as examined:
        for block, has_urls, columns in examined:
            remote |= has_urls
            for coder, column in zip(coders.values(), columns, strict=True):
                coder.add(column, block, line)
            starts.append(block.starts + offset)
            checksum.update(block.data)
            offset, line = offset + len(block.data), line + block.lines
    storage.check_unchanged()

    rows = _Rows(storage, layout, np.concatenate([*starts, [offset]]), listing.folder)
    count = len(rows.starts) - 1
    listing.paths, listing.segments = Lazy(count, rows.path), Lazy(count, rows.segment)
    listing.metas = Lazy(count, rows.meta) if reader.others else None
    listing.coded = {reader.names[at]: coder.result() for at, coder in coders.items() if at != reader.label_at}
    if reader.label_at is not None and (labels := coders.get(reader.label_at)):
        (listing.labels, listing.label_codes), listing.places = labels.result(), labels.lines
        listing.label_column = reader.names[reader.label_at]
    else:
        listing.labels, listing.label_codes = [""], np.zeros(count, np.uint8)
    listing.digest = f"{checksum.hexdigest()} {sorted(layout.fields.items())}"
    listing.remote = remote or is_url(listing.folder)


def _whole_rows(file: BinaryIO) -> Iterator[bytes]:
    """A line break after an odd number of quotes is within a cell."""
    while data := file.read(_BLOCK_BYTES) + file.readline():
        more, quotes = b"", np.count_nonzero(np.frombuffer(data, np.uint8) == _QUOTE)
        while quotes % 2:
            if len(more) > 2**17 or not (line := file.readline()):
                raise _Unusual
            more, quotes = more + line, quotes + line.count(b'"')
        yield data + more


def _side_by_side(work: Callable[[bytes], T], parts: Iterator[bytes]) -> Generator[T, None, None]:
    """Like `map`, on a few threads, since NumPy lets go of the GIL. Only a few parts are in memory at once."""
    threads = min(usable_cores(), _MOST_THREADS)
    running: deque[Future[T]] = deque()
    with ThreadPoolExecutor(threads, "streamflow-manifest") as pool:
        for part in parts:
            running.append(pool.submit(work, part))
            if len(running) > 2 * threads:
                yield running.popleft().result()
        yield from (future.result() for future in running)


class _Column(NamedTuple):
    cells: NDArray[np.uint8]
    hashes: NDArray[np.uint64]


class _Block:
    """Where each cell of some rows starts and ends."""

    def __init__(self, data: bytes, layout: Layout, width: int) -> None:
        if any(each in data for each in _UNUSUAL) or (
            not data.isascii() and any(map(data.decode().__contains__, _INVISIBLE))
        ):
            raise _Unusual
        self.data = data = data if data.endswith(b"\n") else data + b"\n"
        self._bytes = text = np.frombuffer(data + bytes(_WIDEST_CODED), np.uint8)
        delimiter, quoted = ord(layout.delimiter), b'"' in data
        marked = text == _NEWLINE
        for mark in (delimiter, _QUOTE)[: 1 + quoted]:
            marked |= text == mark
        marks = np.flatnonzero(marked)
        kinds = text[marks]
        self._breaks = breaks = marks.compress(kinds == _NEWLINE)
        self.lines = len(breaks)
        if b"\r" in data and np.count_nonzero(text == _RETURN) != np.count_nonzero(text[breaks - 1] == _RETURN):
            raise _Unusual
        if quoted:
            quotes = marks.compress(is_quote := kinds == _QUOTE)
            beside_quotes = np.zeros(256, bool)
            beside_quotes[[delimiter, _NEWLINE, _RETURN, _QUOTE, 0]] = True  # before the first byte stands a 0
            outside = np.concatenate([quotes[::2] - 1, quotes[1::2] + 1])
            if delimiter == _SPACE or not beside_quotes.take(text.take(outside)).all():
                raise _Unusual
            kinds *= ~np.logical_xor.accumulate(is_quote)
        ends, gaps = marks.compress(kinds == _NEWLINE), marks.compress(kinds == delimiter)
        starts = np.concatenate([[0], ends[:-1] + 1])
        if len(ends) < len(breaks):
            for row in np.flatnonzero(breaks[breaks.searchsorted(starts)] < ends).tolist():
                if has_open_quote(data[starts[row] : ends[row]].decode().splitlines(), layout):
                    raise _Unusual
        ends = ends - (text[ends - 1] == _RETURN)
        self.starts, self._ends = starts[ends > starts], ends[ends > starts]
        if len(gaps) != len(self.starts) * (width - 1):
            raise _Unusual
        self._gaps = gaps.reshape(len(self.starts), width - 1)
        if width > 1 and ((self._gaps[:, 0] < self.starts).any() or (self._gaps[:, -1] >= self._ends).any()):
            raise _Unusual

    def cells(self, at: int) -> tuple[Positions, Positions]:
        """Return the bounds of a column's cells, without their quotes."""
        starts = self.starts if at == 0 else self._gaps[:, at - 1] + 1
        ends = self._ends if at == self._gaps.shape[1] else self._gaps[:, at]
        quoted = self._bytes[starts] == _QUOTE
        return starts + quoted, ends - quoted

    def padded(self, at: int) -> NDArray[np.uint8]:
        """Return a column's cells as rows of bytes, filled up with zeros to whole words."""
        starts, ends = self.cells(at)
        width = -(-int((ends - starts).max(initial=1)) // 8) * 8
        if width > _WIDEST_CODED:
            raise _Unusual
        cells: NDArray[np.uint8] = self._windows(width)[starts].view(np.uint8).reshape(-1, width)
        cells &= (np.tri(width + 1, width, -1, np.uint8) * np.uint8(255)).take(ends - starts, axis=0)
        return cells

    def column(self, at: int) -> _Column:
        cells = self.padded(at)
        words = cells.view(np.uint64)
        return _Column(cells, (words ^ (words >> np.uint64(29))) @ _MIXERS[: words.shape[1]])

    def _windows(self, width: int) -> NDArray[np.void]:
        """Return a view in which item n is the `width` bytes from position n on."""
        return np.ndarray(len(self._bytes) - width + 1, f"V{width}", self._bytes.data, strides=(1,))

    def line_of(self, row: int) -> int:
        return int(self._breaks.searchsorted(self.starts[row]))

    def check_paths(self, at: int, spaced: bool) -> bool:
        """Return whether any may be a URL."""
        starts, ends = self.cells(at)
        endings = self._windows(4)[np.maximum(ends - 4, 0)].view(np.uint32)
        usual = (ends - starts > 4) & (self._bytes[self.starts] != ord("#"))
        if (
            not (endings[endings != _ENDINGS[0], None] == _ENDINGS).any(axis=1).all()
            or not usual.all()
            or (spaced and (b"\t" in self.data or b"'" in self._bytes[starts].tobytes()))
        ):
            raise _Unusual
        if b":" not in self.data:
            return False
        heads = self._windows(16)[starts].view(np.uint8).reshape(-1, 16)
        return bool(((heads == ord(":")) & (np.arange(16) < (ends - starts)[:, None])).any())

    def check_bounds(self, bounds: dict[str, int]) -> None:
        if not bounds:
            return
        in_frames = "start_frame" in bounds
        if sorted(bounds) != (["end_frame", "start_frame"] if in_frames else ["end", "start"]):
            raise _Unusual
        columns = [self.padded(bounds[name]) for name in sorted(bounds)]
        end, start = (cells.view(f"S{cells.shape[1]}").astype(np.int64 if in_frames else float) for cells in columns)
        if not ((start >= 0) & (start < end) & (end < np.inf)).all():
            raise _Unusual


class _Coder:
    """Numbers the distinct cells of one column."""

    def __init__(self) -> None:
        self.lines: list[int] = []  # where each value first stands
        self._values: list[str] = []
        self._codes: list[NDArray[np.int32]] = []
        self._hashes, self._code_of_hash = np.empty(0, np.uint64), np.empty(0, np.int32)

    def add(self, column: _Column, block: _Block, line: int) -> None:
        cells, hashes = column
        places = self._hashes.searchsorted(hashes)
        if len(new := np.flatnonzero(np.append(self._hashes, np.uint64(1))[places] != hashes)):
            rows = np.sort(new[np.unique(hashes[new], return_index=True)[1]])
            known = np.concatenate([self._hashes, hashes[rows]])
            codes = np.concatenate([self._code_of_hash, np.arange(len(self._values), len(known), dtype=np.int32)])
            self._hashes, self._code_of_hash = known[order := known.argsort(kind="stable")], codes[order]
            for row in rows.tolist():
                self._values.append(cells[row].tobytes().rstrip(b"\0").decode().replace('""', '"').strip())
                self.lines.append(line + block.line_of(row))
            places = self._hashes.searchsorted(hashes)
        self._codes.append(self._code_of_hash[places])

    def result(self) -> Coded:
        return Coded(self._values, np.concatenate(self._codes))


class _Rows:
    """Reads a row from the file when it is asked for."""

    def __init__(self, storage: LocalFile, layout: Layout, starts: Positions, folder: str) -> None:
        self.starts = starts
        self._name, self._size = os.path.abspath(storage.name), storage.size
        self._open = partial(LocalFile, self._name)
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

    def _cells(self, row: int) -> list[str]:
        if (last := self._last)[0] != row:
            start, end = self.starts[row : row + 2].tolist()
            try:
                self._storage = self._storage or self._open()
                if self._storage.size != self._size:
                    raise VideoError(self._name, CHANGED)
                text = self._storage.read(start, end - start).decode().replace("\r\n", "\n").rstrip("\n")
            except VideoError as error:
                raise UsageError(f"{error} A large manifest is read as its rows are needed.") from None
            cells = self._layout.cells(text)
            last = self._last = row, cells + [""] * (len(self._reader.names) - len(cells))
        return last[1]
