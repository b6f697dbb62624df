"""An epoch of `clips` in another order, in which each batch holds videos that `resize(buckets=)` gives one size."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import VALUE, Envelope
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.steps import Step
from streamflow.engine.spec import Scheduling, Spec
from streamflow.sources.dataset.sampled import advise_on_indexing
from streamflow.sources.epoch import Clips, Epoch
from streamflow.sources.sharding import agree
from streamflow.video.pixels.geometry import Canvas, ResizeToBucket

Group = list[Envelope]  # the clips of one batch


@dataclass(frozen=True, eq=False)
class BucketedClips(Stage):
    """Ranks take whole batches in turn. Padding fills each bucket's last batch, and the ranks' last round."""

    kind = "clips"
    is_source = True

    source: Clips
    resize: ResizeToBucket
    size: int
    drop_last: bool
    _buckets: dict[int, int] = field(default_factory=dict, init=False)  # by video

    def describe(self, spec: Spec) -> Spec:
        spec = self.source.describe(spec)
        if self.source.by_video and spec.ranks > 1:
            raise self.refuse('with buckets, ranks take whole batches in turn, so shard_by="video" could not hold')

        def count() -> int:
            return -(-sum(1 for group in self._groups(spec) if group) // spec.ranks) * self.size

        return spec.but(count=count, holes=True, gaps="buckets change the order of clips", scheduling=Scheduling())

    def build(self, context: StageContext) -> list[Step]:
        source = self.source
        source.dataset.check_that_ranks_list_alike(context.output)
        feed = source.indexing_feed(context, self._envelopes(context.output, context.run.start))
        feed.specimens = source.dataset.specimens(view=0 if source.views > 1 else None)
        context.counters.advice = advise_on_indexing
        return [feed]

    def _envelopes(self, spec: Spec, start: int) -> Iterator[Envelope | None]:
        turn = 0
        for group in self._groups(spec):
            yield from self._placed(group, turn, spec, start) if group and turn % spec.ranks == spec.rank else [None]
            turn += bool(group)
        if 0 < turn % spec.ranks <= spec.rank:
            yield from self._placed([], turn, spec, start)

    def _placed(self, group: Group, turn: int, spec: Spec, start: int) -> Iterator[Envelope]:
        first = turn // spec.ranks * self.size
        for row in range(max(0, start - first), self.size):
            if row >= len(group):
                yield self.source.dataset.padding(first + row)
                continue
            envelope = Envelope(group[row].value, first + row, group[row].arrival)
            envelope.seed, envelope.number = group[row].seed, turn * self.size + row
            envelope.lane = group[row].lane
            envelope.value.reader_key, envelope.value.last = None, True
            yield envelope

    def _groups(self, spec: Spec) -> Iterator[Group]:
        """Yield the batches of all ranks, and an empty one now and then so that the caller can stop."""
        dataset = self.source.dataset
        if spec.ranks > 1:  # a file that one rank alone can't read must not put it out of step
            for video_id in dataset.opened_ahead(range(len(dataset))):
                self._bucket(video_id)
                yield []
            own = np.array([self._buckets[video_id] for video_id in range(len(dataset))], np.int32).tobytes()
            subject = f"buckets/{dataset.fingerprint()}/{self.resize.buckets}/{spec.epoch}"
            self._buckets.update(enumerate(np.frombuffer(agree(lambda: subject, own), np.int32).tolist()))
            if dataset.sampler.mode == "sequential":
                dataset.lengths(spec)
        waiting: defaultdict[int, Group] = defaultdict(list)
        for envelope in Epoch(self.source, spec.but(rank=0, ranks=1)).envelopes(0):
            if envelope is None or envelope.kind is not VALUE:
                yield []
                continue
            waiting[bucket := self._bucket(envelope.value.video_id)].append(envelope)
            yield waiting.pop(bucket) if len(waiting[bucket]) == self.size else []
        yield from () if self.drop_last else waiting.values()

    def _bucket(self, video_id: int) -> int:
        if video_id not in self._buckets:
            found = self.source.dataset.look_up(video_id)  # `decode` reports a file that can't be read
            canvas = found and Canvas(found[0].height, found[0].width, found[0].pixel_aspect)
            self._buckets[video_id] = self.resize.bucket(canvas) if canvas else 0
        return self._buckets[video_id]
