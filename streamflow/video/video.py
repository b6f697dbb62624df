"""One video file, read by frame number."""

import operator
import warnings
from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import cached_property, partial
from typing import Any, Self, TypeGuard

import numpy as np
from numpy.typing import NDArray

from streamflow.errors import UsageError, VideoError, VideoWarning, check_choice, check_count, check_positive
from streamflow.forks import ForkSafeLock
from streamflow.items import Array, is_array
from streamflow.video.decode.output import Output
from streamflow.video.decode.reader import Reader
from streamflow.video.decode.settings import ALL_COLORS, FrameSettings
from streamflow.video.decode.splitting import Threads
from streamflow.video.header import FileHeader, StreamHeader, header_of
from streamflow.video.io.inputs import VideoInput
from streamflow.video.limits import check_clip_size
from streamflow.video.pixels.chain import viewport_through
from streamflow.video.pixels.geometry import Scale
from streamflow.video.pixels.hdr import Hdr
from streamflow.video.pixels.viewport import Viewport
from streamflow.video.request import bytes_in
from streamflow.video.sampling import MissingFrame, checked_numbers, nearest_frames


def _is_several(value: object) -> TypeGuard[Iterable[Any]]:
    return isinstance(value, Iterable) and getattr(value, "ndim", None) != 0


def _times(seconds: Any) -> NDArray[np.float64]:
    several = seconds.tolist() if is_array(seconds) else seconds
    asked = list(several) if _is_several(several) else [several]
    return checked_numbers(asked, "seconds", whole=False) if asked else np.empty(0)


class Video:
    """The exact frames of one video, by number or by time.

    `len(video)` is the true count of frames, whatever the header says. A `Video` can be pickled, and threads that
    share one take turns.

    Args:
        source: A path, a URL, bytes (also as a flat uint8 array or tensor) or a binary file.
        threads: How many threads share one read, which is split at keyframes. "auto" takes the cores that other
            readers in this process leave free, and only one in a worker process, such as a DataLoader's. The frames
            are the same with any number. A URL is read on one.
        stream: Which of the file's video streams to read, from 0. Cover art doesn't count.
        hdr: As for `decode`.

    Raises:
        VideoError: The file can't be read. One that has only lost frames gives a `VideoWarning`.
    """

    def __init__(
        self, source: VideoInput | Array, *, threads: Threads = "auto", stream: int = 0, hdr: Hdr = "auto"
    ) -> None:
        source = source if (content := bytes_in(source)) is None else content
        stream = self._stream = check_count("stream", stream, least=0)
        self._reader = Reader(source, threads=threads, stream=stream, hdr=hdr)
        self._reopen = partial(Video, source, threads=threads, stream=stream, hdr=hdr)
        self._lock = ForkSafeLock()
        self._warned = False
        try:
            self._warn()
        except BaseException:  # warnings may be errors
            self.close()
            raise

    def __len__(self) -> int:
        return len(self._reader.index)

    @property
    def times(self) -> NDArray[np.float64]:
        """When each frame is shown, in seconds from 0. They are strictly ascending."""
        return self._reader.index.times

    @property
    def durations(self) -> NDArray[np.float64]:
        """How many seconds each frame is on screen."""
        return np.diff(self.times, append=self.duration)

    @property
    def duration(self) -> float:
        """Seconds to the end of the last frame."""
        return self._reader.index.duration

    @property
    def rate(self) -> float:
        """Frames a second: the mean, if it varies."""
        return self._reader.index.rate

    @property
    def keyframes(self) -> NDArray[np.int64]:
        """The numbers of the frames that decoding can start at. The first is 0."""
        return self._reader.index.keyframes

    @property
    def width(self) -> int:
        """The width of the upright picture, in stored pixels."""
        return self._reader.index.width

    @property
    def height(self) -> int:
        """The height of the upright picture, in stored pixels."""
        return self._reader.index.height

    @property
    def rotation(self) -> int:
        """The degrees by which stored frames are turned counter-clockwise to be upright: 0, 90, 180 or -90."""
        transpose, flip_rows, flip_columns = self._reader.index.orientation
        return (90 if flip_rows else -90) if transpose else 180 * flip_columns

    @property
    def codec(self) -> str:
        """FFmpeg's name for the codec."""
        return self._reader.index.codec

    @property
    def time_base(self) -> Fraction:
        """The seconds in one tick of the container's clock."""
        return self._reader.index.time_base

    @property
    def start_time(self) -> float:
        """The first frame's time on the container's clock, in seconds. `times` count from it."""
        return self._reader.index.start_s

    @property
    def ticks(self) -> NDArray[np.int64]:
        """When each frame is shown on the container's clock, in ticks. A clock that restarts is made to run on."""
        return self._reader.index.start_tick + np.rint(self.times / float(self.time_base)).astype(np.int64)

    @property
    def container_times(self) -> NDArray[np.float64]:
        """When each frame is shown on the container's clock, which `Sound` shares, in seconds."""
        ticks = self.times / float(self.time_base)
        ticks = np.where(np.abs(ticks - ticks.round()) < 1e-3, ticks.round(), ticks)  # mended times lie between ticks
        return (self._reader.index.start_tick + ticks) * self.time_base.numerator / self.time_base.denominator

    @cached_property
    def file_header(self) -> FileHeader:
        """What the header says of the file and all its streams."""
        with self._lock:
            return header_of(self._reader.storage)

    @property
    def header(self) -> StreamHeader:
        """What the header says of this stream: its bit rate, pixel format, colour tags and so on."""
        return next(each for each in self.file_header.streams if (each.kind, each.number) == ("video", self._stream))

    def __getitem__(self, key: int | slice | Iterable[int]) -> NDArray[Any]:
        """Return one RGB frame `[H, W, 3]`, or several.

        Args:
            key: A frame's number, a slice, a list of numbers, or a mask such as `video.times < 2`.
        """
        if isinstance(key, slice):
            return self.read(range(len(self))[key])
        return self.read(key) if _is_several(key) else self.read([key])[0]  # type: ignore[list-item]

    def index_at(self, seconds: float | Iterable[float], *, container_clock: bool = False) -> Any:
        """Return the number of the frame that is on screen at a time, or an array of them for several times.

        A frame's own time gives that frame, however it was rounded as a float.

        Args:
            seconds: A time, or several.
            container_clock: Whether they are on the clock of `container_times`, and not that of `times`.

        Raises:
            IndexError: A time is before the first frame, or not before the end of the last.
        """
        asked, start_s = _times(seconds), self.start_time if container_clock else 0.0
        times = asked - start_s + (1e-9 + 4 * np.spacing(np.abs(asked)))  # far less than any clock's tick
        if (outside := (times < 0) | (times >= self.duration)).any():
            shown = f"{start_s:g} s to {start_s + self.duration:g} s"
            raise IndexError(f"{self._reader.name} runs from {shown}, so there is no frame at {asked[outside][0]:g} s.")
        numbers = self.times.searchsorted(times, "right") - 1
        return numbers if _is_several(seconds) else int(numbers[0])

    def read_at(
        self,
        seconds: float | Iterable[float],
        *,
        tolerance_s: float | None = None,
        size: tuple[int, int] | None = None,
        color: str = "rgb",
    ) -> NDArray[Any]:
        """Return the frames nearest to these times as `[T, H, W, C]`, or for one time one frame.

        Within a still stretch of a video whose rate varies, a time gives the frame that is on screen.

        Args:
            seconds: A time like those of `times`, or several.
            tolerance_s: How far a frame may be from its time. By default, any time within the video will do.
            size: As for `read`.
            color: As for `read`.

        Raises:
            VideoError: A time is outside the video, or further than `tolerance_s` from every frame.
        """
        times, wait_s = _times(seconds), self._reader.index.pace.wait_s
        tolerance_s = tolerance_s and check_positive("tolerance_s", tolerance_s)
        try:
            numbers = nearest_frames(self.times, times, end_s=self.duration, tolerance_s=tolerance_s, wait_s=wait_s)
        except MissingFrame as error:
            raise VideoError(self._reader.name, str(error)) from None
        frames = self.read(numbers, size=size, color=color)
        return frames if _is_several(seconds) else frames[0]

    def read(
        self,
        indices: Iterable[int],
        *,
        size: tuple[int, int] | None = None,
        color: str = "rgb",
        filters: Sequence[str] = (),
    ) -> NDArray[Any]:
        """Return frames as `[T, H, W, C]`, in one pass over the file.

        Args:
            indices: Frame numbers, which may come in any order, repeat, and count from the end. Or a mask with a bool
                for each frame.
            size: The height and width to resize to. Each pixel is the mean of those that it covers, or in "gray16"
                the nearest.
            color: As for `decode`.
            filters: FFmpeg's own filters for each upright frame, such as `["scale=320:240"]`, in place of `size`. They
                are slower, and are for pixels that must equal another program's. HDR needs `hdr="keep"`.

        Raises:
            IndexError: There is no such frame.
            VideoError: A frame is damaged past decoding. The others can still be read.
        """
        check_choice("color", color, ALL_COLORS)
        viewport, settings = Viewport.whole(self.height, self.width), FrameSettings(color)
        if size is not None:
            if np.shape(size) != (2,):
                raise UsageError(f"size must be (height, width), not {size!r}")
            size = check_count("the height", size[0]), check_count("the width", size[1])
            scale = Scale(size, "nearest" if color == "gray16" else "area")  # a blend of two depths is no depth
            viewport = viewport.then(scale) or viewport
        if filters:
            if size is not None or isinstance(filters, str):
                raise UsageError("filters must be a list with a text for each filter, and go without size=")
            viewport = viewport_through(tuple(filters), self.height, self.width)
        numbers, count = self._frame_numbers(indices), len(self)
        shape = (len(numbers), *viewport.result, settings.channels)
        check_clip_size(self._reader.name, shape)
        frames = np.empty(shape, settings.dtype)
        output = Output(np.array(numbers, np.int64) % count, viewport, color, frames)
        with self._lock:
            self._reader.read_into([output])
        self._warn()
        return frames

    def _frame_numbers(self, indices: Any) -> list[int]:
        given, count = indices.tolist() if is_array(indices) and indices.ndim == 1 else list(indices), len(self)
        if given and all(isinstance(each, bool | np.bool_) for each in given):
            if len(given) != count:
                raise IndexError(f"{self._reader.name} has {count} frames, but the mask has {len(given)}.")
            return [number for number, wanted in enumerate(given) if wanted]
        numbers = [operator.index(index) for index in given]
        for number in numbers:
            if not -count <= number < count:
                raise IndexError(f"{self._reader.name} has {count} frames, so there is no frame {number}.")
        return numbers

    def _warn(self) -> None:
        if not self._warned and (messages := self._reader.take_warnings()):
            self._warned = True
            warnings.warn(messages[0], VideoWarning, stacklevel=3)

    def close(self) -> None:
        """Close the file, as `with` does. A file object of yours stays open."""
        with self._lock:
            self._reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[object, ...]:
        return self._reopen, ()

    def __repr__(self) -> str:
        return f"<Video {self._reader.name}: {len(self)} frames of {self.width}×{self.height} at {self.rate:.4g}/s>"
