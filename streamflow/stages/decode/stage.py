"""`decode`."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from streamflow.engine.context import StageContext
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.buffers import Buffers
from streamflow.engine.runtime.steps import Step
from streamflow.engine.runtime.worker_step import Executor, Workers, WorkerStep, check_workers
from streamflow.engine.spec import Spec
from streamflow.engine.stats.counters import MAX_REMEMBERED_FILES, PipelineCounters
from streamflow.engine.stats.figures import StageStats
from streamflow.errors import UsageError, VideoError, check_choice, check_count
from streamflow.items import Clip
from streamflow.stages.batch.rows import BatchShape, RowSupply
from streamflow.stages.decode.advice import DecodeAdvice
from streamflow.stages.decode.fetch import fetching_step
from streamflow.stages.decode.work import DECODED_BY, DecodeWork, Parallelism
from streamflow.system import usable_cores
from streamflow.video import native
from streamflow.video.decode.file_decoder import BACKENDS
from streamflow.video.decode.opencv import load_opencv
from streamflow.video.decode.reader import QUALITIES
from streamflow.video.decode.settings import ALL_COLORS, FrameSettings
from streamflow.video.io.remote.session import RemoteSession
from streamflow.video.pixels.hdr import HDR_CHOICES, Hdr
from streamflow.video.request import DecodedClip
from streamflow.video.sound.reading import SoundFormat

_JOBS_PER_WORKER = 4
_FRAMES_PER_SPLITTING_WORKER = 600  # a call takes half of them, which reach to the next keyframe in most files

_log = logging.getLogger("streamflow")


def decode(
    color: Literal["rgb", "bgr", "gray", "rgb16", "gray16"] = "rgb",
    *,
    workers: Workers = "auto",
    executor: Executor = "thread",
    on_error: Literal["raise", "skip"] = "raise",
    max_skips: int = 100,
    backend: Literal["pyav", "opencv"] = "pyav",
    quality: Literal["exact", "fast"] = "exact",
    hdr: Hdr = "auto",
    stream: int = 0,
    audio: int | None = None,
    audio_channels: int = 1,
    name: str | None = None,
) -> Pipeline:
    """Turn each request of a source into a `Clip` of uint8 frames `[T, H, W, C]`.

    With `on_error="skip"` a clip that can't be read becomes padding, for up to `max_skips` files an epoch.
    `quality="fast"` leaves out the deblocking filter of H.264 and HEVC, so its frames are not exact.
    "rgb16" and "gray16" give uint16. `hdr="tonemap"` gives HLG and PQ video as SDR. `stream` picks a video stream.
    `audio` is a sample rate: it adds `extras["audio"]`, float32 `[channels, samples]`, and `extras["audio_valid"]`.
    """
    check_choice("color", color, ALL_COLORS)
    check_choice("hdr", hdr, HDR_CHOICES)
    check_choice("on_error", on_error, ("raise", "skip"))
    check_choice("backend", backend, tuple(BACKENDS))
    check_choice("quality", quality, QUALITIES)
    if quality == "fast" and backend == "opencv":
        raise UsageError('backend="opencv" has no quality="fast"')
    check_workers(workers, executor)
    budget = check_count("max_skips", max_skips, least=0)
    sound = _sound_format(audio, audio_channels)
    frames = FrameSettings(color, backend, quality, hdr, check_count("stream", stream, least=0), sound)
    if backend == "opencv" and replace(frames, audio=None).only_for_files:
        raise UsageError(f'backend="opencv" has no {frames.only_for_files}')
    if backend == "opencv":
        load_opencv()
    return Pipeline(Decode(frames, workers, executor, budget if on_error == "skip" else None, name=name))


def _sound_format(rate: int | None, channels: int) -> SoundFormat | None:
    if rate is None:
        if channels != 1:
            raise UsageError("audio_channels needs audio=, the sample rate")
        return None
    if (
        check_count("audio, the sample rate,", rate, least=1000) > 384_000
        or check_count("audio_channels", channels) > 8
    ):
        raise UsageError("sound has up to 384,000 samples a second, and up to 8 channels")
    return SoundFormat(int(rate), int(channels))


@dataclass(frozen=True, eq=False)
class Decode(Stage):
    kind = "decode"

    frames: FrameSettings  # with the pixel stages and the cache that are fused into it
    workers: Workers
    executor: Executor
    max_skips: int | None  # None raises at once
    rows: BatchShape | None = None  # of the batch that its workers write into
    buffers: Callable[[], Buffers] = Buffers

    def describe(self, spec: Spec) -> Spec:
        if spec.batch or spec.item is Clip:
            raise self.refuse("its input is decoded already")
        if spec.item is DecodedClip and self.executor not in ("thread", "inline"):
            raise self.refuse('a live source decodes in this process, so the executor must be "thread"')
        if self.frames.only_for_files and spec.item is DecodedClip:
            raise self.refuse(f"{self.frames.only_for_files} is for files, and not for a live source")
        shape = spec.shape[0] if spec.shape else None, None, None, self.frames.channels
        sound = self.frames.audio and (self.frames.audio.rate, self.frames.audio.channels)
        spec = spec.but(color=self.frames.color, sound=sound)
        return spec.but(item=Clip, shape=shape, decoded=True, holes=spec.holes or self.max_skips is not None)

    def identity(self, output: Spec) -> dict[str, Any]:
        frames = self.frames
        unusual = {
            "quality": frames.quality == "fast" and "fast",
            "tonemap": frames.hdr == "tonemap",  # as states of version 1 have it
            "hdr": frames.hdr == "keep" and "keep",
            "stream": frames.stream,
            "backend": frames.backend == "opencv" and "opencv",
            "audio": frames.audio and [frames.audio.rate, frames.audio.channels],
        }
        return {"color": frames.color} | {key: value for key, value in unusual.items() if value}

    def build(self, context: StageContext) -> list[Step]:
        run, spec, scheduling = context.run, context.input, context.input.scheduling
        context.counters.advice, context.counters.remarks = DecodeAdvice.of(self.frames, spec), _remarks
        context.counters.lanes = None if scheduling.in_runs else scheduling.parallel_inputs
        # A request to `serve` may name a file that has just been replaced.
        session = run.shared.keep("remote session", lambda: RemoteSession(remembers=not spec.serving))
        skips = self.max_skips is not None
        buffers = run.resources.keep("batch buffers", self.buffers)
        step = WorkerStep(
            context,
            DecodeWork(self.frames, session, spec, run.max_bytes, skips=skips),
            workers=self.workers,
            executor=self.executor,
            jobs_per_worker=self._jobs_per_worker(spec),
            follows_affinity=True,
            lookahead=scheduling.lookahead,
            remarks=[*["writes into the batch"] * bool(self.rows), native.describe()],
            on_skip=_SkipBudget(run.counters, None if spec.serving else self.max_skips).spend,
            rows=self.rows and RowSupply(self.rows, self.frames.dtype, buffers),
        )
        if not spec.remote or self.executor == "ray":  # a cluster's bytes must not all pass through this process
            return [step]
        return [fetching_step(context, session, packets=self.frames.cache is None), step]

    def _jobs_per_worker(self, spec: Spec) -> int:
        workers, frames = usable_cores() if self.workers == "auto" else self.workers, spec.shape and spec.shape[0]
        if spec.slots and frames and not spec.remote and Parallelism.of(workers, spec.scheduling, 0).threads > 1:
            return max(_JOBS_PER_WORKER, _FRAMES_PER_SPLITTING_WORKER // frames)
        return max(_JOBS_PER_WORKER, spec.scheduling.items_per_worker)


class _SkipBudget:
    def __init__(self, counters: PipelineCounters, most: int | None) -> None:
        self._counters = counters
        self._most = most
        self._paths: set[str] = set()

    def spend(self, path: str, cause: str) -> VideoError | None:
        listed = self._counters.skipped
        if path not in listed and len(listed) < MAX_REMEMBERED_FILES:
            _log.warning("Skipping %s: %s", path, cause)
            listed[path] = cause
        if self._most is None:
            return None
        self._paths.add(path)
        if len(self._paths) <= self._most:
            return None
        return VideoError(path, f"{cause} That is more than max_skips={self._most} unreadable files in this epoch.")


def _remarks(stage: StageStats) -> list[str]:
    tallies, remarks = stage.tallies, []
    if stage.frames and "frames_decoded" in tallies:
        remarks.append(f"{tallies['frames_decoded'] / stage.frames:.1f} frames decoded per frame delivered")
    if stage.frames and stage.cache_hit_share is not None:
        remarks.append(f"{stage.cache_hit_share:.0%} of frames from the cache")
    paths = {name: count for name, count in tallies.items() if name.startswith(DECODED_BY) and count}
    for name, count in paths.items():
        remarks.append(f"{count / sum(paths.values()):.0%} {name}" if len(paths) > 1 else name)
    return remarks
