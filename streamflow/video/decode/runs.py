"""Where to seek, and how far to decode: the one plan that the native loop, PyAV and remote fetching follow."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamflow.video.index.model import VideoIndex

FrameNumbers = NDArray[np.int64]


class PacketRun(NamedTuple):
    """Packets that are decoded in a row."""

    keyframe: int
    start: int  # that frame's packet
    end: int  # the last packet that a wanted frame is in
    first: int  # the wanted frames are from this one
    last: int  # up to this one
    drains: bool  # the decoder is emptied at `end`. That saves the packets that would push frames out, but ends its run


class Place(NamedTuple):
    """Where a decoder stands in its run."""

    position: int  # frames before this were given, dropped or may have been skipped
    next_packet: int
    drained: bool


def wanted_frames(numbers: FrameNumbers) -> FrameNumbers:
    """Return each frame once, in order, without the negative numbers of blank rows."""
    found = sorted(set(numbers.tolist()))
    return np.array(found[bisect_left(found, 0) :], np.int64)


def plan_runs(index: VideoIndex, wanted: FrameNumbers, *, final: bool) -> list[PacketRun]:
    """Return the runs for these ascending frames. `final` says that no later read goes on from the last run."""
    runs: list[PacketRun] = []
    for run in runs_by_keyframe(index, wanted):
        if runs and run.start <= runs[-1].end + _seek_cost(index):
            run = runs.pop()._replace(end=run.end, last=run.last)
        runs.append(run)
    if runs and not final:
        runs[-1] = runs[-1]._replace(drains=False)
    return runs


def runs_by_keyframe(index: VideoIndex, wanted: FrameNumbers) -> list[PacketRun]:
    """Return a run for each keyframe that wanted frames follow."""
    runs, keyframes, at, end = [], index.keyframes, 0, 0
    while at < len(wanted):
        first = wanted.item(at)
        key = int(keyframes.searchsorted(first, "right")) - 1
        stop = int(wanted.searchsorted(keyframes.item(key + 1))) if key + 1 < len(keyframes) else len(wanted)
        end = max(end, *index.frame_packets[wanted[at:stop]].tolist())
        start, last = index.key_packets.item(key), wanted.item(stop - 1)
        runs.append(PacketRun(keyframes.item(key), start, end, first, last, index.from_timestamps))
        at = stop
    return runs


def goes_on(index: VideoIndex, place: Place | None, run: PacketRun) -> bool:
    """Return whether a decoder reaches the run's frames from its place, at no more cost than by a seek."""
    if place is None or run.first < place.position:
        return False
    return run.end < place.next_packet if place.drained else run.start < place.next_packet + _seek_cost(index)


def _seek_cost(index: VideoIndex) -> int:
    """In packets decoded."""
    return 1 if index.decoder.stateless and index.packets.direct else 4
