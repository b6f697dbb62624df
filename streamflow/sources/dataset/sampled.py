"""What `clips` and `streams` share: a dataset, how it is sampled, and the length of each video."""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from streamflow.engine.envelope import HOLE, Envelope, hole
from streamflow.engine.plan import Plan, Stage
from streamflow.errors import UsageError, VideoError, check_count, check_positive
from streamflow.sources.dataset.catalog import Catalog, Entry
from streamflow.sources.sharding import stand_ins
from streamflow.system import usable_cores
from streamflow.video.index.model import VideoIndex
from streamflow.video.index.store import load_index
from streamflow.video.request import ClipRequest, Segment
from streamflow.video.sampling import Sampler, Span

_UNKNOWN = -1
FEW_CLIPS = 256  # more than these in a row are hardly all of broken files
_SLOW_INDEXING = (
    "Files are being indexed for the first time, one after another. `streamflow probe` does that ahead, in parallel."
)


def make_sampler(frames: int, stride: int, fps: float | None, **options: Any) -> Sampler:
    fps = None if fps is None else check_positive("fps", fps)
    if fps is not None and stride != 1:
        raise UsageError("give stride or fps, not both")
    return Sampler(check_count("frames", frames), stride=check_count("stride", stride), fps=fps, **options)


class Footage:
    def __init__(self, catalog: Catalog, sampler: Sampler, skip_frames: int = 0) -> None:
        self.entries = catalog.entries
        self.classes = catalog.classes
        self.sampler = sampler
        self._skip_frames = skip_frames
        self._fingerprint = cache(catalog.fingerprint)
        self._lengths = np.full(len(self.entries), _UNKNOWN)

    def __len__(self) -> int:
        return len(self.entries)

    def declare(self, plan: Plan, **settings: Any) -> None:
        plan.item, plan.shape = "request", (self.sampler.frames, None, None, None)
        plan.counters.advice = lambda stage, stats: _SLOW_INDEXING if stage.executor == "thread" else None
        plan.identify(files=len(self), dataset=self._fingerprint, **asdict(self.sampler), **settings)

    def request(self, video_id: int, **details: Any) -> ClipRequest:
        entry = self.entries[video_id]
        return ClipRequest(entry.path, self.sampler, self._segment(video_id), video_id, entry.label, **details)

    def padding(self, position: int) -> Envelope:
        return hole(position, ClipRequest("", self.sampler, label=self.entries[0].label, first=False))

    def with_stand_in(
        self, plan: Plan, envelopes: Iterator[Envelope | None], view: int | None = None
    ) -> Iterator[Envelope | None]:
        """Pass on a run's requests. If none of the first few can be read, a stand-in goes before them."""
        held: list[Envelope] = []
        readable = False
        with contextlib.closing(envelopes):  # type: ignore[type-var]
            for envelope in envelopes:
                if envelope is not None:
                    held.append(envelope)
                    readable = envelope.kind is not HOLE and self.length(envelope.value.video_id) > 0
                if readable or len(held) == FEW_CLIPS:
                    break
                yield None
            if held and not readable:
                yield from stand_ins(plan, lambda: self._specimen(view=view))
            yield from held
            yield from envelopes

    def _specimen(self, **details: Any) -> ClipRequest | None:
        """Return a request for some clip that can be read, to model padding on."""
        sampler = replace(self.sampler, mode="spaced", when_short="pad")
        readable = (video_id for video_id in range(min(len(self), FEW_CLIPS)) if self.length(video_id))
        return next((replace(self.request(video_id, **details), sampler=sampler) for video_id in readable), None)

    def look_up(self, video_id: int) -> tuple[VideoIndex, Span] | None:
        """Return None for a file that can't be read: `decode` reports that, where `on_error` applies."""
        path = self.entries[video_id].path
        try:
            index = load_index(path)
            return index, self._segment(video_id).span(index, path)
        except VideoError:
            return None

    def length(self, video_id: int, *, fresh: bool = False) -> int:
        """Return the positions in a video, or 0 if it can't be read. Ranks stay in step only while these hold."""
        if fresh or self._lengths[video_id] == _UNKNOWN:
            found = self.look_up(video_id)
            self._lengths[video_id] = self.sampler.length(found[1]) if found else 0
        return int(self._lengths[video_id])

    def measure_all(self) -> Iterator[None]:
        """Learn every length, in parallel, and yield after each so that the caller can stop."""
        unknown = np.flatnonzero(self._lengths == _UNKNOWN).tolist()
        threads = 2 * usable_cores()
        pool = ThreadPoolExecutor(threads, "streamflow-index")
        running: deque[Future[int]] = deque()
        try:
            for video_id in unknown:
                running.append(pool.submit(self.length, video_id))
                if len(running) > 2 * threads:
                    running.popleft().result()
                    yield
            for future in running:
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)

    def lengths(self) -> list[int]:
        deque(self.measure_all(), maxlen=0)
        return self._lengths.tolist()  # type: ignore[no-any-return]

    def _segment(self, video_id: int) -> Segment:
        entry = self.entries[video_id]
        return Segment(entry.start_s, entry.end_s, entry.start_frame, entry.end_frame, self._skip_frames)


@dataclass(eq=False)
class FootageSource(Stage):
    is_source = True
    offers = ("classes", "videos")

    footage: Footage

    @property
    def classes(self) -> tuple[str, ...] | None:
        return self.footage.classes

    @property
    def videos(self) -> Sequence[Entry]:
        return self.footage.entries
