"""What a miss stores besides its own frames."""

from types import SimpleNamespace

import numpy as np
import pytest

import streamflow as sf
from streamflow.video.cache.filling import frames_to_fill
from streamflow.video.sampling import Span
from tests.footage import frame_numbers, make_video


def fill(length, start, sampling="random", stored=(), first=0):
    index = SimpleNamespace(keyframes=np.arange(0, length, 250), keyframe_for=lambda number: number // 250 * 250)
    span, clip = Span(np.arange(length) / 30, first, length, length / 30), range(start, start + 64, 8)
    return frames_to_fill(index, span, sampling, list(clip), lambda numbers: [n for n in numbers if n not in stored])


def test_a_short_video_is_filled_whole_but_only_within_its_segment():
    assert sorted(fill(1800, 900)) == list(range(1800))
    assert sorted(fill(1800, 900, first=800)) == list(range(800, 1800))


def test_there_is_no_length_at_which_the_filled_share_drops():
    shares = [len(fill(length, 100)) / length for length in range(500, 12_000, 100)]
    assert np.abs(np.diff(shares)).max() < 0.08


def test_a_miss_in_a_long_video_fills_in_proportion_to_its_cost():
    for start, cost in ((50_000, 57), (50_180, 237)):
        assert 2 * cost <= len(fill(108_000, start)) <= 2 * cost + 10
    assert fill(108_000, 50_000, stored=range(50_000, 53_000))[0] == 53_000


def test_only_frames_that_the_sampling_can_ask_for_are_filled():
    assert fill(1800, 900, "uniform") == []
    assert sorted(fill(1800, 750, "keyframe")) == [key + at for key in range(0, 1750, 250) for at in range(0, 64, 8)]


@pytest.fixture(scope="module")
def long_video(tmp_path_factory):
    return make_video(tmp_path_factory.mktemp("filling") / "a.mp4", 700, size=(32, 48), gop=50)


@pytest.mark.parametrize("sampling", ["random", "keyframe", "spaced", "uniform", "sequential"])
def test_every_sampling_hits_from_the_second_epoch_on(sampling, long_video, tmp_path):
    options = {} if sampling == "uniform" else {"stride": 3}
    with sf.clips(long_video, 4, sampling=sampling, **options) | sf.decode() | sf.cache(tmp_path) as loader:
        for epoch in range(4):
            before = loader.stats()
            for clip in loader:
                assert frame_numbers(clip.frames[clip.valid]) == clip.indices[clip.valid].tolist()
            assert loader.stats().since(before)["decode"].cache_hit_share == (epoch > 0)
