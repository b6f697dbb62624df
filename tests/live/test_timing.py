import numpy as np
import pytest

from streamflow.video.live.timing import Pacer, Thinner, Timeline, backoff_s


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
    timeline = Timeline(0.04)
    assert [timeline.place(stamp) for stamp in stamps] == pytest.approx(times)


def kept(times, fps):
    thinner = Thinner(fps)
    return [number for number, time_s in enumerate(times) if thinner.keeps(time_s)]


def test_thinning_keeps_the_rate_without_drift():
    assert kept(np.arange(3000) / 30, 10) == list(range(0, 3000, 3))
    assert len(kept(np.arange(2500) / 25, 7)) == 700


def test_thinning_to_the_cameras_own_rate_loses_nothing_to_jitter():
    times = np.arange(300) / 15 + np.random.default_rng(0).uniform(-0.015, 0.015, 300)
    assert len(kept(times - times[0], 15)) == 300


def test_thinning_does_not_make_up_for_a_pause():
    assert len(kept([0, *(5 + np.arange(30) / 30)], 2)) <= 1 + 3


def test_pacing_catches_up_on_a_short_delay_but_not_on_a_long_one():
    pacer = Pacer()
    moments = [(0, 100), (0.1, 100), (0.2, 100.3), (0.4, 100.3), (0.5, 105), (0.6, 105)]
    assert [pacer.wait_s(*each) for each in moments] == pytest.approx([0, 0.1, 0, 0.1, 0, 0.1])


def test_back_off_doubles_up_to_its_limit():
    for failures, most_s in {1: 0.25, 2: 0.5, 3: 1, 7: 10, 10**6: 10}.items():
        assert 0.75 * most_s <= backoff_s(failures, 10) <= most_s
