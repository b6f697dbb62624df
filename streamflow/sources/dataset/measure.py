"""Finding out how long a dataset's videos are: from stored lengths, or else from indexes, several at a time."""

import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from streamflow.errors import VideoError
from streamflow.sources.dataset import extents
from streamflow.sources.dataset.catalog import Catalog
from streamflow.sources.dataset.files import is_http, is_url
from streamflow.sources.dataset.indexer import IndexProcesses
from streamflow.sources.sharding import Shard
from streamflow.system import usable_cores
from streamflow.video.index.model import VideoIndex
from streamflow.video.index.store import load_index
from streamflow.video.io.archive import split_member
from streamflow.video.io.remote.session import OUTSIDE_PIPELINES, RecentFailures, RemoteSession, current_session
from streamflow.video.sampling import Span

T = TypeVar("T")
Found = tuple[VideoIndex, Span] | None  # None for a file that can't be read: `decode` reports that

_REMOTE_THREADS = 8
_WORTH_PROCESSES = 200  # files to index; fewer are done before a process has started
_WORTH_LISTING = 16  # videos in one remote folder
_PATIENCE_S = 2.0  # before a progress bar appears


class Measurer:
    def __init__(self, catalog: Catalog, skip_frames: int, stream: int, isolated: bool) -> None:
        """With `isolated`, FFmpeg sees no file in this process."""
        self._catalog = catalog
        self._skip_frames = skip_frames
        self._stream = stream
        self._isolated = isolated
        self._processes = IndexProcesses()
        self.failures = RecentFailures()

    def ahead(self, rows: Iterable[int]) -> Generator[Found, None, None]:
        """Yield the index and the span of each row, while the next few are opened and indexed on other threads."""
        return self._in_parallel(self._look_up, rows, self._isolated)

    def extents(self, rows: NDArray[np.intp], shard: Shard) -> Generator[None, None, extents.Extents]:
        """Return the extent of each row, and yield now and then so that the caller can stop."""
        found, kept = np.zeros(len(rows), extents.EXTENT), len(rows) >= extents.LEAST_KEPT
        if kept:
            found = extents.recall((yield from self._keys(rows.tolist())))
        # Ranks that share a cache folder start at different files, and so share the work.
        new = np.flatnonzero(found["frames"] == 0)
        new = np.roll(new, -(len(new) * shard.rank // shard.world))
        isolated = self._isolated or (len(new) >= _WORTH_PROCESSES and not self._catalog.remote)

        def measure(at: int) -> None:
            if looked_up := self._look_up(int(rows[at]), isolated):
                found[at] = found["key"][at], *extents.extent_of(*looked_up)

        try:
            with closing(self._in_parallel(measure, new.tolist(), isolated)) as measured:
                yield from _with_progress(measured, len(new), shown=shard.rank == 0)
        finally:
            self.close()
            if kept:
                extents.keep(found[new])
        return found

    def close(self) -> None:
        self._processes.close()

    def _look_up(self, row: int, isolated: bool = False) -> Found:
        video, segment = self._catalog.part(row, self._skip_frames)
        load = self._processes.load_index if isolated or self._isolated else load_index
        try:
            with self.failures.noting(str(video)):
                index = load(video, self._stream)
            return index, segment.span(index, str(video))
        except VideoError:
            return None

    def _keys(self, rows: list[int]) -> Generator[None, None, NDArray[np.uint64]]:
        def key_of(row: int) -> int:
            video, segment = self._catalog.part(row, self._skip_frames)
            return extents.extent_key(video, segment, self._stream, listed.get(str(video)))

        keys = np.zeros(len(rows), np.uint64)
        listed: dict[str, str] = {}
        for identities in self._in_parallel(_identities_in, self._folders(rows), False) if self._catalog.remote else ():
            listed |= identities
            yield
        # Even outside a run, a tar file is asked for its version once, and not for each of its videos.
        with closing(RemoteSession()) as own:
            session = own if current_session() is OUTSIDE_PIPELINES else current_session()
            with closing(self._in_parallel(key_of, rows, False, session)) as remotely:
                for at, key in enumerate(remotely if self._catalog.remote else map(key_of, rows)):
                    keys[at] = key
                    if at % 64 == 0:
                        yield
        return keys

    def _folders(self, rows: list[int]) -> list[str]:
        """Return the folders that are quicker to list than to ask about file by file."""
        paths = (self._catalog.entries[row].path for row in rows)
        counts = Counter(path[: path.rfind("/") + 1] for path in paths if not split_member(path))
        return [
            name for name, count in counts.items() if count >= _WORTH_LISTING and is_url(name) and not is_http(name)
        ]

    def _in_parallel(
        self, learn: Callable[[Any], T], rows: Iterable[Any], isolated: bool, session: RemoteSession | None = None
    ) -> Generator[T, None, None]:
        session = session or current_session()

        def call(row: Any) -> T:
            with session.using():
                return learn(row)

        threads = max(usable_cores() * (1 if isolated else 2), _REMOTE_THREADS * self._catalog.remote)
        pool = ThreadPoolExecutor(threads, "streamflow-index")
        running: deque[Future[T]] = deque()
        try:
            for row in rows:
                running.append(pool.submit(call, row))
                if len(running) > 2 * threads:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def _identities_in(folder: str) -> dict[str, str]:
    from streamflow.video.io.remote.buckets import identities_in  # it is slow to import

    return identities_in(folder)


def _with_progress(work: Iterator[object], total: int, *, shown: bool) -> Iterator[None]:
    began, bar = time.monotonic(), None
    try:
        for done, _ in enumerate(work, 1):
            if bar is not None:
                bar.update()
            elif shown and time.monotonic() - began > _PATIENCE_S:
                from tqdm import tqdm  # it is slow to import

                bar = tqdm(desc="Indexing", total=total, initial=done, unit=" videos", mininterval=_PATIENCE_S)
            yield
    finally:
        if bar is not None:
            bar.close()
