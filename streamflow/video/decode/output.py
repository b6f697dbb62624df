"""What a back end is asked for."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamflow.video.pixels.planes import Pixels
from streamflow.video.pixels.viewport import Viewport


class Output(NamedTuple):
    """Row `i` of `rows` [T, H, W, C] gets frame `numbers[i]`, as `viewport` shows it. A negative number gets none."""

    numbers: NDArray[np.int64]
    viewport: Viewport
    color: str
    rows: Pixels
