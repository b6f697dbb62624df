"""The one reader under every file source."""

import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import pairwise
from typing import Self

import numpy as np

from streamflow.errors import StreamflowError, UsageError, VideoError
from streamflow.forks import ProcessBound
from streamflow.video.decode.native import NativeFrames
from streamflow.video.decode.opencv import OpenCVFrames
from streamflow.video.decode.output import Output
from streamflow.video.decode.pyav import PyAVFrames
from streamflow.video.decode.spans import byte_spans
from streamflow.video.index.model import VideoIndex
from streamflow.video.index.store import index_of
from streamflow.video.io.container import Demuxer
from streamflow.video.io.inputs import VideoInput, describe, open_storage
from streamflow.video.limits import NO_FRAME_THREADS
from streamflow.video.pixels.deep import DEEP_COLORS, ToneCurve
from streamflow.video.pixels.draw import draw
from streamflow.video.pixels.picture import UNSPECIFIED, Picture
from streamflow.video.sound.clock import FileClock, clock_of
from streamflow.video.sound.reading import Sound, SoundFormat, read_sound

BACKENDS: dict[str, type[PyAVFrames | OpenCVFrames]] = {"pyav": PyAVFrames, "opencv": OpenCVFrames}
QUALITIES = ("exact", "fast")
_CONCEALED = "the video is damaged; the decoder hid the damage as a player would."
_SOUND_LOST = "some of its sound is damaged, and is given as silence that is not valid."
_REDUCED = 'its values have 16 bits, as those of depth do, and are reduced to 8. The color "gray16" keeps them.'

_tone_curves: weakref.WeakKeyDictionary[VideoIndex, ToneCurve | None] = weakref.WeakKeyDictionary()


class Reader(ProcessBound):
    """Gives the frames of one video by number. For one thread at a time."""

    def __init__(
        self,
        source: VideoInput,
        *,
        threads: int = 1,
        backend: str = "pyav",
        quality: str = "exact",
        stream: int = 0,
        tonemap: bool = False,
    ) -> None:
        if backend not in BACKENDS:
            raise UsageError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}.")
        if threads < 1:
            raise UsageError(f"threads must be at least 1, not {threads}.")
        began, cpu_began = time.perf_counter(), time.thread_time()
        self.name = describe(source)
        self._backend_name, self._quality = backend, quality
        self._backend: PyAVFrames | OpenCVFrames | None = None
        self._storage = open_storage(source, stream)
        try:
            self.identity, self.former_identity = self._storage.identity, self._storage.former_identity
            self.index = index_of(self._storage)
            # Slice threads are no way out: they make other pixels of damage than one thread does.
            self._threads = 1 if self.index.decoder.name in NO_FRAME_THREADS else threads
            self._native = NativeFrames(self._storage, self.index, self._threads, quality)
            if backend != "pyav":
                self._native.refusal = f'backend="{backend}" was asked for'
                self._plain_backend()
        except BaseException:
            self._storage.close()
            raise
        self._open_seconds = time.perf_counter() - began
        self.open_cpu_seconds = time.thread_time() - cpu_began
        self._warned: set[str] = set()
        self._tonemap = tonemap
        self._notes: list[str] = []  # losses that come of how it was read
        self._calls = 0
        self._closed = False

    def after_fork(self) -> None:
        self._backend = None  # the native decoder sees to this itself

    @property
    def decoding_path(self) -> str:
        """What `read_into` decodes with, and why if that is not the native core."""
        if self._native.refusal is None:
            return "the native core"
        return f"{'OpenCV' if self._backend_name == 'opencv' else 'PyAV'}, since {self._native.refusal}"

    @property
    def position(self) -> int:
        """The next frame that it would give without a seek."""
        return (self._backend or self._native).position

    @property
    def decoded(self) -> int:
        """How many frames it has decoded, wanted or not."""
        return self._native.decoded + (self._backend.decoded if self._backend else 0)

    @property
    def read_seconds(self) -> float:
        """The time spent opening the file and reading packets."""
        return self._open_seconds + self._native.read_seconds + (self._backend.read_seconds if self._backend else 0)

    @property
    def met_damage(self) -> bool:
        """Whether decoding has found damage that the index doesn't tell of."""
        return not self.index.losses and self._backend is not None and self._backend.damaged

    def read_into(
        self, outputs: Sequence[Output], *, final: bool = False, check_stop: Callable[[], None] = lambda: None
    ) -> float:
        """Fill the rows of all `outputs` in one pass over the file, and return the seconds that converting took.

        `final` says that the next call, if any, won't go on from this one, which saves decoding a frame or two.
        `check_stop` is called between frames, and may raise.
        """
        self._begin_call()
        if self._storage.remote and outputs:
            numbers = np.concatenate([output.numbers for output in outputs])
            self._storage.expect(byte_spans(self.index, numbers, final=final))
        for output in outputs:
            output.viewport.clear_bars(output.rows)
        if self._tonemap and self._tone_curve() is not None:
            self._native.refusal = "it is tone-mapped"
        if outputs and outputs[0].color in DEEP_COLORS:
            self._native.refusal = self._native.refusal or "the native core gives only 8 bits"
        elif self.index.decoder.pix_fmt in ("gray16le", "gray16be") and _REDUCED not in self._notes:
            self._notes.append(_REDUCED)
        seconds = None if self._native.refusal else self._native.read_into(outputs, final, check_stop)
        return self._draw_pictures(outputs, final, check_stop) if seconds is None else seconds

    def _tone_curve(self) -> ToneCurve | None:
        if self.index not in _tone_curves:  # from the first frame, since no other need carry the video's peak
            with closing(PyAVFrames(self._storage, self.index, 1, "exact")) as frames:
                first = self.index.picture(next(frames.frames([0], True)))
            if first.transfer == UNSPECIFIED:  # some codecs leave these tags to the container
                with closing(Demuxer.sparing(self._storage, probe=not self.index.packets.direct)) as demuxer:
                    tags = demuxer.stream.codec_context
                    first.transfer, first.primaries = tags.color_trc, tags.color_primaries
            _tone_curves[self.index] = ToneCurve.of(first)
        return _tone_curves[self.index]

    @property
    def clock(self) -> FileClock:
        self._begin_call(ends_pictures=False)
        return clock_of(self._storage, self.index)

    def sound(self, start_s: float, count: int, format: SoundFormat) -> Sound:
        """Return `count` samples from `start_s`, which is a time like the frames' own."""
        self._begin_call(ends_pictures=False)
        sound = read_sound(self._storage, self.index, start_s, count, format)
        if sound.damaged and _SOUND_LOST not in self._notes:
            self._notes.append(_SOUND_LOST)
        return sound

    def _draw_pictures(self, outputs: Sequence[Output], final: bool, check_stop: Callable[[], None]) -> float:
        places: defaultdict[int, list[tuple[Output, int]]] = defaultdict(list)
        for output in outputs:
            for row, number in enumerate(output.numbers.tolist()):
                if number >= 0:
                    places[number].append((output, row))
        wanted, seconds = sorted(places), 0.0
        curve = self._tone_curve() if self._tonemap else None
        for number, picture in zip(wanted, self.pictures(wanted, final=final), strict=True):
            check_stop()
            began = time.perf_counter()
            for (_, viewport, color, rows), row in places[number]:
                try:
                    draw(picture, viewport, color, rows, row, curve)
                except StreamflowError as error:
                    raise VideoError(self.name, str(error)) from None
            seconds += time.perf_counter() - began
        return seconds

    def pictures(self, wanted: Sequence[int], *, final: bool = False) -> Iterator[Picture]:
        """Return the pictures of these strictly ascending frame numbers, decoded but not converted.

        An earlier call's iterator ends here.
        """
        numbers = [int(number) for number in wanted]
        self._begin_call()
        if any(earlier >= later for earlier, later in pairwise(numbers)):
            raise UsageError("Frame numbers must be strictly ascending.")
        if numbers and (numbers[0] < 0 or numbers[-1] >= len(self.index)):
            missing = numbers[0] if numbers[0] < 0 else numbers[-1]
            raise VideoError(self.name, f"there is no frame {missing}: the video has {len(self.index)} frames.")
        return self._pictures(numbers, final, self._calls)

    def _pictures(self, numbers: list[int], final: bool, call: int) -> Iterator[Picture]:
        frames = self._plain_backend().frames(numbers, final)
        for _ in numbers:
            if call != self._calls:
                raise UsageError(f"{self.name} was closed or read elsewhere since these pictures were asked for.")
            yield self.index.picture(next(frames))

    def _plain_backend(self) -> PyAVFrames | OpenCVFrames:
        if self._backend is None:
            threads = 1 if self._native.met_damage else self._threads  # so that PyAV is sure to meet it too
            self._backend = BACKENDS[self._backend_name](self._storage, self.index, threads, self._quality)
        return self._backend

    def _begin_call(self, *, ends_pictures: bool = True) -> None:
        if self._closed:
            raise UsageError(f"{self.name} is closed.")
        self._calls += ends_pictures

    def take_warnings(self) -> list[str]:
        """Return what has turned out to be wrong with the file since the last call."""
        known = self.index.losses or ((_CONCEALED,) if self.met_damage else ())
        new = [loss for loss in (*known, *self._notes) if loss not in self._warned]
        self._warned.update(new)
        return [f"{self.name}: {' '.join(new)}"] if new else []

    def close(self) -> None:
        self._closed = True
        self._calls += 1
        self._native.close()
        if self._backend is not None:
            self._backend.close()
        self._storage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
