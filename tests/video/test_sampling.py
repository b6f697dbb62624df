import itertools

import numpy as np
import pytest

from streamflow.video.sampling import Sampler, Span, frames_at_rate, ticks_during

NO_KEYFRAMES = np.array([0])
SEEDS = [str(number) for number in range(400)]


def span_of(count, rate=25.0, first=0, end=None, rounded=False):
    times = np.round(np.arange(count + 1) / rate, 3 if rounded else 12)
    end = count if end is None else end
    return Span(times[:-1], first, end, times[end])


@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize("rate", [15, 24, 25, 30, 50, 60, 120])
@pytest.mark.parametrize("fps", [5, 8, 15, 30, 60])
def test_each_tick_gets_the_frame_on_screen_also_with_times_rounded_to_milliseconds(rate, fps, rounded):
    times = span_of(4 * rate, rate, rounded=rounded).times
    for start in range(7):
        picked = frames_at_rate(times, start_s=times[start], count=2 * fps, fps=fps)
        assert picked.tolist() == [start + tick * rate // fps for tick in range(2 * fps)]


@pytest.mark.parametrize("fps", [1, 7, 12.5, 30, 45])
def test_a_stream_that_is_thinned_frame_by_frame_gives_the_same_frames(fps):
    times = span_of(300, 30000 / 1001, rounded=True).times
    picked = frames_at_rate(times, start_s=0, count=int(9 * fps), fps=fps).tolist()
    counts = [ticks_during(start, end, fps) for start, end in itertools.pairwise(times)]
    assert np.repeat(range(299), counts).tolist()[: len(picked)] == picked


def test_a_frame_that_stays_on_screen_is_repeated():
    times = np.array([0, 0.1, 0.2, 1.0, 1.05, 1.1, 1.3])
    assert frames_at_rate(times, start_s=0, count=6, fps=4).tolist() == [0, 2, 2, 2, 3, 5]


@pytest.mark.parametrize("rate", [30000 / 1001, 24000 / 1001, 25, 60])
@pytest.mark.parametrize("rounded", [False, True])
def test_sampling_at_the_videos_own_rate_gives_every_frame_once(rate, rounded):
    span, sampler = span_of(5000, rate, rounded=rounded), Sampler(10, fps=rate)
    assert sampler.length(span) == 5000
    clips = [sampler.in_order(span, start, 5000) for start in range(0, 5000, 10)]
    assert np.concatenate(clips).tolist() == list(range(5000))


def test_clips_in_order_cover_the_video_and_none_is_empty_or_only_a_repeat():
    for length, frames, step in itertools.product(range(1, 30), (1, 4, 7), (1, 3, 4, 9)):
        sampler, span = Sampler(frames), span_of(length)
        count = sampler.count_in_order(length, step=step, keep_tail=True)
        clips = [set(sampler.in_order(span, number * step, length).tolist()) for number in range(count)]
        assert set().union(*clips) == {frame for frame in range(length) if frame % step < frames}
        assert clips[0] and all(clip - before for before, clip in itertools.pairwise(clips))
        whole = sum(len(clip) == frames for clip in clips)
        assert sampler.count_in_order(length, step=step, keep_tail=False) == max(1, whole)


@pytest.mark.parametrize(("pace", "latest"), [({"stride": 3}, 20), ({"fps": 5.0}, 14), ({"fps": 50.0}, 28)])
def test_random_clips_start_anywhere_that_a_whole_clip_fits(pace, latest):
    sampler, span = Sampler(4, "random", **pace), span_of(40, first=5, end=30)
    clips = [sampler.by_rule(span, NO_KEYFRAMES, 0, seed) for seed in SEEDS]
    assert {int(clip[0]) for clip in clips} == set(range(5, latest + 1))
    assert {len(clip) for clip in clips} == {4} and max(clip[-1] for clip in clips) == 29


def test_keyframe_clips_start_on_each_keyframe_that_leaves_room_or_else_at_the_start():
    sampler, keyframes = Sampler(8, "keyframe"), np.array([0, 12, 24, 36])
    assert {sampler.by_rule(span_of(40), keyframes, 0, seed)[0] for seed in SEEDS} == {0, 12, 24}
    assert {sampler.by_rule(span_of(40, first=13, end=30), keyframes, 0, seed)[0] for seed in SEEDS} == {13}


@pytest.mark.parametrize(("count", "starts"), [(1, [16]), (2, [0, 32]), (5, [0, 8, 16, 24, 32])])
def test_spaced_clips_run_from_the_first_frame_to_the_last(count, starts):
    sampler = Sampler(8, "spaced", clips_per_video=count)
    assert [sampler.by_rule(span_of(40), NO_KEYFRAMES, number, "")[0] for number in range(count)] == starts


def test_uniform_takes_one_frame_from_each_equal_part():
    assert Sampler(4, "uniform").by_rule(span_of(40), NO_KEYFRAMES, 0, "").tolist() == [5, 15, 25, 35]
    assert Sampler(4, "uniform").by_rule(span_of(9, first=2, end=6), NO_KEYFRAMES, 0, "").tolist() == [2, 3, 4, 5]
    two = Sampler(4, "uniform", clips_per_video=2)
    clips = [two.by_rule(span_of(40), NO_KEYFRAMES, number, "").tolist() for number in range(2)]
    assert clips == [[2, 12, 22, 32], [7, 17, 27, 37]]
