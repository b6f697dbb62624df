"""What a sample has beyond a fixed clip: chosen frames, sound, a budget of pixels, its geometry and its draws."""

import hashlib
import math

import numpy as np

import streamflow as sf
from tests.chains import functions as user
from tests.chains.chain import means
from tests.chains.inputs import IMAGES, RATE, rate_of
from tests.chains.meanings.datasets import GIVEN_TIMES
from tests.chains.meanings.pixels import PIXEL_STAGES, change_pictures, decode, is_picture, with_facts
from tests.chains.meanings.sources import EPOCH, bucket_of, clips, pick, request, shown
from tests.chains.samples import Request, Senseless


@means("clips", **EPOCH, sampling=[user.last_and_first])
def chosen_clips(line, videos, sampling, **epoch):
    def requests_of(row, seed_of):
        every = shown(row.video, row.start, None)
        yield request(row.video, every[-1:] + every[:1], 2, **row.facts)

    return clips(line, requests_of, **epoch)


@means("clips", **EPOCH, sampling=["uniform"], frames=[(3, 3)], fps=[4])
def clips_at_a_rate(line, videos, sampling, frames, fps, **epoch):
    def requests_of(row, seed_of):
        yield request(row.video, pick(row.video, row.start, 0, "", frames=3, sampling="uniform"), 3, **row.facts)

    return clips(line, requests_of, **epoch)


@means("clips", **EPOCH, sampling=["given"], tolerance_s=[0.001])
def given_clips(line, videos, sampling, tolerance_s=None, **epoch):
    def requests_of(row, seed_of):
        every, wanted = shown(row.video, row.start, None), [round(time * rate_of(row.video)) for time in GIVEN_TIMES]
        if 0 < len(every) <= max(wanted):
            raise Senseless("it has no frame at that time")
        yield request(row.video, [every[at] for at in wanted if every], len(wanted), **row.facts)

    return clips(line, requests_of, **epoch)


def is_request(sample):
    return isinstance(sample.value, Request)


@means("decode", takes=is_request, weight=2, audio=[8000], audio_channels=[2], on_error=["skip"])
def decode_sound(samples, line, audio, on_error, audio_channels=1):
    """These videos have no sound, so this is about its form alone. tests/samples listens."""
    source = line.steps[0].options
    steady = source.get("sampling", "random") in ("random", "spaced", "keyframe") and "videos" in source
    if (
        not steady
        or "lengths" in source
        or IMAGES in source["videos"].names
        or any(step.name == "window" for step in line.steps)
    ):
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


@means("resize", takes=is_picture, weight=3, buckets=[[(14, 30), (30, 14)]])
def resize_to_bucket(samples, line, buckets):
    """The source has looked ahead, and put the clips of a bucket together."""

    def change(picture, chance, view):
        height, width = bucket_of(picture.size, buckets)
        factor = max(height / picture.size[0], width / picture.size[1])
        picture.stretch(*(scaled := [round(side * factor) for side in picture.size]))
        picture.cut((scaled[0] - height) // 2, (scaled[1] - width) // 2, height, width)

    line.exact_pixels = False
    return change_pictures(samples, line, change)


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
