"""`clips` with no videos: a stage that takes one clip, or all clips, of each video that it is given."""

import contextlib
import itertools
import math
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import VALUE, Affinity, Envelope
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.steps import Apply, Step
from streamflow.engine.runtime.worker_step import WorkerStep
from streamflow.engine.serving import Ticket
from streamflow.engine.spec import Spec
from streamflow.engine.workers.pool import Job
from streamflow.engine.workers.work import Task, Work
from streamflow.errors import VideoError
from streamflow.sources.dataset.indexer import IndexProcesses
from streamflow.sources.sampled import sampler_identity
from streamflow.video.index.store import load_index
from streamflow.video.io.inputs import StoredVideo, open_storage
from streamflow.video.io.remote.session import RemoteSession
from streamflow.video.request import ClipPlace, ClipRequest, request_for
from streamflow.video.sampling import Sampler

_TURN_FRAMES = 128  # of one video, before the next has its turn. A reader that was closed meanwhile must seek
_VIDEOS_PER_WORKER = 16  # that take turns


@dataclass(frozen=True, eq=False)
class ClipOfEach(Stage):
    kind = "clips"

    sampler: Sampler
    seed: int

    def describe(self, spec: Spec) -> Spec:
        gaps = "these clips don't follow each other, since clips() takes one of each video"
        return spec.but(item=ClipRequest, shape=None, seed=f"{self.seed}/{spec.seed}", gaps=gaps)

    def identity(self, output: Spec) -> dict[str, Any]:
        return sampler_identity(self.sampler) | {"seed": self.seed}

    def build(self, context: StageContext) -> list[Step]:
        return [Apply(context.counters, lambda item: request_for(item, self.sampler) or item)]


@dataclass(frozen=True, eq=False)
class ClipsOfEach(Stage):
    """Splits each request to `serve` into its video's clips. Their results are gathered into one answer."""

    kind = "clips"

    sampler: Sampler
    seed: int
    step: int
    keep_tail: bool
    stream: int = 0
    isolated: bool = False  # FFmpeg must not see the videos in this process

    def describe(self, spec: Spec) -> Spec:
        if not spec.serving:
            raise self.refuse(
                'with no videos it gives several clips of each only in serve(). Choose a sampling such as "uniform", '
                "or give it the videos"
            )
        if spec.batch or spec.item is not object:
            raise self.refuse("it takes one video at a time, so it goes before decode() and batch()")
        return spec.but(item=ClipRequest, shape=None, seed=f"{self.seed}/{spec.seed}")

    def build(self, context: StageContext) -> list[Step]:
        session = context.run.shared.keep("remote session", lambda: RemoteSession(remembers=False))
        return [_TakeTurns(context, self, _Measure(self, session))]


@dataclass
class _Measured:
    whole: Any  # the request for the video, or an item that is no video
    count: int = 1
    length: int = 0  # in the sampler's positions, if it is read in order and can be read
    tickets: deque[Ticket] | None = None  # of the clips that are still to go


class _Measure(Work):
    label = "indexing a video"

    def __init__(self, stage: ClipsOfEach, session: RemoteSession) -> None:
        self._stage = stage
        self._session = session
        self._processes = IndexProcesses()

    def run(self, task: Task) -> _Measured:
        stage, sampler = self._stage, self._stage.sampler
        if (request := request_for(task.value, sampler)) is None:
            return _Measured(task.value)
        if not isinstance(request.video, str | StoredVideo) and not hasattr(request.video, "__fspath__"):
            # Workers know a video by its `str`, and can't share a file object.
            with contextlib.closing(open_storage(request.video)) as storage:
                content = request.video if type(request.video) is bytes else storage.read(0, storage.size)
            request.video = StoredVideo(request.path, content)
        if sampler.mode != "sequential":
            return _Measured(request, sampler.clips_per_video)
        try:
            with self._session.using():
                index = (self._processes.load_index if stage.isolated else load_index)(request.video, stage.stream)
            length = sampler.length(request.segment.for_first_camera(request.meta).span(index, request.path))
        except VideoError:  # `decode` reports it, where `on_error` applies
            length = 0
        count = sampler.count_in_order(max(1, length), step=stage.step, keep_tail=stage.keep_tail)
        return _Measured(request, count, length)

    def close(self) -> None:
        self._processes.close()


class _TakeTurns(WorkerStep):
    """Gives out a few clips of each video in turn, so that a long one holds up no short one."""

    def __init__(self, context: StageContext, stage: ClipsOfEach, work: Work) -> None:
        super().__init__(context, work, workers="auto", jobs_per_worker=_VIDEOS_PER_WORKER)
        self._stage = stage
        self._seed = context.output.seed
        self._keys = itertools.count()
        self._turn_clips = math.ceil(_TURN_FRAMES / max(stage.step, stage.sampler.frames))

    def _count_items(self, job: Job) -> int:
        assert job.outcome is not None
        return int(job.outcome.value.count)

    def _hand_on(self, job: Job, chunk: list[Envelope]) -> bool:
        parent = job.envelope
        if parent.kind is not VALUE or job.outcome is None:
            return super()._hand_on(job, chunk)
        measured: _Measured = job.outcome.value
        if measured.tickets is None:
            measured.tickets, job.affinity = (
                deque(parent.sample.reply.split(measured.count)),
                Affinity(next(self._keys)),
            )
        if not parent.sample.reply.wanted:  # cancelled, or failed in an earlier clip
            chunk.append(parent.empty())
            return True
        for _ in range(min(self._turn_clips, len(measured.tickets))):
            chunk.append(self._clip(job, measured, measured.tickets.popleft()))
        if measured.tickets:
            job.held = 0
            self._window.remove(job)
            self._window.append(job)
        return not measured.tickets

    def _clip(self, job: Job, measured: _Measured, ticket: Ticket) -> Envelope:
        parent, request, number = job.envelope, measured.whole, ticket.part or 0
        if isinstance(request, ClipRequest):
            assert job.affinity is not None
            request = replace(request, number=number, ends_video=number == measured.count - 1)
            request.reader_key, request.last = ("upload", job.affinity.key), not measured.tickets
            if self._stage.sampler.mode == "sequential":
                request.place = ClipPlace(number * self._stage.step, measured.length, measured.length)
                request.first = number == 0
        seed = f"{self._seed}/{parent.key}/{number}"
        sample = parent.sample._replace(number=None, seed=seed, affinity=job.affinity, reply=ticket)
        return Envelope(request, parent.position, parent.arrival, sample)
