"""The plain data that a loader's `build(workload)` is given."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class WantedClip(NamedTuple):
    """Frames of one file, by number from 0 and by time in seconds from its first frame."""

    path: str
    indices: tuple[int, ...]
    times: tuple[float, ...]
    label: int
    slot: int | None  # the batch row that it continues, in `streams`


class FileVisit(NamedTuple):
    """One stay in a file: all of it that is read in order, or the span of one random clip."""

    path: str
    start_frame: int
    end_frame: int  # exclusive
    label: int
    slot: int | None


@dataclass(frozen=True)
class Workload:
    """What to read and what to deliver. Every clip and every batch is full."""

    name: str
    videos: list[str]
    origins: dict[str, str]  # each of them, and the video that it is a copy of
    codecs: list[str]
    examples: list[str]  # one video of each codec and size
    sizes: frozenset[tuple[int, int]]  # the heights and widths of the videos
    constant_rate: frozenset[str]  # the videos whose frames are evenly spaced in time
    batch_size: int
    frames: int
    stride: int
    fps: float | None
    slow_stride: int | None
    height: int
    width: int
    color: str
    layout: str
    device: str
    workers: int
    auto_workers: bool  # no count was asked for, so a loader that can tune itself may
    prefetch: int
    initial_fill: int
    group_size: int  # clips in a row that were shuffled together
    cache: str | None  # the folder of a filled frame cache, in the `cache` row alone
    interpolation: str  # of `sf.resize`: its default, except in the `fast` row
    decoding: dict[str, str]  # further arguments of `sf.decode`, in opt-in rows alone
    clips: list[WantedClip]
    runs: list[WantedClip]  # `clips`, with those that follow each other in a file joined: one worker's job each
    visits: list[FileVisit]

    @cached_property
    def batches(self) -> list[list[WantedClip]]:
        return [self.clips[first : first + self.batch_size] for first in range(0, len(self.clips), self.batch_size)]

    @property
    def in_order(self) -> bool:
        return self.name in ("streams", "sequences")

    @property
    def frame_shape(self) -> tuple[int, int, int]:
        return self.height, self.width, 1 if self.color == "gray" else 3

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = dict(zip("BTHWC", (self.batch_size, self.frames, *self.frame_shape), strict=True))
        return tuple(sizes[axis] for axis in self.layout)

    @property
    def readers(self) -> int:
        """The number of workers that can take `runs` in turn, with each slot staying on one worker."""
        if self.name != "streams":
            return self.workers
        slots = self.batch_size
        return next(count for count in range(min(self.workers, slots), slots + 1) if slots % count == 0)

    @property
    def decoder_threads(self) -> int:
        """The FFmpeg threads for each reader, so that workers beyond the slots aren't left idle."""
        return max(1, self.workers // self.readers)

    @property
    def runs_ahead(self) -> int:
        """The runs to keep in flight: `prefetch` batches, and at least two for each reader."""
        return max(2 * self.readers, self.prefetch * self.batch_size * len(self.runs) // len(self.clips))


@dataclass(frozen=True)
class ItemWorkload:
    """Work without video, which leaves a loader's own overhead."""

    item: str
    collate: str
    count: int
    batch_size: int
    workers: int
