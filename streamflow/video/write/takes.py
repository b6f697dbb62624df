"""Which file or stream each frame goes to, so that every frame is written, and once."""

import contextlib
import logging
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from streamflow.errors import UsageError
from streamflow.items import Clip
from streamflow.video.write.encoder import CLOCK, Encoder, EncoderSettings
from streamflow.video.write.files import FileNames, Mp4File
from streamflow.video.write.moments import Moment, steady_moments, timed_moments
from streamflow.video.write.streams import OutgoingStream, OutgoingStreams
from streamflow.video.write.target import WriteTarget

_MOST_OVERLAP = 4096  # frames that a clip may share with earlier ones
_MOST_TAKES = 16  # open at once for one video. Ten crops of a clip are usual

_log = logging.getLogger("streamflow")


@dataclass(frozen=True)
class Destination:
    """What all the videos or cameras of one run are written to, and how."""

    target: WriteTarget
    encoding: EncoderSettings
    segment_s: float | None
    fps: float | None
    sound_rate: int | None
    is_live: bool
    streams: OutgoingStreams
    count_unwritten: Callable[[int], None]
    names: FileNames = field(default_factory=FileNames)


class Takes:
    """The clips of one visit to a video, or of one connection to a camera.

    A clip may overlap the one before it, as windows do. One that only covers the same times again, as a second crop
    does, is another take, with a file of its own.
    """

    def __init__(self, destination: Destination, subject: str) -> None:
        self._destination, self._subject = destination, subject
        self._takes: list[_Take] = []
        self._written = 0

    def __call__(self, item: Any) -> Any:
        if (fps := self._destination.fps) is None:
            moments = timed_moments(item, self._destination.sound_rate, self._written)
        else:
            moments = steady_moments(item, fps, self._written)
        if moments:
            is_padded = isinstance(item, Clip) and len(moments) < len(item.valid)
            self._take_for(moments, is_padded).add(moments, _pixel_aspect(item))
            self._written += len(moments)
        return item

    def close(self) -> None:
        with contextlib.ExitStack() as closing:  # an error in one file leaves no other unfinished
            while self._takes:
                closing.callback(self._takes.pop().close)

    def _take_for(self, moments: list[Moment], is_padded: bool) -> "_Take":
        for take in self._takes:
            if take.goes_on_with(moments, is_padded):
                return take
        if self._destination.target.scheme or not any(moments[0].tick in take.ticks for take in self._takes):
            self.close()
        elif len(self._takes) == _MOST_TAKES:
            self._takes.pop(0).close()
        self._takes.append(_Take(self._destination, self._subject))
        return self._takes[-1]


class _Take:
    """Frames whose times rise, in as many files as `segment_s` and changes of their form call for."""

    def __init__(self, destination: Destination, subject: str) -> None:
        self.ticks: deque[int] = deque(maxlen=_MOST_OVERLAP)
        self._destination, self._subject = destination, subject
        self._output: tuple[Encoder, Mp4File | OutgoingStream] | None = None
        self._form: object = None
        self._first_tick = self._clip_began = 0
        self._file_ends = math.inf

    def goes_on_with(self, moments: list[Moment], is_padded: bool) -> bool:
        """The last windows of a video bring padding in place of a new frame."""
        return moments[-1].tick > self.ticks[-1] or (is_padded and moments[0].tick > self._clip_began)

    def add(self, moments: list[Moment], pixel_aspect: float) -> None:
        self._clip_began, ticks = moments[0].tick, self.ticks
        for moment in moments:
            if ticks and moment.tick <= ticks[-1]:
                if moment.tick in ticks:  # clips overlap
                    continue
                self.close()
                ticks.clear()
            form = moment.picture.shape[:2], pixel_aspect, moment.sound and len(moment.sound.samples)
            if moment.tick >= self._file_ends or form != self._form or self._is_deleted():
                self.close()
            if not ticks:
                self._first_tick = moment.tick
            encoder, output = self._output or self._open(moment, pixel_aspect)
            self._form = form
            ticks.append(moment.tick)
            output.add(encoder.encode(moment.picture, moment.tick, moment.sound))

    def close(self) -> None:
        if self._output is not None:
            (encoder, output), self._output = self._output, None
            try:
                output.add(encoder.flush())
            finally:
                output.close()
                if isinstance(output, Mp4File):
                    self._destination.count_unwritten(output.unstored)

    def _is_deleted(self) -> bool:
        if self._output is None or not isinstance(file := self._output[1], Mp4File) or not file.is_deleted:
            return False
        _log.warning("The file that %r was being written to has been deleted, so a new one begins", self._subject)
        return True

    def _open(self, moment: Moment, pixel_aspect: float) -> tuple[Encoder, Mp4File | OutgoingStream]:
        to, subject, tick = self._destination, self._subject, moment.tick
        where = to.target.fill(subject, is_camera=to.is_live, time_s=tick / CLOCK, captured_at=moment.captured_at)
        encoder = Encoder(to.encoding, moment.picture.shape[0], moment.picture.shape[1], pixel_aspect)
        if to.segment_s is not None:  # counted from the first frame, so that the files don't drift
            length = max(1, round(to.segment_s * CLOCK))
            self._file_ends = tick + length - (tick - self._first_tick) % length
        output = to.streams.take(where, subject) if to.target.scheme else Mp4File(where, subject, to.names)
        self._output = encoder, output
        return self._output


def _pixel_aspect(item: Any) -> float:
    with contextlib.suppress(UsageError):  # the user's own code has resized the frames, and chosen their shape
        return float(item.geometry.pixel_aspect) if isinstance(item, Clip) else 1.0
    return 1.0
