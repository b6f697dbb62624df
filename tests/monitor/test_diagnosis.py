"""The diagnosis is a function of counters, so it is given them, and no verdict depends on how busy this machine is.

The last tests show that real runs count what the verdicts rest on.
"""

import asyncio
import bisect
import dataclasses
import functools
import operator
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import streamflow as sf
from streamflow.engine.stats.advice import Action, Cause, Change
from streamflow.engine.stats.figures import LATENCY_BOUNDS_S, Latency
from streamflow.engine.stats.wording import NEXT_STEPS, describe_change
from tests.monitor.watching import DELAY_S, compute_without_the_gil, keep_the_gil, same, sleep, wait_until

pytestmark = pytest.mark.usefixtures("no_leaks")

SECONDS, CORES = 10.0, 4


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    for name, module in list(sys.modules.items()):
        if name.startswith("streamflow.") and hasattr(module, "usable_cores"):
            monkeypatch.setattr(module, "usable_cores", lambda: CORES)


def lasting(*times):
    """Return the histogram of (count, seconds) pairs."""
    counts = [0] * (len(LATENCY_BOUNDS_S) + 1)
    for count, seconds in times:
        counts[bisect.bisect_left(LATENCY_BOUNDS_S, seconds)] += count
    return Latency(tuple(counts), sum(count * seconds for count, seconds in times))


def spent(busy=0.01, *, workers=1, cores=0.0, working=None, items=100, drops=0, hangs_s=0.0, **tallies):
    """Return the counters of a stage whose workers were `busy` for that share of the time, and used so many `cores`."""
    working_s, busy_s = SECONDS * (busy if working is None else working), SECONDS * busy * workers
    times = {"busy_s": busy_s, "cpu_s": SECONDS * cores, "worker_s": SECONDS * workers}
    waits = {"working_s": working_s, "starved_s": SECONDS - working_s, "blocked_s": 0.0}
    latency = lasting((items, busy_s / max(1, items)))
    calls = {"latency": latency, "usual_call_s": latency.quantile(0.99), "calls": (("", hangs_s),)}
    counts = {"workers": workers, "items": items, "frames": items, "drops": drops, "tallies": tallies}
    return times | waits | calls | counts


def counted(pipeline, *, waited=0.95, startup_s=0.0, loose_cores=0.0, rival_cores=0.0, whole=None, **stages):
    """Return the stats of `pipeline` with these counters. The stages that aren't named were nearly idle.

    This process used `loose_cores` outside its workers, and other programs used `rival_cores`.
    """
    if not pipeline.stats().stages:
        with pipeline:
            next(iter(pipeline))
    real = pipeline.stats()
    assert stages.keys() <= {stage.name for stage in real.stages}
    given = tuple(dataclasses.replace(stage, **stages.get(stage.name, spent())) for stage in real.stages)
    own_s = SECONDS * loose_cores + sum(stage.cpu_s for stage in given if stage.executor == "thread")
    machine_s = SECONDS * (loose_cores + rival_cores) + sum(stage.cpu_s for stage in given)
    times = {"elapsed_s": SECONDS, "consumer_wait_s": SECONDS * waited, "startup_s": startup_s, "lag_growth_s": 0.0}
    cameras = {name: each | {"frames": 300, "up": 1, "held_s": 0.0} for name, each in real.sources.items()}
    rest = {"process_cpu_s": own_s, "machine_cpu_s": machine_s, "sources": cameras, "items": 100}
    return dataclasses.replace(real, stages=given, **times | rest | (whole or {}))


def verdict(stats):
    return stats.bottleneck, stats.advice and stats.advice.cause


def steps(stats):
    """Return the pieces of advice, which must all be in what is printed."""
    found = list(map(describe_change, stats.advice.changes))
    assert all(step[1:] in stats.diagnosis for step in found)
    return found


def around(stage):
    return sf.source(range(4)) | sf.map(same, name="before") | stage | sf.map(same, name="after") | sf.batch(2)


def decoding(video, files=8, *after):
    pipeline = sf.clips([video] * files, 2, sampling="random") | sf.decode() | sf.resize(32, 32)
    return functools.reduce(operator.or_, after, pipeline) | sf.batch(1) | sf.map(same)


@pytest.mark.parametrize(
    ("loose_cores", "rival_cores", "options"),
    [(0.05, 0, "workers=4"), (1, 0, 'executor="process" and workers=4'), (1, 3, None)],
)
def test_a_slow_source_is_told_to_give_only_names(loose_cores, rival_cores, options):
    pipeline = sf.source(iter(range(4))) | sf.map(same) | sf.batch(2)
    stats = counted(pipeline, source=spent(0.98), loose_cores=loose_cores, rival_cores=rival_cores)
    assert verdict(stats) == ("source", Cause.SOURCE)
    assert steps(stats) == [f"Let it give only names, and load them in a map() with {options}."] * bool(options)


@pytest.mark.parametrize(
    ("counters", "cause", "advice"),
    [
        (spent(0.9, cores=0.9, frames_decoded=100), Cause.DECODING, "Give 'decode' workers=4."),
        (spent(0.9, cores=0.9, frames_decoded=1500), Cause.DECODING, "streamflow prepare"),
        (spent(0.9, workers=4, cores=3.6, frames_decoded=100), Cause.DECODING, "Decoding is the limit. Add cache()"),
        (spent(1, cores=0.05, read_seconds=9.4, open_cpu_seconds=0.1), Cause.STORAGE, "Storage is slow"),
        (spent(1, workers=8, cores=0.4, read_seconds=75, open_cpu_seconds=1), Cause.STORAGE, "Storage is slow"),
        # Opening many small local files counts as reading too, but takes CPU time, on free cores or on crowded ones.
        (spent(1, cores=0.95, read_seconds=7, open_cpu_seconds=6.6), Cause.DECODING, "Give 'decode' workers=4."),
        (
            spent(1, workers=6, cores=1, read_seconds=42, open_cpu_seconds=7, frames_decoded=900),
            Cause.DECODING,
            "prepare",
        ),
    ],
)
def test_slow_decoding_is_told_from_slow_storage(video, counters, cause, advice):
    stats = counted(decoding(video), decode=counters)
    assert verdict(stats) == ("decode", cause)
    assert advice in stats.diagnosis


def remedies(stats):
    return [word for step in steps(stats) for word in ("workers=", "prepare", "cache()") if word in step]


@pytest.mark.parametrize(
    ("decoded", "pixels", "expected"),
    [
        (100, 256 * 456, ["cache()"]),
        (1500, 256 * 456, ["prepare", "cache()"]),
        (100, 720 * 1280, ["prepare", "cache()"]),
    ],
)
def test_videos_that_are_small_and_quick_to_seek_in_are_not_sent_to_be_prepared(video, decoded, pixels, expected):
    counters = spent(0.95, workers=4, cores=3.8, frames_decoded=decoded, pixels_decoded=decoded * pixels)
    assert remedies(counted(decoding(video), decode=counters)) == expected


def test_decoding_is_told_nothing_that_it_has_or_cannot_use(video, tmp_path):
    wasteful = {"cores": 0.95, "frames_decoded": 1500}
    assert remedies(counted(decoding(video, 1), decode=spent(0.95, **wasteful))) == ["prepare", "cache()"]
    cached = counted(decoding(video, 8, sf.cache(tmp_path)), decode=spent(0.95, cache_hits=10, **wasteful))
    assert remedies(cached) == ["workers="]


def test_decoding_counts_the_pixels_that_the_advice_goes_by(video):
    tallies = after_an_epoch(decoding(video, 1))["decode"].tallies
    with sf.Video(video) as file:
        assert tallies["pixels_decoded"] == tallies["frames_decoded"] * file.height * file.width > 0


def test_a_slow_stage_is_named_even_when_it_is_fused_into_decoding(video):
    stats = counted(decoding(video), decode=spent(0.3, cores=1, working=1), resize=spent(0.7, working=1))
    assert verdict(stats) == ("resize", Cause.DECODING)


HOLDS_THE_GIL = {"gil_samples": 50, "gil_taken": 48}
FREES_THE_GIL = {"gil_samples": 50, "gil_taken": 3}
IN_PROCESSES = """Give 'map' executor="process" and workers=4."""


@pytest.mark.parametrize(
    ("counters", "cause", "advice"),
    [
        (spent(1, cores=1, **HOLDS_THE_GIL), Cause.GIL, IN_PROCESSES),
        (spent(1, workers=3, cores=0.4, **HOLDS_THE_GIL), Cause.GIL, IN_PROCESSES),
        (spent(1, cores=1, **FREES_THE_GIL), Cause.WORKERS, "Give 'map' workers=4."),
        (spent(1, workers=4, cores=3.8, **FREES_THE_GIL), Cause.CORES, None),
        (spent(1, workers=3, cores=3, **FREES_THE_GIL), Cause.CORES, None),  # one more would gain a third at best
        # It sleeps, while something else holds the GIL.
        (spent(1, workers=3, cores=0.01, **HOLDS_THE_GIL), Cause.WORKERS, "Give 'map' workers=12."),
        # Where the GIL can't be sampled, CPU time must tell.
        (spent(1, workers=4, cores=0.1), Cause.WORKERS, "Give 'map' workers=16."),
        (spent(1, workers=4, cores=1), Cause.GIL, IN_PROCESSES),
        (spent(1, workers=4, cores=2), Cause.WORKERS, "Give 'map' workers=8."),
        (spent(1, workers=4, cores=3.8), Cause.CORES, None),
        (spent(1, workers=4, cores=1) | {"executor": "process"}, Cause.WORKERS, "Give 'map' workers=16."),
        (spent(0.3, workers=4, working=1), Cause.SERIAL, None),
        (spent(0.1, items=10**6, cores=0.1), Cause.SERIAL, None),
        (spent(0.9, items=10**5, working=1, cores=1, **HOLDS_THE_GIL), Cause.SERIAL, None),  # too short for processes
        (spent(0, working=1, items=0), Cause.STUCK, None),
    ],
)
def test_a_slow_function_is_told_what_holds_it_back(counters, cause, advice):
    stats = counted(around(sf.map(same)), map=counters)
    assert verdict(stats) == ("map", cause)
    assert steps(stats) == [advice] * bool(advice)


def test_a_function_that_waits_gets_more_workers_even_when_other_programs_fill_the_cores():
    stats = counted(around(sf.map(same)), rival_cores=3.9, map=spent(1, cores=0.02))
    assert verdict(stats) == ("map", Cause.WORKERS)


@pytest.mark.parametrize("tallies", [HOLDS_THE_GIL, FREES_THE_GIL])
@pytest.mark.parametrize("rest", [{"rival_cores": 3}, {"loose_cores": 3}, {"before": spent(0.5, workers=6, cores=3)}])
def test_no_workers_are_advised_when_anything_else_fills_the_cores(tallies, rest):
    stats = counted(around(sf.map(same)), map=spent(1, cores=1, **tallies), **rest)
    assert (verdict(stats), steps(stats)) == (("map", Cause.CORES), [])


def test_a_function_that_no_process_can_import_is_told_to_move():
    stats = counted(around(sf.map(lambda item: item)), map=spent(1, cores=1, **HOLDS_THE_GIL))
    assert steps(stats) == [f"Define it at the top of a module, and g{IN_PROCESSES[1:]}"]


def test_advice_is_data_that_can_be_applied():
    advice = counted(around(sf.map(same)), map=spent(1, cores=1, **HOLDS_THE_GIL)).advice
    assert advice[:3] == ("gil", "map", (Change(Action.SET, "map", {"executor": "process", "workers": 4}),))
    assert "map [process x4" in around(sf.map(same, **advice.changes[0].settings)).explain()


def test_every_cause_and_every_action_has_words():
    assert list(NEXT_STEPS) == list(Cause)
    assert len({describe_change(Change(action, "map", {"workers": 2})) for action in Action}) == len(Action)


def test_a_stage_that_raises_on_most_items_is_failing_and_not_slow(video):
    raising = spent(1, items=0) | {"skips": 100, "last_error": "RuntimeError"}
    stats = counted(decoding(video) | sf.model(same), model=raising)
    assert (verdict(stats), steps(stats)) == (("model", Cause.FAILING), [])
    assert "It raised RuntimeError on 100 items." in stats.diagnosis
    one_row_in_four = spent(1, items=25) | {"skips": 25}
    assert verdict(counted(decoding(video) | sf.model(same), model=one_row_in_four)) == ("model", Cause.MODEL)


def test_a_stage_that_takes_no_workers_is_never_told_to(video):
    stats = counted(decoding(video) | sf.normalize(), normalize=spent(1, cores=1))
    assert (verdict(stats), steps(stats)) == (("normalize", Cause.SERIAL), [])


def test_threads_are_not_advised_before_the_gil_can_have_been_sampled():
    brief = {"elapsed_s": 0.1, "consumer_wait_s": 0.1, "process_cpu_s": 0.1, "machine_cpu_s": 0.1}
    stats = counted(around(sf.map(same)), map=spent(1) | {"busy_s": 0.1, "cpu_s": 0.1, "worker_s": 0.1}, whole=brief)
    assert (stats.bottleneck, steps(stats)) == ("map", [])


def test_the_start_of_worker_processes_is_not_held_against_their_stage():
    starting = spent(0.05, working=0.7, items=0) | {"executor": "process", "busy_s": 0.0}
    stats = counted(around(sf.map(same)), startup_s=6.5, before=starting, map=spent(0.35))
    assert verdict(stats) == ("map", Cause.WORKERS)


def test_a_slow_inline_function_is_not_taken_for_the_stages_that_it_holds_up():
    held_up = {name: spent(working=1) for name in ("before", "after")}
    stats = counted(around(sf.map(same, executor="inline")), map=spent(0.97), **held_up)
    assert verdict(stats) == ("map", Cause.EVENT_LOOP)
    assert steps(stats) == ["""Give 'map' executor="thread" and workers=4."""]
    computing = counted(around(sf.map(same, executor="inline")), map=spent(0.97), loose_cores=1, **held_up)
    assert steps(computing) == [IN_PROCESSES]


def test_an_async_function_gets_more_workers_only_if_it_awaits():
    async def function(item):
        return item

    assert steps(counted(around(sf.map(function)), map=spent(1, loop_seconds=0.1))) == ["Give 'map' workers=4."]
    blocking = counted(around(sf.map(function)), map=spent(1, loop_seconds=9.9))
    assert steps(blocking) == ["Make it a plain function, and give 'map' workers=4."]


def test_a_slow_model_is_told_that_it_is_the_ceiling(video):
    computing = counted(decoding(video) | sf.model(same), model=spent(1, cores=4))
    assert (verdict(computing), steps(computing)) == (("model", Cause.MODEL), [])
    assert "Give 'batch' size=4." in counted(decoding(video) | sf.model(same), model=spent(1, cores=0.1)).diagnosis


def test_a_consumer_that_hardly_waits_is_told_that_the_loader_is_fast_enough(video):
    stats = counted(decoding(video), waited=0.09, decode=spent(0.9, cores=0.9))
    assert verdict(stats) == ("consumer", Cause.CONSUMER)
    assert " ".join(str(stats).split()).endswith("the consumer is the bottleneck; the loader is fast enough.")
    assert verdict(counted(decoding(video), waited=0.11, decode=spent(0.9, cores=0.9))) == ("decode", Cause.DECODING)


def watching(video, *stages, cameras=1, **options):
    source = sf.live({f"door_{number}": video for number in range(cameras)}, loop=True, **options)
    return functools.reduce(operator.or_, stages, source | sf.decode())


def arriving(drops=0):
    return spent(0.03, cores=0.03, working=1, drops=drops)


@pytest.mark.parametrize(
    ("drops", "busy", "waited", "expected", "advice"),
    [
        (0, [0.2, 0.6, 0.15], 0.99, ("live", Cause.ARRIVALS), None),
        (0, [0.02, 0.95, 0.02], 0.99, ("live", Cause.ARRIVALS), None),
        (2, [0.02, 0.02, 0.02], 0.05, ("live", Cause.ARRIVALS), None),
        (70, [0.2, 0.6, 0.15], 0.99, ("live", Cause.IN_TURNS), "Give 'live' under_way=2."),
        (355, [0.01, 0.99, 0.01], 0.99, ("map_2", Cause.WORKERS), "Give 'map_2' workers=6."),
        (70, [0.05, 0.05, 0.05], 0.15, ("consumer", Cause.CONSUMER_BEHIND), "into a map() with workers=3."),
        (1330, [0.01, 0.01, 0.01], 0.01, ("consumer", Cause.CONSUMER_BEHIND), "into a map() with workers=8."),
        (300, [0.02, 0.02, 0.02], 0.9, ("live", Cause.BURSTS), 'when_full="drop_oldest" and buffer=64.'),
    ],
)
def test_a_live_pipeline_keeps_up_if_and_only_if_it_drops_nothing(video, drops, busy, waited, expected, advice):
    maps = dict(zip(("map", "map_2", "map_3"), map(spent, busy), strict=True))
    stats = counted(watching(video, *[sf.map(same)] * 3), waited=waited, live=arriving(drops), **maps)
    assert verdict(stats) == expected
    assert [step.endswith(advice) for step in steps(stats)] == [True] * bool(advice)
    assert (f"{drops / (drops + 100):.0%} of the frames are dropped" in stats.diagnosis) == bool(advice)
    assert "fast enough" not in stats.diagnosis + NEXT_STEPS[expected[1]]


def test_a_stage_whose_workers_idle_for_lack_of_frames_under_way_is_not_given_more(video):
    stats = counted(watching(video, sf.map(same, 4), under_way=1), live=arriving(400), map=spent(0.24, workers=4))
    assert steps(stats) == ["Give 'live' under_way=2."]


def test_frames_that_a_slow_start_cost_are_held_against_nobody(video):
    stats = counted(watching(video, sf.map(same)), startup_s=2, live=arriving(25), map=spent(0.6))
    assert verdict(stats) == ("live", Cause.ARRIVALS)


def test_a_blocking_pipeline_that_drops_nothing_is_blamed_for_falling_behind(video):
    pipeline = watching(video, sf.map(same), when_full="block")
    assert verdict(counted(pipeline, live=arriving(), map=spent(0.99))) == ("live", Cause.ARRIVALS)
    behind = counted(pipeline, live=arriving(), map=spent(0.99), whole={"lag_growth_s": 7.5})
    assert steps(behind) == ["Give 'map' workers=5."]
    # A camera whose clock is late gives a lag too.
    assert steps(counted(pipeline, live=arriving(), map=spent(0.3), whole={"lag_growth_s": 7.5})) == []


class Tracker:
    def __call__(self, clip):
        return clip


@pytest.mark.parametrize(
    ("cameras", "counters", "cause", "advice"),
    [
        (1, spent(0.25, workers=4, cores=0.95, **HOLDS_THE_GIL), Cause.SERIAL, None),
        (1, spent(0.25, workers=4), Cause.SERIAL, None),
        (3, spent(0.75, workers=4, cores=0.95, **HOLDS_THE_GIL), Cause.GIL, 'executor="process" and workers=3'),
        (3, spent(0.75, workers=4), Cause.SERIAL, None),
        (6, spent(1, workers=4), Cause.WORKERS, "workers=6"),
    ],
)
def test_a_tracker_is_offered_no_more_workers_than_it_has_cameras(video, cameras, counters, cause, advice):
    pipeline = watching(video, sf.stateful(Tracker), cameras=cameras)
    stats = counted(pipeline, live=arriving(400), stateful=counters)
    assert verdict(stats) == ("stateful", cause)
    assert steps(stats) == [f"Give 'stateful' {advice}."] * bool(advice)


def test_cameras_that_outrun_their_decoding_are_told_of_threads_only_with_cores_to_spare(video):
    behind = {"live": spent(0.95, cores=0.95, working=1), "whole": {"lag_growth_s": 5.0}}
    assert steps(counted(watching(video), **behind)) == ["Give 'live' threads=4."]
    assert verdict(counted(watching(video), rival_cores=3, **behind)) == ("live", Cause.CORES)


def test_a_dead_camera_is_named_but_not_a_file_that_has_ended(video):
    stats = counted(watching(video, cameras=3), live=arriving(), whole={"running": True})
    stats.sources["door_1"]["up"] = stats.sources["door_2"]["up"] = 0
    stats.sources["door_2"]["ended"] = 1
    assert verdict(stats) == ("live", Cause.CAMERA_DOWN)
    assert "No frames come from 'door_1'." in stats.diagnosis


@pytest.mark.parametrize(
    ("figures", "cause"),
    [
        ({"still_s": 60}, Cause.CAMERA_FROZEN),
        ({"still_s": 5}, Cause.ARRIVALS),
        ({"fps": 2.5, "usual_fps": 25}, Cause.CAMERA_SLOW),
        ({"fps": 12.5, "usual_fps": 25}, Cause.ARRIVALS),
    ],
)
def test_a_camera_that_is_frozen_or_slow_is_named(video, figures, cause):
    stats = counted(watching(video, cameras=2), live=arriving(), whole={"running": True})
    stats.sources["door_1"] |= figures
    assert stats.advice.cause is cause
    assert ("'door_1'" in stats.diagnosis) == (cause is not Cause.ARRIVALS)


def test_the_camera_whose_tracker_hangs_is_named_and_its_worker_counts_as_busy(video):
    hung = spent(0.001, workers=2) | {"calls": (("door_0", 0.001), ("door_1", 60.0))}
    stats = counted(watching(video, sf.stateful(Tracker), cameras=2), live=arriving(50), stateful=hung)
    assert stats.advice == (Cause.STUCK, "stateful", (), ("door_1",))
    assert "Stage 'stateful' is stuck on camera 'door_1'." in stats.diagnosis
    assert stats["stateful"].utilization == pytest.approx(0.5, abs=0.01)


def test_a_blocked_loop_is_blamed_for_lost_frames_unless_a_stage_blocks_it(video):
    pipeline, blocked = watching(video, sf.map(same, executor="inline")), {"loop_blocked_s": 6.0}
    assert counted(pipeline, live=arriving(150), whole=blocked).advice.cause is Cause.LOOP_BLOCKED
    assert counted(pipeline, live=arriving(), whole=blocked).advice.cause is Cause.ARRIVALS
    assert verdict(counted(pipeline, live=arriving(150), map=spent(0.9), whole=blocked)) == ("map", Cause.EVENT_LOOP)


@pytest.mark.parametrize("when_full", ["latest", "block"])
def test_a_hang_shows_however_long_all_went_well_before(video, when_full):
    pipeline, hours = watching(video, sf.map(same), when_full=when_full), {"elapsed_s": 9e3, "consumer_wait_s": 9e3}
    hung = counted(pipeline, live=arriving(), map=spent(0.2, hangs_s=4), whole=hours)
    assert verdict(hung) == ("map", Cause.STUCK) and "has lasted 4.00 s" in hung.diagnosis
    assert verdict(counted(pipeline, live=arriving(), map=spent(0.2, hangs_s=1), whole=hours))[1] is Cause.ARRIVALS
    held = counted(pipeline, live=arriving(), whole=hours | {"consumer_wait_s": 8.99e3, "consumer_step_s": 5.0})
    assert (verdict(held), steps(held)) == (("consumer", Cause.CONSUMER_BEHIND), [])


def test_a_stage_whose_calls_always_take_long_is_not_stuck():
    assert verdict(counted(around(sf.map(same)), map=spent(0.6, items=1, hangs_s=4))) == ("map", Cause.WORKERS)


async def served(stages):
    async with stages.serve() as infer:
        await infer(1)
    return stages


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("busy", "answer_s", "refused", "expected", "advice"),
    [
        (0.3, 0.04, 0, ("requests", Cause.ARRIVALS), None),
        (0.95, 0.1, 0, ("requests", Cause.ARRIVALS), None),  # one caller, who asks again at once
        (0.95, 0.4, 0, ("map", Cause.WORKERS), "Give 'map' workers=6."),
        (0.95, 20, 100, ("map", Cause.WORKERS), "Give 'map' workers=8."),
        (0.1, 0.05, 100, ("requests", Cause.BURSTS), "Give serve() max_pending=1024."),
    ],
)
async def test_served_stages_are_blamed_only_while_requests_queue(busy, answer_s, refused, expected, advice):
    stages, answers = await served(sf.map(same) | sf.batch(2)), {"latency": lasting((100, answer_s))}
    stats = counted(stages, requests=spent(0, working=1, drops=refused), map=spent(busy), whole=answers)
    assert verdict(stats) == expected
    assert steps(stats) == [advice] * bool(advice)


@pytest.mark.anyio
@pytest.mark.parametrize("lost", [{"timeouts": 40}, {"tallies": {"cancelled": 40}}])
async def test_requests_that_time_out_are_held_against_the_busiest_stage(lost):
    stats = counted(await served(sf.map(same)), requests=spent(0) | lost, map=spent(0.95))
    assert verdict(stats) == ("map", Cause.WORKERS) and "40% of the requests time out." in stats.diagnosis


def test_a_pipeline_that_has_not_run_says_so():
    stats = (sf.source([1]) | sf.map(same)).stats()
    assert verdict(stats) == (None, None)
    assert str(stats) == "The pipeline has not run yet."


def test_a_stage_that_never_returns_is_named_while_it_hangs():
    release = threading.Event()
    pipeline = sf.source(range(4)) | sf.map(same) | sf.map(lambda _: release.wait(60), name="hangs") | sf.map(same)
    reader = threading.Thread(target=list, args=(pipeline,))
    reader.start()
    try:
        wait_until(lambda: verdict(pipeline.stats()) == ("hangs", Cause.STUCK), 30)
    finally:
        release.set()
        reader.join()


def hanging_at_the_fourth(form, release):
    def plain(item):
        assert item < 3 or release.wait(60)
        return item

    async def awaiting(item):
        while item >= 3 and not release.is_set():
            await asyncio.sleep(0.05)

    if form == "source":
        return sf.source(map(plain, range(5)), name="hangs")
    function = awaiting if form == "async" else plain
    return sf.source(range(5)) | sf.map(function, 2, "inline" if form == "inline" else "thread", name="hangs")


@pytest.mark.parametrize("form", ["thread", "inline", "async", "source"])
def test_plain_stats_see_a_stage_that_hangs_after_a_few_items(form, monkeypatch):
    monkeypatch.setattr("streamflow.engine.stats.evidence._STUCK_S", 0.1)
    pipeline = hanging_at_the_fourth(form, release := threading.Event()) | sf.map(same)
    reader = threading.Thread(target=list, args=(pipeline,))
    reader.start()
    try:
        wait_until(lambda: verdict(stats := pipeline.stats()) == ("hangs", Cause.STUCK) and stats["hangs"].items, 50)
    finally:
        release.set()
        reader.join()
    assert pipeline.stats()["hangs"].longest_call_s == 0


@pytest.mark.anyio
async def test_a_hang_still_shows_after_the_consumer_has_given_up():
    began = asyncio.Event()

    async def hangs(item):
        began.set()
        await asyncio.sleep(60)

    pipeline = sf.source(range(5)) | sf.map(hangs)
    async with pipeline.open() as items:
        await asyncio.wait_for(began.wait(), 30)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(items), 0.1)
    assert pipeline.stats()["map"].longest_call_s >= 0.09


def after_an_epoch(pipeline):
    with pipeline:
        list(pipeline)
    return pipeline.stats()


@pytest.mark.parametrize("executor", ["thread", "inline", "process"])
def test_sleeping_counts_as_busy_and_computing_as_cpu_time_too(executor):
    stages = sf.map(sleep, executor=executor, name="sleeps") | sf.map(keep_the_gil, name="computes")
    stats = after_an_epoch(sf.source(range(5)) | stages)
    assert min(stats["sleeps"].busy_s, stats["computes"].busy_s, stats["computes"].cpu_s) >= 5 * DELAY_S
    assert stats["sleeps"].cpu_s < 2 * DELAY_S


@pytest.mark.skipif(sys.platform != "linux", reason="the GIL is sampled on Linux only")
@pytest.mark.parametrize(("function", "taken"), [(keep_the_gil, True), (compute_without_the_gil, False)])
def test_the_gil_is_sampled_while_a_function_runs(function, taken):
    def until_sampled(_):  # in one call, so that no other thread wants the GIL meanwhile
        for _ in range(1000):
            for _ in range(5):
                function(None)
            if (tallies := pipeline.stats()["map"].tallies).get("gil_samples", 0) >= 12:
                return tallies
        raise AssertionError("the GIL is not sampled")

    pipeline = sf.source([0]) | sf.map(until_sampled)
    (tallies,) = pipeline
    assert (tallies.get("gil_taken", 0) > tallies["gil_samples"] / 2) == taken


@pytest.fixture
def slow_storage(video):
    content = Path(video).read_bytes()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            time.sleep(0.1)
            start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            body = content[start : last + 1]
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{len(content)}")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("workers", [1, 4])
def test_the_wait_for_storage_counts_as_reading_and_not_as_cpu_time(slow_storage, workers):
    urls = [f"{slow_storage}/{number}.mp4" for number in range(4)]
    requests = sf.source(urls) | sf.clips(frames=4, sampling="random")  # for which nothing is fetched ahead
    stage = after_an_epoch(requests | sf.decode(workers=workers))["decode"]
    assert stage.busy_s >= stage.tallies["read_seconds"] >= 4 * 0.1
    assert 0 < stage.tallies["open_cpu_seconds"] <= stage.cpu_s <= stage.busy_s - 4 * 0.1
