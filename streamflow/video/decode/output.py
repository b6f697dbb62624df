"""What a back end is asked for."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamflow.video.pixels.hdr import ToneCurve
from streamflow.video.pixels.planes import Pixels
from streamflow.video.pixels.viewport import Viewport


class Output(NamedTuple):
    """Row `i` of `rows` [T, H, W, C] gets frame `numbers[i]`, as `viewport` shows it. A negative number gets none."""

    numbers: NDArray[np.int64]
    viewport: Viewport
    color: str
    rows: Pixels


class FilePass(NamedTuple):
    """One pass over a file, which fills those rows of the `outputs` whose frames are `wanted`."""

    outputs: Sequence[Output]
    wanted: NDArray[np.int64]  # ascending
    curve: ToneCurve | None
    final: bool  # no later pass goes on from this one
    check_stop: Callable[[], None]  # is called between frames, and may raise
