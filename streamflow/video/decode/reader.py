"""The one reader under every file source."""

import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import pairwise
from typing import Self

import numpy as np

from streamflow.errors import UsageError, VideoError, check_choice, check_count
from streamflow.video.decode.file_decoder import BACKENDS, FileDecoder
from streamflow.video.decode.output import FilePass, Output
from streamflow.video.decode.runs import FrameNumbers, wanted_frames
from streamflow.video.decode.spans import byte_spans
from streamflow.video.decode.splitting import CheckStop, Threads, readers, share_out, split
from streamflow.video.index.model import VideoIndex
from streamflow.video.index.store import index_of
from streamflow.video.io.inputs import VideoInput, describe, open_storage
from streamflow.video.pixels.deep import DEEP_COLORS
from streamflow.video.pixels.hdr import HDR_CHOICES, HDR_TRANSFERS, ToneCurve, maps_tones
from streamflow.video.pixels.picture import Picture
from streamflow.video.sound.reading import ClipSound, SoundFormat, read_sound

QUALITIES = ("exact", "fast")
_CONCEALED = "the video is damaged; the decoder hid the damage as a player would."
_SOUND_LOST = "some of its sound is damaged, and is given as silence that is not valid."
_REDUCED = 'its values have 16 bits, as those of depth do, and are reduced to 8. The color "gray16" keeps them.'

_tone_curves: weakref.WeakKeyDictionary[VideoIndex, ToneCurve | None] = weakref.WeakKeyDictionary()


def _never_stop() -> None:
    pass


class Reader:
    """Gives the frames of one video by number. For one thread at a time.

    `read_into` uses up to `threads` threads of its own, and follows `hdr`. `pictures` does neither.
    """

    def __init__(
        self,
        source: VideoInput,
        *,
        threads: Threads = 1,
        backend: str = "pyav",
        quality: str = "exact",
        stream: int = 0,
        hdr: str = "auto",
    ) -> None:
        check_choice("backend", backend, tuple(BACKENDS))
        check_choice("hdr", hdr, HDR_CHOICES)
        self._threads = threads if threads == "auto" else check_count('threads, unless it is "auto",', threads)
        began, cpu_began = time.perf_counter(), time.thread_time()
        self.name = describe(source)
        self._backend, self._quality, self._hdr = backend, quality, hdr
        self.storage = open_storage(source, stream)
        try:
            self.index = index_of(self.storage)
            self._decoder = self._new_decoder()
        except BaseException:
            self.storage.close()
            raise
        self.open_cpu_seconds = time.thread_time() - cpu_began
        # These three count for all but the decoder that it has now.
        self._decoded, self._read_seconds, self._damaged = 0, time.perf_counter() - began, False
        self._warned: set[str] = set()
        self._notes: list[str] = []  # losses that come of how it was read
        self._calls = 0
        self._closed = False

    @property
    def decoding_path(self) -> str:
        """What `read_into` decodes with, and why if that is not the native core."""
        if (refusal := self._decoder.native.refusal) is None:
            return "the native core"
        return f"{'OpenCV' if self._backend == 'opencv' else 'PyAV'}, since {refusal}"

    @property
    def position(self) -> int:
        """The next frame that it would give without a seek."""
        return self._decoder.position

    @property
    def decoded(self) -> int:
        """How many frames it has decoded, wanted or not."""
        return self._decoded + self._decoder.decoded

    @property
    def read_seconds(self) -> float:
        """The time spent opening the file and reading packets."""
        return self._read_seconds + self._decoder.read_seconds

    @property
    def met_damage(self) -> bool:
        """Whether decoding has found damage that the index doesn't tell of."""
        return not self.index.losses and (self._damaged or self._decoder.damaged)

    @property
    def tone_curve(self) -> ToneCurve | None:
        """How the video becomes SDR, or None if it is that already."""
        if self.index.transfer not in HDR_TRANSFERS:
            return None
        if self.index not in _tone_curves:  # from the first frame, since no other need carry the video's peak
            with closing(FileDecoder(self.storage, self.index, "pyav", "exact")) as decoder:
                first = next(decoder.pictures([0], True, _never_stop))
            first.transfer, first.primaries = self.index.transfer, self.index.primaries
            _tone_curves[self.index] = ToneCurve.of(first)
        return _tone_curves[self.index]

    def read_into(
        self, outputs: Sequence[Output], *, final: bool = False, check_stop: Callable[[], None] = _never_stop
    ) -> float:
        """Fill the rows of `outputs`, which have one colour, in one pass. Return the seconds that converting took.

        `final` says that the next call, if any, won't go on from this one, which saves decoding a frame or two.
        `check_stop` is called between frames, from any thread, and may raise.
        """
        self._begin_call()
        for output in outputs:
            output.viewport.clear_bars(output.rows)
        if not outputs or not len(wanted := wanted_frames(np.concatenate([output.numbers for output in outputs]))):
            return 0.0
        self._check_number(wanted.item(-1))
        color = outputs[0].color
        curve = self.tone_curve if self.index.transfer in HDR_TRANSFERS and maps_tones(self._hdr, color) else None
        reduced = self.index.decoder.pix_fmt in ("gray16le", "gray16be") and color not in DEEP_COLORS
        if reduced and _REDUCED not in self._notes:
            self._notes.append(_REDUCED)
        if self.storage.remote:
            self.storage.expect(byte_spans(self.index, wanted, final=final))
        readers.busy.add(me := threading.current_thread())
        try:
            # A remote file holds few pieces at a time, which several threads would take from each other.
            parts, threads = split(self.index, wanted, 1 if self.storage.remote else self._threads)
            asked = FilePass(outputs, wanted, curve, final, check_stop)
            return self._decoder.read_into(asked) if threads == 1 else self._read_parts(asked, parts, threads)
        finally:
            readers.busy.discard(me)

    def _read_parts(self, asked: FilePass, parts: list[FrameNumbers], threads: int) -> float:
        decoders, seconds = [self._decoder, *(self._new_decoder() for _ in range(threads - 1))], [0.0] * threads

        def read(thread: int, part: int, check_stop: CheckStop) -> None:
            last = parts[part][-1] == asked.wanted[-1]
            own = asked._replace(wanted=parts[part], final=asked.final or not last, check_stop=check_stop)
            seconds[thread] += decoders[thread].read_into(own)
            if last:  # the next call may go on from there, so this thread's further parts take another decoder
                self._decoder, decoders[thread] = decoders[thread], self._new_decoder()

        try:
            share_out(len(parts), threads, read, asked.check_stop, yields=self._threads == "auto")
        finally:
            for decoder in decoders:
                if decoder is not self._decoder:
                    self._decoded += decoder.decoded
                    self._read_seconds += decoder.read_seconds / threads
                    self._damaged |= decoder.damaged
                    decoder.close()
        return sum(seconds) / threads

    def _new_decoder(self) -> FileDecoder:
        return FileDecoder(self.storage, self.index, self._backend, self._quality)

    def sound(self, start_s: float, count: int, format: SoundFormat) -> ClipSound:
        """Return `count` samples from `start_s`, which is a time like the frames' own."""
        self._begin_call(ends_pictures=False)
        sound = read_sound(self.storage, self.index, start_s, count, format)
        if sound.damaged and _SOUND_LOST not in self._notes:
            self._notes.append(_SOUND_LOST)
        return sound

    def pictures(self, wanted: Sequence[int], *, final: bool = False) -> Iterator[Picture]:
        """Return the pictures of these strictly ascending frame numbers, decoded but not converted.

        An earlier call's iterator ends here.
        """
        numbers = [int(number) for number in wanted]
        self._begin_call()
        if any(earlier >= later for earlier, later in pairwise(numbers)):
            raise UsageError("Frame numbers must be strictly ascending.")
        for number in numbers[:1] + numbers[-1:]:
            self._check_number(number)
        return self._pictures(numbers, final, self._calls)

    def _pictures(self, numbers: list[int], final: bool, call: int) -> Iterator[Picture]:
        pictures = self._decoder.pictures(numbers, final, _never_stop)
        for _ in numbers:
            if call != self._calls:
                raise UsageError(f"{self.name} was closed or read elsewhere since these pictures were asked for.")
            yield next(pictures)

    def _check_number(self, number: int) -> None:
        if not 0 <= number < len(self.index.times):
            raise VideoError(self.name, f"there is no frame {number}: the video has {len(self.index)} frames.")

    def _begin_call(self, *, ends_pictures: bool = True) -> None:
        if self._closed:
            raise UsageError(f"{self.name} is closed.")
        self._calls += ends_pictures

    def take_warnings(self) -> list[str]:
        """Return what has turned out to be wrong with the file since the last call."""
        known = self.index.losses or ((_CONCEALED,) if self.met_damage else ())
        if not known and not self._notes:
            return []
        new = [loss for loss in (*known, *self._notes) if loss not in self._warned]
        self._warned.update(new)
        return [f"{self.name}: {' '.join(new)}"] if new else []

    def close(self) -> None:
        self._closed = True
        self._calls += 1
        self._decoder.close()
        self.storage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
