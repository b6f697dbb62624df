"""The list of clips that every loader reads. A longer list starts with the shorter one."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from streamflow.bench.inside.workload import FileVisit, ItemWorkload, WantedClip, Workload
from streamflow.bench.workloads.cases import Case
from streamflow.bench.workloads.videos import BenchVideo, with_copies
from streamflow.errors import UsageError
from streamflow.system import usable_cores
from streamflow.video.sampling import frames_at_rate

MOST_FILES_IN_A_GROUP = 8
SHORTEST_RUN = 480  # frames: long enough that the seek at its start costs little
SEEK_MARGIN = 20  # OpenCV seeks 16 frames early, so a run that starts closer to a keyframe costs it a whole GOP
_GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class WorkloadBuilder:
    """Everything that decides a workload but its length."""

    case: Case
    sources: Sequence[BenchVideo]
    device: str
    seed: int = 0
    on_keyframes: bool = False
    cache: str | None = None
    interpolation: str = "area"
    decoding: dict[str, str] = field(default_factory=dict)
    copies_folder: Path | None = None  # where a copy is made for each clip, so that none meets a file twice

    @property
    def batch_units(self) -> int:
        """The frames, or the items, in one batch."""
        return int(self.case.numbers["batch_size"] * self.case.numbers.get("frames", 1))

    @property
    def clips_per_video(self) -> int:
        return int(self.case.numbers.get("clips_per_video", 1))

    def group_size(self) -> int:
        """Return the number of clips in a row that are shuffled together."""
        if self.clips_per_video == 1:
            return 1
        return self.clips_per_video * min(MOST_FILES_IN_A_GROUP, 2 * usable_cores(), len(self.usable()))

    def period(self) -> int:
        """Return the batches after which groups and batches end together."""
        size = int(self.case.numbers["batch_size"])
        return math.lcm(self.group_size(), size) // size

    def usable(self) -> list[BenchVideo]:
        """Return the videos that hold at least one whole clip."""
        sources = [source for source in self.sources if self.starts(source)]
        if not sources:
            raise UsageError(f"no video is long enough for one clip of {self.case.workload}: loop them with --length")
        return sources

    def starts(self, source: BenchVideo) -> Sequence[int]:
        """Return the frames at which a whole clip can start."""
        numbers = self.case.numbers
        if "fps" in numbers:
            count = int(np.searchsorted(source.times, source.times[-1] - (numbers["frames"] - 1) / numbers["fps"]))
        else:
            count = len(source.times) - (numbers["frames"] - 1) * numbers.get("stride", 1)
        return [start for start in source.keyframes if start < count] if self.on_keyframes else range(count)

    def workload(self, batches: int, turn: int = 0) -> Workload | ItemWorkload:
        """Each turn has other clips, so that the luck of one list shows in the deviation."""
        numbers = self.case.numbers
        workers, count = numbers["workers"] or usable_cores(), batches * numbers["batch_size"]
        if self.case.workload == "items":
            return ItemWorkload(numbers["item"], numbers["collate"], count, numbers["batch_size"], workers)
        sources, name = self.usable(), self.case.workload
        if self.copies_folder:
            sources = with_copies(sources, math.ceil(count / len(sources)) * len(sources), self.copies_folder)
        if name in ("streams", "sequences"):
            slots = list(range(numbers["batch_size"])) if name == "streams" else [None]
            clips = list(itertools.islice(self._in_order(sources, slots, turn), count))
            visits = _whole_visits(clips)
        else:
            clips = list(itertools.islice(self._at_random(sources, turn), count))
            visits = [FileVisit(clip.path, clip.indices[0], clip.indices[-1] + 1, clip.label, None) for clip in clips]
        return Workload(
            name=name,
            videos=[source.path for source in sources],
            origins={source.path: source.origin for source in sources},
            frame_packets={source.origin: source.frame_packets for source in sources},
            codecs=sorted({source.codec for source in sources}),
            examples=list({(source.codec, source.height, source.width): source.path for source in sources}.values()),
            sizes=frozenset((source.height, source.width) for source in sources),
            constant_rate=frozenset(source.path for source in sources if source.has_constant_rate),
            stride=numbers.get("stride", 1),
            fps=numbers.get("fps"),
            slow_stride=numbers.get("slow_stride"),
            layout=numbers.get("layout", "BTHWC"),
            device=self.device,
            workers=workers,
            auto_workers=numbers["workers"] is None,
            group_size=self.group_size(),
            cache=self.cache,
            interpolation=self.interpolation,
            decoding=self.decoding,
            clips=clips,
            runs=_runs(clips, sources) if name == "sequences" else clips,
            visits=visits,
            **{key: numbers[key] for key in ("batch_size", "frames", "height", "width", "color")},
            **{key: numbers[key] for key in ("prefetch", "initial_fill")},
        )

    def _clip(self, source: BenchVideo, start: int, label: int, slot: int | None) -> WantedClip:
        numbers = self.case.numbers
        if "fps" in numbers:
            start_s = source.times[start]
            rule = frames_at_rate(source.times, start_s=start_s, count=numbers["frames"], fps=numbers["fps"])
        elif self.case.workload == "upload":
            rule = np.linspace(0, len(source.times) - 1, numbers["frames"]).round().astype(int)
        else:
            rule = start + numbers.get("stride", 1) * np.arange(numbers["frames"])
        return WantedClip(source.path, tuple(rule.tolist()), tuple(source.times[rule].tolist()), label, slot)

    def _in_order(self, sources: list[BenchVideo], slots: Sequence[int | None], turn: int) -> Iterator[WantedClip]:
        queue = itertools.islice(itertools.cycle(enumerate(sources)), turn, None)

        def lane(slot: int | None) -> Iterator[WantedClip]:
            for label, source in queue:
                for start in self.starts(source)[:: self.case.numbers["frames"]]:
                    yield self._clip(source, start, label, slot)

        return itertools.chain.from_iterable(zip(*map(lane, slots), strict=True))

    def _at_random(self, sources: list[BenchVideo], turn: int) -> Iterator[WantedClip]:
        """Yield clips that are spread evenly over the videos and their length, so any stretch of them costs the same.

        A clip's cost grows with its distance from a keyframe. With independent draws, the few dozen clips of one run
        would vary by more than the differences that are being measured.
        """
        chance = random.Random(f"{self.seed} {turn}")
        copies: dict[str, list[int]] = {}
        for label, source in enumerate(sources):
            copies.setdefault(source.origin, []).append(label)
        places = {origin: chance.random() for origin in copies}
        each_copy = [itertools.cycle(labels) for labels in copies.values()]
        files = (next(labels) for _ in itertools.count() for labels in chance.sample(each_copy, len(each_copy)))
        starts = [self.starts(source) for source in sources]
        files_in_group = self.group_size() // self.clips_per_video
        while True:
            group = []
            for label in itertools.islice(files, files_in_group):
                source = sources[label]
                for _ in range(self.clips_per_video):
                    place = places[source.origin] = (places[source.origin] + _GOLDEN) % 1
                    group.append(self._clip(source, starts[label][int(place * len(starts[label]))], label, None))
            yield from chance.sample(group, len(group))


def _whole_visits(clips: list[WantedClip]) -> list[FileVisit]:
    visits: list[FileVisit] = []
    current: dict[int | None, int] = {}
    for clip in clips:
        if clip.indices[0] == 0:
            current[clip.slot] = len(visits)
            visits.append(FileVisit(clip.path, 0, 0, clip.label, clip.slot))
        visits[current[clip.slot]] = visits[current[clip.slot]]._replace(end_frame=clip.indices[-1] + 1)
    return visits


def _runs(clips: list[WantedClip], sources: list[BenchVideo]) -> list[WantedClip]:
    """Join clips into whole files, and cut long files where a seek is cheap."""
    parts: list[list[WantedClip]] = []
    for clip in clips:
        source, start = sources[clip.label], clip.indices[0]
        if start == 0 or (
            start - parts[-1][0].indices[0] >= SHORTEST_RUN
            and any(start - SEEK_MARGIN - len(clip.indices) < key <= start - SEEK_MARGIN for key in source.keyframes)
        ):
            parts.append([])
        parts[-1].append(clip)
    return [
        part[0]._replace(
            indices=tuple(index for clip in part for index in clip.indices),
            times=tuple(time for clip in part for time in clip.times),
        )
        for part in parts
    ]
