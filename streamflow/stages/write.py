"""`write`: encode clips to files or a stream, and pass them on."""

import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from streamflow.engine.context import StageContext
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.steps import Step
from streamflow.engine.spec import Spec
from streamflow.engine.stats.advice import Action, Advice, Cause, Change, give
from streamflow.engine.stats.figures import PipelineFigures, StageStats
from streamflow.errors import UsageError, check_choice, check_positive
from streamflow.sources.live.converting import ARRIVAL
from streamflow.stages.checks import need_decoded
from streamflow.stages.user.keyed import KeyedStep
from streamflow.stages.user.objects import KeyedWork
from streamflow.video.write.encoder import Encoder, EncoderSettings
from streamflow.video.write.streams import OutgoingStreams
from streamflow.video.write.takes import Destination, Takes
from streamflow.video.write.target import WriteTarget, parse_target

UNWRITTEN = "unwritten_frames"  # the tally of frames that reached no server or file

_FILE_KEYFRAME_S, _STREAM_KEYFRAME_S = 2.0, 1.0  # a viewer, and a new connection, wait for the next one
_AHEAD = (
    "write() runs ahead of your loop, so after a resume its files would hold some frames twice. "
    "Start again with the videos that have no whole file yet"
)


def write(
    target: str | os.PathLike[str],
    segment_s: float | None = None,
    *,
    fps: float | None = None,
    color: Literal["rgb", "bgr"] | None = None,
    audio: bool = True,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Pipeline:
    """Encode the clips of each camera or video as H.264, to MP4 files or an RTSP or RTMP server, and pass them on.

    It goes before `batch` or after `unbatch`, and takes clips, or arrays or tensors `[T, H, W, C]` or `[H, W, C]`, of
    uint8 or uint16 with 1, 3 or 4 channels. The output has 8 bits and 4:2:0 BT.709 colour, and keeps the clips' times
    and pixel aspect. An odd side grows by one pixel. To keep a camera's own video with no encoding, use `record`.
    Of several cameras or `views` in a clip, only `frames` is written. HDR that `decode` has kept is not tone-mapped.

    Padding is not written. Where clips overlap, each time is written once, with its first picture. A clip that only
    covers the same times again, such as a second crop, goes to a file of its own. So do frames of another size, and
    times that go back.

    **Files.** None is ever replaced or deleted: where `a.mp4` exists, the new one is `a_0002.mp4`. Folders are made as
    needed. A stop or an error completes every file, with all clips that waited here. If the process is killed, every
    file plays, and the last lacks up to half a second and two frames. Nothing is synced, so a power cut can lose more.
    A full disk raises `StreamflowError`. If the open file is deleted, a new one begins. A pipeline that writes files
    has no `state_dict`, since a resume would write frames twice. With PyAV 15 or 16, files stay fragmented MP4.

    **Streams.** RTSP goes over TCP, and neither it nor RTMP has TLS. While the server is away, or 5 s behind a camera,
    the pipeline goes on, and `stats()["write"].tallies["unwritten_frames"]` counts what is lost. It connects again at
    a keyframe, of which there is one a second, after a pause that doubles from 0.25 s to 5 s. A lost camera's stream
    stays open for 5 s. Frames of files are sent in real time, and videos with one URL follow each other. Two cameras
    can't share a URL. At a stop, frames that wait get 1 s to go.

    Args:
        target: A path that ends in `.mp4`, or an `rtsp://` or `rtmp://` URL, in whose password `/`, `?` and `#` are
            written `%2F`, `%3F` and `%23`. `{camera}` and `{video}` become the camera's name, or the video's without
            its folder and ending. A character that could lead out of the folder becomes `_`, and the name then ends
            in a digest. `{time}` becomes when a camera's file starts, in UTC (`2027-01-31_17-05-09.250Z`), or how far
            into a video (`00-01-30.000`), and `{time:%Y/%m/%d}` takes a `strftime` pattern. Double a brace to keep it.
        segment_s: Starts a new file after so many seconds of video.
        fps: Writes the frames at this steady rate, whatever their times. Arrays need it.
        color: The order of the channels. The default is the one that `decode` gave, or else "rgb".
        audio: Writes the sound of `decode(audio=)` too, as AAC, at that rate. Resample it only after `write`.
        options: FFmpeg's options for libx264, such as `{"crf": 28}` or `{"preset": "ultrafast"}`. The defaults are CRF
            23, `veryfast` and `zerolatency`. There are never B-frames.
        name: The stage's name in stats and errors.
    """
    parsed = parse_target(target)
    check_choice("color", color, ("rgb", "bgr", None))
    if segment_s is not None and parsed.scheme:
        raise UsageError("segment_s is for files: a stream has no segments")
    segment_s = None if segment_s is None else check_positive("segment_s", segment_s)
    if fps is not None and (fps := check_positive("fps", fps)) > 1000:
        raise UsageError(f"fps must be at most 1000, not {fps:g}")
    x264 = {str(key): str(value) for key, value in (options or {}).items()}
    Encoder(EncoderSettings("rgb", x264, 1, 1, False), 16, 16)  # refuses a wrong option on the user's own line
    return Pipeline(Write(parsed, segment_s, fps, color, bool(audio), x264, name=name))


@dataclass(frozen=True, eq=False)
class Write(Stage):
    kind = "write"

    target: WriteTarget
    segment_s: float | None
    fps: float | None
    color: str | None
    audio: bool
    options: Mapping[str, str]

    def describe(self, spec: Spec) -> Spec:
        need_decoded(self, spec)
        if spec.batch:
            raise self.refuse("it takes one clip at a time: put it before batch(), or after unbatch()")
        if spec.unordered or spec.serving:
            raise self.refuse(f"it needs clips in order, but {spec.unordered or 'requests to serve() have none'}")
        if spec.sound and self.audio and self.fps is not None:
            raise self.refuse("fps= gives the frames new times, which their sound can't follow. Pass audio=False")
        return spec if self.target.scheme else spec.but(unresumable=spec.unresumable or _AHEAD)

    def build(self, context: StageContext) -> list[Step]:
        context.counters.advice, context.counters.lanes = self._advise, 1
        return [KeyedStep(context, _Writing(self._destination(context)), workers="auto", by_path=True, finishes=True)]

    def _destination(self, context: StageContext) -> Destination:
        spec, tallies, lock = context.input, context.counters.tallies, threading.Lock()

        def count_unwritten(frames: int) -> None:
            with lock:
                tallies[UNWRITTEN] += frames

        count_unwritten(0)
        is_live, to_server = ARRIVAL in spec.extras, bool(self.target.scheme)
        color = self.color or ("bgr" if spec.color == "bgr" else "rgb")
        keyframe_s = _STREAM_KEYFRAME_S if to_server else _FILE_KEYFRAME_S
        return Destination(
            self.target,
            EncoderSettings(color, self.options, keyframe_s, int(is_live), at_once=to_server),
            self.segment_s,
            self.fps,
            spec.sound[0] if spec.sound and self.audio else None,
            is_live,
            OutgoingStreams(paced=not spec.live, count_unsent=count_unwritten),
            count_unwritten,
        )

    def _advise(self, stage: StageStats, stats: PipelineFigures) -> Advice:
        if self.target.scheme and not stats.sources:  # it sends a recording in real time
            return Advice(Cause.SERIAL, stage.name)
        quicker = [give(stage.name, options={"preset": "ultrafast"})] * (self.options.get("preset") != "ultrafast")
        return Advice(Cause.SERIAL, stage.name, (*quicker, Change(Action.SHRINK, stage.name)))


class _Writing(KeyedWork):
    label = "writing"
    always_returns = True

    def __init__(self, destination: Destination) -> None:
        super().__init__(lambda subject: Takes(destination, subject))
        self._streams = destination.streams

    def hurry(self) -> None:
        self._streams.hurry()

    def close(self) -> None:
        self._streams.close()
