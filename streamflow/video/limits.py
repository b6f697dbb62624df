"""Sizes past which a file or a request is refused, before anything is allocated for it."""

import math
from collections.abc import Sequence

from streamflow.errors import VideoError

MAX_FRAME_PIXELS = 16384 * 8192  # four 8K frames
MAX_CLIP_BYTES = 16 * 2**30


def check_clip_size(name: str, shape: Sequence[int]) -> None:
    """Raise `VideoError` if a uint8 clip of `shape` [T, H, W, C] from the video `name` is past the limits."""
    frames, height, width, _ = shape
    if height * width > MAX_FRAME_PIXELS:
        raise VideoError(name, f"a frame of {width}×{height} is past the limit of {MAX_FRAME_PIXELS:,} pixels.")
    if (size := math.prod(shape)) > MAX_CLIP_BYTES:
        raise VideoError(
            name,
            f"{frames} frames of {width}×{height} take {size / 2**30:.1f} GiB, past the limit of "
            f"{MAX_CLIP_BYTES // 2**30} GiB for one clip. Read fewer frames at a time, or resize them.",
        )
