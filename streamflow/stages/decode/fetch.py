"""The step before `decode` that opens remote videos, and fetches the packets of clips, ahead of the decoders."""

from contextlib import closing, suppress
from dataclasses import dataclass, fields, replace
from typing import Any

from streamflow.engine.context import StageContext
from streamflow.engine.runtime.worker_step import WorkerStep
from streamflow.engine.workers.work import Task, Work
from streamflow.errors import VideoError
from streamflow.sources.lerobot.request import RowRequest
from streamflow.stages.decode.advice import advise_on_fetching
from streamflow.video.decode.spans import byte_spans
from streamflow.video.index.model import VideoIndex
from streamflow.video.index.store import index_of
from streamflow.video.io.inputs import is_url
from streamflow.video.io.remote.ahead import SharedPieces
from streamflow.video.io.remote.file import RemoteFile
from streamflow.video.io.remote.session import Fetched, RemoteSession
from streamflow.video.io.storage import ByteSpan
from streamflow.video.request import ClipRequest

_THREADS = 32
_CLIPS_PER_THREAD = 2
_KIND = "fetch"


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class FetchedRequest(ClipRequest):
    fetched: Fetched

    @property
    def nbytes(self) -> int:
        return self.fetched.nbytes


def fetching_step(context: StageContext, session: RemoteSession, *, packets: bool) -> WorkerStep:
    """Return the step for the `decode` of this context. Without `packets` it only opens and indexes the videos."""
    run = context.run
    taken = _KIND in run.counters.stages and run.counters.stages[_KIND].kind != _KIND
    counters = run.counters.stage(f"{context.name} {_KIND}" if taken else _KIND, _KIND, before=context.name)
    counters.advice = advise_on_fetching
    work = FetchWork(session, run.max_bytes // _THREADS if packets else 0)
    own = replace(context, output=context.input, counters=counters, fused=())
    return WorkerStep(own, work, workers=_THREADS, jobs_per_worker=_CLIPS_PER_THREAD)


class FetchWork(Work):
    """It bears on speed alone: a decoder fetches whatever it lacks, and it is the decoder that reports a failure."""

    label = "fetching"
    random = True

    def __init__(self, session: RemoteSession, most_bytes: int) -> None:
        self._session = session
        self._most_bytes = most_bytes  # for one clip
        self._pieces = SharedPieces()

    def run(self, task: Task) -> Any:
        request = task.value
        if isinstance(request, RowRequest):
            return self._fetch_row(request, task.seed)
        if not isinstance(request, ClipRequest) or not is_url(request.video):
            return request
        fetched = self._fetch(request, task.seed, self._most_bytes)
        return FetchedRequest(*(getattr(request, field.name) for field in fields(ClipRequest)), fetched=fetched)

    def _fetch_row(self, request: RowRequest, seed: str) -> RowRequest:
        with self._session.using(), suppress(VideoError):
            request.cells()  # which leaves its rows in the cache folder
        videos = [request.camera(feature) for feature in request.cameras if feature.dtype == "video"]
        most_bytes = self._most_bytes // max(1, len(videos))
        return replace(
            request, fetched=tuple(self._fetch(replace(each, last=False), seed, most_bytes) for each in videos)
        )

    def _fetch(self, request: ClipRequest, seed: str, most_bytes: int) -> Fetched:
        fetched = Fetched(url := str(request.video))
        try:
            with self._session.using(), closing(RemoteFile(url)) as file:
                fetched = Fetched(url, file.version)
                spans = _spans_of(request, index_of(file), seed)
                return fetched._replace(pieces=self._pieces.fetch(file, spans, most_bytes))
        except VideoError as error:
            return fetched._replace(failure=VideoError(error.path, error.cause))


def _spans_of(request: ClipRequest, index: VideoIndex, seed: str) -> list[ByteSpan]:
    with suppress(VideoError):  # such as a segment that has no frames, which is no fault of the whole file
        return byte_spans(index, request.resolve(index, seed)[0], final=request.last)
    return []
