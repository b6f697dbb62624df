import itertools
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import streamflow as sf
from tests.footage import frame_numbers, make_video
from tests.training.numbered import SPACING, all_shown, every_frame, make_dataset, rows, shown, summary

LENGTHS = [40, 23, 3, 64, 16]
RULES = ["random", "keyframe", "uniform", "spaced"]


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("videos"), LENGTHS)


def read(*args, **options):
    return [shown(clip) for clip in sf.clips(*args, **options) | sf.decode()]


@pytest.mark.parametrize("shuffle", [False, True])
def test_sequential_clips_give_every_frame_once_with_its_own_index_time_and_label(videos, shuffle):
    loader = sf.clips(videos, 8, shuffle=shuffle, group_size=2) | sf.decode() | sf.batch(4)
    batches = list(loader)
    assert len(batches) == len(loader) == 5
    assert sorted(all_shown(batches)) == every_frame(LENGTHS)
    assert (all_shown(batches) == every_frame(LENGTHS)) != shuffle
    for clip in rows(batches):
        assert shown(clip) == (clip.video_id * SPACING + clip.indices[clip.valid]).tolist()
        np.testing.assert_allclose(clip.times, clip.indices / 25)
        assert (clip.path, clip.label) == videos[clip.video_id] and clip.first == (clip.indices[0] == 0)
        assert (clip.frames[~clip.valid] == clip.frames[clip.valid][-1]).all()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stride": 3}, [[0, 3, 6, 9], [12, 15, 18, 21], [24, 27, 30, 33], [36, 39]]),
        ({"stride": 3, "tail": "drop"}, [[0, 3, 6, 9], [12, 15, 18, 21], [24, 27, 30, 33]]),
        ({"stride": 10, "step": 4}, [[0, 10, 20, 30], [4, 14, 24, 34], [8, 18, 28, 38], [12, 22, 32]]),
        ({"step": 19}, [[0, 1, 2, 3], [19, 20, 21, 22], [38, 39]]),
        ({"fps": 5}, [[0, 5, 10, 15], [20, 25, 30, 35]]),
        ({"fps": 5, "step": 2}, [[0, 5, 10, 15], [10, 15, 20, 25], [20, 25, 30, 35]]),
        ({"sampling": "uniform"}, [[5, 15, 25, 35]]),
        ({"sampling": "spaced", "clips_per_video": 3}, [[0, 1, 2, 3], [18, 19, 20, 21], [36, 37, 38, 39]]),
    ],
)
def test_each_sampling_gives_the_frames_that_it_names(videos, options, expected):
    assert read(videos[:1], 4, **options) == expected
    assert len(sf.clips(videos[:1], 4, **options)) == len(expected)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_clip_spans_the_same_seconds_at_every_frame_rate(tmp_path, suffix):
    rates = [15, 24, 30, 60]
    paths = [make_video(tmp_path / f"{rate}.{suffix}", 2 * rate, rate=rate, size=(32, 32)) for rate in rates]
    for sampling in ("sequential", "random", "spaced"):
        clips = list(sf.clips(paths, 20, fps=20, sampling=sampling) | sf.decode())
        assert len(clips) == (8 if sampling == "sequential" else 4)
        for clip in clips:
            numbers = shown(clip)
            assert numbers == [numbers[0] + tick * rates[clip.video_id] // 20 for tick in range(20)]


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_variable_rate_is_sampled_by_time(tmp_path, suffix):
    ticks = [*range(20), *range(20, 60, 8), *range(60, 80, 2)]
    path = make_video(tmp_path / f"variable.{suffix}", len(ticks), rate=40, ticks=ticks)
    on_screen = [int(np.searchsorted(ticks, tick, "right")) - 1 for tick in range(0, 80, 4)]
    assert read(path, 10, fps=10) == [on_screen[:10], on_screen[10:]]


@pytest.mark.parametrize(("sampling", "allowed"), [("random", range(34)), ("keyframe", [0, 12, 24])])
def test_random_clips_change_with_the_clip_the_epoch_and_the_seed(videos, sampling, allowed):
    def epochs(seed):
        loader = sf.clips(videos[:1], 4, 2, sampling=sampling, clips_per_video=12, seed=seed) | sf.decode()
        return [tuple(tuple(shown(clip)) for clip in loader) for _ in range(2)]

    drawn = epochs(0) + epochs(1)
    assert len(set(drawn)) == 4 and drawn[:2] == epochs(0)
    for clips in drawn:
        assert len(clips) == 12 and len(set(clips)) > 1
        assert all(clip[0] in allowed and clip == tuple(range(clip[0], clip[0] + 8, 2)) for clip in clips)


@pytest.mark.parametrize("sampling", ["sequential", *RULES])
def test_a_short_video_follows_the_named_policy_and_is_never_dropped(videos, sampling):
    expected = {"pad": [400, 401, 402, 0, 0], "repeat": [400, 401, 402, 402, 402], "loop": [400, 401, 402, 400, 401]}
    for policy, numbers in expected.items():
        (clip,) = sf.clips(videos[2:3], 5, sampling=sampling, when_short=policy) | sf.decode()
        assert frame_numbers(clip.frames) == numbers and clip.valid.tolist() == [True] * 3 + [False] * 2
    with pytest.raises(sf.VideoError, match=r"02\.mp4: it is too short"):
        read(videos, 5, sampling=sampling, when_short="error")


def test_the_tail_of_a_long_video_is_not_a_short_video(videos):
    assert read(videos[1:2], 20, when_short="error")[-1] == [220, 221, 222]
    assert read(videos[2:3], 20, tail="drop") == [[400, 401, 402]]


@pytest.mark.parametrize("bounds", [{"start": 0.4, "end": 1.2}, {"start_frame": 10, "end_frame": 30}])
def test_clips_stay_within_their_segment(videos, bounds):
    segment = [{"path": videos[0][0], **bounds}]
    assert read(segment, 8) == [list(range(10, 18)), list(range(18, 26)), list(range(26, 30))]
    assert read(segment, 3, fps=5) == [[10, 15, 20], [25]]
    assert read(segment, 4, sampling="uniform") == [[12, 17, 22, 27]]
    assert read(segment, 4, sampling="spaced", clips_per_video=2) == [[10, 11, 12, 13], [26, 27, 28, 29]]
    assert {clip[0] for clip in read(segment, 18, sampling="random", clips_per_video=30)} == {10, 11, 12}
    assert {clip[0] for clip in read(segment, 4, sampling="keyframe", clips_per_video=30)} == {12, 24}


def test_segments_of_one_file_are_videos_of_their_own_and_one_past_the_end_is_an_error(videos):
    path = videos[0][0]
    clips = list(sf.clips([(path, 5, 1.0, 1.2), (path, 6, 0.0, 0.2)], 5) | sf.decode())
    assert [(clip.video_id, clip.label, shown(clip)[0]) for clip in clips] == [(0, 5, 25), (1, 6, 0)]
    for sampling in ("sequential", "random"):
        with pytest.raises(sf.VideoError, match=r"00\.mp4: no frame lies within"):
            read([(path, 5, 9, 10)], 5, sampling=sampling)


@pytest.mark.parametrize("shuffle", [False, True])
def test_three_crops_of_spaced_clips_can_be_averaged_by_video(videos, shuffle):
    source = sf.clips(videos, 3, sampling="spaced", clips_per_video=2, shuffle=shuffle) | sf.decode()
    whole = defaultdict(list)
    for clip in source:
        whole[clip.video_id, clip.indices[0]] = clip.frames
    loader = source | sf.crop(64, 64, mode="three") | sf.batch(4)
    views = rows(batches := list(loader))
    assert len(batches) == len(loader) == 8
    assert Counter((clip.video_id, int(clip.extras["view"])) for clip in views) == dict.fromkeys(
        itertools.product(range(5), range(3)), 2
    )
    for clip in views:
        left = 16 * int(clip.extras["view"])
        np.testing.assert_array_equal(clip.frames, whole[clip.video_id, clip.indices[0]][:, :, left : left + 64])


def test_one_decode_gives_a_clip_its_slow_pathway_and_the_label(videos):
    loader = sf.clips(videos[3:4], 32) | sf.decode() | sf.batch(2) | sf.to_device("cpu") | sf.pathway("slow", 4)
    (batch,) = loader
    assert frame_numbers(batch.frames[1]) == list(range(632, 664)) and batch.labels.tolist() == [3, 3]
    assert frame_numbers(batch.extras["slow"][1]) == list(range(632, 664, 4))


@pytest.mark.parametrize("sampling", RULES)
def test_sampling_by_rule_opens_no_file_ahead_of_need(videos, sampling, monkeypatch):
    monkeypatch.setattr(
        "streamflow.sources.dataset.measure.load_index", lambda path, _: pytest.fail(f"{path} was indexed")
    )
    source = sf.clips(videos[:2] + [(f"absent/{n}.mp4", 0) for n in range(2000)], 4, sampling=sampling, shard=(0, 2))
    loader = source | sf.decode() | sf.batch(2)
    assert len(loader) == 501
    assert next(iter(loader)).labels.tolist() == [0, 1]
    assert loader.stats()["clips"].items < 500


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        lambda videos: sf.clips(videos, 4, fps=10, sampling="random", clips_per_video=3, shuffle=True, seed=3),
        lambda videos: sf.clips(videos, 8, step=5, shuffle=True, seed=3),
        lambda videos: sf.streams(videos, 3, 8, random_start=True, max_frames=20, shuffle=True, seed=3),
    ],
    ids=["random", "sequential", "streams"],
)
def test_one_seed_gives_the_same_batches_with_any_workers_and_executor(videos, source):
    def two_epochs(fuse=True, **options):
        augmented = source(videos) | sf.decode(**options) | sf.crop(32, 32, mode="random_resized") | sf.flip()
        with (augmented | sf.batch(3)).configure(fuse=fuse) as loader:
            return [[summary(batch) for batch in loader] for _ in range(2)]

    expected = two_epochs(workers=1)
    assert expected[0] != expected[1]
    with ThreadPoolExecutor(2) as pool:
        for options in (
            {"workers": 5},
            {"executor": "inline"},
            {"executor": "process", "workers": 2},
            {"executor": pool},
            {"fuse": False},
        ):
            assert two_epochs(**options) == expected, options


def test_each_iteration_is_the_next_epoch_even_after_a_break_unless_one_is_set(videos):
    def order(loader):
        return [(request.video_id, request.number) for request in loader]

    first, second = (sf.clips(videos, 4, shuffle=True) for _ in range(2))
    epochs = [order(first) for _ in range(3)]
    assert len(set(map(tuple, epochs))) == 3
    next(iter(second))
    assert order(second) == epochs[1]
    second.set_epoch(0)
    assert [order(second), order(second)] == epochs[:2]


@pytest.mark.parametrize("sampling", ["sequential", "random"])
def test_a_broken_file_raises_or_keeps_its_row_as_padding(tmp_path, sampling):
    source = sf.clips(make_dataset(tmp_path, [None, 4, 4]), 4, sampling=sampling)
    with pytest.raises(sf.VideoError, match=r"00\.mp4"):
        list(source | sf.decode())
    (batch,) = loader = source | sf.decode(on_error="skip") | sf.batch(3)
    assert len(loader) == 1 and batch.labels.tolist() == [-100, 1, 2]
    assert [shown(clip) for clip in batch.clips()] == [[], [200, 201, 202, 203], [400, 401, 402, 403]]


def test_a_file_that_grows_is_read_whole_in_the_next_epoch(tmp_path):
    loader = sf.clips(make_dataset(tmp_path, [8]), 4) | sf.decode() | sf.batch(1)
    assert all_shown(loader) == list(range(8))
    make_dataset(tmp_path, [14])
    assert all_shown(loader) == list(range(14)) and len(loader) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames": 0}, "frames must be"),
        ({"stride": 1.5}, "stride must be"),
        ({"fps": float("nan")}, "fps must be"),
        ({"fps": 8, "stride": 2}, "not both"),
        ({"sampling": "dense"}, "sampling must be one of"),
        ({"when_short": "drop"}, "when_short must be one of"),
        ({"clips_per_video": 2}, "reads every clip"),
        ({"sampling": "random", "step": 2}, "are for sampling"),
        ({"sampling": "uniform", "fps": 8}, "no stride or fps"),
        ({"seed": None}, "seed must be"),
        ({"shard": True}, "shard must be"),
        ({"shard": (2, 2)}, "below the world size"),
    ],
)
def test_options_that_cannot_work_are_refused_at_once(videos, options, message):
    with pytest.raises(sf.UsageError, match=message):
        sf.clips(videos, **options)
