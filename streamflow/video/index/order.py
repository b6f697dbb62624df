"""Whether a stream's timestamps give the order in which a decoder shows its frames."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from streamflow.video.index.codecs.parameter_sets import DisplayCounter, h264_sequences
from streamflow.video.index.listing import PacketListing, read_heads
from streamflow.video.index.timing import MAX_REORDER, near_uneven_steps
from streamflow.video.io.storage import Storage

_SAMPLED_RUNS = 4
_RARELY = 16  # a stream in which fewer than one packet in so many is out of place may not reorder at all


def may_reorder(found: PacketListing, storage: Storage) -> bool:
    """Return whether a stream whose stamps only rise may yet show its frames in another order."""
    if found.codec != "h264":
        return found.codec == "hevc" and found.decoder.reorder_depth > 0
    if any(head.reordered for head in found.heads):
        return True
    # Many encoders allow B-frames in their header and then use none, and a few do the opposite.
    unseen: Sequence[int] = () if _keeps_order(found) else range(len(found.heads), len(found.sizes))
    if not found.decoder.reorder_depth:
        places = range(0, len(unseen), len(unseen) // _SAMPLED_RUNS + 1)
        unseen = [number for place in places for number in unseen[place : place + MAX_REORDER]]
    return any(head.reordered for head in read_heads(found, storage, unseen))


def order_holds(found: PacketListing, storage: Storage, packets: NDArray[np.int64], order: NDArray[np.int64]) -> bool:
    """Return whether `packets` are shown in `order`, which is that of their stamps and differs from their own.

    Only the places where a stamp may have strayed are looked into.
    """
    if not (found.nal or found.codec in ("mpeg1video", "mpeg2video")) or _keeps_order(found):
        return False
    stamps = np.array(found.stamps, np.float64)[packets]
    suspects = near_uneven_steps(stamps, order)
    if suspects.any() and found.format == "mov" and _clocks_agree(stamps[order], np.array(found.durations)[packets]):
        suspects[:-MAX_REORDER] = False  # the last frames are shown after all decoding
    if np.count_nonzero(moved := order != np.arange(len(order))) * _RARELY < len(order):
        suspects |= moved
    if not suspects.any():
        return True
    pairs = np.flatnonzero(suspects[order[1:]] | suspects[order[:-1]])
    with suppress(ValueError, IndexError):
        return bool(found.nal) and _follow(found, storage, packets[order[pairs]], packets[order[pairs + 1]])
    return False


def _parameter_sets(found: PacketListing) -> set[bytes]:
    assert found.nal
    return {*found.nal.parameter_sets, *(unit for head in found.heads for unit in head.parameter_sets)}


def _keeps_order(found: PacketListing) -> bool:
    with suppress(ValueError):
        return found.codec == "h264" and {each.order_type for each in h264_sequences(_parameter_sets(found))} == {2}
    return False


def _clocks_agree(shown: NDArray[np.float64], durations: NDArray[np.int64]) -> bool:
    """Return whether frames are shown at the pace at which they are decoded, a few frames later."""
    steps = np.diff(shown)
    return any(np.array_equal(steps[: len(steps) - delay], durations[delay:-1]) for delay in range(min(4, len(steps))))


def _follow(found: PacketListing, storage: Storage, earlier: NDArray[np.int64], later: NDArray[np.int64]) -> bool:
    """Return whether each of the `later` packets is shown after its `earlier` one, by their slices' own count."""
    counter = DisplayCounter(found.codec, _parameter_sets(found))
    numbers = np.unique(np.concatenate([earlier, later, found.keys])).tolist()
    starts = {n: head.slice_start for n, head in zip(numbers, read_heads(found, storage, numbers), strict=True)}
    restarts = np.array([number for number in numbers if counter.restarts(starts[number])])
    periods = restarts.searchsorted(later, "right") - restarts.searchsorted(earlier, "right")
    return all(
        between > 0 or (between == 0 and one - other <= counter.reach and counter.follows(starts[one], starts[other]))
        for one, other, between in zip(earlier.tolist(), later.tolist(), periods.tolist(), strict=True)
    )
