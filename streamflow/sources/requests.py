"""From the planned clips of an epoch to their envelopes, many at a time, since this runs for every clip."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from streamflow.engine.envelope import Affinity, Envelope, Lane, Sample
from streamflow.sources.dataset.measure import Found
from streamflow.sources.sampled import RowParts
from streamflow.video.io.inputs import describe
from streamflow.video.request import ClipPlace, ClipRequest
from streamflow.video.sampling import Sampler

_RUN_FRAMES = 64, 256  # a worker reads at least the first of these in a row, and has room for the second
_FRAMES_PER_REPEATED_FRAME = 32  # a new run decodes from the keyframe before it: that may cost this small a share

# One clip: its video's place in the order, its number in that video, its view, and whether it is the video's last.
Member = tuple[int, int, int, bool]
# One place in the order: its video's number, row, sampler, length and number of items.
Visited = tuple[int, RowParts, Sampler, int, int]


class ClipReceipt(NamedTuple):
    """Which of a video's items a clip is."""

    video_id: int
    path: str
    place: int
    of: int


@dataclass(frozen=True)
class RequestMaker:
    seed: str
    step: int
    views: int
    in_runs: bool  # the clips of a video follow each other, in one lane
    overlapping: bool  # they have frames in common
    weighted: bool
    numbered: bool  # a sample knows its number in the epoch of all ranks
    with_receipts: bool

    def envelopes(
        self,
        members: Sequence[Member],
        visits: dict[int, Visited],
        numbers: Iterable[int],
        position: int,
        lanes: dict[int, Lane],
        runs: list[int] | None = None,
        *,
        hinted: bool = True,
    ) -> list[Envelope]:
        """`numbers` are the clips' own in the epoch. `lanes` has those of the visits so far, and gains the new ones."""
        requests = self._requests(members, visits, runs)
        hints = self._affinities(requests) if hinted else [None] * len(requests)
        chunk, now, views = [], time.monotonic(), self.views
        lane, receipts = None, tuple[Any, ...]()
        for request, (visit, in_video, view, _), number, hint in zip(requests, members, numbers, hints, strict=True):
            seed = f"{self.seed}/{request.video_id}/{in_video}"
            if self.weighted:  # a video that is drawn twice must give other clips
                seed += f"/{number // views}"
            if self.in_runs and (lane := lanes.get(visit)) is None:
                lane = lanes[visit] = Lane(None, describe(request.video))
            if self.with_receipts:
                receipts = (ClipReceipt(request.video_id, request.path, in_video * views + view, visits[visit][-1]),)
            sample = Sample(number if self.numbered else None, seed, lane, None, hint, receipts)
            chunk.append(Envelope(request, position, now, sample))
            position += 1
        return chunk

    def _requests(
        self, members: Sequence[Member], visits: dict[int, Visited], runs: list[int] | None
    ) -> list[ClipRequest]:
        requests, last_view = [], self.views - 1
        for visit, number, view, ends_video in members:
            video_id, (video, segment, label, meta), sampler, length, _ = visits[visit]
            request = ClipRequest(video, sampler, segment, video_id, label)
            request.number, request.meta, request.ends_video = number, meta, ends_video
            if last_view:
                request.view = view
            if sampler.mode == "sequential":
                request.place = tuple.__new__(ClipPlace, (number * self.step, length, length))
                request.first = number == 0
            if runs:
                request.reader_key = video_id, runs[number]
                request.last = runs[number + 1] != runs[number] and view == last_view
            requests.append(request)
        return requests

    def _affinities(self, requests: list[ClipRequest]) -> Sequence[Affinity | None]:
        """Keep clips of one file together. Where one pass serves several, hold them back until all are known."""
        keys = [request.reader_key or str(request.video) for request in requests]
        if self.in_runs and not self.overlapping:
            return list(map({key: Affinity(key) for key in set(keys)}.get, keys))
        if len(set(keys)) == len(keys) and not self.in_runs:
            return [None] * len(keys)
        return [Affinity(key, merge=True, more=at < len(keys)) for at, key in enumerate(keys, 1)]


def clips_in_a_run(sampler: Sampler, step: int) -> int:
    """Return about how many clips of one video a worker should have room for."""
    return math.ceil(_RUN_FRAMES[1] / (step * (1 if sampler.fps is None else 30 / sampler.fps)))


def cut_into_runs(found: Found, sampler: Sampler, step: int, length: int, count: int) -> list[int]:
    """Cut a video's clips into runs that workers can read side by side. Return each clip's run, and then -1."""
    if found is None or sampler.length(found[1]) != length:
        return [*range(count), -1]
    (index, span), runs = found, []
    run = span.first
    frames = sampler.first_frames(span, np.arange(count) * step)
    keyframes = index.keyframes[np.maximum(0, index.keyframes.searchsorted(frames, "right") - 1)]
    for frame, repeated in zip(frames.tolist(), (frames - keyframes).tolist(), strict=True):
        if frame - run >= _RUN_FRAMES[0] and frame - run >= repeated * _FRAMES_PER_REPEATED_FRAME:
            run = frame
        runs.append(run)
    return [*runs, -1]
