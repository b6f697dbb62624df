"""What the sources read: a few tiny videos, and collections of plain items."""

import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import av
import numpy as np

import streamflow as sf
from tests.footage import make_video

HEIGHT, WIDTH, RATE, GOP = 24, 32, 10, 4
LENGTHS = {"five": 5, "other": 5, "two": 2, "nine": 9, "twelve": 12, "long": 70}
UNREADABLE = ("empty", "absent")


def ramps(number, size=(HEIGHT, WIDTH)):
    """Every scaler gives these about the same pixels, but a flip, another frame or a shift by one pixel shows."""
    rows, columns = np.ogrid[: size[0], : size[1]]
    level = 25 + 4 * columns + 2.5 * rows + 6 * (number % 5)
    return (level[..., None] + np.array([1, 0, -1]) * (number % 3 * 8 - 10)).astype(np.uint8)


@cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="chains-")


@cache
def path_of(name):
    path = Path(_folder().name, f"{name}.mp4")
    if name in LENGTHS:
        options = {"size": (HEIGHT, WIDTH), "rate": RATE, "gop": GOP, "options": {"crf": "4"}}
        make_video(path, LENGTHS[name], start=list(LENGTHS).index(name), draw=ramps, **options)
    elif name == "empty":
        path.touch()
    return str(path)


@cache
def frames_of(name):
    with av.open(path_of(name)) as container:
        return np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


@dataclass(frozen=True)
class CacheFolder:
    """One for all chains, so that each meets what others have stored."""

    def make(self):
        return Path(_folder().name, "cache")


@dataclass(frozen=True)
class Videos:
    """A dataset. Each video is labelled with its place, and read from `start_frame`."""

    names: tuple[str, ...]
    labelled: bool = True
    start_frame: int = 0

    def make(self):
        rows = [{"path": path_of(name)} for name in self.names]
        for number, row in enumerate(rows):
            row |= {"label": number} if self.labelled else {}
            row |= {"start_frame": self.start_frame} if self.start_frame else {}
        return rows


ITEM_KINDS = {
    "numbers": lambda n: n,
    "paths": lambda n: path_of(("five", "other")[n % 2]),
    "some unreadable paths": lambda n: path_of(("empty", "five", "other")[n % 3]),
    "pairs": lambda n: (np.full(2, n + 1, np.float32), n),
    "dicts": lambda n: {"x": np.full(2, n + 1, np.float32), "id": n},
    "frames": lambda n: np.array([ramps(n), ramps(n + 1)]),
    "pictures": ramps,
    "clips": lambda n: sf.Clip(np.array([ramps(n), ramps(n + 1)]), video_id=n, label=n, first=True),
}


class Dataset:
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


class BulkDataset(Dataset):
    def __getitems__(self, indices):
        return [self.items[index] for index in indices]


class Stream:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        yield from self.items


class AsyncStream:
    def __init__(self, items):
        self.items = items

    async def __aiter__(self):
        for item in self.items:
            yield item


HOLDERS = {holder.__name__: holder for holder in (list, Dataset, BulkDataset, Stream, AsyncStream)}


@dataclass(frozen=True)
class Items:
    kind: str
    count: int
    holder: str = "list"

    def values(self):
        return [ITEM_KINDS[self.kind](number) for number in range(self.count)]

    def make(self):
        return HOLDERS[self.holder](self.values())
