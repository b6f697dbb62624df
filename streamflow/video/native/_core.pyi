from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Pixels: TypeAlias = NDArray[np.uint8]
_Axis: TypeAlias = tuple[int, int, int, int, int]
_Geometry: TypeAlias = tuple[_Axis, _Axis, bool, bytes]  # as in pixels.h

DONE: int
DAMAGED: int

def load(module_path: str, frame_offsets: tuple[int, int, int, int], /) -> str | None:
    """Find FFmpeg through one of PyAV's extension modules, and prove the offsets. Return None, or why that failed."""

def choose_kernels(portable: bool, /) -> str:
    """Use the portable kernels from now on, or else the fastest. Return their name."""

def converts(format: str, geometry: _Geometry, channels: int, /) -> bool: ...
def convert(
    format: str,
    planes: tuple[Any, ...],
    strides: tuple[int, ...],
    colorspace: int,
    color_range: int,
    geometry: _Geometry,
    out: _Pixels,
    /,
) -> None: ...
def resize(frames: _Pixels, out: _Pixels, bilinear: bool, /) -> None: ...

class Decoder:
    def __init__(self, codec: str, extradata: bytes, tag: int, options: str, /) -> None: ...
    def read_into(
        self,
        video: tuple[Any, ...],  # as in decoder.h
        descriptor: int,
        read: Callable[[int, int], bytes],
        runs: Sequence[tuple[int, int, int, int, int, bool]],  # a list
        resumes: bool,
        outputs: list[tuple[NDArray[np.int64], _Geometry, _Pixels]],
        check_stop: Callable[[], None],
        /,
    ) -> tuple[int, tuple[int, int, bool], int, float, float]:
        """Return the status, the place, the frames decoded, and the seconds of reading and of converting."""

    def leave_file(self) -> None: ...
