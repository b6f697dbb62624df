"""`whole_videos`: one item for each video, and a record of those that are done."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_intdigest

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import ERROR, VALUE, Envelope, Sample
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.steps import Operator, Step
from streamflow.engine.spec import Spec
from streamflow.errors import UsageError
from streamflow.sources.dataset.catalog import Catalog
from streamflow.sources.epoch import Clips
from streamflow.sources.requests import ClipReceipt
from streamflow.sources.row_names import full_names, short_names
from streamflow.sources.sharding import Shard
from streamflow.stages.batch.unbatch import SplitBatches, describe_rows

_VERSION = 1


def whole_videos(done: str | os.PathLike[str] | None = None, *, name: str | None = None) -> Pipeline:
    """Gather all that has become of a video's clips into one `WholeVideo`, for work that has a result for each video.

    A video arrives whole or not at all: if one of its clips is skipped, the video is left out, and counted in
    `stats()`. It follows `clips()` of a dataset, and any stages that give one item for each clip. It splits batches by
    itself. All of a video's items wait in memory, so make them small first, as a model that gives features does.

    Each video belongs to one rank, by its file's name, and by its folders where files share a name. Ranks get different
    numbers of videos and never wait for each other, so the loop must not either. The pipeline has no `len` and no
    state. Rows that name the same frames, such as several questions on one video, are each done by themselves.

    Args:
        done: A folder in which to note each video as done, when the loop comes back for more. A later run, on any
            number of ranks, leaves those videos out. Save a result within the loop, before you ask for the next.
        name: The name in stats and errors.
    """
    if done is not None and (not isinstance(done, str | os.PathLike) or "://" in str(done) or os.path.isfile(done)):
        raise UsageError("done= is a local folder, in which whole_videos() notes the videos that are done")
    return Pipeline(WholeVideos(None if done is None else Path(done).expanduser().absolute(), name=name))


@dataclass(frozen=True)
class WholeVideo:
    """One row of a dataset, with all its clips.

    Attributes:
        path: The video, as in `clip.path`.
        video_id: Its position in `loader.videos`, which also has the bounds of a segment.
        label: Its label.
        meta: The rest of its row.
        clips: Its clips in order, or what your stages have made of each.
    """

    path: str
    video_id: int
    label: Any
    meta: dict[str, Any]
    clips: list[Any]


@dataclass(frozen=True, eq=False)
class WholeVideos(Stage):
    kind = "whole_videos"

    done: Path | None
    catalog: Catalog | None = None  # of the source
    names: Callable[[], Sequence[str]] = list  # under which its rows are noted

    def with_source(self, source: Stage) -> tuple[Stage, "WholeVideos"]:
        """Return the source, told to read only this rank's videos that are left, and this stage, told of it."""
        if not isinstance(source, Clips) or source.picks is not None:
            raise self.refuse("it works once in a pipeline, and only on clips() of a dataset")
        if (catalog := source.dataset.catalog).weights is not None:
            raise self.refuse("it gives each video once, and weights= would repeat some and leave out others")

        names = cache(partial(full_names, catalog))

        def picks(order: Sequence[int], shard: Shard) -> list[int]:
            # By name, since ranks may have the videos in other folders, or list them at other times.
            ranks = [xxh3_64_intdigest(name.encode(errors="surrogatepass")) for name in short_names(catalog)]
            own = [video_id for video_id in order if ranks[video_id] % shard.world == shard.rank]
            done = set(_read_done(self.done))
            return [video_id for video_id in own if not done or names()[video_id] not in done]

        return replace(source, by_video=True, picks=picks), replace(self, catalog=catalog, names=names)

    def describe(self, spec: Spec) -> Spec:
        while spec.batch:
            spec = describe_rows(spec)
        if self.catalog is not None and spec.count is None:
            raise self.refuse(f"it must know how many items each video has, but {spec.uncounted}")
        spec = spec.without_form().without_count(f"{self.title!r} leaves out videos that are skipped or done")
        unresumable = f"{self.title!r} goes on with the videos that are left by its done="
        return spec.but(holes=False, decoded=False, extras=frozenset(), unresumable=unresumable)

    def build(self, context: StageContext) -> list[Step]:
        assert self.catalog is not None
        steps: list[Step] = []
        spec = context.input
        while spec.batch:
            steps.append(
                SplitBatches(replace(context, input=spec, output=(spec := describe_rows(spec))), counted=False)
            )
        if self.done is not None:
            notes = _DoneNotes(self.done, self.names)
            context.run.on_handover.append(notes.hand_over)
            context.run.on_exhausted.append(notes.write)
        return [*steps, _GatherVideos(context, self.catalog)]


class _GatherVideos(Operator):
    """Counts, rather than looks for holes, since a batch of plain items keeps no place for one."""

    def __init__(self, context: StageContext, catalog: Catalog) -> None:
        super().__init__(context.counters)
        self._counters = context.counters
        self._catalog = catalog
        self._open: dict[int, dict[int, Any] | None] = {}  # by video, its items by their places. None once one is lost

    def push(self, chunk: list[Envelope]) -> list[Envelope]:
        passed = []
        for envelope in chunk:
            if envelope.kind is ERROR:
                passed.append(envelope)
            elif envelope.sample.receipts and (whole := self._add(envelope, envelope.sample.receipts[0])):
                passed.append(whole)
        return passed

    def _add(self, envelope: Envelope, receipt: ClipReceipt) -> Envelope | None:
        video_id = receipt.video_id
        items = self._open.setdefault(video_id, {})
        if envelope.kind is not VALUE or items is None:
            self._counters.skips += items is not None
            self._open[video_id] = None
            return None
        items[receipt.place] = envelope.value
        if len(items) < receipt.of:
            return None
        del self._open[video_id]
        label, meta = self._catalog.entries[video_id].label, dict(self._catalog.meta(video_id) or {})
        video = WholeVideo(receipt.path, video_id, label, meta, [items[place] for place in range(receipt.of)])
        sample = Sample(video_id, receipts=(receipt,))
        return Envelope(video, envelope.position, envelope.arrival, sample).carry(video)

    def flush(self) -> list[Envelope]:
        self._counters.skips += sum(items is not None for items in self._open.values())
        self._open.clear()
        return []

    def finish(self) -> None:
        self._open.clear()


class _DoneNotes:
    """A video is noted only once the loop has finished with it, so a run that dies meanwhile does it again."""

    def __init__(self, folder: Path, names: Callable[[], Sequence[str]]) -> None:
        self._file = folder / f"{os.urandom(8).hex()}.jsonl"  # of this run alone, so that ranks need no lock
        self._names = names
        self._handed: list[int] = []

    def hand_over(self, envelope: Envelope, now: float) -> None:
        self.write()
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._handed = list(_videos_in(envelope))

    def write(self) -> None:
        if handed := self._handed:
            self._handed = []
            with self._file.open("a", encoding="utf-8") as file:
                for video_id in handed:
                    print(json.dumps({"version": _VERSION, "video": self._names()[video_id]}), file=file)


def _videos_in(envelope: Envelope) -> Iterator[int]:
    if envelope.kind is not VALUE:
        return
    if envelope.members:
        yield from (video_id for member in envelope.members for video_id in _videos_in(member))
    else:
        yield from (receipt.video_id for receipt in envelope.sample.receipts)


def _read_done(folder: Path | None) -> Iterator[str]:
    for file in folder.glob("*.jsonl") if folder else ():
        for line in file.read_bytes().splitlines():
            with suppress(ValueError, LookupError, TypeError):  # a line that was cut short
                note = json.loads(line)
                if note["version"] == _VERSION:
                    yield str(note["video"])
