"""`write`: encode clips to files or a stream, and pass them on."""

import math
import os
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import Envelope
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.steps import Step
from streamflow.engine.spec import Spec
from streamflow.engine.stats.advice import Action, Advice, Cause, Change, give
from streamflow.engine.stats.counters import StageCounters
from streamflow.engine.stats.figures import PipelineFigures, StageStats
from streamflow.engine.workers.pool import Job
from streamflow.errors import UsageError, check_choice, check_positive
from streamflow.items import Clip, is_array
from streamflow.sources.live.mailbox import ARRIVAL
from streamflow.stages.checks import need_decoded
from streamflow.stages.user.lanes import LaneStep, LaneWork, MarkLaneEnds
from streamflow.video.write.encoder import CLOCK, Encoder, EncoderSettings
from streamflow.video.write.files import FileNames, Mp4File
from streamflow.video.write.streams import OutgoingStream, OutgoingStreams
from streamflow.video.write.target import WriteTarget, parse_target

UNWRITTEN = "unwritten_frames"  # the tally of frames that no server took

_FILE_KEYFRAME_S, _STREAM_KEYFRAME_S = 2.0, 1.0  # a viewer, and a new connection, wait for the next one
_MOST_OVERLAP = 4096  # frames that a clip may share with earlier ones


def write(
    target: str | os.PathLike[str],
    segment_s: float | None = None,
    *,
    fps: float | None = None,
    color: Literal["rgb", "bgr"] = "rgb",
    options: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Pipeline:
    """Encode the clips of each camera or video as H.264, to MP4 files or an RTSP or RTMP server, and pass them on.

    `target` may hold `{camera}`, `{video}` and `{time}`. A new file starts every `segment_s`, and none is overwritten.
    Frames keep their times, unless `fps` gives them a steady rate, as arrays need. `options` are libx264's.
    """
    parsed = parse_target(target)
    check_choice("color", color, ("rgb", "bgr"))
    if segment_s is not None and parsed.scheme:
        raise UsageError("segment_s is for files: a stream has no segments")
    segment_s = None if segment_s is None else check_positive("segment_s", segment_s)
    if fps is not None and (fps := check_positive("fps", fps)) > 1000:
        raise UsageError(f"fps must be at most 1000, not {fps:g}")
    x264 = {str(key): str(value) for key, value in (options or {}).items()}
    Encoder(EncoderSettings(color, x264, 1, 1, False), 16, 16)  # refuses a wrong option on the user's own line
    return Pipeline(Write(parsed, segment_s, fps, color, x264, name=name))


@dataclass(frozen=True, eq=False)
class Write(Stage):
    kind = "write"

    target: WriteTarget
    segment_s: float | None
    fps: float | None
    color: str
    options: Mapping[str, str]

    def describe(self, spec: Spec) -> Spec:
        need_decoded(self, spec)
        if spec.batch:
            raise self.refuse("it takes one clip at a time: put it before batch(), or after unbatch()")
        if spec.unordered or spec.serving:
            raise self.refuse(f"it needs clips in order, but {spec.unordered or 'requests to serve() have none'}")
        return spec

    def build(self, context: StageContext) -> list[Step]:
        context.counters.advice, context.counters.lanes = self._advise, 1
        work = _Writing(self, context.counters, is_live=ARRIVAL in context.input.facts)
        return [MarkLaneEnds(context.input, by_path=True), _WriteStep(context, work, workers="auto")]

    def _advise(self, stage: StageStats, stats: PipelineFigures) -> Advice:
        if self.target.scheme and not stats.sources:  # it sends a recording in real time
            return Advice(Cause.SERIAL, stage.name)
        quicker = [give(stage.name, options={"preset": "ultrafast"})] * (self.options.get("preset") != "ultrafast")
        return Advice(Cause.SERIAL, stage.name, (*quicker, Change(Action.SHRINK, stage.name)))


class _Writing(LaneWork):
    label = "writing"
    always_returns = True

    def __init__(self, stage: Write, counters: StageCounters, *, is_live: bool) -> None:
        super().__init__(lambda subject: _Recording(self, subject))
        self.stage, self.is_live = stage, is_live
        to_server = bool(stage.target.scheme)
        keyframe_s = _STREAM_KEYFRAME_S if to_server else _FILE_KEYFRAME_S
        self.encoding = EncoderSettings(stage.color, stage.options, keyframe_s, int(is_live), at_once=to_server)
        self.names = FileNames()
        self.streams = OutgoingStreams(paced=not is_live, count_unsent=self._count_unsent)
        self._tallies, self._lock = counters.tallies, threading.Lock()
        self._count_unsent(0)

    def _count_unsent(self, frames: int) -> None:
        with self._lock:
            self._tallies[UNWRITTEN] += frames

    def close(self) -> None:
        self.streams.close()


class _WriteStep(LaneStep):
    work: _Writing

    def _make_job(self, envelope: Envelope) -> Job:
        job = super()._make_job(envelope)
        job.ready |= envelope.stand_in
        return job

    def stop(self) -> None:
        super().stop()
        self.work.streams.hurry()


class _Recording:
    """The frames of one visit to a video, or of one connection to a camera."""

    def __init__(self, writing: _Writing, subject: str) -> None:
        self._writing, self._stage, self._subject = writing, writing.stage, subject
        self._output: tuple[Encoder, Mp4File | OutgoingStream] | None = None
        self._shape: tuple[int, ...] = ()
        self._ticks: deque[int] = deque(maxlen=_MOST_OVERLAP)
        self._count = 0
        self._first_tick = 0
        self._segment_ends = math.inf

    def __call__(self, item: Any) -> Any:
        for picture, time_s, captured_at in self._timed_pictures(item):
            tick, ticks = round(time_s * CLOCK), self._ticks
            goes_back = bool(ticks) and tick <= ticks[-1]
            if goes_back and tick in ticks:  # clips overlap
                continue
            if goes_back or tick >= self._segment_ends or picture.shape[:2] != self._shape:
                self.close()
            if goes_back:
                ticks.clear()
            if not ticks:
                self._first_tick = tick
            encoder, output = self._output or self._open(picture, tick, captured_at)
            ticks.append(tick)
            self._count += 1
            output.add(encoder.encode(picture, tick))
        return item

    def close(self) -> None:
        if self._output is not None:
            (encoder, output), self._output = self._output, None
            try:
                output.add(encoder.flush())
            finally:
                output.close()

    def _open(
        self, picture: NDArray[np.uint8], tick: int, captured_at: float | None
    ) -> tuple[Encoder, Mp4File | OutgoingStream]:
        writing, target, subject = self._writing, self._stage.target, self._subject
        where = target.fill(subject, is_camera=writing.is_live, time_s=tick / CLOCK, captured_at=captured_at)
        encoder, self._shape = Encoder(writing.encoding, *picture.shape[:2]), picture.shape[:2]
        if self._stage.segment_s is not None:  # counted from the first frame, so that segments don't drift
            length = max(1, round(self._stage.segment_s * CLOCK))
            self._segment_ends = tick + length - (tick - self._first_tick) % length
        output = writing.streams.take(where, subject) if target.scheme else Mp4File(where, subject, writing.names)
        self._output = encoder, output
        return self._output

    def _timed_pictures(self, item: Any) -> Iterator[tuple[NDArray[np.uint8], float, float | None]]:
        """Yield each real frame, its time, and when a camera took it."""
        clip, fps = item if isinstance(item, Clip) else None, self._stage.fps
        frames = _as_pictures(item if clip is None else clip.frames)
        rows = range(len(frames)) if clip is None else np.flatnonzero(_on_host(clip.valid)).tolist()
        times = np.zeros(len(frames)) if clip is None else _on_host(clip.times)
        if fps is None and (clip is None or (_is_untimed(clip) and self._count + len(rows) > 1)):
            raise UsageError("these frames have no times. Keep the clip's, with clip.replace(frames=…), or give fps=")
        if clip is not None and (len(clip.valid) != len(frames) or len(times) != len(frames)):
            raise UsageError(f"the clip has {len(frames)} frames, but {len(times)} times and {len(clip.valid)} valid")
        last_at = None if clip is None else clip.captured_at
        for row in rows:
            captured_at = None if last_at is None else last_at + float(times[row] - times[-1])
            yield frames[row], float(times[row]) if fps is None else self._count / fps, captured_at


def _is_untimed(clip: Clip) -> bool:
    """Return whether it has the times and indices that `Clip(frames)` makes up."""
    return not _on_host(clip.times).any() and _on_host(clip.indices).tolist() == list(range(len(clip.indices)))


def _on_host(array: Any) -> NDArray[Any]:
    return np.asarray(array.detach().cpu() if hasattr(array, "detach") else array)


def _as_pictures(frames: Any) -> NDArray[np.uint8]:
    if not is_array(frames):
        raise UsageError(f"write() takes clips or arrays of frames, not a {type(frames).__name__}")
    if not str(frames.dtype).endswith(("uint8", "uint16")):
        raise UsageError(f"write() takes uint8 or uint16 frames, not {frames.dtype}: put it before normalize()")
    given = _on_host(frames)
    pictures = given[None, ..., None] if given.ndim == 2 else given[None] if given.ndim == 3 else given
    if pictures.ndim != 4 or pictures.shape[3] not in (1, 3, 4) or 0 in pictures.shape[1:]:
        raise UsageError(f"write() takes frames [T, H, W, C] with 1, 3 or 4 channels, not {list(given.shape)}")
    return pictures if pictures.dtype == np.uint8 else (pictures >> 8).astype(np.uint8)
