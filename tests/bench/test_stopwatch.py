import itertools
import random

import numpy as np
import pytest

from streamflow.bench.report.verdict import speed_ratio
from streamflow.bench.run.heat import turn_lengths
from streamflow.bench.run.stopwatch import lulls
from tests.bench.simulated import FRAMES, SimulatedMachine, computing


@pytest.fixture
def machine(monkeypatch, tmp_path):
    return SimulatedMachine(monkeypatch, tmp_path)


def uneven(seconds, seed):
    chance = random.Random(seed)
    return ((0, seconds * chance.uniform(0.8, 1.2)) for _ in itertools.count())


def test_a_loader_is_equal_to_itself_and_a_known_factor_is_found(machine):
    rows = machine.race({"one": uneven(0.02, 1), "again": uneven(0.02, 2), "halved": uneven(0.04, 3)})
    assert speed_ratio(rows["one"], rows["again"]).judgement == "equal"
    ratio = speed_ratio(rows["one"], rows["halved"])
    assert (ratio.judgement, ratio.low < 2 < ratio.high) == ("faster", True)
    assert rows["halved"].rate == pytest.approx(FRAMES / 0.04, rel=0.03)


def test_only_one_loader_runs_at_a_time_and_its_stops_are_off_its_clock(machine):
    rows = machine.race({"a": computing(0.01), "b": computing(0.03)})
    (sample,) = rows["a"].samples
    assert (machine.most_at_once, len(sample.turns), sample.unbroken) == (1, 100, False)
    assert sample.waits_s == pytest.approx([0.01] * len(sample.waits_s))
    assert sample.cpu_s / sample.batches == pytest.approx(0.01, rel=0.01)


def test_prefetched_batches_do_not_count(machine):
    rows = machine.race({"ahead": itertools.chain([(0, 1.0)], [(0, 0)] * 500, computing(0.04))})
    assert rows["ahead"].rate == pytest.approx(FRAMES / 0.04, rel=0.01)


def test_a_loader_that_delivers_in_bursts_is_timed_over_whole_groups(machine):
    (sample,) = machine.race({"bursts": itertools.cycle([(0, 0.15), *[(0, 0)] * 5])}, period=6)["bursts"].samples
    assert sample.batches % 6 == 0
    assert sample.rate == pytest.approx(6 * FRAMES / 0.15, rel=0.01)


@pytest.mark.parametrize("one_at_a_time", [False, True])
def test_batches_of_seconds_are_timed_rightly_in_short_turns(machine, one_at_a_time):
    rows = machine.race({"fast": computing(0.7), "slow": computing(1.4)}, one_at_a_time=one_at_a_time)
    assert [row.rate for row in rows.values()] == pytest.approx([FRAMES / 0.7, FRAMES / 1.4], rel=0.01)


def test_slow_calls_share_their_turns_to_the_end_and_a_slow_first_one_does_not_count(machine):
    rows = machine.race({name: itertools.chain([(0, 9)], computing(5)) for name in "ab"}, 1.0, one_at_a_time=True)
    (sample,) = rows["a"].samples
    assert (sample.batches, sample.rate) == (3, pytest.approx(FRAMES / 5, rel=0.01))
    assert len(sample.turns) * 0.04 == pytest.approx(10, rel=0.05)


def test_a_loader_that_mostly_waits_is_never_stopped_while_it_is_timed(machine):
    (sample,) = machine.race({"naps": itertools.repeat((0.18, 0.02)), "other": computing(0.01)})["naps"].samples
    assert sample.unbroken
    assert sample.rate == pytest.approx(FRAMES / 0.2, rel=0.01)


def test_short_waits_that_end_during_stops_make_the_turns_worthless(machine):
    assert machine.race({"naps": itertools.repeat((0.06, 0.2)), "a": computing(0.26), "b": computing(0.26)}) is None


def test_a_sleeping_step_is_never_stopped(machine):
    assert machine.race({"fast": computing(0.01)}, step_s=0.1)["fast"].samples[0].unbroken


def test_a_burst_is_credited_to_the_time_before_it():
    came_at = np.array([1.0, 1.01, 1.02, 2.0, 2.01, 3.0])
    assert lulls(came_at, 3.05, 0.1, first=1, period=1).tolist() == [3, 5]
    assert lulls(came_at, 3.5, 0.1, first=1, period=3).tolist() == [3, 6]


def test_turns_keep_loaders_at_the_same_place_and_starve_none():
    fast, slow = turn_lengths(0.1, [200, 100], [50, 50])
    assert (200 * fast, fast + slow) == pytest.approx((100 * slow, 0.2))
    ahead, behind = turn_lengths(0.1, [100, 100], [60, 50])
    assert ahead < behind
    assert min(turn_lengths(0.1, [1e6, 100, 1], [10**7, 500, 5])) > 0.02
