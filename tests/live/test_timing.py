import numpy as np
import pytest

from streamflow.video.live.timing import CaptureClock, Pacer, RisingTimes, Thinner, backoff_s, is_plausible
from streamflow.video.sampling import frames_at_rate


@pytest.mark.parametrize(
    ("stamps", "times"),
    [
        ([7.0, 7.1, 7.4], [0, 0.1, 0.4]),
        ([None, 3.0, 3.2], [0, 0.04, 0.24]),
        ([None, None], [0, 0.04]),
        ([9000.0, 9000.1, 0.0, 0.1], [0, 0.1, 0.14, 0.24]),
        ([0.0, 500.0, 500.1], [0, 0.04, 0.14]),
        ([0.0, 0.2, 0.1, 0.3], [0, 0.2, 0.201, 0.3]),
    ],
)
def test_times_start_at_zero_and_rise_whatever_the_timestamps_do(stamps, times):
    timeline = RisingTimes(0.04)
    assert [timeline.place(stamp) for stamp in stamps] == pytest.approx(times)


def kept(times, fps):
    thinner = Thinner(fps)
    return [number for number, time_s in enumerate(times) if thinner.keeps(time_s, None)]


def test_thinning_keeps_the_rate_without_drift():
    assert kept(np.arange(3000) / 30, 10) == list(range(0, 3000, 3))
    assert len(kept(np.arange(2500) / 25, 7)) == 700


def test_thinning_to_the_cameras_own_rate_loses_nothing_to_jitter():
    times = np.arange(300) / 15 + np.random.default_rng(0).uniform(-0.015, 0.015, 300)
    assert len(kept(times - times[0], 15)) == 300


@pytest.mark.parametrize(("rate", "fps"), [(25, 4), (30, 7), (29.97, 10)])
def test_a_steady_camera_is_thinned_to_the_frames_that_clips_picks(rate, fps):
    times = np.arange(300) / rate
    assert kept(times, fps)[:35] == list(frames_at_rate(times, start_s=0, count=35, fps=fps))


def test_thinning_does_not_make_up_for_a_pause():
    assert len(kept([0, *(5 + np.arange(30) / 30)], 2)) <= 1 + 3


def test_thinning_may_begin_in_mid_stream():
    assert kept(100 + np.arange(9) / 30, 10) == [0, 3, 6]


def test_pacing_catches_up_on_a_delay_without_a_burst():
    pacer, now, played = Pacer(fastest=2), 100.0, []
    for number in range(9):
        now += 0.3 * (number == 2)  # a segment comes late
        now += pacer.wait_s(number / 10, now)
        pacer.played(number / 10, now)
        played.append(now - 100)
    assert played == pytest.approx([0, 0.1, 0.4, 0.45, 0.5, 0.55, 0.6, 0.7, 0.8])


def test_a_file_that_starts_over_is_as_far_behind_as_it_was():
    pacer = Pacer(fastest=2)
    assert pacer.due(0, 100) == 100
    pacer.played(3.9, 133)
    pacer = pacer.after(4)
    assert (pacer.due(0, 133), pacer.wait_s(0, 133)) == pytest.approx((104, 0.05))


def ages(frames, awaited=False):
    """`frames` are pairs of a timestamp and the time of its arrival."""
    clock = CaptureClock(0.1)
    return [now - clock.place(stamp, now, awaited=awaited) for stamp, now in frames]


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        ([(7, 100), (7.1, 100.1), (7.2, 129.2)], [0, 0, 29]),
        ([(7, 100), (7.5, 100), (7.6, 100.3)], [0, 0, 0.2]),
        ([(7, 100), (7.1, 129.1), (35.2, 129.2)], [0, 29, 1]),
        ([(7, 100), (7.1, 129.1), (0, 129.2), (0.1, 129.3)], [0, 29, 29, 29]),
        ([(7, 100), (9000, 100.1), (9000.1, 100.2)], [0, 0, 0]),
        ([(None, 100), (None, 129.1), (None, 129.1)], [0, 29, 28.9]),
    ],
    ids=["behind", "first burst", "the server skips", "timestamps restart", "timestamps leap", "no timestamps"],
)
def test_a_frames_age_is_estimated_from_its_timestamp(frames, expected):
    assert ages(frames) == pytest.approx(expected)


def test_a_slow_camera_clock_is_no_lag_but_a_slow_reader_is():
    frames = [(second, second * 1.001) for second in range(10_000)]
    assert ages(frames, awaited=True)[-1] == pytest.approx(0, abs=1e-6)
    assert ages(frames)[-1] == pytest.approx(9.999)


def test_a_senders_clock_that_was_never_set_is_not_believed():
    assert [is_plausible(2e9 + off, 2e9) for off in (-2e9, -3600, -29, 0, 0.2, 3600)] == [0, 0, 1, 1, 1, 0]


def test_back_off_doubles_up_to_its_limit():
    for failures, most_s in {1: 0.25, 2: 0.5, 3: 1, 7: 10, 10**6: 10}.items():
        assert 0.75 * most_s <= backoff_s(failures, 10) <= most_s
