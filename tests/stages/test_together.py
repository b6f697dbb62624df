"""What stages must get right between them."""

import json

import numpy as np
import pytest

import streamflow as sf
from tests.training.numbered import make_dataset

pytestmark = pytest.mark.usefixtures("no_leaks")


def set_extras(item):
    return item.replace(extras={"mine": 1.0})


FORGETFUL = {
    "map": sf.map(set_extras),
    "inline map": sf.map(set_extras, executor="inline"),
    "map to frames": sf.map(lambda clip: clip.frames),
    "flat_map": sf.flat_map(lambda clip: [set_extras(clip)]),
    "stateful": sf.stateful(lambda: set_extras),
    "map of a batch": sf.batch(2) | sf.map(set_extras) | sf.unbatch(),
    "map of a batch to frames": sf.batch(2) | sf.map(lambda batch: batch.frames) | sf.unbatch(),
}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("videos"), [24, 24])


@pytest.mark.parametrize("own", FORGETFUL)
def test_views_and_geometry_outlive_the_users_stage(dataset, own):
    start = sf.clips(dataset, 2, sampling="spaced") | sf.decode() | sf.resize(40, 50, fit="pad")
    end = sf.crop(30, 30, "three") | sf.flip(1.0)
    for plain, other in zip(start | end, start | FORGETFUL[own] | end, strict=True):
        assert np.array_equal(plain.frames, other.frames)
        assert all(np.allclose(plain.extras[key], other.extras[key]) for key in ("view", "scale", "offset"))


def test_geometry_that_the_user_has_set_is_kept(dataset):
    own = sf.map(lambda clip: clip.replace(extras={"scale": np.array([7.0, 7.0])})) | sf.map(set_extras)
    clip = next(iter(sf.clips(dataset, 2) | sf.decode() | sf.resize(40, 50, fit="pad") | own))
    assert clip.extras["scale"].tolist() == [7, 7] and sorted(clip.extras) == ["mine", "offset", "scale"]


def test_a_live_frames_arrival_outlives_the_users_stage(dataset):
    with sf.live(dataset[0][0]) | sf.decode() | sf.map(set_extras) as clips:
        assert sorted(next(iter(clips)).extras) == ["arrival", "mine"]


@pytest.mark.parametrize(
    ("stages", "count"),
    [
        (sf.batch(2) | sf.unbatch() | sf.batch(10) | sf.unbatch(), 23),
        (sf.batch(1) | sf.batch(4, drop_last=True) | sf.unbatch(), 20),
        (sf.batch(2, drop_last=True) | sf.batch(11) | sf.unbatch() | sf.unbatch(), 22),
    ],
)
def test_len_holds_through_several_batches(stages, count):
    line = sf.source(range(23)) | stages
    assert len(line) == len(list(line)) == count


@pytest.mark.parametrize(
    "stages",
    [
        sf.batch(4, drop_last=True) | sf.unbatch(),
        sf.batch(4) | sf.map(lambda batch: batch[::-1]) | sf.unbatch() | sf.batch(3) | sf.map(np.cumsum) | sf.unbatch(),
        sf.batch(3) | sf.filter(lambda batch: batch[0] != 3) | sf.unbatch() | sf.flat_map(lambda n: [n, -n]),
    ],
)
def test_a_state_from_between_two_rows_of_a_batch_resumes_exactly(stages):
    line = sf.source(range(10)) | stages
    items, states = zip(*[(int(item), json.dumps(line.state_dict())) for item in line], strict=True)
    for done, state in enumerate(states[:-1], 1):
        line.load_state_dict(json.loads(state))
        assert tuple(map(int, line)) == items[done:]


def test_draws_are_the_same_with_a_batch_and_unbatch_before_them():
    def crops(between):
        frames = np.arange(400, dtype=np.uint8).reshape(1, 20, 20, 1)
        return [part.tolist() for part in sf.source([frames] * 6) | between | sf.crop(2, 2, "random")]

    assert crops(sf.batch(4) | sf.unbatch()) == crops(sf.map(np.copy))


@pytest.mark.parametrize(
    "dropping",
    [
        sf.filter(lambda clip: clip.indices[0] != 8),
        sf.flat_map(lambda clip: [clip] * int(clip.indices[0] != 8)),
        sf.batch(1) | sf.filter(lambda batch: batch.indices[0, 0] != 8) | sf.unbatch(),
    ],
)
def test_a_window_starts_anew_after_a_gap(dataset, dropping):
    windows = sf.clips(dataset[:1], 4) | sf.decode() | dropping | sf.window(8, 4)
    assert [(clip.indices.tolist(), clip.first) for clip in windows] == [
        (list(range(start, start + 8)), start != 16) for start in (0, 12, 16)
    ]


@pytest.mark.parametrize("step", [1, 3])
def test_only_the_final_window_of_a_video_is_its_last(step, dataset):
    marks = [clip.last for clip in sf.clips(dataset[:1], 8) | sf.decode() | sf.window(2, step)]
    assert marks == [False] * (len(marks) - 1) + [True]


def test_windows_of_three_views_are_refused(dataset):
    with pytest.raises(sf.UsageError, match="three times"):
        (sf.clips(dataset, 4) | sf.decode() | sf.window(8) | sf.crop(8, 8, "three")).explain()


def test_stateful_starts_anew_at_a_video_whose_first_clip_was_dropped(dataset):
    def counter():
        seen = []
        return lambda clip: seen.append(0) or len(seen)

    line = sf.clips(dataset, 8) | sf.decode() | sf.filter(lambda clip: not clip.first) | sf.stateful(counter)
    assert list(line) == [1, 2, 1, 2]


@pytest.mark.parametrize(
    ("color", "pixel", "wanted"),
    [
        ("gray", [255, 0, 0], [76]),
        ("gray", [0, 255, 0, 9], [150]),
        ("gray", [7], [7]),
        ("rgb", [7], [7, 7, 7]),
        ("rgb", [1, 2, 3, 4], [1, 2, 3]),
        ("bgr", [1, 2, 3], [1, 2, 3]),
    ],
)
def test_decode_gives_arrays_the_channels_of_its_colour(color, pixel, wanted):
    (clip,) = sf.source([np.tile(np.uint8(pixel), (2, 4, 4, 1))]) | sf.decode(color)
    assert clip.frames.dtype == np.uint8 and clip.frames.tolist() == np.tile(wanted, (2, 4, 4, 1)).tolist()


def test_normalize_warns_once_of_floats_that_are_scaled_already():
    with pytest.warns(UserWarning, match="floats up to 1") as caught:
        list(sf.source([np.full((2, 3), level) for level in (0.0, 0.5, 0.6)]) | sf.normalize())
    assert len(caught) == 1


@pytest.mark.parametrize("shape", [(8, 3, 16, 16), (3, 8, 16, 16)])
def test_batch_warns_of_frames_with_their_channels_first(shape):
    frames = np.zeros(shape, np.uint8)
    for line in (sf.source([sf.Clip(frames)]) | sf.batch(1), sf.source([frames]) | sf.batch(1, "BCTHW")):
        with pytest.warns(UserWarning, match="channels first"):
            list(line)


@pytest.mark.filterwarnings("error")
def test_what_is_right_brings_no_warning():
    list(sf.source([np.zeros((8, 3, 16, 16))]) | sf.batch(1))
    list(sf.source([np.full((2, 3), level) for level in (200.0, 0.5)]) | sf.normalize())
