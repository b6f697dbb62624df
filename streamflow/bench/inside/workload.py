"""The plain data that a loader's `build(workload)` is given."""

from collections.abc import Sequence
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
    """What a loader's file is given in a race: what to read, and what to deliver. Every clip and batch is full.

    The file defines `build(workload)`, which returns an iterable of batches. A batch is a uint8 array or tensor of
    `shape`, a `Batch`, or a dict with `frames`. In `slowfast` the dict also has `slow` and `labels`. For work that it
    can't do, `build` raises `NotImplementedError("it reads no gray")`, with a reason that starts with "it". The file
    may also have:

    - `describe(workload)`, which returns a line for the report.
    - `read_upload(content, indices, workload)`, which returns `[T, H, W, C]` from the bytes of an MP4. Only files that
      have it race in the `upload` workloads.
    - `RUN_WITH = "env/bin/python"`, as plain text: the Python that runs it. A relative path starts at the file.
    - `CENTER_CROP = True`, if it gives the square in the middle of each picture and can't stretch it.
    - `CHANNELS_FIRST = True`, if its batches are views of memory that is dense as `[B, T, C, H, W]`.

    Attributes:
        name: "streams", "sequences", "clips", "slowfast" or "upload".
        videos: The files.
        origins: Each file, and the video that it is a copy of.
        frame_packets: For each of those originals, the number of the packet that holds each frame.
        codecs: The videos' codecs.
        examples: One video of each codec and size.
        sizes: The videos' heights and widths.
        constant_rate: The videos whose frames are evenly spaced in time.
        batch_size: The clips in a batch.
        frames: The frames in a clip.
        stride: The step between a clip's frames.
        fps: In `slowfast`, the rate at which they are taken.
        slow_stride: In `slowfast`, the step between the frames of `slow`.
        height: Of the frames to deliver.
        width: Of the frames to deliver.
        color: "rgb" or "gray".
        layout: The order of the axes: batch, time, height, width and channels.
        device: Where a batch must end. It is moved there on the loader's clock, if the loader doesn't do so.
        workers: From `--workers`, or one for each core.
        auto_workers: No count was asked for, so a loader that can tune itself may.
        prefetch: The batches to keep ready.
        initial_fill: For DALI's reader.
        group_size: The clips in a row that were shuffled together.
        cache: The folder of a filled frame cache, in the opt-in row `cache` alone.
        interpolation: Of `sf.resize`: its default, except in the opt-in row `fast`.
        decoding: Further arguments of `sf.decode`, in opt-in rows alone.
        clips: The clips to deliver, in order. Each has `path`, `indices`, `times`, `label` and `slot`.
        runs: `clips`, with those that follow each other in a file joined, so that each is one worker's job.
        visits: Each stay in a file, with `path`, `start_frame`, `end_frame`, `label` and `slot`.
    """

    name: str
    videos: list[str]
    origins: dict[str, str]
    frame_packets: dict[str, Sequence[int]]
    codecs: list[str]
    examples: list[str]
    sizes: frozenset[tuple[int, int]]
    constant_rate: frozenset[str]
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
    auto_workers: bool
    prefetch: int
    initial_fill: int
    group_size: int
    cache: str | None
    interpolation: str
    decoding: dict[str, str]
    clips: list[WantedClip]
    runs: list[WantedClip]
    visits: list[FileVisit]

    @cached_property
    def batches(self) -> list[list[WantedClip]]:
        """`clips`, by batch."""
        return [self.clips[first : first + self.batch_size] for first in range(0, len(self.clips), self.batch_size)]

    @property
    def in_order(self) -> bool:
        """Whether videos are read from start to end."""
        return self.name in ("streams", "sequences")

    @property
    def frame_shape(self) -> tuple[int, int, int]:
        """The height, width and channels of a frame."""
        return self.height, self.width, 1 if self.color == "gray" else 3

    @property
    def shape(self) -> tuple[int, ...]:
        """That of a batch, in `layout`."""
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
