"""The rows of a dataset's Parquet files, read a few at a time, so that its size costs neither time nor memory.

Parquet can give only a whole group of rows. So the first sample to need a stretch of groups copies it into the cache
folder, as small blocks of Arrow, and later ones read a block.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamflow.errors import VideoError
from streamflow.sources.lerobot.features import Feature
from streamflow.video.io.inputs import local_identity, open_storage
from streamflow.video.io.kept import KeptFile
from streamflow.video.io.recent import RecentlyUsed
from streamflow.video.io.storage import CHANGED, Storage
from streamflow.video.io.table import open_parquet
from streamflow.video.io.turns import Turns

_VERSION = 1
_BLOCK_ROWS = 512
_STRETCH_ROWS = 4096  # at least, unless the file ends
_FOOTER_BYTES_A_CHUNK = 1024  # once it is parsed

Block = dict[str, NDArray[Any]]


class _Footer(NamedTuple):
    metadata: Any
    groups: list[int]  # the first of each stretch, and then the end
    rows: NDArray[np.int64]  # likewise


_footers: RecentlyUsed[_Footer] = RecentlyUsed(256 * 2**20)
_blocks: RecentlyUsed[Block] = RecentlyUsed(64 * 2**20)
_turns = Turns()


class TableRows:
    """The columns of `features` in one Parquet file. Numbers have the types that LeRobot gives them."""

    def __init__(self, table: str, features: Sequence[Feature]) -> None:
        self._table, self._features = table, features
        self._keys = tuple(feature.key for feature in features)
        if (identity := local_identity(table)) is None or (footer := _footers.get(identity)) is None:
            with closing(open_storage(table)) as storage, _turns.of(identity := storage.identity):
                footer = _footers.get(identity) or _read_footer(storage)
        self._identity, self._footer = identity, footer

    def __len__(self) -> int:
        return int(self._footer.rows[-1])

    def read(self, start: int, stop: int) -> Block:
        if not 0 <= start < stop <= len(self):
            raise VideoError(
                self._table, f"it has {len(self):,} rows, and the list of episodes names row {stop - 1:,}."
            )
        pieces, starts = [], self._footer.rows
        while start < stop:
            stretch = int(starts.searchsorted(start, "right")) - 1
            part, offset = divmod(start - starts.item(stretch), _BLOCK_ROWS)
            count = min(stop - start, _BLOCK_ROWS - offset, starts.item(stretch + 1) - start)
            pieces.append({key: cells[offset : offset + count] for key, cells in self._block(stretch, part).items()})
            start += count
        if len(pieces) == 1:
            return pieces[0]
        return {key: np.concatenate([piece[key] for piece in pieces]) for key in self._keys}

    def _block(self, stretch: int, part: int) -> Block:
        if (block := _blocks.get(key := (self._identity, self._keys, stretch, part))) is None:
            import pyarrow

            try:
                batch = pyarrow.ipc.open_stream(self._stored(stretch, part)).read_next_batch()
                block = {feature.key: _values(batch.column(feature.key), feature) for feature in self._features}
            except (pyarrow.ArrowException, OSError, KeyError, ValueError) as error:
                raise VideoError(self._table, f"it doesn't hold what meta/info.json says ({error!s:.200}).") from None
            _blocks.put(key, block, 1024 + batch.nbytes + sum(cells.nbytes for cells in block.values()))
        return block

    def _stored(self, stretch: int, part: int) -> bytes:
        with closing(open_storage(self._table)) as storage:
            kept = KeptFile("tables", f"{storage.place} rows {stretch}", _VERSION, self._identity, self._keys)
            if data := kept.read(part):
                return data
            with _turns.of(kept.path):
                if not (data := kept.read(part)):
                    with suppress(OSError):
                        kept.write(self._parts(storage, stretch))
                    # With no room in the cache folder, each block is read from the start of its stretch.
                    data = kept.read(part) or next(islice(self._parts(storage, stretch), part, None))
                return data

    def _parts(self, storage: Storage, stretch: int) -> Iterator[bytes]:
        import pyarrow

        if storage.identity != self._identity:
            raise VideoError(self._table, CHANGED)
        groups = range(*self._footer.groups[stretch : stretch + 2])
        batches = open_parquet(storage, self._footer.metadata).iter_batches(_STRETCH_ROWS, groups, self._keys, False)
        waiting: list[Any] = []
        left = int(np.diff(self._footer.rows)[stretch])
        for batch in batches:  # which may end where a group does
            table, left = pyarrow.Table.from_batches([*waiting, batch]).replace_schema_metadata(), left - len(batch)
            end = len(table) // _BLOCK_ROWS * _BLOCK_ROWS if left else len(table)
            for start in range(0, end, _BLOCK_ROWS):
                with pyarrow.ipc.new_stream(sink := pyarrow.BufferOutputStream(), table.schema) as writer:
                    writer.write(table.slice(start, _BLOCK_ROWS).combine_chunks())
                yield sink.getvalue().to_pybytes()
            waiting = table.slice(end).to_batches()


def _read_footer(storage: Storage) -> _Footer:
    import pyarrow

    try:
        metadata = open_parquet(storage).metadata
    except (pyarrow.ArrowException, OSError) as error:
        raise VideoError(storage.name, f"it can't be read as Parquet ({error!s:.200}).") from None
    groups, rows, row = [0], [0], 0
    for group in range(1, metadata.num_row_groups + 1):
        row += metadata.row_group(group - 1).num_rows
        if row - rows[-1] >= _STRETCH_ROWS or group == metadata.num_row_groups:
            groups.append(group)
            rows.append(row)
    footer = _Footer(metadata, groups, np.array(rows))
    _footers.put(storage.identity, footer, _FOOTER_BYTES_A_CHUNK * (8 + metadata.num_row_groups * metadata.num_columns))
    return footer


def _values(column: Any, feature: Feature) -> NDArray[Any]:
    from pyarrow import types

    flat = getattr(column, "storage", column)  # Hugging Face's arrays of several axes are an extension type
    while types.is_list(flat.type) or types.is_large_list(flat.type) or types.is_fixed_size_list(flat.type):
        flat = flat.flatten()
    for is_kind, dtype in ((types.is_floating, np.float32), (types.is_integer, np.int64), (types.is_boolean, np.bool_)):
        if is_kind(flat.type) and (dtype is np.float32 or not flat.null_count):
            shape = () if feature.shape == (1,) else feature.shape
            return np.asarray(flat.to_numpy(zero_copy_only=False), dtype).reshape(len(column), *shape)
    return np.fromiter(column.to_pylist(), object, len(column))
