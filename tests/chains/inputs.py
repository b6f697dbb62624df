"""What the sources read: a few tiny videos, and collections of plain items."""

import io
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import av
import numpy as np

import streamflow as sf
from tests.footage import make_video

HEIGHT, WIDTH, RATE, GOP = 24, 32, 10, 4
IMAGES = "images"  # a folder of them
LENGTHS = {"five": 5, "other": 5, "two": 2, "nine": 9, "twelve": 12, "long": 70, "tall": 10, IMAGES: 7, "depth": 70}
SECOND_STREAMS = {"other": "nine", "nine": "five", "twelve": "tall"}  # these files also hold those videos
UNREADABLE = ("empty", "absent")


def rate_of(name):
    return 30 if name == IMAGES else RATE


def gop_of(name):
    return 1 if name == IMAGES else GOP


def size_of(name):
    return (WIDTH, HEIGHT) if name == "tall" else (HEIGHT, WIDTH)


def ramps(number, size=(HEIGHT, WIDTH)):
    """Every scaler gives these about the same pixels, but a flip, another frame or a shift by one pixel shows."""
    rows, columns = np.ogrid[: size[0], : size[1]]
    level = 25 + 4 * columns + 2.5 * rows + 6 * (number % 5)
    return (level[..., None] + np.array([1, 0, -1]) * (number % 3 * 8 - 10)).astype(np.uint8)


@cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="chains-")


def folder(name=""):
    (path := Path(_folder().name, name)).mkdir(exist_ok=True)
    return path


def speckles(number, size):
    """In these a blend of two pixels shows, and so does a neighbour in place of a pixel."""
    return np.random.default_rng(number).integers(256, size=(*size, 3), dtype=np.uint8)


@cache
def path_of(name):
    path = folder() / {IMAGES: name, "depth": "depth.mkv"}.get(name, f"{name}.mp4")
    if name not in LENGTHS:
        if name == "empty":
            path.touch()
        return str(path)
    common = {"frames": LENGTHS[name], "size": size_of(name), "rate": RATE, "start": list(LENGTHS).index(name)}
    if name == IMAGES:
        make_video(path / "img_%03d.png", codec="png", format="image2", draw=ramps, **common)
    elif name == "depth":
        make_video(path, codec="ffv1", pix_fmt="gray16le", gop=GOP, draw=speckles, **common)
    else:
        make_video(path, gop=GOP, options={"crf": "4"}, draw=ramps, **common)
    if name in SECOND_STREAMS:
        _add_stream(path, path_of(SECOND_STREAMS[name]))
    return str(path)


def _add_stream(path, other):
    with av.open(io.BytesIO(path.read_bytes())) as first, av.open(other) as second, av.open(str(path), "w") as both:
        streams = {each: both.add_stream_from_template(each.streams.video[0]) for each in (first, second)}
        for each, stream in streams.items():
            for packet in each.demux(video=0):
                packet.stream = stream
                both.mux(packet if packet.size else [])


@cache
def frames_of(name):
    if name == IMAGES:
        return np.array([ramps(list(LENGTHS).index(name) + number) for number in range(LENGTHS[name])])
    with av.open(path_of(name)) as container:
        frames = container.decode(video=0)
        if name == "depth":
            return np.array([frame.to_ndarray() for frame in frames])[..., None]
        return np.array([frame.to_ndarray(format="rgb24") for frame in frames])


@dataclass(frozen=True)
class CacheFolder:
    """One for all chains, so that each meets what others have stored."""

    def make(self, options):
        return folder() / "cache"


@dataclass(frozen=True)
class NewTarget:
    def make(self, options):
        return Path(tempfile.mkdtemp(dir=folder("written")), "{video}.mp4")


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

    def make(self, options):
        return HOLDERS[self.holder](self.values())
