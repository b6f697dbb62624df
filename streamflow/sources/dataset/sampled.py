"""What `clips` and `streams` share: a dataset, how it is sampled, and the length of each video."""

import os
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import Envelope, hole
from streamflow.engine.plan import Stage
from streamflow.engine.progress import Renamed
from streamflow.engine.runtime.feeds import ThreadFeed
from streamflow.engine.spec import Spec
from streamflow.engine.stats.figures import PipelineFigures, StageStats
from streamflow.errors import UsageError, VideoError, redact
from streamflow.sources.dataset.catalog import Catalog, Entry
from streamflow.sources.sharding import agree
from streamflow.system import usable_cores
from streamflow.video.index.model import VideoIndex
from streamflow.video.index.store import load_index
from streamflow.video.io.inputs import is_url
from streamflow.video.io.remote.session import RecentFailures, RemoteSession, current_session
from streamflow.video.request import ClipRequest, VideoSegment
from streamflow.video.sampling import Sampler, Span

_UNKNOWN = -1
_REMOTE_THREADS = 8
_SLOW_INDEXING = (
    "Files are being indexed for the first time, one after another. `streamflow probe` does that ahead, in parallel."
)

_times_listed: Counter[str] = Counter()  # by folder, glob or manifest: it may have changed when it is listed again


def advise_on_indexing(stage: StageStats, stats: PipelineFigures) -> str | None:
    return _SLOW_INDEXING if stage.executor == "thread" else None


class SampledVideos:
    def __init__(self, catalog: Catalog, sampler: Sampler, skip_frames: int = 0, *, origin: Any = None) -> None:
        self._catalog = catalog
        self.entries = catalog.entries
        self.classes = catalog.classes
        self.sampler = sampler
        self._skip_frames = skip_frames
        self._fingerprint: str | None = None
        self._lengths = np.full(len(self.entries), _UNKNOWN)
        self._agreed_epoch: int | None = None
        self.failures = RecentFailures()
        self._remote = any(is_url(entry.path) for entry in self.entries)
        self._listing: tuple[str, int] | None = None
        if isinstance(origin, str | os.PathLike):
            _times_listed[name := redact(os.fsdecode(origin))] += 1
            self._listing = name, _times_listed[name]

    def __len__(self) -> int:
        return len(self.entries)

    def describe(self, spec: Spec) -> Spec:
        return spec.but(item=ClipRequest, shape=(self.sampler.count, None, None, None), remote=self._remote)

    def identity(self) -> dict[str, Any]:
        dataset = Renamed(self.fingerprint, partial(self._catalog.fingerprint, signed=True))
        return {"files": len(self), "dataset": dataset, **self.sampler.identity()}

    def fingerprint(self) -> str:
        self._fingerprint = self._fingerprint or self._catalog.fingerprint()
        return self._fingerprint

    def request(self, video_id: int, **details: Any) -> ClipRequest:
        entry = self.entries[video_id]
        return ClipRequest(entry.path, self.sampler, self._segment(video_id), video_id, entry.label, **details)

    def padding(self, position: int) -> Envelope:
        return hole(position, ClipRequest("", self.sampler, label=self.entries[0].label, first=False))

    def specimens(self, **details: Any) -> Iterator[ClipRequest]:
        """Yield a request for a clip of each video, to model padding on."""
        sampler = self.sampler.for_specimens()
        return (replace(self.request(video_id, **details), sampler=sampler) for video_id in range(len(self)))

    def look_up(self, video_id: int) -> tuple[VideoIndex, Span] | None:
        """Return None for a file that can't be read: `decode` reports that, where `on_error` applies."""
        path = self.entries[video_id].path
        try:
            with self.failures.noting(path):
                index = load_index(path)
            return index, self._segment(video_id).span(index, path)
        except VideoError:
            return None

    def length(self, video_id: int, *, fresh: bool = False) -> int:
        """Return the positions in a video, or 0 if it can't be read. Ranks stay in step only while these hold."""
        if fresh or self._lengths[video_id] == _UNKNOWN:
            self._measure(self._lengths, video_id)
        return int(self._lengths[video_id])

    def check_that_ranks_list_alike(self, spec: Spec) -> None:
        if spec.ranks > 1 and (listing := self._listing) is not None:
            first = int(agree(lambda: f"videos/{listing}", str(len(self)).encode()))
            if first != len(self):
                raise UsageError(
                    f"{listing[0]}: this rank finds {len(self)} videos, and another {first}, so they would fall out of "
                    "step. Give all ranks the same files, or give each its own with shard=False"
                )

    def agree_on_lengths(self, epoch: int) -> Iterator[None]:
        """Learn the lengths that all ranks plan this epoch by, and yield now and then so that the caller can stop."""
        # A file that failed on this rank alone may be back. This is a copy, since `len` may ask during a run.
        lengths = np.where(self._lengths == 0, _UNKNOWN, self._lengths)
        yield from self._measure_unknown(lengths)
        measure = f"{self.sampler.fps}/{self._skip_frames}"
        agreed = agree(lambda: f"lengths/{self.fingerprint()}/{measure}/{epoch}", lengths.tobytes())
        self._lengths, self._agreed_epoch = np.frombuffer(agreed, lengths.dtype).copy(), epoch

    def _measure_unknown(self, lengths: NDArray[np.int64]) -> Iterator[None]:
        unknown = np.flatnonzero(lengths == _UNKNOWN).tolist()
        with closing(self._in_parallel(partial(self._measure, lengths), unknown)) as measured:
            for _ in measured:
                yield

    def _measure(self, lengths: NDArray[np.int64], video_id: int) -> None:
        found = self.look_up(video_id)
        lengths[video_id] = self.sampler.length(found[1]) if found else 0

    def opened_ahead(self, order: Sequence[int]) -> Iterator[int]:
        """Yield `order`. If the videos are remote, the next few are opened and indexed meanwhile."""
        return self._in_parallel(self.look_up, order) if self._remote else iter(order)

    def _in_parallel(self, learn: Callable[[int], object], ids: Sequence[int]) -> Generator[int, None, None]:
        """Yield each of `ids` once `learn` has been called on it."""
        session = current_session()

        def call(video_id: int) -> int:
            with session.using():
                learn(video_id)
            return video_id

        threads = max(2 * usable_cores(), _REMOTE_THREADS * self._remote)
        pool = ThreadPoolExecutor(threads, "streamflow-index")
        running: deque[Future[int]] = deque()
        try:
            for video_id in ids:
                running.append(pool.submit(call, video_id))
                if len(running) > 2 * threads:
                    yield running.popleft().result()
            for future in running:
                yield future.result()
        finally:
            pool.shutdown(cancel_futures=True)

    def lengths(self, spec: Spec) -> list[int]:
        settled = spec.ranks == 1 or self._agreed_epoch == spec.epoch
        deque(self._measure_unknown(self._lengths) if settled else self.agree_on_lengths(spec.epoch), maxlen=0)
        return self._lengths.tolist()  # type: ignore[no-any-return]

    def _segment(self, video_id: int) -> VideoSegment:
        entry = self.entries[video_id]
        return VideoSegment(entry.start_s, entry.end_s, entry.start_frame, entry.end_frame, self._skip_frames)


@dataclass(frozen=True, eq=False)
class DatasetSource(Stage):
    is_source = True
    offers = ("classes", "videos")

    dataset: SampledVideos

    @property
    def classes(self) -> tuple[str, ...] | None:
        return self.dataset.classes

    @property
    def videos(self) -> Sequence[Entry]:
        return self.dataset.entries

    def indexing_feed(self, context: StageContext, envelopes: Iterator[Envelope | None]) -> ThreadFeed:
        """Return the feed of requests that take opening the videos to plan."""
        session = context.run.shared.keep("remote session", RemoteSession)

        def within_session() -> Iterator[Envelope | None]:
            self.dataset.failures.pass_to(session)
            with session.using():
                yield from envelopes

        return ThreadFeed(context, within_session, "indexing a file")
