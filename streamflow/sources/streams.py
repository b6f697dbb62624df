"""`streams`: each row of a batch goes on where the same row of the last batch ended."""

import heapq
import itertools
import os
import random
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamflow.engine.context import StageContext
from streamflow.engine.dealing import Dealing, Past
from streamflow.engine.envelope import Affinity, Envelope, Lane, Sample
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.runtime.steps import Step
from streamflow.engine.spec import Scheduling, Spec
from streamflow.errors import check_count
from streamflow.sources.clips import make_sampler
from streamflow.sources.dataset.catalog import find_videos
from streamflow.sources.dataset.choice import Where
from streamflow.sources.dataset.labels import Classes
from streamflow.sources.sampled import DatasetSource, RowParts, SampledVideos
from streamflow.sources.sharding import Shard, ShardOption, check_shard, describe_epoch, permutation
from streamflow.sources.survey import basis_of, finish, videos_in
from streamflow.video.io.inputs import describe
from streamflow.video.request import ClipPlace, ClipRequest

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
    """A source for models with a state: each row of a batch goes on where the same row of the last batch ended.

    Each row is a slot, which reads one video to its end, fills up the last clip with its last frame, and takes the next
    video. `batch.first` is true where a video starts. Every frame comes once in an epoch, and near its end the slots
    with no video left hold padding. A random stage draws once for each video, so a crop stays in place.

    Stages that would move a video to another row are refused: `filter` and `flat_map` before `batch`,
    `ordered=False`, and a `batch` with a time-out or another size than `slots`.

    A resumed run goes on in mid-video, with `first` false, so save your model's hidden state too. It needs the same
    number of ranks. With `shuffle` or `random_start`, `len` differs between epochs, and Lightning would cut the longer
    ones short: set `reload_dataloaders_every_n_epochs=1`, and call `set_epoch` in `train_dataloader`.

    Args:
        videos: The dataset, in any form that `clips` takes.
        slots: The videos that are read side by side on each rank, which is the batch size.
        frames: The frames in a clip.
        stride: Take every so many frames of the file.
        fps: In place of `stride`: take the frame that is on screen at each tick of this rate.
        start_frame: The frames to pass over at the start of each video. One with no more counts as unreadable.
        random_start: Start at a random place that leaves room for `max_frames`, or else for one clip.
        max_frames: The most frames that are given of each video.
        shuffle: Mix the videos anew in each epoch.
        seed: Of the shuffle, the starts and every random stage. All ranks need the same.
        shard: This process's part of the epoch, as in `clips`.
        classes: The class names in the order of their numbers, as in `clips`.
        columns: Which column holds which field, as in `clips`.
        root: The folder that a manifest's paths are relative to.
        encoding: Of manifests and the file of classes, unless they start with a byte order mark.
        where: The rows to keep, as in `clips`.
        name: The name in stats and errors.
    """
    sampler = make_sampler(frames, stride, fps, when_short="repeat")
    skipped = check_count("start_frame", start_frame, least=0)
    most = None if max_frames is None else check_count("max_frames", max_frames)
    options = bool(random_start), most, bool(shuffle), check_count("seed", seed, least=0), check_shard(shard)
    catalog = find_videos(videos, classes=classes, columns=columns, root=root, encoding=encoding, where=where)
    catalog.refuse_unused_frame_columns("")
    dataset = SampledVideos.of(videos, catalog, sampler, skipped)
    return Pipeline(Streams(dataset, check_count("slots", slots), skipped, *options, name=name))


class Visit(NamedTuple):
    """One slot's stay in one video."""

    slot: int  # among those of all ranks
    video_id: int
    first_step: int
    steps: int
    place: ClipPlace


class _Stay(NamedTuple):
    """A visit on this rank, and what its clips share."""

    visit: Visit
    parts: RowParts
    seed: str
    lane: Lane
    affinity: Affinity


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
        fixed = "each slot of streams() is in the middle of a video"
        return spec.but(
            count=lambda: self.slots * self._count_steps(spec),
            slots=self.slots,
            holes=True,
            scheduling=Scheduling(lookahead=_STEPS_AHEAD * self.slots, parallel_inputs=at_once),
            dealing=Dealing(fixed=fixed, basis=partial(self._basis, spec), ends_at=partial(self._ends_at, spec)),
        )

    def identity(self, output: Spec) -> dict[str, Any]:
        settings = "slots", "start_frame", "random_start", "max_frames", "shuffle", "seed"
        return self.dataset.identity() | {key: getattr(self, key) for key in settings}

    def build(self, context: StageContext) -> list[Step]:
        self.dataset.check_that_ranks_list_alike(context.output)
        return [self.indexing_feed(context, self._chunks(context.output, context.run.start, context.run.past))]

    def _order(self, spec: Spec) -> Sequence[int]:
        return permutation(len(self.dataset), spec.seed if self.shuffle else None)

    def _count_steps(self, spec: Spec) -> int:
        finish(self.dataset.settle(survey := self.dataset.survey(spec), spec))
        order = self._order(spec)
        return max(
            visit.first_step + visit.steps for visit in self._visits(spec, order, map(survey.lengths.item, order))
        )

    def _ends_at(self, spec: Spec, position: int) -> bool:
        return self.dataset.survey(spec).is_whole and position == self.slots * self._count_steps(spec)

    def _basis(self, spec: Spec, position: int | None) -> dict[str, Any]:
        """A position rests on the lengths of the videos that have begun before it."""
        survey, order = self.dataset.survey(spec), self._order(spec)
        if position is not None:
            visits = self._visits(spec, order, map(survey.lengths.item, order))
            begun = itertools.takewhile(lambda visit: visit.first_step * self.slots + visit.slot < position, visits)
            order = [visit.video_id for visit in begun]
        finish(survey.learn(spec, order))
        return basis_of(survey.lengths.take(order).astype(np.int64))

    def _visits(self, spec: Spec, order: Sequence[int], lengths: Iterable[int]) -> Iterator[Visit]:
        """Yield the visits of all ranks by their first step. Each rank works this out alike, so they need not talk."""
        sampler = self.dataset.sampler
        free = [(0, slot) for slot in range(self.slots * spec.ranks)]
        most = None if self.max_frames is None else (self.max_frames - 1) * sampler.stride + 1
        for video_id, length in zip(order, lengths, strict=True):
            spare = max(0, length - (most or sampler.reach)) if self.random_start else 0
            start = int(random.Random(f"{spec.seed}/{video_id}").random() * (spare + 1)) if spare else 0
            stop = length if most is None else min(length, start + most)
            steps = sampler.count_in_order(max(1, stop - start), step=sampler.frames * sampler.stride, keep_tail=True)
            step, slot = free[0]
            heapq.heapreplace(free, (step + steps, slot))
            yield Visit(slot, video_id, step, steps, ClipPlace(start, stop, length))

    def _chunks(self, spec: Spec, start: int, past: Past) -> Iterator[list[Envelope] | None]:
        """Yield the envelopes of each step, and None now and then so that the caller can stop."""
        survey, order = self.dataset.survey(spec, for_run=True), self._order(spec)
        known = len(order) if spec.ranks > 1 else 0  # a single rank opens no file before its turn
        if known:
            yield from self.dataset.settle(survey, spec, again=True)
        if past.basis is not None:
            yield from survey.learn(spec, before := order[: videos_in(past.basis)])
            self.dataset.check_basis(past.basis, survey.lengths.take(before).astype(np.int64), order, survey, spec)
            known = max(known, len(before))
        with closing(survey.as_reached(order[known:])) as reached:
            lengths = itertools.chain(map(survey.lengths.item, order[:known]), (length for length, _ in reached))
            yield from self._steps(self._visits(spec, order, lengths), spec, start)

    def _steps(self, visits: Iterator[Visit], spec: Spec, start: int) -> Iterator[list[Envelope] | None]:
        coming = next(visits, None)
        current: dict[int, _Stay] = {}
        last_step = 0
        for step in itertools.count(start // self.slots):
            while coming is not None and coming.first_step <= step:
                slot, rank = divmod(coming.slot, spec.ranks)
                if rank == spec.rank:
                    parts = self.dataset.parts(coming.video_id)
                    lane, hint = Lane(slot, describe(parts.video)), Affinity(slot, pinned=True)
                    current[slot] = _Stay(coming, parts, f"{spec.seed}/{coming.video_id}", lane, hint)
                last_step = max(last_step, coming.first_step + coming.steps - 1)
                coming = next(visits, None)
                yield None
            if step > last_step:
                return
            first, now = step * self.slots, time.monotonic()
            slots = range(max(0, start - first), self.slots)
            yield [self._envelope(current.get(slot), step, first + slot, now) for slot in slots]

    def _envelope(self, stay: _Stay | None, step: int, position: int, now: float) -> Envelope:
        if stay is None or (number := step - stay.visit.first_step) >= stay.visit.steps:
            return self.dataset.padding(position)
        visit, (video, segment, label, meta), seed, lane, hint = stay
        sampler, (start, stop, length), last = self.dataset.sampler, visit.place, number == visit.steps - 1
        request = ClipRequest(
            *(video, sampler, segment, visit.video_id, label),
            first=number == 0,
            number=number,
            place=ClipPlace(start + number * sampler.frames * sampler.stride, stop, length),
            reader_key=lane.name,
            last=last,
            meta=meta,
            ends_video=last,
        )
        return Envelope(request, position, now, Sample(None, seed, lane, number, hint))
