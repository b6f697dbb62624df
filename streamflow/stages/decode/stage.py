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
    """Turn each request of a source into a `Clip`, whose frames are `[T, H, W, C]`.

    Frames are upright, and follow the file's own colour matrix and range, or BT.601 and the limited range if it names
    none. Alpha is dropped, the fields of interlaced video stay woven, and a video that changes its size is scaled to
    that of its first frame. A `resize`, `crop` or `flip` straight after it is done in the same pass.

    A bare path or bytes, or a dict that has one, gives every frame. An array of frames is only given the channels of
    `color`, and one with three stays as it is for "rgb" and "bgr".

    Args:
        color: "rgb", "bgr" (exactly RGB, reversed) and "gray" give uint8. Gray is the file's own luma at full range,
            which for BT.709 is not OpenCV's mix of red, green and blue. "rgb16" gives uint16 from 0 to 65,535, and so
            keeps 10 and 12 bits. "gray16" is for depth: a gray video of more than 8 bits gives its stored values, and
            any other its luma from 0 to 65,535. Reading 16-bit gray as 8 bits gives a `VideoWarning`. The 16-bit
            colours are slower, and not for a live source.
        workers: How many threads or processes decode. "auto" starts from the number of cores. Workers share files,
            and the stretches between one file's keyframes, so a file with one keyframe is decoded on one core. The
            frames never depend on this.
        executor: "thread", "process", "inline", "ray" or a `concurrent.futures.Executor`. With "process", a file that
            crashes the decoder costs only its clip. A live source takes only "thread" and "inline".
        on_error: "skip" turns a clip that can't be read into padding, and logs its file once.
        max_skips: How many videos may be skipped in an epoch before that is an error too.
        backend: "opencv" decodes with `cv2.VideoCapture`, under the same frame numbers, and needs
            `pip install opencv-python-headless`. It is slower, reads only local files, and has no 16 bits, `stream`
            or `quality`. Its pixels are OpenCV's own, which differ for 10-bit, HDR and interlaced video and for gray.
            It doesn't notice concealed damage, and raises `VideoError` where it can't reach a frame exactly.
        quality: "fast" leaves out the deblocking filter of H.264 and HEVC, so the pixels are not exact. The error grows
            from one keyframe to the next, and shows most in strongly compressed video that is not shrunk afterwards.
        hdr: What becomes of PQ and HLG video, as from a phone. "auto" tone-maps it to BT.709 for the 8-bit colours, and
            keeps it for the 16-bit ones. "tonemap" always maps it. "keep" never does, so it looks flat. Mapping follows
            the first resize. It uses Hable's curve, with white at 100 nits and the peak that the first frame states, or
            else 1,000 nits. That is within a mean of one level of FFmpeg's filters
            `zscale=t=linear:npl=100,format=gbrpf32le,zscale=p=bt709,tonemap=hable:desat=0,zscale=t=bt709`.
        stream: Which of the file's video streams to read, from 0. Cover art doesn't count. Not for a live source.
        audio: A sample rate, at which the file's first sound stream is read. It adds `extras["audio"]`, float32
            `[channels, samples]`, and `extras["audio_valid"]`, bool `[samples]`. That is false, with silence, where
            sound is missing or damaged, and past the end of a segment. The first sample falls at the clip's earliest
            frame, to within 1 ms in MP4, MKV, WebM and TS. The sound lasts `frames / fps` seconds, or for
            `frames * stride` frames, or to the end of the latest of spread or chosen frames. `cache` doesn't store it,
            and neither a live source nor `window` takes it.
        audio_channels: How many channels the sound has, up to 8. One is the mean of the file's channels.
        name: The name in stats and errors.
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
