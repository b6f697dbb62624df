"""A decoded frame, before any conversion."""

import struct
from typing import NamedTuple, Self

import av

from streamflow.video.pixels.swscale import FRAMES_HAVE_TAGS

UNSPECIFIED = 2
# FFmpeg 8's swscale refuses every other colour matrix. Earlier releases took BT.2020's constant-luminance form for
# its usual one, and the others for BT.601, as we do.
_KNOWN_MATRICES = {0: 0, 1: 1, 2: 2, 4: 4, 5: 5, 6: 6, 7: 7, 9: 9, 10: 9}


class Orientation(NamedTuple):
    """What makes stored pixels upright: swap the axes, then reverse rows and columns."""

    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False

    @classmethod
    def of(cls, frame: av.VideoFrame) -> Self:
        """Return the nearest quarter turn, with any mirroring, to the frame's display matrix."""
        matrix = frame.side_data.get("DISPLAYMATRIX")
        return cls() if matrix is None else cls.of_matrix(struct.unpack_from("5i", bytes(matrix)))

    @classmethod
    def of_matrix(cls, matrix: tuple[int, ...]) -> Self:
        # A stored point (x, y) is shown at (a x + c y, b x + d y).
        a, b, _, c, d = matrix
        if abs(b) + abs(c) > abs(a) + abs(d):
            return cls(True, b < 0, c < 0)
        return cls(False, d < 0, a < 0)


class Picture:
    """A frame as the decoder gave it, and the upright size at which its video is shown."""

    __slots__ = ("frame", "height", "orientation", "pixel_aspect", "primaries", "transfer", "width")

    def __init__(
        self, frame: av.VideoFrame, orientation: Orientation, height: int, width: int, pixel_aspect: float
    ) -> None:
        self.transfer = self.primaries = UNSPECIFIED
        if FRAMES_HAVE_TAGS:
            self.transfer, self.primaries = frame.color_trc, frame.color_primaries
            # PyAV clears these two during a conversion and then restores them, which races between two threads.
            frame.color_trc = frame.color_primaries = UNSPECIFIED
        frame.colorspace = _KNOWN_MATRICES.get(frame.colorspace, UNSPECIFIED)
        self.frame = frame
        self.orientation = orientation
        self.height = height
        self.width = width
        self.pixel_aspect = pixel_aspect

    @classmethod
    def from_frame(cls, frame: av.VideoFrame, *, pixel_aspect: float = 1.0) -> Self:
        """Return the picture of a bare frame. `pixel_aspect` is that of its stream, which the frame doesn't tell."""
        orientation = Orientation.of(frame)
        if orientation.transpose:
            return cls(frame, orientation, frame.width, frame.height, 1 / pixel_aspect)
        return cls(frame, orientation, frame.height, frame.width, pixel_aspect)
