import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest

import streamflow as sf
from tests.engine import functions
from tests.engine.functions import settled

pytestmark = pytest.mark.usefixtures("no_leaks")
EXECUTORS = ["thread", "process", "inline"]


async def count_up():
    for number in range(5):
        await anyio.sleep(0)
        yield number


@pytest.mark.parametrize(
    "items", [range(5), [0, 1, 2, 3, 4], np.arange(5), dict.fromkeys(range(5)), lambda: iter(range(5)), count_up]
)
def test_every_kind_of_source_gives_its_items_in_every_epoch(items):
    pipeline = sf.source(items)
    assert list(pipeline) == list(pipeline) == [0, 1, 2, 3, 4]


def test_an_iterator_is_not_silently_empty_in_its_second_epoch():
    pipeline = sf.source(iter(range(3)))
    assert list(pipeline) == [0, 1, 2]
    with pytest.raises(sf.UsageError, match="read once"):
        list(pipeline)


def test_none_and_empty_sources_are_just_data():
    assert list(sf.source([None, 0, ""]) | sf.map(lambda item: item)) == [None, 0, ""]
    assert list(sf.source([]) | sf.map(abs) | sf.batch(2)) == []


@pytest.mark.slow
@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("executor", EXECUTORS)
def test_order_is_kept_under_concurrency(executor, fuse):
    options = {"workers": 3, "executor": executor}
    pipeline = (
        sf.source(range(8))
        | sf.filter(functions.is_odd, **options)
        | sf.flat_map(functions.repeat, **options)
        | sf.map(functions.double_unevenly, **options)
        | sf.batch(5)
    ).configure(fuse=fuse)
    with pipeline:
        assert [batch.tolist() for batch in pipeline] == [[2, 6, 6, 6, 10], [10, 10, 10, 10, 14], [14] * 5, [14]]


def test_async_functions_run_side_by_side_and_keep_order():
    everyone = asyncio.Barrier(4)

    async def meet(number):
        await everyone.wait()
        return number

    async def twice(number):
        yield number
        yield number

    async def small(number):
        return number < 2

    pipeline = sf.source(range(8)) | sf.map(meet, workers=4) | sf.filter(small) | sf.flat_map(twice)
    assert list(pipeline) == [0, 0, 1, 1]


def test_unordered_items_overtake_a_slow_one():
    go = threading.Event()
    items = iter(sf.source(range(4)) | sf.map(lambda n: (n or go.wait(20)) and n, workers=2, ordered=False))
    early = [next(items) for _ in range(3)]
    go.set()
    assert [*early, *items] == [1, 2, 3, 0]


def test_the_users_own_executor_is_used_and_left_running():
    with ThreadPoolExecutor(2, "theirs") as executor:
        stage = sf.map(lambda _: threading.current_thread().name, workers=2, executor=executor)
        assert all(name.startswith("theirs") for name in sf.source(range(5)) | stage)
        assert executor.submit(abs, -1).result() == 1


def test_pieces_join_and_are_reused():
    piece = sf.map(functions.double) | sf.map(functions.double)
    assert list(sf.source([1]) | piece | piece) == [16]
    assert list(sf.source([2]) | piece) == [8]


@pytest.mark.parametrize("executor", ["thread", "inline"])
def test_stages_that_drop_nearly_everything_still_end(executor):
    numbers = sf.source(range(500))
    assert list(numbers | sf.filter(lambda n: n == 499, executor=executor)) == [499]
    assert list(numbers | sf.flat_map(lambda n: [n] * (n == 499), executor=executor)) == [499]


def test_an_endless_flat_map_streams():
    assert list(itertools.islice(sf.source([7]) | sf.flat_map(itertools.count), 1000)) == list(range(7, 1007))


@pytest.mark.anyio
async def test_async_reading_runs_on_the_callers_loop():
    async def own_loop(_):
        return asyncio.get_running_loop()

    async with (sf.source(range(3)) | sf.map(own_loop)).open() as items:
        assert [loop async for loop in items] == [asyncio.get_running_loop()] * 3


@pytest.mark.anyio
async def test_a_plain_for_works_where_a_loop_runs_already():
    assert list(sf.source(count_up) | sf.map(functions.double)) == [0, 2, 4, 6, 8]


@pytest.mark.anyio
async def test_giving_up_on_one_item_loses_nothing():
    go = threading.Event()
    async with (sf.source(range(3)) | sf.map(lambda n: go.wait(20) and n)).open() as items:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(items), 0.05)
        go.set()
        assert [item async for item in items] == [0, 1, 2]


def test_an_idle_consumer_bounds_work_by_count():
    pipeline = (sf.source(itertools.count) | sf.map(functions.double, workers=2)).configure(prefetch=2)
    items = iter(pipeline)
    next(items)
    assert settled(lambda: pipeline.stats()["source"].items) <= 16
    pipeline.close()


def test_an_idle_consumer_bounds_work_by_bytes():
    stages = sf.source(range(1000)) | sf.map(lambda _: np.zeros(2**20, np.uint8), workers=2)
    pipeline = stages.configure(prefetch=500, max_bytes=2 * 2**20)
    items = iter(pipeline)
    next(items)
    assert settled(lambda: pipeline.stats()["map"].items) <= 8
    pipeline.close()


def test_items_larger_than_the_byte_budget_still_flow_in_order():
    def large(number):
        return np.full(2**18, functions.double_unevenly(number), np.uint8)

    pipeline = (sf.source(range(30)) | sf.map(large, workers=4) | sf.map(np.copy, 3) | sf.batch(4)).configure(
        max_bytes=1
    )
    assert np.concatenate([batch[:, 0] for batch in pipeline]).tolist() == list(range(0, 60, 2))


def test_len_is_known_until_a_stage_changes_it():
    numbers = sf.source(range(10))
    assert (len(numbers | sf.batch(4)), len(numbers | sf.batch(4, drop_last=True))) == (3, 2)
    assert len(numbers | sf.batch(4, drop_last=True) | sf.unbatch()) == 8
    with pytest.raises(TypeError, match="'filter' drops items"):
        len(numbers | sf.filter(bool))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sf.map(3), "takes a function"),
        (lambda: sf.map(abs, workers=0), "workers must be"),
        (lambda: sf.map(abs, executor="fork"), "executor must be"),
        (lambda: sf.source("a.mp4"), "use clips"),
        (lambda: sf.map(abs) | sf.source([1]), "must come first"),
        (lambda: list(iter(sf.map(abs))), "no source"),
        (lambda: list(sf.source([1]) | sf.map(abs, name="a") | sf.map(abs, name="a")), "'a' is taken"),
        (lambda: list(sf.source([1]) | sf.batch()), "needs a size"),
        (lambda: sf.batch(2, layout="BTHW"), "letters BTHWC"),
    ],
)
def test_mistakes_are_refused_with_the_reason(build, message):
    with pytest.raises(sf.UsageError, match=message):
        build()


@pytest.mark.parametrize("base", [dict, object])
def test_an_item_that_raises_for_unknown_attributes_passes(base):
    class Strict(base):
        def __getattr__(self, name):
            raise KeyError(name)

    item = Strict()
    assert next(iter(sf.source([item]) | sf.map(lambda same: same))) is item
