"""An epoch of `clips`: which clips come, in which order, and on which rank."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import Affinity, Envelope, Lane
from streamflow.engine.runtime.feeds import FiniteFeed, MemoryFeed
from streamflow.engine.runtime.steps import Step
from streamflow.engine.spec import Scheduling, Spec
from streamflow.sources.dataset.sampled import DatasetSource, advise_on_indexing
from streamflow.sources.sharding import Shard, ShardOption, deal, describe_epoch, permutation, weighted_draws
from streamflow.video.request import VIEW, ClipPlace, ClipRequest

_MOST_PLANNED_TOGETHER = 128  # clips
_RUN_FRAMES = 64, 512  # a worker reads at least the first of these in a row, and has room for the second
_FRAMES_PER_REPEATED_FRAME = 32  # a new run decodes from the keyframe before it: that may cost this small a share


@dataclass(frozen=True, eq=False)
class Clips(DatasetSource):
    kind = "clips"

    step: int
    keep_tail: bool
    shuffle: bool
    group_size: int
    seed: int
    shard: ShardOption
    by_video: bool = False  # no video is cut between ranks
    views: int = 1  # how many times it gives each clip

    def describe(self, spec: Spec) -> Spec:
        spec = self.dataset.describe(describe_epoch(spec, self.shard, self.seed))
        epoch = Epoch(self, spec)
        return spec.but(
            count=epoch.size,
            repeatable=True,
            facts=frozenset([VIEW] * (self.views > 1)),
            gaps=epoch.gaps(),
            scheduling=epoch.scheduling(),
        )

    def identity(self, output: Spec) -> dict[str, Any]:
        own = {key: getattr(self, key) for key in ("step", "keep_tail", "shuffle", "seed", "by_video")}
        return self.dataset.identity() | own | {"group_size": self.group_size if self.shuffle else None}

    def build(self, context: StageContext) -> list[Step]:
        self.dataset.check_that_ranks_list_alike(context.output)
        epoch = Epoch(self, context.output)
        envelopes = epoch.envelopes(context.run.start)
        feed: FiniteFeed
        if epoch.in_order:
            feed = self.indexing_feed(context, envelopes)
        else:
            feed = MemoryFeed(context, lambda most: list(itertools.islice(filter(None, envelopes), most)))
        feed.specimens = self.dataset.specimens(view=0 if self.views > 1 else None)
        context.counters.advice = advise_on_indexing
        return [feed]


class Epoch:
    def __init__(self, source: Clips, spec: Spec) -> None:
        self._source = source
        self._dataset = source.dataset
        self._sampler = source.dataset.sampler
        self._spec = spec
        self._shard = Shard.of(spec)
        self._seed = spec.seed
        self._views = source.views
        self.in_order = self._sampler.mode == "sequential"
        self._in_runs = self.in_order and not source.shuffle
        self._group_size = 1 if self._in_runs else source.group_size
        self._overlapping = source.views > 1 or source.step < self._sampler.reach

    def total(self) -> int:
        return sum(self._counts(self._order(mixed=False))) if self.in_order else len(self._dataset) * self._count(0)

    def size(self) -> int:
        """Return the number of items that every rank gives, padding included."""
        if not self._source.by_video or self._shard.world == 1:
            return self._shard.size(self.total())
        return self._own_videos()[1] if self.in_order else self._shard.size(len(self._dataset)) * self._count(0)

    def _order(self, *, mixed: bool = True) -> Sequence[int]:
        shuffle, weights = mixed and self._source.shuffle, self._dataset.weights
        if weights is None:
            return permutation(len(self._dataset), self._seed if shuffle else None)
        return weighted_draws(weights, self._seed, shuffle=shuffle)

    def _counts(self, order: Sequence[int]) -> list[int]:
        lengths, which = np.unique(self._dataset.lengths(self._spec), return_inverse=True)
        counts = np.array([self._count(length) for length in lengths.tolist()], np.int64)
        return list(counts[which[np.asarray(order, np.intp)]].tolist())

    def _own_videos(self) -> tuple[Sequence[int], int]:
        order, (rank, world) = self._order(), self._shard
        return deal(order, self._counts(order), self._shard) if self.in_order else (order[rank::world], self.size())

    def gaps(self) -> str | None:
        if self._views > 1:
            return 'with crop(mode="three") each clip comes three times. Use clips(frames=, step=), which slides'
        if not self._in_runs or self._source.step != self._sampler.frames * self._sampler.stride:
            return "these clips don't follow each other. Use clips(frames=, step=), which slides by itself"
        return None

    def scheduling(self) -> Scheduling:
        files = max(1, len(self._dataset))
        together = _MOST_PLANNED_TOGETHER if self.in_order else self._group_size * self._count(0)
        if self._in_runs:
            frames_per_step = self._source.step * (1 if self._sampler.fps is None else 30 / self._sampler.fps)
            each = min(together, math.ceil(_RUN_FRAMES[1] / frames_per_step) * self._views)
            return Scheduling(items_per_worker=each, in_runs=True, parallel_inputs=files)
        if together == 1:
            return Scheduling(parallel_inputs=files)
        lookahead, each = (2 * min(clips, _MOST_PLANNED_TOGETHER) for clips in (together, self._count(0)))
        return Scheduling(lookahead, each, parallel_inputs=files)

    def envelopes(self, start: int) -> Iterator[Envelope | None]:
        order, part, size = self._order(), range(2**62), 0
        if self._shard.world > 1:
            yield from self._dataset.agree_on_lengths(self._spec) if self.in_order else ()
            if self._source.by_video:
                order, size = self._own_videos()
            else:
                total = self.total()
                part, size = self._shard.part(total), self._shard.size(total)
        weighted = self._dataset.weights is not None
        position, lane, video_id = start, None, None
        for bunch in self._bunches(order, part.start + start, part.stop):
            if not bunch:
                yield None
            for request, affinity in zip(bunch, self._affinities(bunch), strict=True):
                envelope = Envelope(request, position, time.monotonic())
                envelope.seed, envelope.affinity = f"{self._seed}/{request.video_id}/{request.number}", affinity
                if weighted:  # a video that is drawn twice must give other clips
                    envelope.seed += f"/{(part.start + position) // self._views}"
                if self._in_runs:
                    goes_on = request.video_id == video_id and not (weighted and request.first and not request.view)
                    lane = envelope.lane = lane if goes_on else Lane(None, request.path)
                position, video_id = position + 1, request.video_id
                yield envelope
        for padded in range(position, size):
            yield self._dataset.padding(padded)

    def _count(self, length: int) -> int:
        """Return the items that a video gives. One that can't be read gives one clip, which fails in `decode`."""
        if not self.in_order:
            return self._sampler.clips_per_video * self._views
        clips = self._sampler.count_in_order(max(1, length), step=self._source.step, keep_tail=self._source.keep_tail)
        return clips * self._views

    def _bunches(self, order: Sequence[int], start: int, stop: int) -> Iterator[list[ClipRequest]]:
        """Yield the epoch's clips from `start` to `stop`, a few that were planned together at a time."""
        size, dataset = self._group_size, self._dataset
        if not self.in_order:
            groups_skipped = start // (size * self._count(0))
            at = groups_skipped * size * self._count(0)
        elif self._shard.world > 1:
            before = np.cumsum([0, *self._counts(order)])[::size]
            groups_skipped = int(before.searchsorted(start, "right")) - 1
            at = int(before[groups_skipped])
        else:
            groups_skipped = at = 0
        opens_each = self.in_order and self._shard.world == 1
        coming = dataset.opened_ahead(order) if opens_each else iter(order[groups_skipped * size :])
        for first in range(groups_skipped * size, len(order), size):
            if at >= stop:
                return
            ids = list(itertools.islice(coming, size))
            fresh = self._shard.world == 1 and at >= start
            lengths = [dataset.length(video_id, fresh=fresh) if self.in_order else 0 for video_id in ids]
            count = sum(map(self._count, lengths))
            if at + count > start:
                requests = itertools.islice(self._group(ids, lengths, first), max(0, start - at), stop - at)
                while bunch := list(itertools.islice(requests, _MOST_PLANNED_TOGETHER)):
                    yield bunch
            else:
                yield []
            at += count

    def _group(self, ids: Sequence[int], lengths: list[int], first: int) -> Iterator[ClipRequest]:
        members = [
            (visit, video_id, length, number)
            for visit, (video_id, length) in enumerate(zip(ids, lengths, strict=True))
            for number in range(self._count(length) // self._views)
        ]
        if self._source.shuffle and len(members) > len(ids):
            members = [members[at] for at in permutation(len(members), f"{self._seed}/group/{first}")]
        runs = self._runs(ids[0], lengths[0], len(members)) if self._in_runs else []
        ends = {member[0]: at for at, member in enumerate(members)} if len(members) > len(ids) else None
        for at, (visit, video_id, length, number) in enumerate(members):
            for view in range(self._views) if self._views > 1 else [None]:
                request = self._dataset.request(video_id, number=number, view=view)
                if (ends and ends[visit] != at) or view not in (None, self._views - 1):
                    request.ends_video = False
                if self.in_order:
                    request.place, request.first = ClipPlace(number * self._source.step, length, length), number == 0
                if runs:
                    request.reader_key = video_id, runs[number]
                    request.last = runs[number + 1] != runs[number] and view in (None, self._views - 1)
                yield request

    def _runs(self, video_id: int, length: int, count: int) -> list[int]:
        """Cut a video's clips into runs that workers can read side by side. Return each clip's run, and then -1."""
        found = self._dataset.look_up(video_id) if length else None
        if found is None or self._sampler.length(found[1]) != length:
            return [*range(count), -1]
        (index, span), runs = found, []
        run = span.first
        frames = self._sampler.first_frames(span, np.arange(count) * self._source.step)
        keyframes = index.keyframes[np.maximum(0, index.keyframes.searchsorted(frames, "right") - 1)]
        for frame, repeated in zip(frames.tolist(), (frames - keyframes).tolist(), strict=True):
            if frame - run >= _RUN_FRAMES[0] and frame - run >= repeated * _FRAMES_PER_REPEATED_FRAME:
                run = frame
            runs.append(run)
        return [*runs, -1]

    def _affinities(self, bunch: list[ClipRequest]) -> list[Affinity | None]:
        """Keep clips of one file together. Where one pass serves several, hold them back until all are known."""
        keys = [request.reader_key or str(request.video) for request in bunch]
        if self._in_runs and not self._overlapping:
            return list(map({key: Affinity(key) for key in set(keys)}.get, keys))
        uses = Counter(keys)
        if len(uses) == len(keys) and not self._in_runs:
            return [None] * len(keys)
        return [Affinity(key, merge=True, more=at < len(keys)) for at, key in enumerate(keys, 1)]
