import numpy as np
import pytest
import torch

import streamflow as sf
from tests.footage import make_video

pytestmark = pytest.mark.usefixtures("no_leaks")

CUT = sf.crop(24, 32, "random") | sf.flip()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    def noise(number, size):
        return np.random.default_rng(number).integers(0, 255, (*size, 3), np.uint8)

    folder = tmp_path_factory.mktemp("views")
    return [str(make_video(folder / f"{n}.mp4", 6, start=10 * n, draw=noise)) for n in range(4)]


def cut_by(geometry, frames):
    return np.stack([geometry.mask(frame) for frame in frames])


@pytest.mark.parametrize("between", [sf.flip(0), sf.map(lambda clip: clip)], ids=["fused", "apart"])
def test_each_view_has_its_own_draws_and_the_geometry_that_leads_to_it(files, between):
    source = sf.clips(files, 2, sampling="spaced") | sf.decode()
    line = source | between | sf.views(a=CUT, b=CUT, small=sf.crop(8, 8, "random"))
    clips = list(line)
    for clip, whole in zip(clips, source, strict=True):
        assert clip.frames is clip.extras["a"] and clip.geometry == clip.geometries["a"]
        for name in ("a", "b", "small"):
            assert np.array_equal(clip.extras[name], cut_by(clip.geometries[name], whole.frames))
    assert len({clip.geometries[name] for clip in clips for name in "ab"}) == 8
    assert line.stats()["decode"].items == 4


def test_views_follow_layout_and_normalize_and_pad_a_short_rank(files):
    def line(**options):
        views = sf.views(a=CUT, b=sf.resize(10, 12))
        return sf.clips(files[:3], 2, sampling="spaced", **options) | sf.decode() | views

    (batch,) = line(shard=(1, 2)) | sf.batch(2, "BCTHW") | sf.to_device("cpu") | sf.normalize()
    last = list(line())[-1]
    assert batch.frames is batch.extras["a"] and batch.extras["b"].shape == (2, 3, 2, 10, 12)
    assert torch.allclose(batch.extras["b"][0], torch.from_numpy(last.extras["b"]).permute(3, 0, 1, 2) / 255)
    assert batch.geometries["b"][0] == last.geometries["b"]
    assert not batch.extras["b"][1].any() and not batch.valid[1].any()


@pytest.mark.parametrize("between", [sf.flip(0), sf.map(lambda clip: clip)], ids=["fused", "apart"])
def test_every_camera_has_every_view_with_the_same_draws(files, between):
    rows = [{"cameras": {"top": files[0], "side": files[0]}, "times": [0]}]
    (batch,) = sf.clips(rows, sampling="given") | sf.decode() | between | sf.views(a=CUT, b=CUT) | sf.batch(1)
    assert sorted(batch.extras) == ["a", "a/side", "b", "b/side", "side", "top"]
    assert all(np.array_equal(batch.extras[key], batch.frames) for key in ("top", "side", "a/side"))
    assert np.array_equal(batch.extras["b/side"], batch.extras["b"])
    assert not np.array_equal(batch.extras["b"], batch.frames)


def test_views_of_cached_frames_are_those_of_decoded_ones(files, tmp_path):
    source, views = sf.clips(files, 2, sampling="spaced") | sf.decode(), sf.views(a=CUT, b=CUT)
    for cached, plain in zip(source | sf.cache(tmp_path) | views, list(source | views), strict=True):
        assert np.array_equal(cached.extras["b"], plain.extras["b"])


def test_a_state_is_refused_for_other_views(files):
    source = sf.clips(files, 2) | sf.decode()
    state = (source | sf.views(a=CUT, b=CUT)).state_dict()
    with pytest.raises(sf.UsageError, match="views"):
        (source | sf.views(a=CUT, b=sf.flip())).load_state_dict(state)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (sf.views, "needs at least one"),
        (lambda: sf.views(a=sf.map(abs)), "may have only resize"),
        (lambda: sf.views(a=abs), "may have only resize"),
        (lambda: sf.views(a=sf.crop(8, 8, "three")), "put those before it"),
        (lambda: sf.views(a=CUT) | sf.flip(), "before views"),
        (lambda: sf.batch(2) | sf.views(a=CUT), "before batch"),
        (lambda: sf.views(scale=CUT), "can't be named 'scale'"),
    ],
)
def test_what_cannot_work_is_refused(files, make, words):
    with pytest.raises(sf.UsageError, match=words):
        list(sf.clips(files, 2) | sf.decode() | make())
