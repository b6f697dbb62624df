from fractions import Fraction

import av
import numpy as np
import pytest

from streamflow.errors import UsageError
from streamflow.video.decode.reader import Reader
from streamflow.video.pixels.convert import Converter, resize_frames
from streamflow.video.pixels.picture import Picture
from tests.footage import draw_frame, frame_numbers, make_video
from tests.video.kinds import turned

INTERPOLATIONS = ["area", "bilinear", "bicubic", "nearest"]
FORMATS = ["yuv420p", "yuvj420p", "yuv422p", "yuv444p", "yuv420p10le", "nv12", "gray", "bgr24", "rgba"]
# The tolerance that the docstring of `resize` states, in levels of 255.
MEAN_ERROR = {"rgb": 2.5, "gray": 1}


def picture_of(pixels, format):
    frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
    frame = frame.reformat(format=format, dst_color_range="JPEG" if "j" in format else "MPEG")
    frame.color_range = 2 if "j" in format else 1  # as a decoder would, and older PyAV doesn't
    return Picture.from_frame(frame)


def first_picture(path, number=0):
    with Reader(path) as reader:
        return next(reader.pictures([number]))


def mean_error(ours, expected):
    assert ours.shape == expected.shape
    return np.abs(ours.astype(int) - expected).mean()


def assert_close_to_convert_then_resize(picture, color, region, size, interpolation="area"):
    converter = Converter(color)
    top, left, height, width = region or (0, 0, picture.height, picture.width)
    plain = resize_frames(
        converter.convert(picture)[None, top : top + height, left : left + width], size, interpolation
    )
    fused = converter.convert(picture, region=region, size=size, interpolation=interpolation)
    assert mean_error(fused, plain[0]) < MEAN_ERROR[color]


@pytest.mark.parametrize("color", ["rgb", "gray"])
@pytest.mark.parametrize("format", FORMATS)
def test_fused_crops_and_resizes_are_close_to_convert_then_resize(format, color):
    picture = picture_of(draw_frame(1234, (240, 320)), format)
    for interpolation in INTERPOLATIONS:
        for region in (None, (40, 60, 200, 180), (41, 61, 199, 181), (239, 319, 1, 1)):
            for size in ((128, 160), (33, 47), (300, 400)):
                assert_close_to_convert_then_resize(picture, color, region, size, interpolation)


@pytest.mark.parametrize("name", ["bigbuckbunny.mp4", "phone_1080p.mp4", "bikes.mp4"])
def test_the_tolerance_holds_on_real_footage(name, shared_videos):
    picture = first_picture(shared_videos / "real" / name)
    for color in MEAN_ERROR:
        assert_close_to_convert_then_resize(picture, color, None, (224, 224))
        assert_close_to_convert_then_resize(picture, color, (11, 33, 251, 301), (112, 112))


@pytest.mark.parametrize("format", FORMATS)
def test_crops_and_bgr_are_exact(format):
    picture = picture_of(draw_frame(77), format)
    for color in ("rgb", "gray"):
        whole = Converter(color).convert(picture)
        assert np.array_equal(Converter(color).convert(picture, region=(33, 5, 30, 41)), whole[33:63, 5:46])
    for size in (None, (32, 32), (128, 128)):
        rgb, bgr = (Converter(color).convert(picture, size=size) for color in ("rgb", "bgr"))
        assert np.array_equal(rgb, bgr[..., ::-1])


@pytest.mark.parametrize("color_range", [1, 2])
@pytest.mark.parametrize(
    ("matrix", "weights"),
    [(5, (0.299, 0.587, 0.114)), (1, (0.2126, 0.7152, 0.0722)), (9, (0.2627, 0.678, 0.0593))],
)
def test_every_path_uses_the_files_own_matrix_and_range(matrix, weights, color_range, tmp_path):
    color = np.array([220, 40, 90])
    luma, (black, luma_span, chroma_span) = color @ weights, (0, 255, 255) if color_range == 2 else (16, 219, 224)
    u, v = (128 + (color[at] - luma) / (1 - weights[at]) / 2 * chroma_span / 255 for at in (2, 0))
    planes = np.repeat(np.rint([black + luma * luma_span / 255, u, v]).astype(np.uint8), [64 * 96, 32 * 48, 32 * 48])
    frame = av.VideoFrame.from_ndarray(planes.reshape(96, 96), format="yuv420p")
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", width=96, height=64, options={"qp": "0"})
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, color_range
        container.mux(stream.encode(frame) + stream.encode(None))
    picture = first_picture(tmp_path / "a.mp4")
    for region in (None, (1, 1, 51, 51)):
        for size in (None, (32, 32), (128, 128)):
            assert np.abs(Converter().convert(picture, region=region, size=size) - color).max() <= 4
            assert np.abs(Converter("gray").convert(picture, region=region, size=size) - color @ weights).max() <= 1.5


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_every_path_is_upright(degrees, mirrored, tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    picture = first_picture(turned(make_video(tmp_path / "a.mp4", 1, start=1234, configure=widen), degrees, mirrored))
    assert picture.pixel_aspect == (0.5 if degrees % 180 else 2)
    for color in MEAN_ERROR:
        converter = Converter(color)
        stored = converter.convert(first_picture(make_video(tmp_path / "plain.mp4", 1, start=1234)))
        expected = np.rot90(stored, degrees // 90)[:, :: -1 if mirrored else 1]
        assert (picture.height, picture.width) == expected.shape[:2]
        assert np.array_equal(converter.convert(picture), expected)
        assert np.array_equal(converter.convert(picture, region=(3, 7, 40, 50)), expected[3:43, 7:57])
        assert_close_to_convert_then_resize(picture, color, (2, 6, 40, 50), (32, 36))


def test_a_frame_of_another_size_is_treated_as_one_of_the_first_size(file_of_kind):
    picture = first_picture(file_of_kind("size_changes.ts"), 33)
    assert (picture.frame.height, picture.height) == (96, 64)
    for color in MEAN_ERROR:
        assert frame_numbers([Converter(color).convert(picture, size=(32, 32))]) == [33]
        assert_close_to_convert_then_resize(picture, color, (3, 5, 50, 60), (32, 32))


@pytest.mark.parametrize("color", ["rgb", "gray"])
def test_results_go_into_any_view_and_stay_valid(color):
    converter = Converter(color)
    pictures = [picture_of(draw_frame(number), "yuv420p") for number in (5, 6)]
    kept = [converter.convert(picture, size=(32, 48)) for picture in pictures]
    batch = np.zeros((kept[0].shape[2], 2, 32, 48), np.uint8).transpose(1, 2, 3, 0)
    for picture, row in zip(pictures, batch, strict=True):
        assert converter.convert(picture, size=(32, 48), out=row) is row
    assert np.array_equal(batch, kept)
    assert frame_numbers(kept) == [5, 6]


@pytest.mark.parametrize(("format", "color"), [("gray", "gray"), ("rgb24", "rgb")])
def test_writing_to_a_result_leaves_the_decoders_frame_alone(format, color):
    picture = picture_of(draw_frame(9), format)
    picture.frame.color_range = 2
    Converter(color).convert(picture)[...] = 0
    assert frame_numbers([Converter(color).convert(picture)]) == [9]


def test_area_is_the_mean_and_nearest_invents_no_value():
    frames = np.random.default_rng(0).choice(np.array([0, 100, 255], np.uint8), (2, 64, 96, 3))
    mean = frames.reshape(2, 16, 4, 24, 4, 3).mean(axis=(2, 4))
    assert np.abs(resize_frames(frames, (16, 24), "area") - mean).max() <= 1
    assert np.unique(resize_frames(frames[:, ::-1, :, :1], (20, 30), "nearest")).tolist() == [0, 100, 255]


def test_bad_arguments_are_refused():
    picture = picture_of(draw_frame(0), "yuv420p")
    with pytest.raises(UsageError, match="color"):
        Converter("grey")
    for arguments in ({"interpolation": "best"}, {"region": (60, 0, 5, 5)}, {"out": np.empty((64, 96, 1), np.uint8)}):
        with pytest.raises(UsageError):
            Converter().convert(picture, **arguments)
    with pytest.raises(UsageError, match="uint8"):
        resize_frames(np.zeros((1, 8, 8, 3)), (4, 4))
