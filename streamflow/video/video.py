"""One video file, read by frame number."""

import operator
import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any, Literal, Self, TypeGuard

import numpy as np
from numpy.typing import NDArray

from streamflow.errors import UsageError, VideoError, VideoWarning, check_choice, check_count, check_positive
from streamflow.forks import ForkSafeLock
from streamflow.items import Array, is_array
from streamflow.video.decode.output import Output
from streamflow.video.decode.reader import Reader
from streamflow.video.decode.settings import ALL_COLORS, FrameSettings
from streamflow.video.io.inputs import VideoInput
from streamflow.video.limits import check_clip_size
from streamflow.video.pixels.geometry import Scale
from streamflow.video.pixels.viewport import Viewport
from streamflow.video.request import bytes_in
from streamflow.video.sampling import MissingFrame, checked_numbers, nearest_frames


def _is_several(value: object) -> TypeGuard[Iterable[Any]]:
    return isinstance(value, Iterable) and getattr(value, "ndim", None) != 0


class Video:
    """The exact frames of a video, given as a path, a URL, bytes (also in an array or a tensor) or a binary file.

    `threads` is the number of frames that are decoded at once (1 in HEVC). `stream` and `hdr` are as for `decode`.
    """

    def __init__(
        self, source: VideoInput | Array, *, threads: int = 1, stream: int = 0, hdr: Literal["keep", "tonemap"] = "keep"
    ) -> None:
        check_choice("hdr", hdr, ("keep", "tonemap"))
        source = source if (content := bytes_in(source)) is None else content
        stream = check_count("stream", stream, least=0)
        self._reader = Reader(source, threads=threads, stream=stream, tonemap=hdr == "tonemap")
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
        """When each frame is shown, in seconds from 0."""
        return self._reader.index.times

    @property
    def width(self) -> int:
        return self._reader.index.width

    @property
    def height(self) -> int:
        return self._reader.index.height

    @property
    def rate(self) -> float:
        """Frames a second: the mean, if it varies."""
        return self._reader.index.rate

    @property
    def duration(self) -> float:
        """Seconds to the end of the last frame."""
        return self._reader.index.duration

    @property
    def codec(self) -> str:
        return self._reader.index.codec

    @property
    def start_time(self) -> float:
        """The first frame's time on the container's own clock, in seconds. `times` count from it."""
        with self._lock:
            return self._reader.clock.start_s

    def __getitem__(self, key: int | slice | Iterable[int]) -> NDArray[Any]:
        """Return one RGB frame [H, W, 3], or for a slice or a list several."""
        if isinstance(key, slice):
            return self.read(range(len(self))[key])
        return self.read(key) if _is_several(key) else self.read([key])[0]  # type: ignore[list-item]

    def read_at(
        self,
        seconds: float | Iterable[float],
        *,
        tolerance_s: float | None = None,
        size: tuple[int, int] | None = None,
        color: str = "rgb",
    ) -> NDArray[Any]:
        """Return the frames nearest to these times, or for one time one frame. Raise `VideoError` if there is none."""
        several = _is_several(seconds)
        asked = list(seconds) if several else [seconds]  # type: ignore[arg-type]
        times = checked_numbers(asked, "seconds", whole=False) if asked else np.empty(0)
        tolerance_s = tolerance_s and check_positive("tolerance_s", tolerance_s)
        try:
            numbers = nearest_frames(self.times, times, end_s=self.duration, tolerance_s=tolerance_s)
        except MissingFrame as error:
            raise VideoError(self._reader.name, str(error)) from None
        frames = self.read(numbers, size=size, color=color)
        return frames if several else frames[0]

    def read(self, indices: Iterable[int], *, size: tuple[int, int] | None = None, color: str = "rgb") -> NDArray[Any]:
        """Return [T, H, W, C], at `size` (height, width) if given, in a `color` of `decode`.

        `indices` may come in any order, repeat, and count from the end. A mask with a bool for each frame works too.
        """
        check_choice("color", color, ALL_COLORS)
        viewport, settings = Viewport.whole(self.height, self.width), FrameSettings(color)
        if size is not None:
            if np.shape(size) != (2,):
                raise UsageError(f"size must be (height, width), not {size!r}")
            scale = Scale((check_count("the height", size[0]), check_count("the width", size[1])), "area")
            viewport = viewport.then(scale) or viewport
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
