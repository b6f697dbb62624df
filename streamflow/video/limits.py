"""Limits on the sizes that are allocated for a file or a request, and low memory."""

import math
from collections.abc import Sequence

import numpy as np

from streamflow.errors import VideoError

MAX_FRAME_PIXELS = 16384 * 8192  # four 8K frames
MAX_CLIP_BYTES = 16 * 2**30
MAX_CLIP_FRAMES = 2**24  # each has a number and a time, however small it is

# On a damaged stream, these decoders can wait for ever if each of their threads has a frame of its own.
NO_FRAME_THREADS = frozenset({"hevc"})

_LARGEST_FFMPEG_BLOCK = 2**31
_SPARE_BYTES = 64 * 2**20
_SPARE_BYTES_A_PIXEL = 16  # a frame of the widest format, and the decoder's tables for it


def check_clip_size(name: str, shape: Sequence[int]) -> None:
    """Raise `VideoError` if a uint8 clip of `shape` [T, H, W, C] from the video `name` is past the limits."""
    frames, height, width, _ = shape
    if height * width > MAX_FRAME_PIXELS:
        raise VideoError(name, f"a frame of {width}×{height} is past the limit of {MAX_FRAME_PIXELS:,} pixels.")
    if frames > MAX_CLIP_FRAMES:
        raise VideoError(name, f"{frames:,} frames are past the limit of {MAX_CLIP_FRAMES:,} for one clip.")
    if (size := math.prod(shape)) > MAX_CLIP_BYTES:
        raise VideoError(
            name,
            f"{frames} frames of {width}×{height} take {size / 2**30:.1f} GiB, past the limit of "
            f"{MAX_CLIP_BYTES // 2**30} GiB for one clip. Read fewer frames at a time, or resize them.",
        )


def rule_out_low_memory(error: Exception | None = None, pixels: int = 0) -> None:
    """Raise `MemoryError` if what looks like damage, in frames of so many `pixels`, may be a failed allocation.

    FFmpeg's word can't be taken either way: it reports some failed allocations as invalid data, and an absurd
    size in a file as a lack of memory. So this reserves more than it can have asked for, and touches none of it.
    """
    spare = _SPARE_BYTES + _SPARE_BYTES_A_PIXEL * min(pixels, MAX_FRAME_PIXELS)
    try:
        np.empty(_LARGEST_FFMPEG_BLOCK if isinstance(error, MemoryError) else spare, np.uint8)
    except MemoryError:
        raise MemoryError(
            "There is too little memory to read a video. Use fewer workers, or raise the process's limit (ulimit -v)."
        ) from None
