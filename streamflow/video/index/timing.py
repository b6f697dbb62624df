"""Frame times from timestamps that may be missing, repeated, out of order or restarted."""

import numpy as np
from numpy.typing import NDArray

MAX_REORDER = 32  # no codec shows a frame further than this from its place in decoding order
_RATE_TOLERANCE = 0.002


def display_order(stamps: NDArray[np.float64]) -> NDArray[np.int64] | None:
    """Return the packets in the order of their `stamps` (NaN for none), or None if those can't be believed."""
    order = np.argsort(stamps, kind="stable")
    sound = not np.isnan(stamps).any() and (np.diff(stamps[order]) > 0).all()
    return order if sound and (np.abs(order - np.arange(len(order))) <= MAX_REORDER).all() else None


def reorder_depth(order: NDArray[np.int64]) -> int:
    """Return how many frames a decoder must hold back to give its packets out in `order`."""
    overtaken = np.zeros(len(order), np.int64)
    for distance in range(1, min(MAX_REORDER + 1, len(order))):
        overtaken[:-distance] += order[distance:] < order[:-distance]
    return min(int(overtaken.max(initial=0)), 16)


def frame_times(stamps: NDArray[np.float64], *, step_s: float, max_gap_s: float) -> NDArray[np.float64]:
    """Return strictly ascending times from 0, given each frame's stamp in seconds, in display order.

    A jump back, or forward by more than `max_gap_s`, is a restart of the clock and counts as `step_s`.
    """
    if (order := display_order(stamps)) is not None:
        stamps = stamps[order]  # some containers stamp packets in decoding order
    known = np.flatnonzero(~np.isnan(stamps))
    known = known[np.diff(stamps[known], prepend=np.nan) != 0]  # a repeated stamp says nothing
    if not len(known):
        return np.arange(len(stamps), dtype=np.float64) * step_s
    steps = np.diff(stamps[known])
    restarts = (steps < 0) | (steps > max_gap_s)
    mended = stamps[known] - stamps[known[0]]
    mended[1:] += np.cumsum(np.where(restarts, np.diff(known) * step_s - steps, 0))
    numbers = np.arange(len(stamps))
    times = np.interp(numbers, known, mended) + (numbers - numbers.clip(known[0], known[-1])) * step_s
    return np.asarray(times - times[0])


def mean_rate(times: NDArray[np.float64], stated: float) -> float:
    """Return frames a second: the `stated` rate if the times bear it out, else their mean."""
    if len(times) < 2:
        return stated
    expected = (len(times) - 1) / stated
    # Many containers round times to a millisecond.
    agrees = abs(times[-1] - expected) <= max(0.001, _RATE_TOLERANCE * expected)
    return stated if agrees else float((len(times) - 1) / times[-1])
