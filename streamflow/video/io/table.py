"""Videos in a column of a Parquet file. It can give only a whole group of rows, so they are read from a copy."""

import os
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
from numpy.typing import NDArray

from streamflow.errors import UsageError, VideoError
from streamflow.system import cache_folder
from streamflow.video.io.archive import member_name
from streamflow.video.io.frame_folder import ImageSeries
from streamflow.video.io.kept import KeptFile
from streamflow.video.io.recent import RecentlyUsed
from streamflow.video.io.storage import LocalFile, Storage, StorageFile, digest
from streamflow.video.io.turns import Turns

_VERSION = 3


def cell_name(table: str, column: str, row: int) -> str:
    return member_name(table, f"{quote(column, safe='')}/{row}.mp4")


def column_name(table: str, column: str) -> str:
    """Return the name of a column of images, as a video that has a frame for each row."""
    return member_name(table, quote(column, safe=""))


def is_table(name: str) -> bool:
    return (name.partition("?")[0] if "://" in name else name).lower().endswith(".parquet")


def open_parquet(storage: Storage, metadata: Any = None) -> Any:
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(StorageFile(storage), metadata=metadata, buffer_size=2**20, pre_buffer=False)


def bytes_of(column: Any) -> Any:
    """Return a column of bytes, or those in a column of Hugging Face's structs of bytes and a path."""
    return column.flatten()[column.type.get_field_index("bytes")] if str(column.type).startswith("struct") else column


_turns = Turns()
_checked: RecentlyUsed[bool] = RecentlyUsed(2**16)  # so that a long video is not gone through for every clip


class ColumnCopy:
    """A part for each row, and a last one with the size of each, which is -1 where the cell is null."""

    def __init__(self, table: Storage, column: str) -> None:
        self._table, self._column = table, column
        self._kept = KeptFile("tables", f"{table.place} {column}", _VERSION, table.identity)

    def open(self, part: int) -> tuple[LocalFile, int, int]:
        """Return the copy, and the offset and length of a part that is sound. The copy is made if need be."""
        with suppress(VideoError):
            return self._open_checked(part)
        with _turns.of(self._kept.path):
            with suppress(VideoError):
                return self._open_checked(part)
            try:
                self._kept.write(self._parts())
            except OSError as error:
                cause = f"its videos can't be copied to {cache_folder()} ({error})"
                cure = "Set STREAMFLOW_CACHE_DIR to a folder with room"
                raise UsageError(f"{self._table.name}: {cause}. {cure}") from None
            return self._open_checked(part)

    def _open_checked(self, part: int) -> tuple[LocalFile, int, int]:
        file = self._kept.open()
        try:
            status = os.fstat(file.descriptor)
            if not _checked.get(key := (self._kept.path, status.st_ino, status.st_mtime_ns, part)):
                self._kept.checked(file, part)
                _checked.put(key, True)
            return file, *self._kept.span(file, part)
        except BaseException:
            file.close()
            raise

    def _parts(self) -> Iterator[bytes]:
        import pyarrow

        sizes = []
        try:
            for batch in open_parquet(self._table).iter_batches(8, columns=[self._column], use_threads=False):
                for content in bytes_of(batch.column(0)).to_pylist():
                    sizes.append(-1 if content is None else len(content))
                    yield content or b""
        except (pyarrow.ArrowException, OSError, IndexError, TypeError) as error:
            raise VideoError(self._table.name, f"it can't be read as Parquet ({error!s:.200}).") from None
        yield np.array(sizes, "<i8").tobytes()

    def read(self, part: int) -> bytes:
        file, offset, count = self.open(part)
        with closing(file):
            return file.read(offset, count)

    def sizes(self) -> NDArray[np.int64]:
        return np.frombuffer(self.read(-1), "<i8")


class ImageColumn(ImageSeries):
    """A column of images as one video. It closes `table`."""

    def __init__(self, table: Storage, member: str) -> None:
        self.name, self.place = member_name(table.name, member), member_name(table.place, member)
        self._table, self._copy = table, ColumnCopy(table, unquote(member))
        self._identity = digest(table.identity, member)
        self.sizes = self._copy.sizes().clip(0)
        self.offsets, self.size = self.sizes.cumsum() - self.sizes, int(self.sizes.sum())

    def image_name(self, at: int) -> str:
        return f"in row {at}"

    def _image(self, at: int) -> bytes:
        return self._copy.read(at)

    def close(self) -> None:
        self._table.close()


class CellFile(Storage):
    """One video of a table. `member` is what `cell_name` put after the table's name."""

    def __init__(self, table: Storage, member: str) -> None:
        self.name, self.place = member_name(table.name, member), member_name(table.place, member)
        if not (cell := re.fullmatch(r"([^/]+)/([0-9]{1,12})\.mp4", member)):
            raise VideoError(self.name, "the table has no such video.")
        self._identity, self.lasting = digest(table.identity, member), table.lasting
        self._copy, self._start, self.size = ColumnCopy(table, unquote(cell[1])).open(int(cell[2]))

    def read(self, offset: int, count: int) -> bytes:
        return self._copy.read(self._start + offset, min(count, self.size - offset))

    def close(self) -> None:
        self._copy.close()
