"""One pipeline of each kind that can be resumed. Run as a program, it resumes each from a state and prints the rest."""

import json
import sys

import numpy as np

import streamflow as sf
from tests.training.numbered import summary

LENGTHS = [30, 11, None, 3, 22]


class Squares:
    def __len__(self):
        return 14

    def __getitem__(self, index):
        return index**2


class SquaresTogether(Squares):
    def __getitems__(self, indices):
        return [index**2 for index in indices]


async def count_slowly():
    for number in range(7):
        yield number


def frames(size=None, **options):
    return sf.decode(on_error="skip", **options) | sf.crop(32, 32, mode="random") | sf.flip() | sf.batch(size)


def single_frames(clip):
    return [] if not clip.valid.any() else np.where(clip.valid, clip.indices, -1)[: clip.video_id + 1].tolist()


KINDS = {
    "sequential": lambda videos: sf.clips(videos, 5) | frames(3),
    "shuffled": lambda videos: sf.clips(videos, 5, step=4, shuffle=True, group_size=2, seed=1) | frames(3),
    "random": lambda videos: (
        sf.clips(videos, 4, fps=10, sampling="random", clips_per_video=3, shuffle=True, group_size=2) | frames(4)
    ),
    "three crops": lambda videos: (
        sf.clips(videos, 4, sampling="spaced") | sf.decode(on_error="skip") | sf.crop(32, 32, "three") | sf.batch(4)
    ),
    "sharded": lambda videos: sf.clips(videos, 4, shuffle=True, shard=(2, 3)) | frames(1),
    "streams": lambda videos: sf.streams(videos, 2, 5, random_start=True, max_frames=18, shuffle=True) | frames(),
    "sharded streams": lambda videos: sf.streams(videos, 2, 5, shuffle=True, shard=(1, 2)) | frames(),
    "unbatched streams": lambda videos: sf.streams(videos, 3, 12) | frames() | sf.unbatch(),
    "a broken file last": lambda videos: (
        sf.clips(videos[:3], 4, sampling="random") | sf.decode(on_error="skip") | sf.resize(short_side=32) | sf.batch(1)
    ),
    "an idle rank": lambda videos: (
        sf.streams(videos[:2], 1, 8, shard=(1, 2))
        | sf.decode()
        | sf.map(lambda clip: clip.indices)
        | sf.batch(pad=np.zeros_like)
    ),
    "filter": lambda videos: sf.clips(videos, 5) | sf.filter(lambda request: request.number % 3 < 2) | frames(2),
    "flat_map": lambda videos: (
        sf.clips(videos, 8) | sf.decode(on_error="skip") | sf.flat_map(single_frames) | sf.batch(5)
    ),
    "two flat_maps": lambda _: sf.source([3, 0, 4, 1]) | sf.flat_map(range) | sf.flat_map(range, workers=2),
    "drop_last": lambda _: sf.source(range(11), shuffle=True) | sf.map(abs, workers=3) | sf.batch(3, drop_last=True),
    "dataset": lambda _: sf.source(Squares(), shuffle=True, shard=(2, 3)) | sf.batch(2, pad=lambda item: -1),
    "__getitems__": lambda _: sf.source(SquaresTogether(), shuffle=True) | sf.batch(4),
    "iterable": lambda _: sf.source(lambda: iter(range(9)), shard=(1, 2)) | sf.batch(1, pad=lambda item: -1),
    "async iterable": lambda _: sf.source(count_slowly) | sf.batch(2),
}


def resumed(loader, state):
    """Return the rest of the epoch that `state` is in, and the epoch after it."""
    loader.load_state_dict(state)
    return [summary(item) for _ in range(2) for item in loader]


if __name__ == "__main__":
    videos, states = json.load(sys.stdin)
    json.dump({kind: resumed(KINDS[kind](list(map(tuple, videos))), states[kind]) for kind in states}, sys.stdout)
