"""`streams`: each row of a batch goes on where the same row of the last batch ended."""

import heapq
import itertools
import os
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import Affinity, Envelope, Lane
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.runtime.steps import Step
from streamflow.engine.spec import Scheduling, Spec
from streamflow.errors import check_count, redact
from streamflow.sources.clips import make_sampler
from streamflow.sources.dataset.catalog import find_videos
from streamflow.sources.dataset.choice import Where
from streamflow.sources.dataset.labels import Classes
from streamflow.sources.dataset.sampled import DatasetSource, SampledVideos, advise_on_indexing
from streamflow.sources.sharding import Shard, ShardOption, check_shard, describe_epoch, permutation
from streamflow.video.request import ClipPlace

_STEPS_AHEAD = 8  # bytes permitting. A worker reads up to half of them, of one slot, in one call


def streams(
    videos: Any,
    slots: int,
    frames: int,
    stride: int = 1,
    *,
    fps: float | None = None,
    start_frame: int = 0,
    random_start: bool = False,
    max_frames: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    shard: ShardOption = "auto",
    classes: Classes | None = None,
    columns: Mapping[str, str | None] | Sequence[str] | None = None,
    root: str | os.PathLike[str] | None = None,
    encoding: str = "utf-8",
    where: Where | None = None,
    name: str | None = None,
) -> Pipeline:
    """A source for stateful models: `slots` videos are read side by side, `frames` at a time.

    A slot takes the next video once its own has ended. Of each video it gives at most `max_frames`, from
    `start_frame` on, or with `random_start` from a random place after that.
    """
    sampler = make_sampler(frames, stride, fps)
    skipped = check_count("start_frame", start_frame, least=0)
    most = None if max_frames is None else check_count("max_frames", max_frames)
    options = bool(random_start), most, bool(shuffle), check_count("seed", seed, least=0), check_shard(shard)
    catalog = find_videos(videos, classes=classes, columns=columns, root=root, encoding=encoding, where=where)
    catalog.refuse_unused_frame_columns("")
    dataset = SampledVideos(catalog, sampler, skipped, origin=videos)
    return Pipeline(Streams(dataset, check_count("slots", slots), skipped, *options, name=name))


class Visit(NamedTuple):
    """One slot's stay in one video."""

    slot: int  # among those of all ranks
    video_id: int
    first_step: int
    steps: int
    place: ClipPlace


@dataclass(frozen=True, eq=False)
class Streams(DatasetSource):
    kind = "streams"

    slots: int
    start_frame: int
    random_start: bool
    max_frames: int | None
    shuffle: bool
    seed: int
    shard: ShardOption

    def describe(self, spec: Spec) -> Spec:
        spec = self.dataset.describe(describe_epoch(spec, self.shard, self.seed))
        at_once = min(self.slots, Shard.of(spec).size(len(self.dataset)))
        return spec.but(
            count=lambda: self.slots * self._count_steps(spec),
            slots=self.slots,
            holes=True,
            scheduling=Scheduling(lookahead=_STEPS_AHEAD * self.slots, parallel_inputs=at_once),
        )

    def identity(self, output: Spec) -> dict[str, Any]:
        settings = "slots", "start_frame", "random_start", "max_frames", "shuffle", "seed"
        return self.dataset.identity() | {key: getattr(self, key) for key in settings}

    def build(self, context: StageContext) -> list[Step]:
        self.dataset.check_that_ranks_list_alike(context.output)
        context.counters.advice = advise_on_indexing
        feed = self.indexing_feed(context, self._envelopes(context.output, context.run.start))
        feed.specimens = self.dataset.specimens()
        return [feed]

    def _count_steps(self, spec: Spec) -> int:
        self.dataset.lengths(spec)
        return max(visit.first_step + visit.steps for visit in self._visits(Shard.of(spec), spec.seed, fresh=False))

    def _visits(self, shard: Shard, seed: str, *, fresh: bool) -> Iterator[Visit]:
        """Yield the visits of all ranks by their first step. Each rank works this out alike, so they need not talk."""
        sampler = self.dataset.sampler
        free = [(0, slot) for slot in range(self.slots * shard.world)]
        order = permutation(len(self.dataset), seed if self.shuffle else None)
        for video_id in self.dataset.opened_ahead(order) if fresh else order:
            length = self.dataset.length(video_id, fresh=fresh)
            most = None if self.max_frames is None else (self.max_frames - 1) * sampler.stride + 1
            spare = max(0, length - (most or sampler.reach)) if self.random_start else 0
            start = int(random.Random(f"{seed}/{video_id}").random() * (spare + 1)) if spare else 0
            stop = length if most is None else min(length, start + most)
            steps = sampler.count_in_order(max(1, stop - start), step=sampler.frames * sampler.stride, keep_tail=True)
            step, slot = free[0]
            heapq.heapreplace(free, (step + steps, slot))
            yield Visit(slot, video_id, step, steps, ClipPlace(start, stop, length))

    def _envelopes(self, spec: Spec, start: int) -> Iterator[Envelope | None]:
        shard, seed = Shard.of(spec), spec.seed
        if shard.world > 1:
            yield from self.dataset.agree_on_lengths(spec)
        visits = self._visits(shard, seed, fresh=shard.world == 1)
        coming = next(visits, None)
        current: dict[int, tuple[Visit, Lane]] = {}
        last_step = 0
        for step in itertools.count(start // self.slots):
            while coming is not None and coming.first_step <= step:
                slot, rank = divmod(coming.slot, shard.world)
                if rank == shard.rank:
                    current[slot] = coming, Lane(slot, redact(self.dataset.entries[coming.video_id].path))
                last_step = max(last_step, coming.first_step + coming.steps - 1)
                coming = next(visits, None)
                yield None
            if step > last_step:
                return
            for slot in range(max(0, start - step * self.slots), self.slots):
                position = step * self.slots + slot
                if slot in current and step < current[slot][0].first_step + current[slot][0].steps:
                    yield self._envelope(*current[slot], step, position, seed)
                else:
                    yield self.dataset.padding(position)

    def _envelope(self, visit: Visit, lane: Lane, step: int, position: int, seed: str) -> Envelope:
        number, sampler = step - visit.first_step, self.dataset.sampler
        place = visit.place._replace(start=visit.place.start + number * sampler.frames * sampler.stride)
        request = self.dataset.request(
            visit.video_id,
            first=number == 0,
            number=number,
            place=place,
            reader_key=lane.name,
            last=number == visit.steps - 1,
            ends_video=number == visit.steps - 1,
        )
        envelope = Envelope(request, position, time.monotonic())
        envelope.seed, envelope.lane, envelope.affinity = (
            f"{seed}/{visit.video_id}",
            lane,
            Affinity(lane.name, pinned=True),
        )
        envelope.turn = number
        return envelope
