"""One video file, read by frame number."""

import operator
import warnings
from collections.abc import Iterable
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from streamflow.errors import VideoWarning
from streamflow.forks import ForkSafeLock
from streamflow.video.decode.output import Output
from streamflow.video.decode.reader import Reader
from streamflow.video.io.inputs import VideoInput
from streamflow.video.limits import check_clip_size
from streamflow.video.pixels.viewport import Viewport


class Video:
    """The exact frames of a video, given as a path, a URL, bytes or a binary file object.

    `threads` is the number of frames that are decoded at once.
    """

    def __init__(self, source: VideoInput, *, threads: int = 1) -> None:
        self._reader = Reader(source, threads=threads)
        self._reopen = partial(Video, source, threads=threads)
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

    def read(self, indices: Iterable[int]) -> NDArray[np.uint8]:
        """Return uint8 RGB [T, H, W, 3]. `indices` may come in any order, repeat, and count from the end."""
        numbers, count = [operator.index(index) for index in indices], len(self)
        for number in numbers:
            if not -count <= number < count:
                raise IndexError(f"{self._reader.name} has {count} frames, so there is no frame {number}.")
        shape = (len(numbers), self.height, self.width, 3)
        check_clip_size(self._reader.name, shape)
        frames = np.empty(shape, np.uint8)
        output = Output(np.array(numbers, np.int64) % count, Viewport.whole(self.height, self.width), "rgb", frames)
        with self._lock:
            self._reader.read_into([output])
        self._warn()
        return frames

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
