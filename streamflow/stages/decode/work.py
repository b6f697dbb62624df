"""What a decoding worker does, with the pixel stages and the cache that are fused into it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from streamflow.engine.spec import Scheduling, Spec
from streamflow.engine.workers.work import Outcome, Outcomes, Task, Work
from streamflow.errors import StreamflowError, UsageError, VideoError, VideoWarning, WorkerError
from streamflow.items import Clip, is_array, seed_of
from streamflow.sources.lerobot.request import RowRequest
from streamflow.stages.decode.cameras import read_cameras
from streamflow.stages.decode.fetch import FetchedRequest
from streamflow.stages.decode.robot import read_row
from streamflow.stages.pixels.work import transform_item
from streamflow.stages.user.attach import clip_of
from streamflow.video.decode.clip_reader import ClipReader, convert_clip
from streamflow.video.decode.reader import Reader
from streamflow.video.decode.reader_pool import ReaderPool
from streamflow.video.decode.settings import FrameSettings
from streamflow.video.io.remote.session import RemoteSession
from streamflow.video.pixels.deep import LUMA
from streamflow.video.pixels.plan import Seconds
from streamflow.video.request import CAMERAS, ClipRequest, DecodedClip, cameras_of, request_for

Tallies = defaultdict[str, float]

DECODED_BY = "decoded by "  # starts the name of a tally

_LONGEST_SPLIT_CALL_S = 1.0  # a call that is to be split must reach over several keyframes
_SKIP_HINT = 'Pass on_error="skip" to decode() to go on past such files.'


@dataclass(frozen=True)
class Parallelism:
    """How the cores are shared: among `calls` that run at once, each of which may split its read over `threads`."""

    calls: int = 1
    threads: int = 1
    max_bytes: int = 0

    @classmethod
    def of(cls, workers: int, scheduling: Scheduling, max_bytes: int) -> Self:
        calls = workers if scheduling.in_runs else min(workers, scheduling.parallel_inputs or workers)
        return cls(calls, workers // calls, max_bytes)


class DecodeWork(Work):
    label = "decoding"
    random = True

    def __init__(
        self, settings: FrameSettings, session: RemoteSession, spec: Spec, max_bytes: int, *, skips: bool
    ) -> None:
        self.settings = settings
        self.parallelism = Parallelism()
        self.readers = ReaderPool(0)
        self._session = session
        self._skips = skips
        self._scheduling, self._slots, self._max_bytes = spec.scheduling, spec.slots or 0, max_bytes
        self._serving = spec.serving
        self._interrupted = False

    def fit(self, workers: int, window: int) -> None:
        self.parallelism = Parallelism.of(workers, self._scheduling, self._max_bytes)
        if self.parallelism.threads > 1:
            self.longest_call_s = _LONGEST_SPLIT_CALL_S
        self.readers = ReaderPool(self._slots + 2 * workers)

    def run_many(self, tasks: list[Task]) -> Outcomes:
        seconds: Seconds = defaultdict(float)
        tallies: Tallies = defaultdict(float)
        request = _as_request(tasks[0].value)
        outcomes: Outcomes = [None] * len(tasks)
        if request is None:
            outcomes[0] = self._without_reading(tasks[0], seconds)
        elif isinstance(request, RowRequest):
            with self._session.using(request.fetched):
                outcomes[0] = self._read_cameras(request, read_row, len(request.cameras), tasks[0], seconds, tallies)
        elif request.meta is not None and (cameras := cameras_of(request.meta)):
            with self._session.using([request.fetched] if isinstance(request, FetchedRequest) else []):
                gather = partial(read_cameras, cameras=cameras)
                outcomes[0] = self._read_cameras(request, gather, len(cameras), tasks[0], seconds, tallies)
        else:
            # Tasks that travel together only to save a trip may be of other files. They wait for the next call.
            together, fetched = {}, []
            for at, task in enumerate(tasks):
                each = task.value if at else request
                if not at or (
                    isinstance(each, ClipRequest)
                    and each.video == request.video
                    and (each.meta is None or CAMERAS not in each.meta)
                ):
                    together[at] = each
                    if isinstance(each, FetchedRequest):
                        fetched.append(each.fetched)
            with self._session.using(fetched):
                for at, outcome in self._read_with_fallback(together, tasks, seconds, tallies).items():
                    outcomes[at] = outcome
        done = list(filter(None, outcomes))
        shares = {name: spent / len(done) for name, spent in seconds.items()}
        for outcome in done:
            outcome.shares = shares
        done[0].tallies = dict(tallies)
        return outcomes

    def after_crash(self, task: Task, error: WorkerError) -> Outcome | None:
        request = _as_request(task.value)
        if request is None or not self._skips:
            return None
        return Outcome(request, skipped=(request.path, f"while decoding it, {error}"))

    def interrupt(self) -> None:
        self._interrupted = True

    def close(self) -> None:
        self._session.close()
        self.readers.close()
        if self.settings.cache is not None:
            self.settings.cache.close()

    def _without_reading(self, task: Task, seconds: Seconds) -> Outcome:
        item, settings = task.value, self.settings
        try:
            if isinstance(item, DecodedClip):
                return Outcome(convert_clip(item, settings, task.seed, seconds, task.out))
            if not isinstance(item, Clip) and not (is_array(item) and item.ndim in (3, 4)):
                raise UsageError(f"decode() takes a video's path or bytes, or frames, not a {type(item).__name__}")
            if settings.only_for_files:
                raise UsageError(f"{settings.only_for_files} of decode() is for videos, and these are frames already")
            if not isinstance(item, Clip):
                item = clip_of(np.asarray(item if item.ndim == 4 else item[None]), task.row)
            if not seed_of(item._draws):
                item = item.replace(_draws=task.seed)
            return transform_item(_in_color(item, settings), settings, task, seconds)
        except Exception as error:
            return Outcome(error=error)

    def _read_with_fallback(
        self, requests: dict[int, ClipRequest], tasks: list[Task], seconds: Seconds, tallies: Tallies
    ) -> dict[int, Outcome]:
        # Damage in a frame that only another clip, or the cache, wanted must not cost this clip.
        if len(requests) > 1 or self.settings.cache is not None:
            try:
                return self._read(requests, tasks, seconds, tallies, fill_cache=True)
            except StreamflowError:
                pass
        try:
            return self._read({0: requests[0]}, tasks, seconds, tallies, fill_cache=False)
        except VideoError as error:
            return {0: self._unreadable(requests[0], error)}

    def _unreadable(self, request: ClipRequest, error: VideoError) -> Outcome:
        if self._skips:
            # The budget counts videos, so each member of a lost archive counts.
            cause = error.cause if error.path == request.path else f"{error.path}: {error.cause}"
            return Outcome(request, skipped=(request.path, cause))
        error.add_note(_SKIP_HINT)
        return Outcome(error=error)

    def _read_cameras(
        self,
        request: ClipRequest,
        gather: Callable[..., Outcome],
        count: int,
        task: Task,
        seconds: Seconds,
        tallies: Tallies,
    ) -> Outcome:
        def read(one: ClipRequest, task: Task, settings: FrameSettings) -> Outcome:
            return self._read({0: one}, [task], seconds, tallies, fill_cache=False, settings=settings)[0]

        self.readers.cameras = max(self.readers.cameras, count)
        try:
            return gather(request, task=task, settings=self.settings, read=read)
        except VideoError as error:
            return self._unreadable(request, error)

    def _read(
        self,
        requests: dict[int, ClipRequest],
        tasks: list[Task],
        seconds: Seconds,
        tallies: Tallies,
        *,
        fill_cache: bool,
        settings: FrameSettings | None = None,
    ) -> dict[int, Outcome]:
        self._check_stop()
        request, settings = requests[0], settings or self.settings
        key = None if request.reader_key is None else (request.reader_key, str(request.video))
        kept = self.readers.take(key) if key else None
        decoded, read_s = (kept.decoded, kept.read_seconds) if kept else (0, 0.0)
        reader = kept or self._open(request, settings)
        try:
            if self._serving and (losses := _later_losses(reader)):  # a warning would never reach the caller
                raise VideoError(reader.name, " ".join(losses))
            clips, outcomes = ClipReader(reader, settings, seconds), {}
            for at, request in requests.items():
                try:
                    outcomes[at] = Outcome(clips.add(request, tasks[at].seed, tasks[at].out))
                except Exception:
                    if not at:
                        raise
                    break  # it fails again in a call of its own, in its own place
                if clips.nbytes * self.parallelism.calls >= self.parallelism.max_bytes:
                    break
            clips.read(final=request.last, fill_cache=fill_cache, check_stop=self._check_stop)
            if texts := reader.take_warnings():
                outcomes[0].warnings = [(reader.name, VideoWarning(text)) for text in texts]
        except BaseException:
            reader.close()
            raise
        tallies["frames_decoded"] += (decoded_now := reader.decoded - decoded)
        tallies["read_seconds"] += reader.read_seconds - read_s
        tallies["open_cpu_seconds"] += 0.0 if kept else reader.open_cpu_seconds
        if decoded_now:
            tallies[DECODED_BY + reader.decoding_path] += decoded_now
            tallies["pixels_decoded"] += decoded_now * reader.index.height * reader.index.width
        if settings is self.settings and settings.cache is not None:  # as in `frames`, only a first camera counts
            tallies["cache_hits"] += clips.cache_hits
        if request.last:
            reader.close()
        else:
            self.readers.put(key, reader)
        return outcomes

    def _open(self, request: ClipRequest, settings: FrameSettings) -> Reader:
        return Reader(
            request.video,
            threads=self.parallelism.threads,
            backend=settings.backend,
            quality=settings.quality,
            stream=settings.stream,
            hdr=settings.hdr,
        )

    def _check_stop(self) -> None:
        if self._interrupted:
            raise StreamflowError("the pipeline has been closed")


def _later_losses(reader: Reader) -> list[str]:
    """A recording that merely starts between two keyframes is whole from there on."""
    return [loss for loss in reader.index.losses if not loss.startswith("its first ")]


def _in_color(clip: Clip, settings: FrameSettings) -> Clip:
    """Return given frames with the channels that `decode` was asked for. Three that become one are taken for RGB."""
    if not is_array(clip.frames) or clip.frames.shape[-1] not in {1, 3, 4} - {settings.channels}:
        return clip
    frames = np.asarray(clip.frames)[..., :3]
    if settings.channels == 3:
        return clip.replace(frames=np.broadcast_to(frames, (*frames.shape[:-1], 3)))
    gray = frames @ LUMA
    return clip.replace(frames=(gray if frames.dtype.kind == "f" else gray.round()).astype(frames.dtype)[..., None])


def _as_request(item: Any) -> ClipRequest | None:
    return item if isinstance(item, ClipRequest) else request_for(item)
