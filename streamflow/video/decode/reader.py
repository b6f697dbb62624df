"""The one reader under every file source."""

import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Self

from streamflow.errors import UsageError, VideoError
from streamflow.video.decode.opencv import OpenCVFrames
from streamflow.video.decode.pyav import PyAVFrames
from streamflow.video.index.store import index_of
from streamflow.video.io.inputs import VideoInput, describe, open_storage
from streamflow.video.pixels.picture import Picture

BACKENDS: dict[str, type[PyAVFrames | OpenCVFrames]] = {"pyav": PyAVFrames, "opencv": OpenCVFrames}
_CONCEALED = "the video is damaged; the decoder hid the damage as a player would."


class Reader:
    """Gives the frames of one video by number, decoded but not converted. For one thread at a time."""

    def __init__(self, source: VideoInput, *, threads: int = 1, backend: str = "pyav") -> None:
        if backend not in BACKENDS:
            raise UsageError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}.")
        if threads < 1:
            raise UsageError(f"threads must be at least 1, not {threads}.")
        began, cpu_began = time.perf_counter(), time.thread_time()
        self.name = describe(source)
        self._storage = open_storage(source)
        try:
            self.identity = self._storage.identity
            self.index = index_of(self._storage)
            self._backend = BACKENDS[backend](self._storage, self.index, threads)
        except BaseException:
            self._storage.close()
            raise
        self._open_seconds = time.perf_counter() - began
        self.open_cpu_seconds = time.thread_time() - cpu_began
        self._warned: set[str] = set()
        self._calls = 0
        self._closed = False

    @property
    def position(self) -> int:
        """The next frame that it would give without a seek."""
        return self._backend.position

    @property
    def decoded(self) -> int:
        """How many frames it has decoded, wanted or not."""
        return self._backend.decoded

    @property
    def read_seconds(self) -> float:
        """The time spent opening the file and reading packets."""
        return self._open_seconds + self._backend.read_seconds

    def pictures(self, wanted: Sequence[int], *, final: bool = False) -> Iterator[Picture]:
        """Return the pictures of these strictly ascending frame numbers. An earlier call's iterator ends here.

        `final` says that the next call, if any, won't go on from this one, which saves decoding a frame or two.
        """
        numbers = [int(number) for number in wanted]
        if self._closed:
            raise UsageError(f"{self.name} is closed.")
        if any(earlier >= later for earlier, later in pairwise(numbers)):
            raise UsageError("Frame numbers must be strictly ascending.")
        if numbers and (numbers[0] < 0 or numbers[-1] >= len(self.index)):
            missing = numbers[0] if numbers[0] < 0 else numbers[-1]
            raise VideoError(self.name, f"there is no frame {missing}: the video has {len(self.index)} frames.")
        self._calls += 1
        return self._pictures(numbers, final, self._calls)

    def _pictures(self, numbers: list[int], final: bool, call: int) -> Iterator[Picture]:
        frames = self._backend.frames(numbers, final)
        for _ in numbers:
            if call != self._calls:
                raise UsageError(f"{self.name} was closed or read elsewhere since these pictures were asked for.")
            yield self.index.picture(next(frames))

    def take_warnings(self) -> list[str]:
        """Return what has turned out to be wrong with the file since the last call."""
        known = self.index.losses or ((_CONCEALED,) if self._backend.damaged else ())
        new = [loss for loss in known if loss not in self._warned]
        self._warned.update(new)
        return [f"{self.name}: {' '.join(new)}"] if new else []

    def close(self) -> None:
        self._closed = True
        self._calls += 1
        self._backend.close()
        self._storage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
