"""Frame times from timestamps that may be missing, repeated, stray or restarted."""

import numpy as np
from numpy.typing import NDArray

MAX_REORDER = 32  # no codec shows a frame further than this from its place in decoding order
_RATE_TOLERANCE = 0.002
_UNEVEN = 1.6  # times the step beside it. Film with pulldown has 1.5
_NEAR = 18  # packets: the most B-frames in a row, and their neighbours
_MOST_STRAYS = 64  # in a row


def display_order(stamps: NDArray[np.float64]) -> NDArray[np.int64] | None:
    """Return the packets in the order of their `stamps` (NaN for none), or None if those can't be believed."""
    order = np.argsort(stamps, kind="stable")
    ranked = stamps[order]  # NaN comes last, and fails each comparison
    sound = (ranked[1:] > ranked[:-1]).all() and (len(order) != 1 or not np.isnan(ranked[0]))
    return order if sound and np.abs(order - np.arange(len(order))).max(initial=0) <= MAX_REORDER else None


def reorder_depth(order: NDArray[np.int64]) -> int:
    """Return how many frames a decoder must hold back to give its packets out in `order`."""
    # A packet is overtaken by those that come later and are shown sooner, which all lie within twice its displacement.
    reach = min(MAX_REORDER, 2 * int(np.abs(order - np.arange(len(order))).max(initial=0)))
    padded = np.concatenate([order, np.full(reach + 1, np.iinfo(np.int64).max)])
    following = np.ndarray((reach, len(order)), np.int64, padded, offset=8, strides=(8, 8))
    overtaken = (following < order).sum(axis=0)
    return min(int(overtaken.max(initial=0)), 16)


def near_uneven_steps(stamps: NDArray[np.float64], order: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return which packets may have a stray stamp. One leaves a gap, and splits the step that it lands in."""
    steps = np.diff(stamps[order])
    if steps.max() < _UNEVEN * steps.min():
        return np.zeros(len(order), bool)
    uneven = np.maximum(steps[1:], steps[:-1]) >= _UNEVEN * np.minimum(steps[1:], steps[:-1])
    places = order[1:-1][uneven]
    numbers = np.arange(len(order))
    places.sort()
    return np.asarray(places.searchsorted(numbers - _NEAR) < places.searchsorted(numbers + _NEAR, "right"))


def shown_stamps(stamps: NDArray[np.float64], frame_packets: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return each frame's stamp, given each packet's. Some containers stamp packets in decoding order."""
    return min(stamps[frame_packets], stamps[np.sort(frame_packets)], key=lambda each: (np.diff(each) < 0).sum())


def mended_stamps(stamps: NDArray[np.float64], *, step: float, max_gap: float) -> NDArray[np.float64]:
    """Return strictly ascending stamps, given each frame's in display order, with NaN for none.

    A frame with no stamp, or a stray one, is placed between its neighbours. Any other jump back, or forward by more
    than `max_gap`, is a restart of the clock and counts as `step`.
    """
    numbers, known = np.arange(len(stamps)), _without_strays(stamps)
    if not len(known):
        return numbers.astype(np.float64) * step
    steps = np.diff(mended := stamps[known])
    mended[1:] += np.cumsum(np.where((steps <= 0) | (steps > max_gap), np.diff(known) * step - steps, 0))
    return np.asarray(np.interp(numbers, known, mended) + (numbers - numbers.clip(known[0], known[-1])) * step)


def _without_strays(stamps: NDArray[np.float64]) -> NDArray[np.intp]:
    """Return the frames whose stamps hold. Where the clock fails to rise, drop the fewest that let it run on."""
    holds = ~np.isnan(stamps)
    known = np.flatnonzero(holds)
    steps = np.diff(stamps[known]) / np.diff(known)
    if (steps > 0).all() or not (steps > 0).any():
        return known if (steps > 0).all() else known[:1]
    median = np.quantile(steps[steps > 0], 0.5, method="lower")
    step = float(steps[np.abs(steps - median) < median / 2].mean())
    restart = 0
    for at in known[1:][steps <= 0].tolist():
        before, after = (
            first + np.flatnonzero(holds[first:end])
            for first, end in ((max(restart, at - _MOST_STRAYS), at), (at, at + _MOST_STRAYS))
        )
        if not holds[at]:
            continue
        fall = stamps[before[-1]] - stamps[at] if len(before) else 0
        if fall < 0:
            continue
        # For each pair of frames that might remain on either side: how many are dropped, and the pace between the two.
        dropped = np.add.outer(np.arange(len(before))[::-1], np.arange(len(after)))
        frames, span = after - before[:, None], stamps[after] - stamps[before, None]
        pace = span / frames / step
        resumes = (pace > 0.5) & ((span < fall) | (np.abs(span - frames * step) < step))
        misfit = np.abs(pace - 1) / (pace + 1).clip(1)
        cost = np.where((pace > 0) & ((dropped == 1) | resumes), dropped + misfit, np.inf)
        if at == known[1] and len(after) > 1 and 1 + abs((own := steps[1] / step) - 1) / max(own + 1, 1) < cost.min():
            holds[known[0]] = False  # the first has no neighbour before it
        elif np.isfinite(cost).any():
            last, following = np.unravel_index(cost.argmin(), cost.shape)
            holds[before[last] + 1 : after[following]] = False
        elif fall:
            restart = at
        else:  # a repeated stamp says nothing
            holds[at] = False
    return np.flatnonzero(holds)


def mean_rate(times: NDArray[np.float64], stated: float) -> float:
    """Return frames a second: the `stated` rate if the times bear it out, else their mean."""
    if len(times) < 2:
        return stated
    expected = (len(times) - 1) / stated
    # Many containers round times to a millisecond.
    agrees = abs(times[-1] - expected) <= max(0.001, _RATE_TOLERANCE * expected)
    return stated if agrees else float((len(times) - 1) / times[-1])
