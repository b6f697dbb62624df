"""One decoder on one file: the native core where it can, and else PyAV or OpenCV."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator

from streamflow.errors import StreamflowError, VideoError
from streamflow.forks import ProcessBound
from streamflow.video.decode.native import NativeFrames
from streamflow.video.decode.opencv import OpenCVFrames
from streamflow.video.decode.output import FilePass, Output
from streamflow.video.decode.pyav import PyAVFrames
from streamflow.video.index.model import VideoIndex
from streamflow.video.io.storage import Storage
from streamflow.video.pixels.draw import draw
from streamflow.video.pixels.picture import Picture

BACKENDS: dict[str, type[PyAVFrames | OpenCVFrames]] = {"pyav": PyAVFrames, "opencv": OpenCVFrames}


class FileDecoder(ProcessBound):
    """For one thread at a time."""

    def __init__(self, storage: Storage, index: VideoIndex, backend: str, quality: str) -> None:
        self._name, self._index = storage.name, index
        self._new_backend = lambda: BACKENDS[backend](storage, index, quality)
        self._backend = None if backend == "pyav" else self._new_backend()
        self.native = NativeFrames(storage, index, quality)
        if backend != "pyav":
            self.native.refusal = f'backend="{backend}" was asked for'

    def after_fork(self) -> None:
        self._backend = None  # the native decoder sees to this itself

    @property
    def position(self) -> int:
        return (self._backend or self.native).position

    @property
    def decoded(self) -> int:
        return self.native.decoded + (self._backend.decoded if self._backend else 0)

    @property
    def read_seconds(self) -> float:
        return self.native.read_seconds + (self._backend.read_seconds if self._backend else 0)

    @property
    def damaged(self) -> bool:
        return self._backend is not None and self._backend.damaged

    def read_into(self, asked: FilePass) -> float:
        """Return the seconds that converting took."""
        if not self.native.refusal and (spent := self.native.read_into(asked)) is not None:
            return spent
        outputs, wanted, curve, final, check_stop = asked
        places: defaultdict[int, list[tuple[Output, int]]] = defaultdict(list)
        for output in outputs:
            for row in ((output.numbers >= wanted[0]) & (output.numbers <= wanted[-1])).nonzero()[0].tolist():
                places[output.numbers.item(row)].append((output, row))
        numbers, seconds = wanted.tolist(), 0.0
        for number, picture in zip(numbers, self.pictures(numbers, final, check_stop), strict=True):
            began = time.perf_counter()
            for (_, viewport, color, rows), row in places[number]:
                check_stop()
                try:
                    draw(picture, viewport, color, rows, row, curve)
                except StreamflowError as error:
                    raise VideoError(self._name, str(error)) from None
            seconds += time.perf_counter() - began
        return seconds

    def pictures(self, wanted: list[int], final: bool, check_stop: Callable[[], None]) -> Iterator[Picture]:
        self._backend = self._backend or self._new_backend()
        return map(self._index.picture, self._backend.frames(wanted, final, check_stop))

    def close(self) -> None:
        self.native.close()
        if self._backend is not None:
            self._backend.close()
