from fractions import Fraction

import numpy as np
import pytest

import streamflow as sf
from tests.footage import frame_numbers, make_video

pytestmark = pytest.mark.usefixtures("no_leaks")
UNFUSE = sf.map(lambda clip: clip)


def read(videos, *stages, count=1, fuse=True):
    pipeline = sf.clips(videos, 4, sampling="spaced", clips_per_video=count) | sf.decode()
    for stage in stages:
        pipeline |= stage
    return list(pipeline.configure(fuse=fuse))


def place_of(part, whole):
    windows = np.lib.stride_tricks.sliding_window_view(whole, part.shape)
    return np.argwhere((windows == part).all(axis=(4, 5, 6, 7)))[:, 1:3].tolist()


@pytest.mark.parametrize("interpolation", ["area", "bilinear", "bicubic", "nearest"])
def test_a_fused_resize_is_close_to_converting_first(videos, interpolation):
    stage = sf.resize(48, 40, interpolation)
    for fused, plain in zip(read(videos, stage), read(videos, UNFUSE, stage), strict=True):
        assert fused.frames.shape == (4, 48, 40, 3)
        assert np.abs(fused.frames.astype(int) - plain.frames).mean() < 2.5
        assert frame_numbers(fused.frames) == (1000 * fused.video_id + fused.indices).tolist()


@pytest.mark.parametrize(
    "stages",
    [
        [sf.flip(), sf.crop(50, 52, "random"), sf.resize(33, 35), sf.flip(), sf.resize(40, 40, fit="pad")],
        [sf.crop(32, 32, "random_resized"), sf.flip()],
        [sf.resize(short_side=48), sf.crop(48, 48, "three")],
        [UNFUSE, sf.crop(60, 60, "random"), sf.resize(30, 40, fit="pad"), sf.flip()],
    ],
)
def test_turning_fusion_off_changes_no_pixel(videos, stages):
    fused, apart = read(videos, *stages, count=4), read(videos, *stages, count=4, fuse=False)
    for one, other in zip(fused, apart, strict=True):
        assert np.array_equal(one.frames, other.frames)
        assert one.extras.keys() == other.extras.keys()
        assert all(np.allclose(one.extras[key], other.extras[key], atol=1e-4) for key in one.extras)


def test_crops_and_flips_on_the_planes_equal_those_on_converted_frames(videos):
    stages = sf.flip(), sf.crop(41, 37, "random"), sf.flip()
    for fused, plain in zip(read(videos, *stages, count=6), read(videos, UNFUSE, *stages, count=6), strict=True):
        assert np.array_equal(fused.frames, plain.frames)


def test_short_side_keeps_the_displayed_shape(videos, tmp_path):
    def widen(stream):
        stream.sample_aspect_ratio = Fraction(2)

    wide = make_video(tmp_path / "wide.mp4", configure=widen)
    sizes = [clip.frames.shape[1:3] for clip in read([*videos, wide], sf.resize(short_side=32))]
    assert sizes == [(32, 48), (48, 32), (32, 57), (32, 96)]


def test_a_random_stage_draws_once_a_clip_and_anew_each_epoch():
    frames = np.random.default_rng(0).integers(0, 255, (3, 20, 30, 3), np.uint8)
    pipeline = sf.source([frames] * 20) | sf.crop(8, 8, "random")
    first, second = ([tuple(*place_of(part, frames)) for part in pipeline] for _ in range(2))
    assert len(set(first)) > 10
    assert first != second
    flipped = [np.array_equal(part, frames[:, :, ::-1]) for part in sf.source([frames] * 200) | sf.flip(0.25)]
    assert 30 < sum(flipped) < 70


def test_streams_draw_once_a_visit(videos):
    plain = sf.streams(videos * 4, slots=12, frames=10, max_frames=30) | sf.decode() | sf.resize(32, 32) | sf.batch()
    mixed = sf.streams(videos * 4, slots=12, frames=10, max_frames=30) | sf.decode() | sf.resize(32, 32) | sf.flip()
    pairs = zip(plain, mixed | sf.batch(), strict=True)
    kept = [(one.frames == other.frames).all(axis=(1, 2, 3, 4)).tolist() for one, other in pairs]
    assert kept[0] == kept[1] == kept[2]
    assert set(kept[0]) == {True, False}


def test_three_crops_cover_the_longer_side(videos):
    for whole, views in zip(
        read(videos[:2]), np.reshape(read(videos[:2], sf.crop(64, 64, "three")), (2, 3)), strict=True
    ):
        along = whole.frames if whole.video_id else whole.frames.swapaxes(1, 2)
        for number, view in enumerate(views):
            assert view.extras["view"] == number
            assert np.array_equal(
                view.frames if view.video_id else view.frames.swapaxes(1, 2), along[:, 16 * number :][:, :64]
            )


@pytest.mark.parametrize("before", [sf.flip(0), UNFUSE])
def test_padding_records_how_points_map_back(videos, before):
    (batch,) = read(videos[:2], before, sf.resize(48, 48, fit="pad", keep_original=True), sf.batch(2))
    assert batch.extras["scale"].tolist() == [[0.5, 0.5]] * 2
    assert batch.extras["offset"].tolist() == [[0, 8], [8, 0]]
    assert not batch.frames[0, :, :8].any()
    assert frame_numbers(batch.frames[0, :, 8:40]) == batch.indices[0].tolist()
    assert all(
        np.array_equal(kept, clip.frames) for kept, clip in zip(batch.extras["original"], read(videos), strict=False)
    )


def test_the_mapping_follows_later_crops_and_flips():
    frame = np.zeros((40, 80, 1), np.uint8)
    frame[10:14, 20:24] = 255
    (clip,) = sf.source([frame]) | sf.resize(40, 40, fit="pad") | sf.crop(30, 30) | sf.flip(1)
    centre = np.argwhere(clip.frames[0, ..., 0]).mean(axis=0)[::-1] + 0.5
    assert ((centre - clip.extras["offset"]) / clip.extras["scale"]).tolist() == [22, 12]


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([sf.crop(100, 100)], "doesn't fit in frames of 96×64"),
        ([sf.resize(8, 8), sf.batch(2), sf.flip()], "before batch"),
        ([sf.batch(2)], r"0\.mp4 and .* Put resize"),
        ([sf.map(str), sf.flip()], "not a str"),
    ],
)
def test_what_cannot_work_says_why(videos, stages, message):
    with pytest.raises(sf.UsageError, match=message):
        read(videos, *stages)
