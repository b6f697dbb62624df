"""What `decode` and the pixel stages mean."""

import math
import random
from functools import cache, partial
from itertools import takewhile
from pathlib import Path

import numpy as np

import streamflow as sf
from tests.chains.chain import means
from tests.chains.inputs import HEIGHT, LENGTHS, RATE, WIDTH, CacheFolder, frames_of, rate_of
from tests.chains.meanings.datasets import FIRST_CAMERA
from tests.chains.meanings.sources import is_path, request
from tests.chains.samples import Refusal, Request, Senseless, is_array, is_depth, pathways_of, stack

PIXEL_STAGES = ("resize", "crop", "flip", "cache")
SMOOTH = ["area", "bilinear"]  # tests/video holds the other scalers to their own references


def is_picture(sample):
    return not sample.members and is_array(sample.frames) and sample.frames.ndim in (3, 4)


def is_encoded(sample):
    return is_path(sample) or isinstance(sample.value, Request)


def in_color(frames, color):
    if frames.dtype == np.uint16:  # measurements, which stay as they are stored
        return frames
    if color.startswith("gray"):
        frames = (frames @ [0.299, 0.587, 0.114])[..., None]
    if color.endswith("16"):
        return np.rint(frames * 257.0).astype(np.uint16)
    return np.rint(frames[..., ::-1] if color == "bgr" else frames).astype(np.uint8)


def frames_at(video, numbers, color):
    """Return these frames, with a black one for -1. All are black for a video that can't be read."""
    frames = frames_of(video)[numbers] if video else np.zeros((len(numbers), HEIGHT, WIDTH, 3), np.uint8)
    frames[numbers < 0] = 0
    return in_color(frames, color)


def other_cameras(asked, color):
    """Return each further camera's frames nearest to the first one's moments, and whether all have such frames."""
    numbers, frames, complete = np.array(asked.numbers), {}, True
    for camera in asked.cameras:
        places = (numbers / rate_of(asked.video) - asked.zero_s + camera.start_s) * RATE
        length = LENGTHS[camera.video]
        complete &= bool(places.max() < length + 1e-6)
        nearest = np.where(numbers < 0, -1, np.rint(places).clip(0, length - 1).astype(int))
        frames[camera.key] = frames_at(camera.video, nearest, camera.color or color)
    return frames, complete


@means(
    "decode",
    takes=is_encoded,
    weight=8,
    color=["rgb", "gray", "bgr", "rgb16", "gray16"],
    on_error=["skip"] * 4 + ["raise"],
    quality=["exact"] * 3 + ["fast"],
    hdr=["tonemap", "keep"],
    stream=[0, 0, 1],
)
def decode(samples, line, on_error, color="rgb", quality="exact", hdr="auto", stream=0):
    """The source has looked ahead for `stream`, so its requests name the frames of that."""
    if stream and line.steps[0].name == "source":
        raise Senseless("these files have one stream")
    line.exact_pixels &= color in ("rgb", "bgr") and quality == "exact"
    for sample in samples:
        asked = sample.value
        if is_path(sample):
            name = Path(asked).stem
            asked = request(name, list(range(LENGTHS.get(name, 0))), LENGTHS["five"], path=asked)
        numbers = np.array(asked.numbers)
        frames, (others, complete) = frames_at(asked.video, numbers, color), other_cameras(asked, color)
        line.exact_pixels &= "top" not in others
        if not (readable := asked.video is not None and complete) and sample.real and on_error == "raise":
            raise Senseless("the run ends with an error")
        cameras = {FIRST_CAMERA: frames, **others} if others else {}
        clip = sf.Clip(
            frames,
            times=np.where(numbers < 0, -1, numbers / rate_of(asked.video)),
            indices=numbers,
            valid=np.arange(len(numbers)) < asked.real_frames,
            path=asked.path,
            video_id=asked.video_id,
            label=asked.label,
            first=asked.first,
            extras=cameras | (asked.cells or {}) | ({} if sample.view is None else {"view": sample.view}),
            meta=asked.meta,
            last=asked.last and sample.real,
            pathways=tuple(cameras),
        )
        yield sample.but(value=clip, real=sample.real and readable, meta=asked.meta, last=clip.last)


def is_bare_picture(sample):
    return is_picture(sample) and isinstance(sample.value, np.ndarray) and sample.value.dtype == np.uint8


@means("decode", takes=is_bare_picture, color=["rgb", "gray"])
def decode_frames(samples, line, color="rgb"):
    if line.before("decode", *PIXEL_STAGES):
        raise Senseless("it is decoded already")
    line.exact_pixels &= color != "gray"
    for sample in samples:
        yield sample.but(value=sf.Clip(in_color(sample.value.reshape(-1, HEIGHT, WIDTH, 3), color)))


class Picture:
    """A clip's frames, and where the frames that they came from lie in them."""

    def __init__(self, frames, scale=(1.0, 1.0), offset=(0.0, 0.0), *, by_nearest=False, bilinear=False):
        self.by_nearest, self.bilinear = by_nearest, bilinear
        self.frames, self.scale, self.offset = frames, np.array(scale), np.array(offset)

    @property
    def size(self):
        return self.frames.shape[1:3]

    def cut(self, top, left, height, width):
        self.frames = self.frames[:, top : top + height, left : left + width]
        self.offset -= left, top

    def mirror(self):
        self.frames = self.frames[:, :, ::-1]
        self.scale[0], self.offset[0] = -self.scale[0], self.size[1] - self.offset[0]

    def pad(self, height, width):
        rows, columns = height - self.size[0], width - self.size[1]
        around = (0, 0), (rows // 2, rows - rows // 2), (columns // 2, columns - columns // 2), (0, 0)
        self.frames = np.pad(self.frames, around)
        self.offset += columns // 2, rows // 2

    def stretch(self, height, width):
        if self.frames.dtype.kind != "u":
            raise Senseless("only whole numbers can be resized")
        scaling = picking if self.by_nearest else blending if self.bilinear else averaging
        factor = width / self.size[1], height / self.size[0]
        planes = scaling(self.size[0], height) @ self.frames.transpose(0, 3, 1, 2) @ scaling(self.size[1], width).T
        self.frames = np.rint(planes).transpose(0, 2, 3, 1).astype(self.frames.dtype)
        self.scale, self.offset = self.scale * factor, self.offset * factor


@cache
def averaging(before, after):
    """Return the matrix that scales a row of pixels."""
    distance = np.abs((np.arange(after)[:, None] + 0.5) * before / after - 0.5 - np.arange(before))
    weights = np.clip((max(1, before / after) + 1) / 2 - distance, 0, 1)
    return weights / weights.sum(1, keepdims=True)


@cache
def blending(before, after):
    """Return the same for "bilinear", whose triangle widens as the picture shrinks."""
    distance = np.abs((np.arange(after)[:, None] + 0.5) * before / after - 0.5 - np.arange(before))
    weights = np.clip(1 - distance / max(1, before / after), 0, 1)
    return weights / weights.sum(1, keepdims=True)


@cache
def picking(before, after):
    """Return the matrix that takes the pixel under the middle of each new one."""
    return np.eye(before)[[(2 * at + 1) * before // (2 * after) for at in range(after)]]


def is_gray16(frames):
    return frames.dtype == np.uint16 and frames.shape[-1] == 1


def is_random(step):
    options = step.options
    return 0 < options.get("probability", 0.5) < 1 if step.name == "flip" else "random" in options.get("mode", "")


def run_before(line):
    return list(takewhile(lambda step: step.name in PIXEL_STAGES, reversed(line.steps[: line.at])))


def change_pictures(samples, line, change, *, placed=False, keep_original=False):
    """Call `change(picture, chance, view)` for each sample. A run of pixel stages keeps one scale and offset."""
    step, starts_run = line.steps[line.at], not run_before(line)
    draws = sum(map(is_random, [*line.before(step.name), step]))
    keep_original = keep_original and not line.before("resize", keep_original=True)
    if keep_original and any(earlier.name == "cache" for earlier in run_before(line)):
        raise Refusal("a cache stores no originals")
    for sample in samples:
        value, frames = sample.value, np.asarray(sample.frames)
        frames = frames.reshape(-1, *frames.shape[-3:])
        if starts_run:
            sample = sample.but(entered=frames, **{} if sample.placed else {"scale": (1.0, 1.0), "offset": (0.0, 0.0)})
        by_nearest = is_gray16(frames) and "interpolation" not in step.options
        picture_of = partial(Picture, bilinear=step.options.get("interpolation") == "bilinear")
        picture = picture_of(frames, sample.scale, sample.offset, by_nearest=by_nearest)
        cameras = {key: np.asarray(value.extras[key]) for key in pathways_of(value)}
        cameras = {key: picture_of(own, by_nearest=by_nearest or is_depth(own, frames)) for key, own in cameras.items()}
        for each in (picture, *cameras.values()):
            change(each, random.Random(f"{sample.seed}/{step.name}/{draws}"), sample.view)
        point = (sample.point - np.array(sample.offset)) * picture.scale / sample.scale + picture.offset
        sample = sample.but(
            point=point, scale=picture.scale, offset=picture.offset, placed=sample.placed or placed or keep_original
        )
        if isinstance(value, sf.Clip) or sample.placed:
            clip = with_facts(value if isinstance(value, sf.Clip) else new_clip(frames, sample), sample)
            original = {"original": sample.entered} if keep_original else {}
            cameras = {key: camera.frames for key, camera in cameras.items()}
            value = clip.replace(frames=picture.frames, extras=clip.extras | original | cameras)
        else:
            value = picture.frames if value.ndim == 4 else picture.frames[0]
        yield sample.but(value=value)


def new_clip(frames, sample):
    return sf.Clip(frames, meta=sample.meta, last=sample.last)


def with_facts(item, sample):
    """Return `item` with what the pipeline knows about it, if it can hold that."""
    if isinstance(item, sf.Batch) and sample.members:
        rows = [with_facts(sf.Clip([]), member).extras for member in sample.members]
        return item.replace(extras=item.extras | stack(rows))
    if not isinstance(item, sf.Clip):
        return item
    facts = {} if sample.view is None else {"view": sample.view}
    if sample.placed:
        facts |= {"scale": np.float32(sample.scale), "offset": np.float32(sample.offset)}
    return item.replace(extras=item.extras | facts)


@means(
    "resize",
    takes=is_picture,
    height=[16, 21, 30],
    width=[16, 13, 40],
    fit=["stretch", "pad", "crop"],
    interpolation=SMOOTH,
    keep_original=[False, True],
)
def resize(samples, line, height, width, fit="stretch", interpolation="area", keep_original=False):
    def change(picture, chance, view):
        factor = (max if fit == "crop" else min)(height / picture.size[0], width / picture.size[1])
        scaled = [max(1, round(side * factor)) for side in picture.size]
        picture.stretch(*((height, width) if fit == "stretch" else scaled))
        if fit == "crop":
            picture.cut((scaled[0] - height) // 2, (scaled[1] - width) // 2, height, width)
        picture.pad(height, width)

    line.exact_pixels = False
    return change_pictures(samples, line, change, placed=fit == "pad", keep_original=keep_original)


@means("resize", takes=is_picture, short_side=[18, 27])
def resize_short_side(samples, line, short_side):
    def change(picture, chance, view):
        picture.stretch(*(round(side * (short_side / min(picture.size))) for side in picture.size))

    line.exact_pixels = False
    return change_pictures(samples, line, change)


@means(
    "crop",
    takes=is_picture,
    weight=3,
    height=[12, 9],
    width=[12, 11],
    mode=["center", "random", "random", "three", "three"],
)
def crop(samples, line, height, width, mode):
    if mode == "three" and (line.steps[0].name != "clips" or line.before("crop", mode="three")):
        raise Refusal("only clips() gives each clip three times, and only once")

    def change(picture, chance, view):
        rows, columns = picture.size[0] - height, picture.size[1] - width
        if min(rows, columns) < 0:
            raise Senseless("the crop doesn't fit")
        top, left = rows // 2, columns // 2
        if mode == "random":
            top, left = int(chance.random() * (rows + 1)), int(chance.random() * (columns + 1))
        elif mode == "three":
            top, left = (rows * view // 2, left) if rows > columns else (top, columns * view // 2)
        picture.cut(top, left, height, width)

    return change_pictures(samples, line, change)


@means(
    "crop",
    takes=is_picture,
    height=[16],
    width=[16, 19],
    mode=["random_resized"],
    area=[(0.4, 1.0)],
    aspect=[(1.0, 1.5)],
    interpolation=SMOOTH,
)
def crop_and_resize(samples, line, height, width, mode, area, aspect=(3 / 4, 4 / 3), interpolation="area"):
    def change(picture, chance, view):
        rows, columns = picture.size
        for _ in range(10):
            pixels, shape = rows * columns * chance.uniform(*area), math.exp(chance.uniform(*map(math.log, aspect)))
            part = math.sqrt(pixels / shape), math.sqrt(pixels * shape)
            if part[0] <= rows and part[1] <= columns:
                break
        else:
            shape = min(max(columns / rows, aspect[0]), aspect[1])
            part = min(rows, columns / shape), min(columns, rows * shape)
        part = round(part[0]), round(part[1])
        picture.cut(int(chance.random() * (rows - part[0] + 1)), int(chance.random() * (columns - part[1] + 1)), *part)
        picture.stretch(height, width)

    line.exact_pixels = False
    return change_pictures(samples, line, change)


@means("flip", takes=is_picture, probability=[0.5, 1.0])
def flip(samples, line, probability=0.5):
    return change_pictures(samples, line, lambda picture, chance, _: chance.random() < probability and picture.mirror())


@means("cache", takes=is_picture, weight=2, folder=[CacheFolder()])
def cached(samples, line, folder):
    run = run_before(line)
    if line.steps[line.at - len(run) - 1].name != "decode":
        raise Refusal("only decode and pixel stages may come before it")
    for step in run:
        varies = step.name == "cache" or is_random(step) or step.options.get("mode") == "three"
        if varies or step.options.get("keep_original"):
            raise Refusal(f"it can't store what {step} makes")
    return change_pictures(samples, line, lambda picture, chance, view: None)
