import os
import shutil

import numpy as np
import pytest

import streamflow as sf
from tests.footage import frame_numbers, make_video

pytestmark = pytest.mark.usefixtures("no_leaks")


def loader(videos, cache, size=48, color="rgb", **options):
    source = sf.clips(videos, 4, stride=3, sampling="random", clips_per_video=2, shuffle=True)
    before = source | sf.decode(color, **options) | sf.resize(size, size)
    return (before | cache if cache else before) | sf.crop(40, 40, "random") | sf.flip() | sf.batch(2)


def epoch(pipeline):
    """Return an epoch's frames, and how many frames were decoded for it."""
    before = pipeline.stats()
    frames = np.concatenate([batch.frames for batch in pipeline])
    return frames, pipeline.stats().since(before)["decode"].tallies["frames_decoded"]


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["thread", "process"])
def test_other_clips_of_later_epochs_hit_with_identical_pixels(videos, tmp_path, executor):
    plain = loader(videos, None)
    with loader(videos, sf.cache(tmp_path), executor=executor) as cached:
        for number in range(3):
            frames, decoded = epoch(cached)
            assert np.array_equal(frames, epoch(plain)[0])
            assert (decoded > 0) == (number == 0)
    assert epoch(loader(videos, sf.cache(tmp_path)).configure(fuse=False))[1] == 0


@pytest.mark.parametrize("change", [{"size": 50}, {"color": "bgr"}])
def test_other_settings_do_not_hit(videos, tmp_path, change):
    epoch(loader(videos, sf.cache(tmp_path)))
    assert np.array_equal(
        epoch(loader(videos, sf.cache(tmp_path), **change))[0], epoch(loader(videos, None, **change))[0]
    )


def test_a_replaced_file_is_decoded_again(videos, tmp_path):
    path = shutil.copy(videos[0], tmp_path / "a.mp4")
    pipeline = sf.clips(path, 30) | sf.decode() | sf.cache(tmp_path / "cache")
    assert frame_numbers(next(iter(pipeline)).frames)[0] == 0
    os.replace(make_video(tmp_path / "b.mp4", 30, start=500), path)
    assert frame_numbers(next(iter(pipeline)).frames)[0] == 500


def test_a_damaged_entry_costs_a_decode_and_never_a_wrong_frame(videos, tmp_path):
    right, _ = epoch(loader(videos, sf.cache(tmp_path)))
    for file in tmp_path.rglob("*.frames"):
        data = np.fromfile(file, np.uint8)
        data[4096::1000] ^= 0xFF
        data.tofile(file)
    frames, decoded = epoch(loader(videos, sf.cache(tmp_path)))
    assert decoded > 0
    assert np.array_equal(frames, right)


def test_a_dataset_larger_than_the_budget_gains_in_proportion(videos, tmp_path):
    copies = [shutil.copy(videos[0], tmp_path / f"{number}.mp4") for number in range(20)]
    pipeline = loader(copies, sf.cache(tmp_path / "cache", max_bytes=10 * 30 * 48 * 48 * 3))
    epoch(pipeline)
    before = pipeline.stats()
    epoch(pipeline)
    later = pipeline.stats().since(before)["decode"]
    assert 0.4 < later.tallies["cache_hits"] / later.frames < 0.6


@pytest.mark.parametrize("before", [sf.flip(), sf.crop(32, 32, "random"), sf.crop(32, 32, "three"), sf.map(str)])
def test_random_stages_and_the_users_own_are_refused_before_it(videos, tmp_path, before):
    with pytest.raises(sf.UsageError, match="after"):
        (sf.clips(videos, 4) | sf.decode() | before | sf.cache(tmp_path)).explain()
