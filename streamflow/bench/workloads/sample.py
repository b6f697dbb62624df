"""A video for a user who brings none: a camera that pans over a textured scene, in which things move."""

from collections.abc import Iterator

import av
import numpy as np
from numpy.typing import NDArray

SAMPLE_RATES = (30, 25, 24, 60)
_BITS_PER_PIXEL = 0.14  # 4 Mbit/s at 720p30
_GRAIN = 5


def camera_bit_rate(size: tuple[int, int], rate: int) -> int:
    return round(size[0] * size[1] * rate * _BITS_PER_PIXEL)


def scene(seed: int, count: int, size: tuple[int, int]) -> Iterator[NDArray[np.uint8]]:
    """Yield `count` RGB pictures of `size` (width, height)."""
    chance, (width, height) = np.random.default_rng(seed), size
    backdrop = _texture(chance, (width * 3 // 2 + 3, height * 3 // 2 + 3)).astype(np.uint16)
    # A real pan moves by parts of a pixel, which costs a decoder more. These are the backdrop, moved by each half.
    lowered = [backdrop[:-1] + backdrop[half : len(backdrop) - 1 + half] for half in (0, 1)]
    moved = [
        [((one[:, :-1] + one[:, half:][:, : one.shape[1] - 1]) // 4).astype(np.uint8) for half in (0, 1)]
        for one in lowered
    ]
    side = max(1, min(size) // 4)
    things = [(_texture(chance, (side, side)), chance.uniform(0.01, 0.04, 2), chance.uniform(0, 7)) for _ in range(6)]
    grain = [chance.integers(0, _GRAIN, (height, width, 3), np.uint8) for _ in range(7)]
    for number in range(count):
        left, half_across = divmod(round(width * (0.5 + 0.48 * np.sin(number / 70))), 2)
        top, half_down = divmod(round(height * (0.5 + 0.48 * np.cos(number / 90))), 2)
        picture = moved[half_down][half_across][top : top + height, left : left + width].copy()
        for thing, speeds, phase in things:
            x, y = ((1 + np.sin(number * speeds + phase)) / 2 * (width - side, height - side)).astype(int)
            picture[y : y + side, x : x + side] = thing
        picture += grain[number % len(grain)]
        yield picture


def _texture(chance: np.random.Generator, size: tuple[int, int]) -> NDArray[np.uint8]:
    """Return noise whose detail fades with its fineness, as that of a photograph does."""
    total = chance.uniform(90, 160, 3).astype(np.float32)
    for cell, strength, channels in ((160, 28, 3), (48, 22, 1), (14, 14, 1), (4, 8, 1)):
        noise = chance.normal(128, strength, (size[1] // cell + 2, size[0] // cell + 2, channels)).clip(0, 255)
        coarse = av.VideoFrame.from_ndarray(noise.astype(np.uint8).repeat(3 // channels, axis=2), "rgb24")
        total = total + coarse.reformat(*size, interpolation="BICUBIC").to_ndarray() - 128
    return np.asarray(total.clip(0, 255 - _GRAIN), np.uint8)
