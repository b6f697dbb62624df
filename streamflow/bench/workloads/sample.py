"""A video for a user who brings none: a camera that pans over a textured scene, in which things move."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamflow.video import load_opencv

SAMPLE_RATES = (30, 25, 24, 60)
_BITS_PER_PIXEL = 0.14  # 4 Mbit/s at 720p30


def camera_bit_rate(size: tuple[int, int], rate: int) -> int:
    return round(size[0] * size[1] * rate * _BITS_PER_PIXEL)


def scene(seed: int, count: int, size: tuple[int, int]) -> Iterator[NDArray[np.uint8]]:
    """Yield `count` RGB pictures of `size` (width, height)."""
    cv2, chance = load_opencv(), np.random.default_rng(seed)
    width, height = size
    backdrop = _texture(chance, (width * 3 // 2 + 2, height * 3 // 2 + 2))
    side = max(1, min(size) // 4)
    things = [(_texture(chance, (side, side)), chance.uniform(0.01, 0.04, 2), chance.uniform(0, 7)) for _ in range(6)]
    grain = [chance.integers(0, 5, (height, width, 3), np.uint8) for _ in range(7)]
    for number in range(count):
        centre = width * (0.75 + 0.24 * np.sin(number / 70)), height * (0.75 + 0.24 * np.cos(number / 90))
        picture = cv2.getRectSubPix(backdrop, size, centre)
        for thing, speeds, phase in things:
            x, y = ((1 + np.sin(number * speeds + phase)) / 2 * (width - side, height - side)).astype(int)
            picture[y : y + side, x : x + side] = thing
        yield cv2.add(picture, grain[number % len(grain)])


def _texture(chance: np.random.Generator, size: tuple[int, int]) -> NDArray[np.uint8]:
    """Return noise whose detail fades with its fineness, as that of a photograph does."""
    cv2 = load_opencv()
    total: Any = chance.uniform(90, 160, 3).astype(np.float32)
    for cell, strength, channels in ((160, 28, 3), (48, 22, 1), (14, 14, 1), (4, 8, 1)):
        noise = chance.normal(0, strength, (size[1] // cell + 2, size[0] // cell + 2, channels)).astype(np.float32)
        total = total + np.atleast_3d(cv2.resize(noise, size, interpolation=cv2.INTER_CUBIC))
    return np.asarray(total.clip(0, 255), np.uint8)
