"""An epoch of `clips` in another order, in which each batch holds clips of one length and one size."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamflow.engine.context import StageContext
from streamflow.engine.dealing import Dealing, Past
from streamflow.engine.envelope import Envelope, Lane
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.steps import Step
from streamflow.engine.spec import Scheduling, Spec
from streamflow.sources.epoch import Clips, Epoch, as_array
from streamflow.sources.sharding import left_after
from streamflow.sources.survey import Numbers, basis_of, finish, videos_in

_NO_CLIP = -1


@dataclass(frozen=True, eq=False)
class BucketedClips(Stage):
    """Ranks take whole batches in turn. Padding fills each bucket's last batch, and the ranks' last round."""

    kind = "clips"
    is_source = True

    source: Clips
    size: int
    drop_last: bool

    def describe(self, spec: Spec) -> Spec:
        spec = self.source.describe(spec)
        if self.source.by_video and spec.ranks > 1:
            raise self.refuse('with buckets, ranks take whole batches in turn, so shard_by="video" could not hold')
        epoch = _BucketedEpoch(self, spec)
        return spec.but(
            count=epoch.size,
            holes=True,
            gaps="buckets change the order of clips",
            scheduling=Scheduling(),
            dealing=Dealing(self.size, basis=epoch.basis),
        )

    def build(self, context: StageContext) -> list[Step]:
        self.source.dataset.check_that_ranks_list_alike(context.output)
        epoch = _BucketedEpoch(self, context.output, context.run.past)
        return [self.source.indexing_feed(context, epoch.chunks(context.run.start))]


class _BucketedEpoch:
    def __init__(self, stage: BucketedClips, spec: Spec, past: Past | None = None) -> None:
        self._stage = stage
        self._dataset = stage.source.dataset
        self._spec = spec
        self._past = past or Past()
        self._plain = Epoch(stage.source, spec, past)

    def size(self) -> int:
        finish(self._dataset.settle(self._plain.survey, self._spec))
        return -(-len(self._batches(self._members()[:, 0])) // self._spec.ranks) * self._stage.size

    def basis(self, position: int | None) -> dict[str, Any]:
        finish(self._plain.survey.learn(self._spec))
        return basis_of(self._facts())

    def chunks(self, start: int) -> Iterator[list[Envelope] | None]:
        plain, spec, size = self._plain, self._spec, self._stage.size
        yield from self._dataset.settle(plain.survey, spec, again=True)
        # A state that was saved with batches of one rests on the counts alone.
        if (basis := self._past.basis) is not None and basis != basis_of(plain.counts(plain.order[: videos_in(basis)])):
            self._dataset.check_basis(basis, self._facts(), plain.order, plain.survey, spec)
        members, lanes = self._members(), dict[int, Lane]()
        batches = self._batches(members[:, 0])
        batches = np.pad(batches, [(0, -len(batches) % spec.ranks), (0, 0)], constant_values=_NO_CLIP)
        for turn, numbers in enumerate(batches[spec.rank :: spec.ranks][start // size :], start // size):
            own, first = numbers[numbers != _NO_CLIP], turn * size
            clips = [(visit, number, view, bool(last)) for visit, number, view, last in members[own].tolist()]
            ids = {visit: plain.order[visit] for visit, *_ in clips}
            visits = {visit: plain.visited(each, plain.survey.lengths.item(each)) for visit, each in ids.items()}
            chunk = plain.maker.envelopes(clips, visits, own.tolist(), first, lanes, hinted=False)
            if self._past.version == 1:  # it numbered samples by their rows
                for number, envelope in enumerate(chunk, (turn * spec.ranks + spec.rank) * size):
                    envelope.sample = envelope.sample._replace(number=number)
            sampler = chunk[0].value.sampler if chunk else None
            chunk += [self._dataset.padding(first + row, sampler) for row in range(len(chunk), size)]
            yield chunk[max(0, start - turn * size) :]

    def _members(self) -> Numbers:
        """Return a row for each clip of the plain epoch."""
        plain = self._plain
        total = int(plain.counts(plain.order).sum())
        if total > len(plain.order):
            return np.fromiter(itertools.chain.from_iterable(plain.all_members()), np.int64, 4 * total).reshape(-1, 4)
        members = np.zeros((total, 4), np.int64)
        members[:, 0], members[:, 3] = np.arange(total), True
        return members

    def _buckets(self) -> Numbers:
        """Return the bucket of each video."""
        survey, lengths = self._plain.survey, len(self._stage.source.lengths) or 1
        return np.asarray(survey.shapes.astype(np.int64) * lengths + self._plain.length_numbers(survey.lengths))

    def _facts(self) -> Numbers:
        order = self._plain.order
        return np.asarray(self._plain.counts(order) * 2**10 + self._buckets()[as_array(order)] + 1)

    def _batches(self, visits: Numbers) -> Numbers:
        """Return the batches of all ranks, as the numbers of their clips. `visits` has each clip's video's place."""
        of_videos, weights = self._buckets(), self._dataset.catalog.weights
        buckets, left = of_videos[as_array(self._plain.order)[visits]], np.arange(len(visits))

        def batched(size: int) -> Numbers:
            batches = in_batches(left, buckets[left], size, drop_last=self._stage.drop_last)
            if weights is None or self._plain.in_order or self._past.version == 1:
                return batches
            in_use = len(np.unique(of_videos[weights > 0]))
            return as_many_as_any_draw(batches, len(left), in_use, drop_last=self._stage.drop_last)

        for deal in self._past.deals:
            if deal.together == 1:
                runs = left_after([range(len(left))], [deal])
                left = np.concatenate([left[:0], *(left[run.start : run.stop] for run in runs)])
            else:
                left = np.setdiff1d(left, batched(deal.together)[: deal.position // deal.together * deal.ranks])
        return batched(self._stage.size)


def in_batches(numbers: Numbers, buckets: Numbers, size: int, *, drop_last: bool) -> Numbers:
    """Return batches of one bucket each, in the order in which they become full, and then those that never do."""
    full, rests = [np.empty((0, size), np.int64)], []
    for bucket in np.unique(buckets):
        own = numbers[buckets == bucket]
        whole = len(own) // size * size
        full.append(own[:whole].reshape(-1, size))
        if whole < len(own) and not drop_last:
            rests.append(own[whole:].tolist())
    batches = np.concatenate(full)
    return np.concatenate([batches[batches[:, -1].argsort()], _padded(sorted(rests), size)])


def as_many_as_any_draw(batches: Numbers, clips: int, buckets: int, *, drop_last: bool) -> Numbers:
    """Make the number of batches the same however the clips fall into the buckets, since trainers ask for it once."""
    size = batches.shape[1]
    spare = buckets * (size - 1)  # the most clips that are left over, or rows that are left empty
    if drop_last:
        return batches[: max(0, -(-(clips - spare) // size))]
    lacking = min(clips, (clips + spare) // size) - len(batches)
    kept = max(0, len(batches) - buckets - lacking)
    last = [[number for number in batch if number != _NO_CLIP] for batch in batches[kept:].tolist()]
    for _ in range(lacking):  # halving a batch makes no batch of padding alone, whose loss would be NaN
        at = last.index(fullest := max(reversed(last), key=len))
        last[at : at + 1] = fullest[: len(fullest) // 2], fullest[len(fullest) // 2 :]
    return np.concatenate([batches[:kept], _padded(last, size)])


def _padded(batches: list[list[int]], size: int) -> Numbers:
    return np.array([batch + [_NO_CLIP] * (size - len(batch)) for batch in batches], np.int64).reshape(-1, size)
