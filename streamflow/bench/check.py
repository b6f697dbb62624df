"""Are these the right frames? There is room for another scaler or colour matrix, and none for another frame."""

import functools
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from streamflow.bench.delivery import Evidence
from streamflow.video import Video

THUMBNAIL = 64
_BLOCK = 16
_NEIGHBOURS = 2
_LUMA = np.float32([[0.299], [0.587], [0.114]])
# All distances are root mean squares between thumbnails, in levels of 255.
_FURTHEST = 14.0  # a scaler that aliases, with the wrong colour matrix, stays under this
_CLEARLY_CLOSER = 0.6
_COLOUR_BIAS = 2.0  # converters round differently, which in a fade looks like a neighbouring frame
_MOTION = 0.3

Pixels = NDArray[np.float32]


class Reference:
    """Thumbnails of the true frames, decoded when they are first needed."""

    def __init__(self, origins: Mapping[str, str]) -> None:
        self.origins = dict(origins)  # each path, and the file that it is a copy of
        self._block = functools.lru_cache(maxsize=1024)(self._decode_block)
        self._video = functools.lru_cache(maxsize=8)(Video)

    def around(self, path: str, index: int) -> dict[int, NDArray[np.uint8]]:
        """Return the frame and its neighbours, by number."""
        origin = self.origins.get(path, path)
        numbers = range(max(0, index - _NEIGHBOURS), min(len(self._video(origin)), index + _NEIGHBOURS + 1))
        return {number: self._block(origin, number // _BLOCK)[number % _BLOCK] for number in numbers}

    def _decode_block(self, path: str, block: int) -> list[NDArray[np.uint8]]:
        video = self._video(path)
        frames = video.read(range(block * _BLOCK, min(len(video), (block + 1) * _BLOCK)))
        return [_shrink(frame, THUMBNAIL).astype(np.uint8, copy=False) for frame in frames]


def first_wrong_frame(evidence: Path, reference: Reference) -> str | None:
    """Return what is wrong with the first frame in the file that isn't the one that it should be."""
    for clip in _read(evidence):
        for place, (index, frame) in enumerate(zip(clip.indices, clip.frames, strict=True)):
            near = reference.around(clip.path, index)
            fault = _fault(frame, index, near)
            if not fault and place and np.array_equal(frame, clip.frames[place - 1]):
                before = clip.indices[place - 1]
                if _distance(np.float32(near[index]), np.float32(reference.around(clip.path, before)[before])) > 1:
                    fault = "a repeat of the frame before"
            if fault:
                return f"batch {clip.batch} has {fault} in place of frame {index} of {Path(clip.path).name}"
    return None


def _fault(frame: NDArray[np.uint8], index: int, near: Mapping[int, NDArray[np.uint8]]) -> str | None:
    side = max(1, min(THUMBNAIL, min(frame.shape[:2]) // 2))
    seen = _shrink(np.float32(frame), side).reshape(side * side, -1)
    colours = {number: _shrink(np.float32(true), side).reshape(-1, 3) for number, true in near.items()}
    plain = {number: _distance(seen, rgb @ _LUMA if seen.shape[1] == 1 else rgb) for number, rgb in colours.items()}
    for number in sorted(near, key=plain.__getitem__)[:2]:
        if number == index or plain[number] > _FURTHEST:
            continue
        if plain[number] < min(_CLEARLY_CLOSER * plain[index], plain[index] - _COLOUR_BIAS):
            return f"frame {number}"
        # What is left once the colours are fitted is the position of things, where small motion shows.
        other, own = _unexplained(seen, colours[number]), _unexplained(seen, colours[index])
        if own > _MOTION and other < _CLEARLY_CLOSER * own:
            return f"frame {number}"
    if plain[index] > _FURTHEST:
        return "another picture"
    if seen.shape[1] == 3 and _distance(seen[:, ::-1], colours[index]) < plain[index] / 2 - 1:
        return "BGR"
    return None


def _unexplained(seen: Pixels, colours: Pixels) -> float:
    basis, target = np.float64(colours - colours.mean(axis=0)), np.float64(seen - seen.mean(axis=0))
    return _distance(target, basis @ np.linalg.solve(basis.T @ basis + np.eye(3), basis.T @ target))


def _distance(these: Pixels, those: Pixels) -> float:
    return float(np.sqrt(np.mean(np.square(these - those))))


def _shrink(frame: NDArray[np.generic], side: int) -> NDArray[np.generic]:
    return cv2.resize(frame, (side, side), interpolation=cv2.INTER_AREA)


def _read(evidence: Path) -> Iterator[Evidence]:
    if evidence.exists():
        with evidence.open("rb") as file:
            while file.peek(1):
                yield pickle.load(file)
