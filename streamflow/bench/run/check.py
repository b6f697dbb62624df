"""Are these the right frames? There is room for another scaler or colour matrix, and none for another frame."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import streamflow as sf
from streamflow.bench.inside.delivery import Evidence
from streamflow.bench.inside.spec import unpickle
from streamflow.video.video import Video

_THUMBNAIL = 64
_BLOCK = 16
_NEIGHBOURS = 2
_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)
_MOST_SHIFT = 2.0  # pixels by which a scaler may move an edge: nearest moves it by half, and fast_bilinear by over one
_CLEARLY_CLOSER = 0.6
# These are root mean squares between thumbnails, in levels of 255.
_FURTHEST = 14.0  # a scaler that aliases, with the wrong colour matrix, stays under this
_COLOUR_BIAS = 2.0  # converters round differently, which in a fade looks like a neighbouring frame
_NOISE = 0.5

Pixels = NDArray[Any]


class Reference:
    """Thumbnails of the true frames, decoded when they are first needed."""

    def __init__(self, crops: bool = False) -> None:
        self._crops = crops  # to the square in the middle
        self._block = functools.lru_cache(maxsize=256)(self._decode_block)
        self._open = functools.lru_cache(maxsize=8)(Video)

    def video(self, path: str) -> Video:
        return self._open(path)

    def frame(self, path: str, index: int, *, gray: bool = False) -> Pixels:
        """Return RGB, or with `gray` the video's own luma."""
        return self._block(path, index // _BLOCK, gray)[index % _BLOCK]

    def _decode_block(self, path: str, block: int, gray: bool) -> list[Pixels]:
        video = self._open(path)
        start, end = block * _BLOCK, min(len(video), (block + 1) * _BLOCK)
        if gray:
            span = {"path": path, "start_frame": start, "end_frame": end}
            (clip,) = sf.clips([span], end - start, shard=False) | sf.decode("gray")
        frames = clip.frames if gray else video.read(range(start, end))
        if self._crops:
            side = min(frames.shape[1:3])
            top, left = ((length - side) // 2 for length in frames.shape[1:3])
            frames = frames[:, top : top + side, left : left + side]
        return [_shrink(frame, _THUMBNAIL) for frame in frames]


def first_wrong_frame(evidence: Path, reference: Reference) -> str | None:
    """Return what is wrong with the first frame in the file that isn't the one that it should be."""
    for clip in _read(evidence):
        for place, index in enumerate(clip.indices):
            fault = frame_fault(clip.frames[place], clip.path, index, reference)
            if not fault and place and np.array_equal(clip.frames[place], clip.frames[place - 1]):
                now, before = (reference.frame(clip.path, number) for number in (index, clip.indices[place - 1]))
                fault = "a repeat of the frame before" if _size(now - before) > _NOISE else None
            if fault:
                return f"batch {clip.batch} has {fault} in place of frame {index} of {Path(clip.path).name}"
    return None


def frame_fault(frame: Pixels, path: str, index: int, reference: Reference) -> str | None:
    """Return what `frame` shows, if that isn't frame `index` of the video."""
    fault = _fault(frame, path, index, reference, own_luma=False)
    # Gray may be made from RGB, or be the video's own luma. They differ where colours are too strong for RGB.
    return fault if fault and (frame.shape[2] == 3 or _fault(frame, path, index, reference, own_luma=True)) else None


def _fault(frame: Pixels, path: str, index: int, reference: Reference, *, own_luma: bool) -> str | None:
    video = reference.video(path)
    side = max(2, min(_THUMBNAIL, min(frame.shape[:2]) // 2))
    coarsest = np.minimum(frame.shape[:2], (video.height, video.width))
    seen = _shrink(frame, side)
    numbers = range(max(0, index - _NEIGHBOURS), min(len(video), index + _NEIGHBOURS + 1))
    colours = {number: _shrink(reference.frame(path, number), side) for number in numbers}
    true = {number: rgb @ _LUMA if seen.shape[2] == 1 else rgb for number, rgb in colours.items()}
    if own_luma:
        true = {number: _shrink(reference.frame(path, number, gray=True), side) for number in numbers}
    distance = {number: _size(seen - true[number]) for number in numbers}

    def misfit(number: int) -> tuple[float, float]:
        """Return the distance once a scaler's shift is allowed for, and once other colours are too."""
        left = _without_shift(seen - true[number], true[number], _MOST_SHIFT * side / coarsest)
        return _size(left), _size(_without_colours(left, colours[number]))

    nearest = min(numbers, key=lambda number: (distance[number], number != index))
    if distance[nearest] > _FURTHEST * (_THUMBNAIL / side) ** 0.5:  # fewer pixels average out less aliasing
        return "another picture"
    if nearest != index:
        (own, own_shapes), (other, other_shapes) = misfit(index), misfit(nearest)
        if other < min(_CLEARLY_CLOSER * own, own - _COLOUR_BIAS):
            return f"frame {nearest}"
        if own_shapes > _NOISE and other_shapes < _CLEARLY_CLOSER * own_shapes:
            return f"frame {nearest}"
    if _size(seen[..., ::-1] - true[index]) < distance[index] / 2 - 1:
        return "BGR"
    return None


def _without_shift(error: Pixels, true: Pixels, most: Pixels) -> Pixels:
    """Take out of `error` what a small move of each edge of the picture explains."""
    down, across = np.gradient(true, axis=(0, 1))
    ramp = np.linspace(0, 1, len(true), dtype=np.float32)[:, None]
    basis = np.stack([down * ramp[:, None], down * ramp[::-1, None], across * ramp, across * ramp[::-1]]).reshape(4, -1)
    moves = _fit(basis.T, error.reshape(-1)).clip(-most.repeat(2), most.repeat(2))
    return np.asarray(error - (moves @ basis).reshape(error.shape))


def _without_colours(error: Pixels, colours: Pixels) -> Pixels:
    """Take out of `error` what another colour matrix or range explains."""
    basis, target = ((pixels - pixels.mean(axis=(0, 1))).reshape(len(error) ** 2, -1) for pixels in (colours, error))
    return np.asarray(target - basis @ _fit(basis, target))


def _fit(basis: Pixels, target: Pixels) -> Pixels:
    basis = basis.astype(np.float64)
    return np.linalg.solve(basis.T @ basis + np.eye(basis.shape[1]), basis.T @ target)


def _size(difference: Pixels) -> float:
    return float(np.sqrt(np.mean(np.square(difference))))


def _shrink(frame: Pixels, side: int) -> Pixels:
    height, width, channels = frame.shape
    rows = _area_weights(height, side) @ frame.reshape(height, -1).astype(np.float32)
    return np.asarray(_area_weights(width, side) @ rows.reshape(side, width, channels))


@functools.cache
def _area_weights(length: int, side: int) -> Pixels:
    """Return the matrix that gives each of `side` places the mean of the pixels that it covers."""
    covered = (np.linspace(0, length, side + 1)[:, None] - np.arange(length)).clip(0, 1)
    return np.asarray(np.diff(covered, axis=0) * side / length, np.float32)


def _read(evidence: Path) -> Iterator[Evidence]:
    if evidence.exists():
        with evidence.open("rb") as file:
            while file.peek(1):
                yield unpickle(file)
