import asyncio
import math
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import streamflow as sf
from streamflow.engine.admission import Forecast
from tests.conftest import need_module
from tests.footage import frame_numbers, make_video
from tests.live.watching import until

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("no_leaks")]


class Doubler:
    """Works on a batch once its gate is open, and fails on a negative number."""

    def __init__(self, *, shut=False):
        self.batches = []
        self.gate = threading.Event()
        if not shut:
            self.gate.set()

    def __call__(self, numbers):
        self.batches.append(numbers.tolist())
        assert self.gate.wait(30)
        if (numbers < 0).any():
            raise ValueError("negative")
        return 2 * numbers


async def test_many_tasks_are_batched_and_each_gets_its_own_answer():
    need_module("torch")
    stages = sf.batch(10, timeout_s=60) | sf.model(lambda rows: {"sum": rows.sum(1)})
    async with stages.serve() as infer:
        answers = await asyncio.gather(*(infer(np.full(3, n)) for n in range(100)))
    assert [answer["sum"].item() for answer in answers] == list(range(0, 300, 3))
    assert stages.stats()["model"].items == 10


async def test_a_lone_request_waits_for_no_others():
    stages = sf.batch(8) | sf.map(Doubler())
    async with stages.serve() as infer:
        assert await asyncio.wait_for(infer(21), 30) == 42


async def test_a_videos_bytes_are_sampled_as_clips_would(short, small):
    shrink = sf.decode() | sf.resize(32, 32)
    expected = list(sf.clips([short, small], 4, sampling="uniform") | shrink)
    async with (sf.clips(frames=4, sampling="uniform") | shrink | sf.batch(4, timeout_s=0.05)).serve() as infer:
        items = short.read_bytes(), b"not a video", small.read_bytes(), b"", {"a": 1}, expected[0].frames
        answers = await asyncio.gather(*map(infer, items), return_exceptions=True)
    assert [type(answer) for answer in answers] == [
        sf.Clip,
        sf.VideoError,
        sf.Clip,
        sf.VideoError,
        sf.UsageError,
        sf.Clip,
    ]
    for answer, clip in zip([answers[0], answers[2], answers[5]], [*expected, expected[0]], strict=True):
        assert np.array_equal(answer.frames, clip.frames)
    assert frame_numbers(answers[0].frames) == answers[0].indices.tolist()


@pytest.mark.parametrize(
    "sampling",
    [{}, {"stride": 2, "step": 5, "tail": "drop"}, {"fps": 30}, {"sampling": "spaced", "clips_per_video": 3}],
)
async def test_an_upload_is_answered_with_all_its_clips_as_a_dataset_would_give_them(short, small, sampling):
    shrink = sf.decode() | sf.resize(32, 32)
    stages = sf.clips(frames=6, **sampling) | shrink | sf.batch(4, timeout_s=0.01)
    async with stages.serve() as infer:
        with open(small, "rb") as file:
            answers = await asyncio.gather(infer(short.read_bytes()), infer(file), infer({"path": str(short)}))
    for answer, video in zip(answers, [short, small, short], strict=True):
        expected = list(sf.clips(video, 6, **sampling) | shrink)
        assert len(answer) == len(expected) > 1
        for clip, other in zip(answer, expected, strict=True):
            assert (clip.first, clip.last) == (other.first, other.last)
            assert all(np.array_equal(vars(clip)[key], vars(other)[key]) for key in ("frames", "times", "valid"))
    assert answers[0][0].path == f"<{short.stat().st_size} bytes>"


def first_numbers(batch):
    numbers = frame_numbers(batch.frames[:, 0])
    if 1016 in numbers:
        raise ValueError("a bad clip")
    return numbers


async def test_clips_of_several_uploads_share_a_batch_and_a_bad_one_fails_its_own_upload_alone(short, small):
    sizes = []
    stages = sf.clips(frames=8) | sf.decode() | sf.resize(32, 32) | sf.batch(10, timeout_s=60)
    async with (stages | sf.map(lambda batch: (sizes.append(len(batch)), first_numbers(batch))[1])).serve() as infer:
        uploads = short.read_bytes(), small.read_bytes(), b"not a video"
        good, bad, unreadable = await asyncio.gather(*map(infer, uploads), return_exceptions=True)
    assert sizes[0] > 5 and good == [0, 8, 16, 24, 32]
    assert str(bad) == "a bad clip" and isinstance(unreadable, sf.VideoError)
    async with (stages | sf.map(first_numbers, on_error="skip")).serve() as infer:
        assert await asyncio.gather(*map(infer, uploads[:2])) == [good, [1000, 1008, None, 1024, 1032]]


async def test_a_long_upload_holds_up_no_short_one_and_stops_when_it_is_cancelled(short, tmp_path):
    long = make_video(tmp_path / "long.mp4", 3000, size=(32, 32), draw=lambda _, size: np.zeros((*size, 3), np.uint8))
    gate, seen = threading.Semaphore(0), []

    def slowly(clip):
        seen.append(clip.path)
        assert gate.acquire(timeout=30)

    stages = sf.clips(frames=8) | sf.decode() | sf.map(slowly)
    async with stages.configure(prefetch=2).serve(max_pending=2) as infer:
        first = asyncio.ensure_future(infer(long.read_bytes()))
        await until(lambda: seen)
        second = asyncio.ensure_future(infer(short))
        await until(lambda: stages.stats()["clips"].items == 375 + 5)
        gate.release(150)
        assert len(await asyncio.wait_for(second, 30)) == 5 and not first.done()
        first.cancel()
        await asyncio.sleep(0)
        gate.release(1000)
        await infer(short)
        assert len(await asyncio.gather(infer(short), infer(short))) == 2  # both places are free again
    assert len(seen) < 250
    assert stages.stats()["decode"].tallies["frames_decoded"] < 1.2 * stages.stats()["decode"].frames


async def test_uploads_are_indexed_apart_when_they_are_decoded_apart(short, monkeypatch):
    monkeypatch.setattr("streamflow.sources.each.load_index", None)
    with sf.clips(frames=16) | sf.decode(executor="process", workers=1) as stages:
        async with stages.serve() as infer:
            assert [frame_numbers(clip.frames)[0] for clip in await infer(short.read_bytes())] == [0, 16, 32]


def test_several_clips_of_each_video_are_for_serve_alone(short):
    with pytest.raises(sf.UsageError, match="only in serve"):
        list(sf.source([short]) | sf.clips(frames=4) | sf.decode())


async def test_a_request_that_spoils_its_batch_fails_alone():
    async with (sf.batch(4, timeout_s=0.05) | sf.map(Doubler())).serve() as infer:
        answers = await asyncio.gather(*map(infer, [1, -2, 3, 4, 5]), return_exceptions=True)
        assert isinstance(answers.pop(1), ValueError) and answers == [2, 6, 8, 10]
        shapes = await asyncio.gather(infer(np.ones(2)), infer(np.ones(3)))
        assert [answer.tolist() for answer in shapes] == [[2, 2], [2, 2, 2]]


async def test_a_cancelled_request_harms_no_other_and_frees_its_place():
    doubler = Doubler(shut=True)
    async with (sf.batch(3, timeout_s=5) | sf.map(doubler)).serve(max_pending=3) as infer:
        requests = [asyncio.ensure_future(infer(n)) for n in (1, -2, 3)]
        await until(lambda: doubler.batches)
        requests[1].cancel()
        await asyncio.sleep(0)
        doubler.gate.set()
        assert await asyncio.gather(requests[0], requests[2]) == [2, 6]
        assert [-2] not in doubler.batches
        assert await asyncio.gather(*map(infer, range(3))) == [0, 2, 4]


async def test_overload_is_refused_at_once_and_passes():
    doubler = Doubler(shut=True)
    stages = sf.batch(2) | sf.map(doubler)
    async with stages.serve(max_pending=4) as infer:
        accepted = asyncio.gather(*map(infer, range(4)))
        await until(lambda: doubler.batches)
        with pytest.raises(sf.OverloadedError):
            await infer(4)
        doubler.gate.set()
        assert await accepted == [0, 2, 4, 6]
        assert await infer(5) == 10
    assert stages.stats()["requests"].drops == 1


async def test_a_slow_request_holds_up_no_other():
    async def wait(event):
        await event.wait()
        return event

    never, now = asyncio.Event(), asyncio.Event()
    now.set()
    async with sf.map(wait, workers=2).serve() as infer:
        slow = asyncio.ensure_future(infer(never))
        await asyncio.sleep(0)
        assert await asyncio.wait_for(infer(now), 30) is now
    with pytest.raises(sf.StreamflowError, match="ended before this request"):
        await slow
    with pytest.raises(sf.StreamflowError, match="no longer served"):
        await infer(now)


async def test_a_wrong_number_of_results_is_an_error_for_all_and_never_anothers_answer():
    async with (sf.batch(2, timeout_s=5) | sf.map(lambda numbers: numbers[:1])).serve() as infer:
        answers = await asyncio.gather(infer(1), infer(2), return_exceptions=True)
    assert all("must give 2 results" in str(answer) for answer in answers)


async def test_a_filtered_request_is_answered_with_none():
    async with (sf.filter(lambda n: n % 2) | sf.batch(2) | sf.map(Doubler())).serve() as infer:
        assert await asyncio.gather(*map(infer, range(4))) == [None, 2, None, 6]


async def test_closing_the_stages_answers_those_who_wait():
    stages = sf.map(lambda event: event) | sf.batch(2, timeout_s=60)
    async with stages.serve() as infer:
        waiting = asyncio.ensure_future(infer(1))
        await asyncio.sleep(0.01)
        await asyncio.to_thread(stages.close)
        with pytest.raises(sf.StreamflowError, match="closed"):
            await asyncio.wait_for(waiting, 30)


async def test_misuse_is_refused_and_the_stages_can_be_served_again():
    stages = sf.map(abs)
    for _ in range(2):
        async with stages.serve() as infer:
            assert await infer(-1) == 1
            with pytest.raises(sf.UsageError, match="event loop that serves"):
                await asyncio.to_thread(asyncio.run, infer(1))
            with pytest.raises(sf.UsageError, match="served already"):
                await stages.serve().__aenter__()


@pytest.mark.parametrize("executor", ["thread", "async"])
async def test_a_request_that_is_cancelled_while_it_waits_never_runs(executor):
    gate, ran = threading.Event(), []

    def plain(item):
        ran.append(item)
        assert gate.wait(30)

    async def awaiting(item):
        await asyncio.to_thread(plain, item)

    stages = sf.map(abs) | sf.map(awaiting if executor == "async" else plain, name="slow")
    async with stages.serve() as infer:
        requests = [asyncio.ensure_future(infer(n)) for n in range(10)]
        await until(lambda: ran and stages.stats()["map"].items > 4)
        for request in requests:
            request.cancel()
        await asyncio.wait(requests)
        gate.set()
        await infer(99)
    assert ran == [0, 99] and "10 cancelled" in str(stages.stats())


async def test_a_cancelled_request_is_taken_out_of_a_batch_that_waits():
    doubler = Doubler(shut=True)
    stages = sf.batch(2, timeout_s=60) | sf.map(doubler)
    async with stages.serve() as infer:
        requests = [asyncio.ensure_future(infer(n)) for n in range(6)]
        await until(lambda: doubler.batches and stages.stats()["batch"].items == 3)
        for request in requests[2:5]:
            request.cancel()
        doubler.gate.set()
        assert await requests[5] == 10
    assert doubler.batches == [[0, 1], [5]]


async def test_a_request_past_its_deadline_times_out_and_never_runs():
    gate, ran = threading.Event(), []
    stages = sf.map(lambda item: (ran.append(item), gate.wait(30)))
    async with stages.serve(timeout_s=0.2) as infer:
        answers = await asyncio.gather(*map(infer, range(3)), return_exceptions=True)
        gate.set()
        await until(lambda: stages.stats()["map"].longest_call_s == 0)
    assert [type(answer) for answer in answers] == [TimeoutError] * 3
    assert ran in ([0], []) and stages.stats()["requests"].timeouts == 3


async def test_what_would_miss_its_deadline_is_refused_at_once():
    async def slow(item):
        await asyncio.sleep(0.2 if item is None else 60)

    async with sf.map(slow).serve(timeout_s=30) as infer:
        await infer(None)
        requests = [asyncio.ensure_future(infer(n)) for n in range(200)]  # 40 s of work, at the least
        await asyncio.sleep(0)
        refused = [request.done() and request.exception() for request in requests]
        for request in requests:
            request.cancel()
    assert not refused[0] and all(isinstance(error, sf.OverloadedError) for error in refused[120:])
    assert "would not be answered in 30 s" in str(refused[-1])


def test_the_forecast_allows_for_workers_a_slow_first_call_and_requests_that_ran_out_of_time():
    forecast = Forecast()
    assert forecast.places(2, width=8) == math.inf
    forecast.note(10, ahead=0, width=8, answered=True)
    assert forecast.places(2, width=8) == 8
    forecast.note(0.5, ahead=0, width=8, answered=True)
    assert forecast.places(2, width=8) == 25
    forecast.note(2, ahead=200, width=8, answered=False)
    assert forecast.places(2, width=8) == 25
    forecast.note(2, ahead=10, width=8, answered=False)
    assert forecast.places(2, width=8) < 25


@pytest.fixture
def clock(monkeypatch):
    """The server's time, which stands still until a test moves it."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("streamflow.engine.serving.time", clock)
    return clock


async def test_once_callers_give_up_the_newest_request_goes_first_and_none_is_lost(clock):
    gate, ran = asyncio.Event(), []

    async def slow(item):
        ran.append(item)
        if item != "first":
            await gate.wait()
        clock.now += 1

    async with sf.map(slow).serve() as infer:
        await infer("first")
        early = [asyncio.ensure_future(infer(n)) for n in (0, 1, "impatient")]
        await asyncio.sleep(0)
        clock.now += 100
        early.pop().cancel()
        await until(lambda: 0 in ran)
        late = [asyncio.ensure_future(infer(n)) for n in range(2, 100)]
        await asyncio.sleep(0)
        gate.set()
        await asyncio.gather(*early, *late)
    assert sorted(ran[1:]) == list(range(100)) and ran.index(99) < ran.index(50)


async def test_one_caller_who_gives_up_leaves_no_patient_one_waiting_for_ever(clock):
    answered = [0] * 10

    async def work(item):
        await asyncio.sleep(0)
        clock.now += 1

    async def ask_again_and_again(caller):
        while sum(answered) < 300:
            await infer(caller)
            answered[caller] += 1

    async with sf.map(work).serve() as infer:
        await infer(None)
        impatient, *callers = map(asyncio.ensure_future, [infer(None), *map(ask_again_and_again, range(10))])
        await asyncio.sleep(0)
        clock.now += 1
        impatient.cancel()
        await asyncio.gather(*callers)
    assert min(answered) >= 15


@pytest.mark.parametrize("sampling", ["uniform", "sequential"])
@pytest.mark.parametrize("name", ["upload.mkv", "upload.mp4"])
async def test_an_upload_that_was_cut_short_fails_alone(tmp_path, sampling, name):
    first = {"movflags": "faststart"} if name.endswith("mp4") else None
    whole = make_video(tmp_path / name, 96, container_options=first).read_bytes()
    async with (sf.clips(frames=4, sampling=sampling) | sf.decode()).serve() as infer:
        good, cut = await asyncio.gather(infer(whole), infer(whole[: len(whole) * 2 // 3]), return_exceptions=True)
    assert not isinstance(good, Exception)
    assert isinstance(cut, sf.VideoError) and "cut short" in str(cut)


@pytest.mark.parametrize("timeout_s", [0, -1, "2", math.nan])
def test_a_deadline_must_be_a_time(timeout_s):
    with pytest.raises(sf.UsageError, match="timeout_s"):
        sf.map(abs).serve(timeout_s=timeout_s)
