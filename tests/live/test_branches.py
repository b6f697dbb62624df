"""Several pipelines on the cameras of one `live()`."""

import asyncio
import pickle

import pytest

import streamflow as sf
from streamflow.engine.envelope import LANE_END, VALUE
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.steps import Operator
from tests.footage import frame_numbers
from tests.live.watching import number_of, read, read_all, read_until, until

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("no_leaks")]


async def running(*pipelines):
    await until(lambda: all(each.stats().stages[0].worker_s for each in pipelines))


@pytest.mark.slow
async def test_each_branch_has_its_own_rate_and_drops_from_one_decode(short):
    cameras = sf.live(fps=20, when_full="block")
    thinned = cameras | sf.decode()
    whole = cameras.branch(when_full="block") | sf.decode("gray")
    windows = cameras.branch(when_full="block") | sf.decode() | sf.window(20, 20)
    away = cameras.branch() | sf.decode()
    cameras.branch(when_full="block", buffer=1)  # never run
    async with thinned.open() as some, whole.open() as every, windows.open() as pairs, away.open() as last:
        await running(thinned, whole, windows, away)
        whole.add("a", short)
        some, every, pairs = await asyncio.gather(*map(read_all, (some, every, pairs)))
        last = await read_all(last)
    assert list(map(number_of, some)) == list(range(0, 40, 5)) and list(map(number_of, every)) == list(range(40))
    assert [frame_numbers(clip.frames) for clip in pairs] == [list(range(20)), list(range(20, 40))]
    assert [(number_of(clip), clip.first) for clip in last] == [(39, True)]
    assert every[39].captured_at == pairs[1].captured_at == last[0].captured_at
    statuses = [each.status()["a"] for each in (thinned, whole, windows, away)]
    counts = [(each.frames, each.offered, each.delivered, each.drops) for each in statuses]
    assert counts == [(40, 8, 8, 0), (40, 40, 40, 0), (40, 2, 2, 0), (40, 40, 1, 39)]
    assert len({each.stats().sources["a"]["connection"] for each in (thinned, whole, away)}) == 1


@pytest.mark.slow
async def test_branches_come_and_go_and_the_last_one_disconnects(short):
    cameras = sf.live({"a": short}, loop=True, when_full="block")
    early, late = cameras | sf.decode(), cameras.branch(when_full="drop_oldest") | sf.decode()
    async with late.open() as late_clips:
        async with early.open() as clips:
            assert [clip.first for clip in await read(clips, 1)] == [True]
            await until(lambda: cameras.status()["a"].held_s)
        frames = cameras.status()["a"].frames
        await read_until(late_clips, lambda _: late.status()["a"].frames > frames + 5)
        async with early.open() as clips:
            numbers = list(map(number_of, await read(clips, 5)))
        assert [(number - numbers[0]) % 40 for number in numbers] == [0, 1, 2, 3, 4]
        assert (cameras.status()["a"].state, cameras.status()["a"].reconnections) == ("live", 0)
    assert cameras.status()["a"].state == late.status()["a"].state == "stopped"


async def test_a_full_branch_that_blocks_holds_up_the_others_and_says_so(short, caplog, monkeypatch):
    monkeypatch.setattr("streamflow.sources.live.mailbox._NOTABLE_HOLD_S", 0.1)
    cameras = sf.live({"a": short}, loop=True)
    stuck = cameras.branch(when_full="block", buffer=1).configure(prefetch=1)
    async with cameras.open(), stuck.open() as clips:
        await until(lambda: stuck.status()["a"].held_s > 0.2)
        frames = cameras.status()["a"].frames
        await until(lambda: stuck.status()["a"].lag_s > 0.4)
        assert cameras.status()["a"].frames <= frames + 1 and cameras.status()["a"].held_s == 0
        await read(clips, 8)
        assert cameras.status()["a"].frames > frames + 2
    assert caplog.text.count("holds up camera 'a' for the other branches") == 1


async def test_a_camera_has_its_own_options_and_leaves_every_branch(short, small):
    cameras = sf.live(fps=10, when_full="block")
    main, other = cameras | sf.decode(), cameras.branch(fps=50, when_full="block") | sf.decode()
    async with main.open() as clips, other.open() as others:
        await running(main, other)
        cameras.add("looped", small, loop=True)
        cameras.add("once", short, fps=None)

        async def read_other():
            await read_until(others, lambda clip: clip.path == "looped" and other.status()["looped"].frames > 40)
            other.remove("looped")
            await read_all(others)

        seen, _ = await asyncio.gather(read_all(clips), read_other())
    assert [number_of(clip) for clip in seen if clip.path == "once"] == list(range(40))
    assert {number_of(clip) for clip in seen if clip.path == "looped"} == {1000, 1010, 1020, 1030}
    assert list(main.status()) == ["once"] and other.status()["once"].delivered == 20


def test_bad_options_of_a_branch_or_a_camera_are_refused(short):
    cameras = sf.live()
    for mistake, message in [
        (lambda: cameras.branch(fps=-1), "fps"),
        (lambda: cameras.branch(when_full="oldest"), "when_full"),
        (lambda: cameras.branch(buffer=2), "keeps one frame"),
        (lambda: cameras.add("a", short, fps=0), "fps"),
        (lambda: cameras.add("a", short, threads=0), "threads"),
        (lambda: cameras.add("a", short, history_s=-1), "history_s"),
        (lambda: cameras.add("a", short, options="udp"), "dict"),
        (lambda: cameras.add("a", short, when_full="block"), "no option 'when_full', only fps, keyframes_only, loop"),
    ]:
        with pytest.raises(sf.UsageError, match=message):
            mistake()
    assert not cameras.status() and "live + decode" in (cameras | sf.decode()).explain()


@pytest.mark.slow
def test_a_branch_converts_in_its_own_workers_and_can_be_pickled(short):
    cameras = sf.live({"a": short})
    branch = cameras.branch(fps=20, when_full="drop_oldest") | sf.decode()
    assert "live + decode" not in branch.explain() + (cameras | sf.decode()).explain()
    assert list(map(number_of, pickle.loads(pickle.dumps(branch)))) == list(range(0, 40, 5))


@pytest.mark.slow
@pytest.mark.parametrize("outputs", [lambda item: [1, 2, 3], lambda item: [item]], ids=["three", "one"])
def test_delivered_counts_frames_whatever_is_made_of_them(short, outputs):
    cameras = sf.live({"a": short}, when_full="block")
    assert list(cameras | sf.decode() | sf.batch(4) | sf.flat_map(outputs) | sf.flat_map(outputs))
    assert cameras.status()["a"].delivered == 40


class Witness(Stage, Operator):
    """Notes what passes it in envelopes."""

    kind = "witness"
    seen = None

    def describe(self, spec):
        return spec

    def build(self, context):
        Operator.__init__(self, None)
        return [self]

    def push(self, chunk):
        self.seen += [(each.kind, each.sample.lane) for each in chunk if each.kind in (VALUE, LANE_END)]
        return chunk


@pytest.mark.slow
@pytest.mark.parametrize("when_full", ["latest", "block"])
async def test_a_lanes_end_follows_its_last_clip_through_a_batch(short, small, when_full, monkeypatch):
    monkeypatch.setattr(Witness, "seen", seen := [])
    cameras = sf.live({"a": short, "b": small}, loop=True, when_full=when_full)
    pipeline = cameras | sf.decode() | sf.resize(32, 32) | sf.batch(3) | sf.unbatch() | sf.Pipeline(Witness())

    def ends(name):
        return [lane for kind, lane in seen if kind is LANE_END and lane.name == name]

    async with pipeline.open() as clips:
        await read_until(clips, lambda _: ends("a"))
        cameras.remove("a")
        plays = len(ends("b"))
        await read_until(clips, lambda _: len(ends("b")) > plays + 1)
    for lane in {lane for _, lane in seen if lane.name == "a"}:
        kinds = [kind for kind, each in seen if each is lane]
        assert kinds == [VALUE] * (len(kinds) - 1) + [LANE_END] and len(kinds) > 1
