"""What `clips` and `streams` share: a dataset, how it is sampled, and what is known of its videos in each epoch."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import Envelope, hole
from streamflow.engine.plan import Stage
from streamflow.engine.progress import Renamed
from streamflow.engine.runtime.feeds import ThreadFeed
from streamflow.engine.spec import Spec
from streamflow.engine.stats.advice import Action, Advice, Cause, Change
from streamflow.engine.stats.figures import PipelineFigures, StageStats
from streamflow.errors import UsageError, redact, shown_url
from streamflow.sources.dataset.catalog import Catalog, Entry
from streamflow.sources.dataset.measure import Measurer
from streamflow.sources.sharding import agree
from streamflow.sources.survey import Numbers, Survey, check_basis
from streamflow.video.io.inputs import VideoInput, describe
from streamflow.video.io.remote.session import RemoteSession
from streamflow.video.pixels.geometry import ResizeToBucket
from streamflow.video.request import ClipRequest, VideoSegment
from streamflow.video.sampling import Sampler

_EPOCHS_KEPT = 2  # the one that a state is saved in, and the next, of which `len` speaks by then

_times_listed: Counter[str] = Counter()  # by folder, glob or manifest: it may have changed when it is listed again
_look_alikes: defaultdict[tuple[int, str], list[str]] = defaultdict(list)  # by the number of rows and the first file


def advise_on_indexing(stage: StageStats, stats: PipelineFigures) -> Advice | None:
    if stage.executor != "thread":
        return None
    return Advice(Cause.INDEXING, stage.name, (Change(Action.INDEX, stage.name),))


def _listing_of(videos: Any) -> tuple[str, int] | None:
    """Return a name for this listing of `videos` that is the same on every rank."""
    if not isinstance(videos, str | os.PathLike):
        return None
    _times_listed[name := redact(os.fsdecode(videos))] += 1
    return name, _times_listed[name]


def _number_among_look_alikes(catalog: Catalog) -> int:
    """Tell apart datasets such as `left` and `right`, whose files have the same names, and so the same fingerprint.

    Their folders may differ from rank to rank, but the order in which a program makes them does not.
    """
    folder, name = os.path.split(shown_url(catalog.entries[0].path) if catalog.entries else "")
    if folder not in (folders := _look_alikes[len(catalog.entries), name]):
        folders.append(folder)
    return folders.index(folder)


def sampler_identity(sampler: Sampler) -> dict[str, Any]:
    when_short = Renamed(sampler.when_short, lambda saved: (saved, sampler.when_short) == ("pad", "repeat"))
    return sampler.identity() | {"when_short": when_short}  # whose default was "pad"


class RowParts(NamedTuple):
    """What all the requests for one row have in common."""

    video: VideoInput
    segment: VideoSegment
    label: Any
    meta: Mapping[str, Any] | None


@dataclass(frozen=True, eq=False)
class SampledVideos:
    catalog: Catalog
    sampler: Sampler
    skip_frames: int = 0
    listing: tuple[str, int] | None = None
    look_alike: int = 0
    stream: int = 0
    isolated: bool = False  # FFmpeg must see no file in this process
    resize: ResizeToBucket | None = None  # whose buckets the videos are sorted into
    _twins: dict[Any, "SampledVideos"] = field(default_factory=dict, init=False)
    # By epoch, and by whether ranks share it.
    _surveys: dict[tuple[int, bool], Survey] = field(default_factory=dict, init=False)
    _claimed: set[tuple[int, bool]] = field(default_factory=set, init=False)  # those that a run has had

    @classmethod
    def of(cls, videos: Any, catalog: Catalog, sampler: Sampler, skip_frames: int = 0) -> "SampledVideos":
        """`videos` is what the user gave for `catalog`."""
        return cls(catalog, sampler, skip_frames, _listing_of(videos), _number_among_look_alikes(catalog))

    def __len__(self) -> int:
        return len(self.catalog.entries)

    def but(self, **changes: Any) -> "SampledVideos":
        """Return these videos as later stages will read them. Every plan gets the same twin, with all that it knows."""
        if all(getattr(self, name) == value for name, value in changes.items()):
            return self
        return self._twins.setdefault(tuple(changes.items()), replace(self, **changes))

    def describe(self, spec: Spec) -> Spec:
        return spec.but(item=ClipRequest, shape=(self.sampler.count, None, None, None), remote=self.catalog.remote)

    def identity(self) -> dict[str, Any]:
        catalog = self.catalog
        return {
            "files": len(self),
            "dataset": Renamed(lambda: catalog.fingerprint, catalog.had_fingerprint),
            "times, cameras or bytes": lambda: catalog.fingerprint_of_details,
            "weights": self._weights_digest,
        } | sampler_identity(self.sampler)

    def _weights_digest(self) -> str | None:
        weights = self.catalog.weights
        return None if weights is None else hashlib.sha256(weights.astype("<f4").tobytes()).hexdigest()[:32]

    def parts(self, video_id: int) -> RowParts:
        catalog = self.catalog
        path, label, *bounds = catalog.entries[video_id]
        video = path if catalog.contents is None else catalog.video(video_id, path)
        meta = None if catalog.metas is None else catalog.meta(video_id)
        return tuple.__new__(RowParts, (video, tuple.__new__(VideoSegment, (*bounds, self.skip_frames)), label, meta))

    def padding(self, position: int, sampler: Sampler | None = None) -> Envelope:
        label, meta = self.catalog.entries[0].label, self.catalog.meta(0)
        request = ClipRequest("", sampler or self.sampler, label=label, first=False, meta=meta, ends_video=False)
        return hole(position, request)

    @cached_property
    def measurer(self) -> Measurer:
        return Measurer(self.catalog, self.skip_frames, self.stream, self.isolated)

    def survey(self, spec: Spec, *, for_run: bool = False) -> Survey:
        """Return what is known in this epoch. Each epoch, and each further run of one, looks at the files anew."""
        survey = self._surveys.pop(epoch := (spec.epoch, spec.ranks > 1), None)
        if survey is None or (for_run and epoch in self._claimed):
            survey = Survey(self.measurer, len(self), self.sampler, self.resize)
            self._claimed.discard(epoch)
        self._surveys[epoch] = survey
        for older in list(self._surveys)[:-_EPOCHS_KEPT]:
            self._surveys.pop(older, None)
            self._claimed.discard(older)
        if for_run:
            self._claimed.add(epoch)
        return survey

    def settle(self, survey: Survey, spec: Spec, *, again: bool = False) -> Iterator[None]:
        def subject() -> str:
            measure = self.sampler.fps, self.skip_frames, self.stream, self.resize and self.resize.buckets
            dataset = self.catalog.fingerprint, self.catalog.fingerprint_of_details, self.look_alike
            return f"lengths/{dataset}/{measure}/{spec.epoch}"

        return survey.settle(spec, subject, again=again)

    def check_basis(self, saved: Any, facts: Numbers, order: Sequence[int], survey: Survey, spec: Spec) -> None:
        """`facts` are of the first videos in `order`."""
        unreadable = survey.lengths.take(order[: len(facts)]) == 0
        check_basis(saved, facts, unreadable, lambda at: describe(self.parts(order[at]).video), spec.epoch)

    def check_that_ranks_list_alike(self, spec: Spec) -> None:
        if spec.ranks > 1 and (listing := self.listing) is not None:
            first = int(agree(lambda: f"videos/{listing}", str(len(self)).encode()))
            if first != len(self):
                raise UsageError(
                    f"{listing[0]}: this rank finds {len(self)} videos, and another {first}, so they would fall out of "
                    "step. Give all ranks the same files, or give each its own with shard=False"
                )


@dataclass(frozen=True, eq=False)
class DatasetSource(Stage):
    is_source = True
    offers = ("classes", "videos")

    dataset: SampledVideos

    @property
    def classes(self) -> tuple[str, ...] | None:
        return self.dataset.catalog.classes

    @property
    def videos(self) -> Sequence[Entry]:
        return self.dataset.catalog.entries

    def indexing_feed(self, context: StageContext, chunks: Iterator[list[Envelope] | None]) -> ThreadFeed:
        """Return the feed of requests that take opening the videos to plan."""
        session, measurer = context.run.shared.keep("remote session", RemoteSession), self.dataset.measurer
        context.counters.advice = advise_on_indexing

        def within_session() -> Iterator[list[Envelope] | None]:
            measurer.failures.pass_to(session)
            try:
                with session.using():
                    yield from chunks
            finally:
                measurer.close()

        return ThreadFeed(context, within_session, "indexing a file")
