import itertools
import os
from random import Random

import av
import numpy as np
import pytest

from streamflow.bench.workloads.sample import scene
from streamflow.video.decode.reader import Reader
from streamflow.video.native import core
from streamflow.video.pixels import kernels
from streamflow.video.pixels.convert import Converter, resize_frames
from streamflow.video.pixels.deep import draw_deep
from streamflow.video.pixels.draw import draw
from streamflow.video.pixels.geometry import Cut, Mirror, Pad, Scale
from streamflow.video.pixels.hdr import ToneCurve
from streamflow.video.pixels.picture import Orientation, Picture
from streamflow.video.pixels.planes import view
from streamflow.video.pixels.viewport import Viewport
from tests.footage import make_video
from tests.native import reference

GUARD = 77


def side(chance):
    return chance.choice([1, 2, 3, 15, 16, 17, 31, 33, 128, 130, chance.randint(1, 70), chance.randint(1, 200)])


def part(chance, height, width):
    rows, columns = (chance.choice([length, chance.randint(1, length)]) for length in (height, width))
    return chance.randint(0, height - rows), chance.randint(0, width - columns), rows, columns


def scaled_size(chance, height, width):
    return tuple(max(side(chance), -(-length // 32)) for length in (height, width))


def noise(chance, shape, bits=8):
    random = np.random.default_rng(chance.getrandbits(32))
    values = random.choice([0, 2**bits - 1], shape) if chance.random() < 0.2 else random.integers(2**bits, size=shape)
    return values.astype(np.uint8 if bits == 8 else np.uint16)


def strided(plane, chance):
    """Return the plane's bytes with gaps between rows and none after the last, so that ASan sees any overrun."""
    rows = np.pad(plane.view(np.uint8), ((0, 0), (0, gap := chance.choice([0, 0, 2, 14, 64]))), constant_values=GUARD)
    return rows.ravel()[: rows.size - gap].copy(), rows.shape[1]


def guarded(chance, shape):
    """Return memory in some layout, and a view of `shape` inside it."""
    order, gap = chance.choice([(0, 1, 2), (0, 1, 2), (2, 0, 1), (1, 0, 2)]), chance.choice([0, 3])
    memory = np.full([shape[axis] + 2 * gap * (axis < 2) for axis in order], GUARD, np.uint8)
    inside = memory.transpose(np.argsort(order))[gap : gap + shape[0], gap : gap + shape[1]]
    return memory, inside[tuple(slice(None, None, chance.choice([1, 1, -1])) for _ in shape)]


@pytest.mark.usefixtures("each_kernel_set")
@pytest.mark.parametrize("seed", range(4))
def test_frames_are_converted_as_the_reference_does(seed):
    chance = Random(seed)
    for _ in range(100):
        height, width, bits, color = (
            side(chance),
            side(chance),
            chance.choice([8, 8, 10]),
            chance.choice(["rgb", "gray"]),
        )
        region = part(chance, height, width)
        size = scaled_size(chance, *region[2:])
        if size == region[2:] or chance.random() < 0.2:
            height, width, bits = height + height % 2, width + width % 2, 8
            region, size = (0, 0, height, width), (height, width)
        halves = (height + 1) // 2, (width + 1) // 2
        planes = [noise(chance, shape, bits) for shape in ((height, width), halves, halves)]
        interpolation, window = chance.choice(["area", "bilinear"]), part(chance, *size)
        tags = {"bits": bits, "matrix": chance.choice([*reference.SHARES]), "full_range": chance.random() < 0.5}
        rows, columns = (
            (full, region[at], region[at + 2], size[at], window[at]) for at, full in enumerate((height, width))
        )
        memory, out = guarded(chance, (*window[2:], 1 if color == "gray" else 3))
        data, strides = zip(*(strided(plane, chance) for plane in planes), strict=True)
        format, geometry = "yuv420p" if bits == 8 else "yuv420p10le", (rows, columns, interpolation == "bilinear", b"")
        core.convert(format, data, strides, tags["matrix"], 1 + tags["full_range"], geometry, out)
        exact, ideal = (
            reference.convert(planes, region, size, interpolation, color, exact=each, **tags)[
                window[0] : window[0] + window[2], window[1] : window[1] + window[3]
            ]
            for each in (True, False)
        )
        assert np.array_equal(out, exact), (geometry, tags)
        allowed = 0.8 if color == "gray" or size[1] % 2 else 4.3
        if bits == 8 and region[2:] != size and region[3] <= (3 if color == "gray" else 6) * size[1]:
            allowed += 3.5 if color == "gray" else 10  # weights of 7 bits, on edges from black to white
        assert np.abs(out - ideal).max() < allowed, (geometry, tags)
        out[...] = GUARD
        assert (memory == GUARD).all()


@pytest.mark.usefixtures("each_kernel_set")
def test_arrays_are_resized_as_the_reference_does():
    chance = Random(0)
    for _ in range(100):
        frames = noise(chance, (2, side(chance), side(chance), chance.randint(1, 4)))
        top, left, height, width = part(chance, *frames.shape[1:3])
        frames = frames[:, top : top + height, left : left + width][
            :, :: chance.choice([1, -1]), :: chance.choice([1, -1])
        ]
        size, interpolation = scaled_size(chance, height, width), chance.choice(["area", "bilinear"])
        resized = resize_frames(frames, size, interpolation)[1]
        assert np.array_equal(resized, reference.resize(frames[1], size, interpolation, exact=True))
        assert np.abs(resized - reference.resize(frames[1], size, interpolation, exact=False)).max() < 0.7


def noisy_frame(chance, height, width, format="yuv420p"):
    frame = av.VideoFrame(width, height, format)
    for plane in frame.planes:
        view(plane)[...] = noise(chance, (plane.height, plane.width, 1))
    return frame


def drawn(picture, viewport, color):
    rows = np.full((1, *viewport.result, 1 if color == "gray" else 3), GUARD, np.uint8)
    viewport.clear_bars(rows)
    draw(picture, viewport, color, rows, 0)
    return rows[0]


@pytest.mark.parametrize(("format", "color_range"), [("yuv420p", 0), ("yuv420p", 1), ("yuv420p", 2), ("yuvj420p", 2)])
def test_unresized_frames_equal_those_of_swscale(format, color_range):
    chance = Random(color_range)
    for matrix, color in itertools.product(range(18), ["rgb", "bgr", "gray"]):
        frame = noisy_frame(chance, chance.choice([2, 16, 34, 35]), 2 * chance.randint(1, 99) + (matrix == 5), format)
        frame.colorspace, frame.color_range = matrix, color_range
        picture = Picture.from_frame(frame)
        assert np.array_equal(
            drawn(picture, Viewport.whole(frame.height, frame.width), color), Converter(color).convert(picture)
        )


@pytest.mark.parametrize("format", ["yuv420p", "yuv444p"])
def test_a_viewport_gives_what_its_steps_give_one_by_one(format):
    chance = Random(0)
    for turn in [*itertools.product([False, True], repeat=3)] * 12:
        orientation, frame = Orientation(*turn), noisy_frame(chance, 40, 150, format)
        picture = Picture(frame, orientation, *((150, 40) if orientation.transpose else (40, 150)), 1.0)
        viewport, color = Viewport.whole(picture.height, picture.width), chance.choice(["rgb", "bgr", "gray"])
        expected = Converter(color).convert(picture)
        if chance.random() < 0.7:
            region = part(chance, *viewport.result)
            size = scaled_size(chance, *region[2:])
            viewport = viewport.then(Cut(region)).then(Scale(size, "area"))
            expected = drawn(picture, viewport, color)
            plain = Converter(color).convert(picture, region=region, size=size)
            if min(*size, *region[2:]) >= 8:  # swscale's filters are uneven in smaller pictures
                assert np.abs(expected.astype(int) - plain).mean() < 1.5  # a shift of this noise would be far more
        for _ in range(4):
            top, left, height, width = region = part(chance, *viewport.result)
            bars = Pad((viewport.result[0] + 5, viewport.result[1] + 7), 2, 6)
            step, expected = chance.choice([
                (Cut(region), expected[top : top + height, left : left + width]),
                (Mirror(), expected[:, ::-1]),
                (bars, np.pad(expected, ((2, 3), (6, 1), (0, 0)))),
            ])  # fmt: skip
            viewport = viewport.then(step)
            assert np.array_equal(drawn(picture, viewport, color), expected), viewport


@pytest.mark.parametrize(
    "name",
    ["real/bigbuckbunny.mp4", "real/phone_1080p.mp4", "real/bikes.mp4", "awkward/ten_bit.mp4", "awkward/odd_size.webm"],
)
def test_resized_footage_is_within_half_a_level_of_swscale(name, shared_videos):
    assert_resizing_is_within_half_a_level(shared_videos / name, 20)


@pytest.mark.parametrize(
    ("size", "pix_fmt", "codec"),
    [((360, 640), "yuv420p", "libx264"), ((272, 480), "yuv420p10le", "libx264"), ((193, 257), "yuv420p", "libvpx-vp9")],
)
def test_a_resized_scene_that_looks_natural_is_within_half_a_level_of_swscale(tmp_path, size, pix_fmt, codec):
    pictures = scene(1, 3, size[::-1])
    path = make_video(tmp_path / "a.mp4", 3, size=size, pix_fmt=pix_fmt, codec=codec, draw=lambda *_: next(pictures))
    assert_resizing_is_within_half_a_level(path, 2)


def assert_resizing_is_within_half_a_level(path, number):
    with Reader(path) as reader:
        picture = next(reader.pictures([number]))
    whole = Viewport.whole(picture.height, picture.width)
    for region in (whole.region, (11, 33, 101, 131)):
        for size, interpolation, color in itertools.product(
            [(224, 224), (112, 112), (75, 333)], ["area", "bilinear"], ["rgb", "gray"]
        ):
            viewport = whole.then(Cut(region)).then(Scale(size, interpolation))
            ours = np.empty((1, *size, 1 if color == "gray" else 3), np.uint8)
            assert kernels.convert(picture, viewport, color, ours)
            plain = Converter(color).convert(picture, region=region, size=size, interpolation=interpolation)
            assert np.abs(ours[0].astype(int) - plain).mean() < 0.5, (region, size, interpolation, color)


@pytest.mark.parametrize("format", ["yuv420p", "yuv420p10le", "yuv422p10le", "yuv444p", "yuv444p10le"])
@pytest.mark.parametrize("curve", [ToneCurve(16, 9, 10.0), ToneCurve(18, 9, 10.0), ToneCurve(16, 12, 40.0)])
def test_tone_mapping_agrees_with_floating_point_in_both_sets_of_kernels(curve, format):
    rows, columns = np.ogrid[:66, :134]
    smooth = np.stack([120 + 100 * np.sin(columns / 50 + rows / 40 + turn) for turn in (0, 0.4, 0.8)], -1)
    frame = av.VideoFrame.from_ndarray(smooth.astype(np.uint8)).reformat(format=format)
    frame.colorspace = 9
    picture, whole = Picture.from_frame(frame), Viewport.whole(66, 134)
    for viewport in (whole, whole.then(Cut((3, 5, 50, 71))).then(Mirror()), whole.then(Scale((33, 45), "area"))):
        for color in ("rgb", "bgr", "gray"):
            portable, fastest, plain = np.zeros((3, 1, *viewport.result, 1 if color == "gray" else 3), np.uint8)
            try:
                for out in (portable, fastest):
                    core.choose_kernels(out is portable)
                    assert kernels.convert(picture, viewport, color, viewport.inside(out), curve)
            finally:
                core.choose_kernels(os.environ.get("STREAMFLOW_NATIVE") == "portable")
            draw_deep(picture, viewport, color, viewport.inside(plain)[0], curve)
            assert np.array_equal(portable, fastest)
            assert np.abs(fastest.astype(int) - plain).mean() < 1


def test_what_would_reach_outside_memory_is_refused():
    planes, out = (
        (np.zeros(64, np.uint8), np.zeros(16, np.uint8), np.zeros(16, np.uint8)),
        np.zeros((4, 4, 3), np.uint8),
    )
    axis = (8, 0, 8, 4, 0)
    core.convert("yuv420p", planes, (8, 4, 4), 2, 0, (axis, axis, False, b""), out)
    for wrong in [
        (8, 1, 8, 4, 0),
        (8, -1, 8, 4, 0),
        (8, 0, 0, 4, 0),
        (8, 0, 8, 4, 1),
        (8, 0, 8, 3, 0),
        (9, 0, 9, 4, 0),
    ]:
        with pytest.raises(ValueError):
            core.convert("yuv420p", planes, (8, 4, 4), 2, 0, (wrong, axis, False, b""), out)
    for format, strides in [("yuv420p10le", (8, 4, 4)), ("rgb24", (8, 4, 4)), ("yuv420p", (9, 4, 4))]:
        with pytest.raises(ValueError):
            core.convert(format, planes, strides, 2, 0, (axis, axis, False, b""), out)
