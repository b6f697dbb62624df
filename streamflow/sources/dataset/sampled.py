"""What `clips` and `streams` share: a dataset, how it is sampled, and the length of each video."""

import copy
import hashlib
import os
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import Envelope, hole
from streamflow.engine.plan import Stage
from streamflow.engine.progress import Renamed
from streamflow.engine.runtime.feeds import ThreadFeed
from streamflow.engine.spec import Spec
from streamflow.engine.stats.advice import Action, Advice, Cause, Change
from streamflow.engine.stats.figures import PipelineFigures, StageStats
from streamflow.errors import UsageError, VideoError, redact
from streamflow.sources.dataset import extents
from streamflow.sources.dataset.catalog import Catalog, Entry
from streamflow.sources.dataset.indexer import IndexProcesses
from streamflow.sources.sharding import agree
from streamflow.system import usable_cores
from streamflow.video.index.model import VideoIndex
from streamflow.video.index.store import load_index
from streamflow.video.io.remote.session import RecentFailures, RemoteSession, current_session
from streamflow.video.request import ClipRequest, VideoSegment
from streamflow.video.sampling import Sampler, Span

_UNKNOWN = -1
_REMOTE_THREADS = 8
_WORTH_PROCESSES = 200  # files to index; fewer are done before a process has started
_PATIENCE_S = 2.0  # before a progress bar appears

_times_listed: Counter[str] = Counter()  # by folder, glob or manifest: it may have changed when it is listed again


def advise_on_indexing(stage: StageStats, stats: PipelineFigures) -> Advice | None:
    if stage.executor != "thread":
        return None
    return Advice(Cause.INDEXING, stage.name, (Change(Action.INDEX, stage.name),))


class SampledVideos:
    def __init__(self, catalog: Catalog, sampler: Sampler, skip_frames: int = 0, *, origin: Any = None) -> None:
        self._catalog = catalog
        self.entries = catalog.entries
        self.classes = catalog.classes
        self.sampler = sampler
        self._skip_frames = skip_frames
        self._fingerprint: str | None = None
        self._lengths = np.broadcast_to(np.int64(_UNKNOWN), len(self.entries))  # it takes memory once it is needed
        self._agreed_epoch: int | None = None
        self.failures = RecentFailures()
        self._remote = catalog.remote
        self.weights = catalog.weights
        self._stream = 0
        self._twins: dict[int, SampledVideos] = {}
        self._isolated = False
        self._processes = IndexProcesses()
        self._listing: tuple[str, int] | None = None
        if isinstance(origin, str | os.PathLike):
            _times_listed[name := redact(os.fsdecode(origin))] += 1
            self._listing = name, _times_listed[name]

    def __len__(self) -> int:
        return len(self.entries)

    def describe(self, spec: Spec) -> Spec:
        return spec.but(item=ClipRequest, shape=(self.sampler.count, None, None, None), remote=self._remote)

    def identity(self) -> dict[str, Any]:
        dataset = Renamed(self.fingerprint, lambda: self._catalog._digest_of_rows(self._catalog.formerly, True))
        return {"files": len(self), "dataset": dataset, "weights": self._weights_digest, **self.sampler.identity()}

    def _weights_digest(self) -> str | None:
        return None if self.weights is None else hashlib.sha256(self.weights.astype("<f4").tobytes()).hexdigest()[:32]

    def of_stream(self, stream: int) -> "SampledVideos":
        """Return these videos as they are in another of their video streams."""
        if stream == self._stream:
            return self
        if stream not in self._twins:
            twin = self._twins[stream] = copy.copy(self)
            twin._stream, twin._agreed_epoch, twin._twins = stream, None, {}
            twin._lengths = np.broadcast_to(np.int64(_UNKNOWN), len(self))
        return self._twins[stream]

    def isolate_indexing(self) -> None:
        """From now on, run FFmpeg on no file in this process."""
        for each in (self, *self._twins.values()):
            each._isolated = True

    def fingerprint(self) -> str:
        self._fingerprint = self._fingerprint or self._catalog.fingerprint
        return self._fingerprint

    def request(self, video_id: int, **details: Any) -> ClipRequest:
        entry = self.entries[video_id]
        catalog, segment = self._catalog, VideoSegment(*entry[2:], self._skip_frames)
        video = entry.path if catalog.contents is None else catalog.video(video_id, entry.path)
        request = ClipRequest(video, self.sampler, segment, video_id, entry.label, **details)
        if catalog.metas is not None:
            request.meta = catalog.meta(video_id)
        return request

    def padding(self, position: int) -> Envelope:
        label, meta = self.entries[0].label, self._catalog.meta(0)
        return hole(position, ClipRequest("", self.sampler, label=label, first=False, meta=meta, ends_video=False))

    def specimens(self, **details: Any) -> Iterator[ClipRequest]:
        """Yield a request for a clip of each video, to model padding on."""
        sampler = self.sampler.for_specimens()
        return (replace(self.request(video_id, **details), sampler=sampler) for video_id in range(len(self)))

    def look_up(self, video_id: int, *, isolated: bool = False) -> tuple[VideoIndex, Span] | None:
        """Return None for a file that can't be read: `decode` reports that, where `on_error` applies."""
        video, segment = self._catalog.part(video_id, self._skip_frames)
        load = self._processes.load_index if isolated or self._isolated else load_index
        try:
            with self.failures.noting(str(video)):
                index = load(video, self._stream)
            return index, segment.span(index, str(video))
        except VideoError:
            return None

    def end_indexing(self) -> None:
        self._processes.close()

    def length(self, video_id: int, *, fresh: bool = False) -> int:
        """Return the positions in a video, or 0 if it can't be read. Ranks stay in step only while these hold."""
        if fresh or self._lengths[video_id] == _UNKNOWN:
            found = self.look_up(video_id)
            self._own_lengths()[video_id] = self.sampler.length(found[1]) if found else 0
        return int(self._lengths[video_id])

    def _own_lengths(self) -> NDArray[np.int64]:
        if not self._lengths.flags.writeable:
            self._lengths = self._lengths.copy()
        return self._lengths

    def check_that_ranks_list_alike(self, spec: Spec) -> None:
        if spec.ranks > 1 and (listing := self._listing) is not None:
            first = int(agree(lambda: f"videos/{listing}", str(len(self)).encode()))
            if first != len(self):
                raise UsageError(
                    f"{listing[0]}: this rank finds {len(self)} videos, and another {first}, so they would fall out of "
                    "step. Give all ranks the same files, or give each its own with shard=False"
                )

    def agree_on_lengths(self, spec: Spec) -> Iterator[None]:
        """Learn the lengths that all ranks plan this epoch by, and yield now and then so that the caller can stop."""
        # A file that failed on this rank alone may be back. This is a copy, since `len` may ask during a run.
        lengths = np.where(self._lengths == 0, _UNKNOWN, self._lengths)
        yield from self._measure_unknown(lengths, spec)
        measure = f"{self.sampler.fps}/{self._skip_frames}/{self._stream}"
        agreed = agree(lambda: f"lengths/{self.fingerprint()}/{measure}/{spec.epoch}", lengths.tobytes())
        self._lengths, self._agreed_epoch = np.frombuffer(agreed, lengths.dtype).copy(), spec.epoch

    def _measure_unknown(self, lengths: NDArray[np.int64], spec: Spec) -> Iterator[None]:
        unknown = np.flatnonzero(lengths == _UNKNOWN)
        found, kept = np.zeros(len(unknown), extents.EXTENT), len(unknown) >= extents.LEAST_KEPT
        if kept:
            keys = np.zeros(len(unknown), np.uint64)
            yield from self._find_keys(unknown.tolist(), keys)
            found = extents.recall(keys)
        # Ranks that share a cache folder start at different files, and so share the work.
        new = np.flatnonzero(found["frames"] == 0)
        new = np.roll(new, -(len(new) * spec.rank // spec.ranks))
        isolated = len(new) >= _WORTH_PROCESSES and not self._remote

        def measure(at: int) -> None:
            if looked_up := self.look_up(int(unknown[at]), isolated=isolated):
                found[at] = found["key"][at], *extents.extent_of(looked_up[1])

        try:
            with closing(self._in_parallel(measure, new.tolist(), isolated)) as measured:
                yield from _with_progress(measured, len(new), shown=spec.rank == 0)
        finally:
            self.end_indexing()
            if kept:
                extents.keep(found[new])
        lengths[unknown] = np.where(found["frames"] > 0, extents.lengths_of(found, self.sampler.fps), 0)

    def _find_keys(self, ids: list[int], keys: NDArray[np.uint64]) -> Iterator[None]:
        def find(at: int) -> None:
            keys[at] = extents.extent_key(*self._catalog.part(ids[at], self._skip_frames), self._stream)

        with closing(self._in_parallel(find, range(len(ids)))) as remotely:
            for count, _ in enumerate(remotely if self._remote else map(find, range(len(ids)))):
                if count % 64 == 0:
                    yield

    def opened_ahead(self, order: Sequence[int]) -> Iterator[int]:
        """Yield `order`. If the videos are remote, the next few are opened and indexed meanwhile."""
        return self._in_parallel(self.look_up, order) if self._remote else iter(order)

    def _in_parallel(
        self, learn: Callable[[int], object], ids: Sequence[int], isolated: bool = False
    ) -> Generator[int, None, None]:
        """Yield each of `ids` once `learn` has been called on it."""
        session = current_session()

        def call(video_id: int) -> int:
            with session.using():
                learn(video_id)
            return video_id

        threads = max(usable_cores() * (1 if isolated or self._isolated else 2), _REMOTE_THREADS * self._remote)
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

    def lengths(self, spec: Spec) -> NDArray[np.int64]:
        settled = spec.ranks == 1 or self._agreed_epoch == spec.epoch
        deque(self._measure_unknown(self._own_lengths(), spec) if settled else self.agree_on_lengths(spec), maxlen=0)
        return self._lengths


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
            try:
                with session.using():
                    yield from envelopes
            finally:
                self.dataset.end_indexing()

        return ThreadFeed(context, within_session, "indexing a file")
