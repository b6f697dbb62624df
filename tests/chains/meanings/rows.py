"""What a sample has beyond a fixed clip: chosen frames, sound, a budget of pixels, its geometry and its draws."""

import hashlib
import math
from typing import NamedTuple

import numpy as np

import streamflow as sf
from tests.chains import functions as user
from tests.chains.chain import means
from tests.chains.inputs import LENGTHS, RATE, Videos, path_of
from tests.chains.meanings.pixels import PIXEL_STAGES, change_pictures, decode, is_picture, with_facts
from tests.chains.meanings.sources import ORDER, VIDEOS, clips, pick, request, shown
from tests.chains.samples import Request, Senseless


@means("clips", videos=VIDEOS, sampling=[user.last_and_first], **ORDER)
def chosen_clips(line, videos, sampling, **order):
    def requests_of(name, seed, facts):
        every = shown(name, videos.start_frame, None)
        yield request(name, every[-1:] + every[:1], 2, **facts)

    return clips(line, videos, requests_of, **order)


@means("clips", videos=VIDEOS, sampling=["uniform"], frames=[(3, 3)], fps=[4], **ORDER)
def clips_at_a_rate(line, videos, sampling, frames, fps, **order):
    def requests_of(name, seed, facts):
        yield request(name, pick(name, videos.start_frame, 0, seed, frames=3, sampling="uniform"), 3, **facts)

    return clips(line, videos, requests_of, **order)


def is_request(sample):
    return isinstance(sample.value, Request)


@means("decode", takes=is_request, weight=2, audio=[8000], audio_channels=[2], on_error=["skip"])
def decode_sound(samples, line, audio, on_error, audio_channels=1):
    """These videos have no sound, so this is about its form alone. tests/samples listens."""
    source = line.steps[0].options
    steady = source.get("sampling", "random") in ("random", "spaced", "keyframe") and "videos" in source
    if not steady or any(step.name == "window" for step in line.steps):
        raise Senseless("its length differs from clip to clip")
    count = round(audio * source["frames"] * source.get("stride", 1) / (source.get("fps") or RATE))
    for sample in decode(samples, line, on_error):
        sound = {"audio": np.zeros((audio_channels, count), np.float32), "audio_valid": np.zeros(count, bool)}
        yield sample.but(value=sample.value.replace(extras=sample.value.extras | sound))


@means("resize", takes=is_picture, max_pixels=[400, 900], multiple_of=[4, 7])
def resize_to_budget(samples, line, max_pixels, multiple_of=1):
    def change(picture, chance, view):
        size = [max(1, round(side * (1 / multiple_of))) * multiple_of for side in picture.size]
        if math.prod(size) > max_pixels:
            excess = math.sqrt(math.prod(picture.size) / max_pixels)
            size = [math.floor(side / excess / multiple_of) * multiple_of for side in picture.size]
        picture.stretch(*size)

    line.exact_pixels = False
    return change_pictures(samples, line, change)


@means("resize", takes=is_picture, buckets=[[(14, 30), (30, 14)]])
def resize_to_bucket(samples, line, buckets):
    if any(step.name == "batch" for step in line.steps[line.at :]):
        raise Senseless("these videos have one shape. tests/samples batches a mix, on several ranks")
    line.exact_pixels = False
    return change_pictures(
        samples, line, lambda picture, *_: picture.stretch(*buckets[picture.size[0] > picture.size[1]])
    )


def is_clip(sample):
    return isinstance(sample.value, sf.Clip)


def with_extra(sample, **extra):
    return sample.but(value=with_facts(sample.value.replace(extras=sample.value.extras | extra), sample))


def need_only(line, *names):
    if line.steps[0].name == "source" or not all(step.name in ("decode", *names) for step in line.steps[1 : line.at]):
        raise Senseless("an earlier stage has a say in it")


@means("map", takes=is_clip, weight=2, fn=[user.with_point])
def follow_point(samples, line, fn):
    need_only(line, *PIXEL_STAGES, "map", "filter")
    return (with_extra(sample, point=np.array(sample.point)) for sample in samples)


@means("map", takes=is_clip, weight=2, fn=[user.with_draw])
def own_draw(samples, line, fn):
    need_only(line, *PIXEL_STAGES)
    for sample in samples:
        words = np.frombuffer(hashlib.sha256(sample.seed.encode()).digest(), "<u4")
        yield with_extra(sample, draw=np.random.default_rng(words).random(1))


class TimedRows(NamedTuple):
    videos: Videos

    def make(self):
        return [{"path": path_of(name), "times": [1 / RATE, 0.0]} for name in self.videos.names]


@means("clips", videos=VIDEOS.map(TimedRows), sampling=["given"], tolerance_s=[0.001], **ORDER)
def given_clips(line, videos, sampling, tolerance_s=None, **order):
    def requests_of(name, seed, facts):
        yield request(name, [1, 0] if LENGTHS.get(name, 0) > 1 else [], 2, **facts | {"label": None})

    if any(LENGTHS.get(name) == 1 for name in videos.videos.names):
        raise Senseless("it has no second frame")
    return clips(line, videos.videos, requests_of, **order)
