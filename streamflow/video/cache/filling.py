"""Which other frames to store when a clip misses. A clip saves no decoding until all of its frames hit."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice

import numpy as np

from streamflow.video.index.model import VideoIndex
from streamflow.video.sampling import Span

_SAME_IN_EVERY_EPOCH = ("sequential", "spaced", "uniform", "given")  # samplings that need only their own frames
_FRAMES_A_FRAME_DECODED = 2
_WHOLE_UP_TO = 4096  # frames
_LOOKED_UP_AT_ONCE = 1024


def frames_to_fill(
    index: VideoIndex, span: Span, sampling: str, clip: Sequence[int], missing: Callable[[list[int]], list[int]]
) -> list[int]:
    """Return frames of `span` that later epochs may want, given a `clip` that missed and a filter for those absent.

    Every miss adds a multiple of what it cost, so no epoch is slower than without a cache by more than a fixed factor.
    A short video gets more, since each of its frames is likelier to be wanted again: all of it up to `_WHOLE_UP_TO`,
    and from there a share that falls smoothly.
    """
    if sampling in _SAME_IN_EVERY_EPOCH:
        return []
    length = span.end - span.first
    share = min(1.0, _WHOLE_UP_TO / length) ** 3
    allowance = _FRAMES_A_FRAME_DECODED * _decoding_cost(index, clip) + round(share * length)
    start = max(span.first, index.keyframe_for(clip[0]))
    candidates: Iterator[int] = chain(range(start, span.end), range(span.first, start))
    if sampling == "keyframe":  # only the same pattern after each keyframe is ever asked for
        pattern = [number - clip[0] for number in clip]
        keys = index.keyframes[(index.keyframes >= span.first) & (index.keyframes < span.end - pattern[-1])]
        in_turn = np.roll(keys, -keys.searchsorted(start)).tolist()
        candidates = (key + offset for key in in_turn for offset in pattern)
        allowance = allowance * len(clip) // (pattern[-1] + 1) if share < 1 else len(keys) * len(clip)
    found: list[int] = []
    while len(found) < allowance and (numbers := list(islice(candidates, _LOOKED_UP_AT_ONCE))):
        found += missing(numbers)
    return found[:allowance]


def _decoding_cost(index: VideoIndex, numbers: Sequence[int]) -> int:
    """Return how many frames a decoder passes to give these ascending ones."""
    keys = index.keyframes[index.keyframes.searchsorted(numbers, "right") - 1]
    return int((np.add(numbers, 1) - np.maximum(keys, np.add([-1, *numbers[:-1]], 1))).sum())
