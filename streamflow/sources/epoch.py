"""An epoch of `clips`: which clips come, in which order, and on which rank.

The clips are numbered in one order, whatever the ranks. Each rank reads some runs of those numbers.
"""

import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from streamflow.engine.context import StageContext
from streamflow.engine.dealing import Dealing, Past
from streamflow.engine.envelope import Envelope, Lane
from streamflow.engine.runtime.feeds import MemoryFeed
from streamflow.engine.runtime.steps import Step
from streamflow.engine.spec import Scheduling, Spec
from streamflow.sources.dataset.measure import Found
from streamflow.sources.requests import Member, RequestMaker, Visited, clips_in_a_run, cut_into_runs
from streamflow.sources.sampled import DatasetSource
from streamflow.sources.sharding import Shard, ShardOption, deal, describe_epoch, own_runs, permutation, weighted_draws
from streamflow.sources.survey import UNKNOWN, Numbers, Survey, basis_of, finish, videos_in
from streamflow.video.request import VIEW

_MOST_PLANNED_TOGETHER = 128  # clips


@dataclass(frozen=True, eq=False)
class Clips(DatasetSource):
    kind = "clips"

    step: int
    keep_tail: bool
    shuffle: bool
    group_size: int
    seed: int
    shard: ShardOption
    by_video: bool = False  # no video is cut between ranks, nor mixed with another
    lengths: tuple[int, ...] = ()  # the numbers of frames that a clip may have, from the least
    views: int = 1  # how many times it gives each clip
    picks: Callable[[Sequence[int], Shard], list[int]] | None = (
        None  # videos of the order, for a rank that is on its own
    )

    def describe(self, spec: Spec) -> Spec:
        spec = self.dataset.describe(describe_epoch(spec, self.shard, self.seed))
        if self.picks is not None:
            spec = spec.but(rank=0, ranks=1, holes=False)
        epoch = Epoch(self, spec)
        fixed = 'shard_by="video" has given each video to one of those ranks' if self.by_video else None
        return spec.but(
            count=epoch.size,
            shape=(None,) * 4 if len(self.lengths) > 1 else spec.shape,
            repeatable=True,
            extras=frozenset([VIEW] * (self.views > 1)),
            gaps=epoch.gaps(),
            scheduling=epoch.scheduling(),
            dealing=Dealing(
                fixed=fixed, basis=epoch.basis if epoch.in_order else None, ends_at=epoch.ends_at if fixed else None
            ),
        )

    def identity(self, output: Spec) -> dict[str, Any]:
        own = {key: getattr(self, key) for key in ("step", "keep_tail", "shuffle", "seed", "by_video")}
        own |= {"group_size": self.group_size if self.shuffle else None, "lengths": self.lengths or None}
        return self.dataset.identity() | own

    def build(self, context: StageContext) -> list[Step]:
        self.dataset.check_that_ranks_list_alike(context.output)
        epoch = Epoch(self, context.output, context.run.past)
        if epoch.in_order or self.lengths:
            return [self.indexing_feed(context, epoch.chunks(context))]
        envelopes = itertools.chain.from_iterable(filter(None, epoch.chunks(context)))
        return [MemoryFeed(context, lambda most: list(itertools.islice(envelopes, most)))]


class Epoch:
    def __init__(self, source: Clips, spec: Spec, past: Past | None = None) -> None:
        """`past` is given for a run, and not for a question such as `len`."""
        self._source = source
        self._dataset = source.dataset
        self._sampler = source.dataset.sampler
        self._spec = spec
        self._past = past
        self._shard = Shard.of(spec)
        self._views = source.views
        self._weighted = source.dataset.catalog.weights is not None
        self._samplers = [replace(self._sampler, frames=frames) for frames in source.lengths]
        self.in_order = self._sampler.mode == "sequential" and not source.lengths
        self.in_runs = self.in_order and not source.shuffle
        version_1 = past is not None and past.version == 1
        self._mixes = source.shuffle and (not source.by_video or version_1)
        self._group_size = 1 if self.in_runs else source.group_size
        self._each = 0 if self.in_order else self._sampler.clips_per_video * source.views  # the items of any video
        self.maker = RequestMaker(
            spec.seed,
            source.step,
            source.views,
            self.in_runs,
            overlapping=source.views > 1 or source.step < self._sampler.reach,
            weighted=self._weighted,
            numbered=not version_1,
            with_receipts=source.picks is not None,
        )

    # What the epoch holds

    @cached_property
    def survey(self) -> Survey:
        return self._dataset.survey(self._spec, for_run=self._past is not None)

    @cached_property
    def order(self) -> Sequence[int]:
        """The videos, as they are visited."""
        shuffle, weights = self._source.shuffle, self._dataset.catalog.weights
        if weights is not None:
            return weighted_draws(weights, self._spec.seed, shuffle=shuffle)
        order, picks = permutation(len(self._dataset), self._spec.seed if shuffle else None), self._source.picks
        return order if picks is None else picks(order, Shard.of(describe_epoch(self._spec, self._source.shard, 0)))

    def counts(self, video_ids: Sequence[int]) -> Numbers:
        """Return the items that each of these videos gives."""
        if not self.in_order:
            return np.broadcast_to(np.int64(self._count(0)), len(video_ids))
        lengths, which = np.unique(self.survey.lengths.take(as_array(video_ids)), return_inverse=True)
        return np.array([self._count(length) for length in lengths.tolist()], np.int64)[which]

    def _count(self, length: int) -> int:
        """A video that can't be read gives one clip, which fails in `decode`."""
        if not self.in_order:
            return self._each
        clips = self._sampler.count_in_order(max(1, length), step=self._source.step, keep_tail=self._source.keep_tail)
        return clips * self._views

    def length_numbers(self, lengths: Any) -> Any:
        """Return which of `lengths=` is the longest that fits. A video too short for any gets the shortest."""
        return np.searchsorted([sampler.reach for sampler in self._samplers[1:]], lengths, "right")

    def size(self) -> int:
        """Return the number of items that every rank gives, padding included."""
        if self.in_order:
            finish(self._dataset.settle(self.survey, self._spec))
        return self._own_videos()[1] if self._source.by_video else self._shard.size(self._total())

    def ends_at(self, position: int) -> bool:
        return (not self.in_order or self.survey.is_whole) and position == self.size()

    def _total(self) -> int:
        return int(self.counts(self.order if self.in_order and self._weighted else range(len(self._dataset))).sum())

    def _own_videos(self) -> tuple[Sequence[int], int]:
        if self.in_order:
            return deal(self.order, self.counts(self.order).tolist(), self._shard)
        rank, world = self._shard
        return self.order[rank::world], self._shard.size(len(self._dataset)) * self._count(0)

    def basis(self, position: int | None) -> dict[str, Any]:
        """A position counts clips, so it rests on how many each video before it has."""
        order = self.order
        if position is not None:
            groups, at = self._groups_before(order, position - 1)
            if at < position:  # the group that it lies in
                groups += 1
            order = order[: groups * self._group_size]
        finish(self.survey.learn(self._spec, order))
        return basis_of(self.counts(order))

    def gaps(self) -> str | None:
        if self._views > 1:
            return 'with crop(mode="three") each clip comes three times. Use clips(frames=, step=), which slides'
        if not self.in_runs or self._source.step != self._sampler.frames * self._sampler.stride:
            return "these clips don't follow each other. Use clips(frames=, step=), which slides by itself"
        return None

    def scheduling(self) -> Scheduling:
        files = max(1, len(self._dataset))
        together = _MOST_PLANNED_TOGETHER if self.in_order else self._group_size * self._count(0)
        if self.in_runs:
            each = min(together, clips_in_a_run(self._sampler, self._source.step) * self._views)
            return Scheduling(items_per_worker=each, in_runs=True, parallel_inputs=files)
        if together == 1:
            return Scheduling(parallel_inputs=files)
        lookahead, each = (2 * min(clips, _MOST_PLANNED_TOGETHER) for clips in (together, self._count(0)))
        return Scheduling(lookahead, each, parallel_inputs=files)

    # A rank's part of it

    def chunks(self, context: StageContext) -> Iterator[list[Envelope] | None]:
        """Yield this run's envelopes, and None now and then so that the caller can stop."""
        start, past, order = context.run.start, context.run.past, self.order
        alone = self._shard.world == 1 and not past.deals
        as_reached = self.in_order and alone  # no total is needed, so no file is opened before its turn
        if (self.in_order and not alone) or self._samplers:
            yield from self._dataset.settle(self.survey, self._spec, again=True)
        if past.basis is not None:
            yield from self.survey.learn(self._spec, before := order[: videos_in(past.basis)])
            self._dataset.check_basis(past.basis, self.counts(before), order, self.survey, self._spec)
        if alone:
            runs, end = [range(start, 2**62)], 0
        elif self._source.by_video:
            order, end = self._own_videos()
            runs = [range(start, end)]
        else:
            runs, end = own_runs(self._total(), context)
        position = start
        for run in runs:
            for chunk in self.envelopes(order, run, position, as_reached=as_reached):
                position += len(chunk)
                yield chunk or None
        yield from ([self._dataset.padding(padded)] for padded in range(position, end))

    def _groups_before(self, order: Sequence[int], number: int) -> tuple[int, int]:
        """Return how many groups are known to end before clip `number`, and their clips."""
        size = self._group_size
        if number <= 0 or not self.in_order:
            groups = max(0, number) // (size * self._count(0))
            return groups, groups * size * self._count(0)
        known = int(np.append(self.survey.lengths.take(as_array(order)) == UNKNOWN, True).argmax())
        starts = np.append(0, self.counts(order[:known]).cumsum())[::size]
        groups = int(starts.searchsorted(number, "right")) - 1
        return groups, int(starts[groups])

    def envelopes(
        self, order: Sequence[int], run: range, position: int, *, as_reached: bool
    ) -> Iterator[list[Envelope]]:
        """Yield the clips that have the numbers in `run`, a few that were planned together at a time."""
        size, (groups, at) = self._group_size, self._groups_before(order, run.start)
        with closing(self._measured(order[groups * size :], as_reached)) as measured:
            for first in range(groups * size, len(order), size):
                if at >= run.stop:
                    return
                lengths, found = zip(*itertools.islice(measured, size), strict=True)
                members = self.members(first, lengths)
                wanted = range(len(members))[max(0, run.start - at) : run.stop - at]
                ids, lanes, runs = order[first : first + size] if wanted else (), dict[int, Lane](), None
                visits = dict(enumerate(map(self.visited, ids, lengths), first))
                if self.in_runs:
                    runs = cut_into_runs(
                        found[0], self._sampler, self._source.step, lengths[0], len(members) // self._views
                    )
                for skip in range(0, len(wanted) or 1, _MOST_PLANNED_TOGETHER):
                    bunch = wanted[skip : skip + _MOST_PLANNED_TOGETHER]
                    numbers = range(at + bunch.start, at + bunch.stop)
                    yield self.maker.envelopes(
                        members[bunch.start : bunch.stop], visits, numbers, position, lanes, runs
                    )
                    position += len(bunch)
                at += len(members)

    def _measured(self, order: Sequence[int], as_reached: bool) -> Generator[tuple[int, Found], None, None]:
        """Yield the length that each video is planned with, and its index where that is of use."""
        if as_reached:
            yield from self.survey.as_reached(order)
        elif self.in_runs:
            with closing(self._dataset.measurer.ahead(order)) as looked_up:
                yield from zip(map(self.survey.lengths.item, order), looked_up, strict=True)
        elif self.in_order or self._samplers:
            yield from ((self.survey.lengths.item(video_id), None) for video_id in order)
        else:
            yield from itertools.repeat((0, None), len(order))

    def members(self, first: int, lengths: Sequence[int]) -> list[Member]:
        """Return the clips of the group of videos that starts at place `first`, and has these lengths."""
        if self._each == 1:
            return [(visit, 0, 0, True) for visit in range(first, first + len(lengths))]
        counts = [self._count(length) // self._views for length in lengths]
        clips = [(visit, number) for visit, count in enumerate(counts, first) for number in range(count)]
        if self._mixes and len(clips) > len(lengths):
            clips = [clips[at] for at in permutation(len(clips), f"{self._spec.seed}/group/{first}")]
        last_of, views = dict(clips), range(self._views)
        return [
            (visit, number, view, number == last_of[visit] and view == views[-1])
            for visit, number in clips
            for view in views
        ]

    def all_members(self) -> Iterator[Member]:
        lengths, size = self.survey.lengths.take(as_array(self.order)), self._group_size
        for first in range(0, len(lengths), size):
            yield from self.members(first, lengths[first : first + size].tolist())

    def visited(self, video_id: int, length: int) -> Visited:
        sampler = self._samplers[self.length_numbers(length)] if self._samplers else self._sampler
        return video_id, self._dataset.parts(video_id), sampler, length, self._each or self._count(length)


def as_array(numbers: Sequence[int]) -> Numbers:
    return (
        np.arange(numbers.start, numbers.stop, numbers.step)
        if type(numbers) is range
        else np.asarray(numbers, np.int64)
    )
