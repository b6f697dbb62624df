import asyncio
import copy
import pickle

import pytest

import streamflow as sf
from tests.engine.functions import double
from tests.training.numbered import make_dataset, summary

pytestmark = pytest.mark.usefixtures("no_leaks")
COPIERS = [copy.copy, copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("videos"), [12, 9])


def test_settings_add_up():
    def line():
        return sf.source(range(4)) | sf.map(abs, executor="inline")

    at_once = line().configure(fuse=False, prefetch=4).explain()
    assert line().configure(fuse=False).configure(prefetch=4).explain() == at_once != line().explain()
    joined = sf.source(range(4)).configure(fuse=False) | sf.map(abs, executor="inline").configure(prefetch=4)
    assert joined.explain() == at_once
    assert line().configure(fuse=False).configure(fuse=True).explain() == line().explain()


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize("source", [sf.clips, lambda videos, frames: sf.streams(videos, 2, frames)])
def test_a_copy_goes_its_own_way_from_the_same_place(dataset, tmp_path, source, copier):
    line = source(dataset, 4) | sf.decode() | sf.cache(tmp_path) | sf.crop(8, 8, "random") | sf.batch(2)
    batches = [summary(batch) for batch in line.named("mine").configure(prefetch=3)]
    line.set_epoch(0)
    next(iter(line))
    line.load_state_dict(line.state_dict())
    twin = copier(line)
    assert (twin.explain(), twin.stats().name, twin.stats().items) == (line.explain(), "mine", 0)
    assert [summary(batch) for batch in twin] == [summary(batch) for batch in line] == batches[1:]


@pytest.mark.parametrize("copier", COPIERS[1:])
def test_every_kind_of_stage_can_be_copied(dataset, copier):
    assert list(sf.source(range(3)) | copier(sf.map(double) | sf.filter(bool) | sf.batch(2) | sf.unbatch())) == [2, 4]
    cameras = sf.live({"door": dataset[0][0]}, when_full="block")
    twin = copier(cameras | sf.decode() | sf.window(4, 4) | sf.batch(1) | sf.to_device("cpu") | sf.normalize())
    cameras.remove("door")
    assert [batch.paths for batch in twin] == [["door"]] * 3


def test_a_generator_says_why_it_cannot_be_copied():
    with pytest.raises(sf.UsageError, match="the function that makes it"):
        pickle.dumps(sf.source(number for number in range(3)))


def cancel(_):
    raise asyncio.CancelledError


async def await_cancelled_task(_=None):
    task = asyncio.ensure_future(asyncio.sleep(9))
    task.cancel()
    await task


async def cancelled_items():
    yield await await_cancelled_task()


CANCELLED = {
    "async source": lambda: sf.source(cancelled_items),
    "blocking source": lambda: sf.source(lambda: map(cancel, [1])),
    "inline map": lambda: sf.source([1]) | sf.map(cancel, executor="inline"),
    "inline filter": lambda: sf.source([1]) | sf.filter(cancel, executor="inline"),
    "inline flat_map": lambda: sf.source([1]) | sf.flat_map(cancel, executor="inline"),
    "threaded map": lambda: sf.source([1]) | sf.map(cancel),
    "async map": lambda: sf.source([1]) | sf.map(await_cancelled_task),
    "collate": lambda: sf.source([1]) | sf.batch(1, collate=cancel),
}


@pytest.mark.anyio
@pytest.mark.parametrize("kind", CANCELLED)
async def test_a_cancellation_within_a_stage_is_an_error_of_that_stage(kind):
    with pytest.raises(RuntimeError, match=r"(?i)cancelled") as caught:
        async with asyncio.timeout(20), CANCELLED[kind]().open() as items:
            await anext(items)
    assert "In stage" in caught.value.__notes__[0]


@pytest.mark.anyio
async def test_the_consumer_is_told_if_the_pipelines_own_task_is_cancelled():
    with pytest.raises(sf.StreamflowError, match="cancelled"):
        async with asyncio.timeout(20), (sf.source([9]) | sf.map(asyncio.sleep)).open() as items:
            await asyncio.sleep(0)
            next(task for task in asyncio.all_tasks() if task.get_name() == "streamflow").cancel()
            await anext(items)


@pytest.mark.parametrize("enter", [sf.source([1]).open, sf.map(abs).serve])
def test_on_another_kind_of_loop_it_says_that_it_needs_asyncio(enter):
    with pytest.raises(sf.UsageError, match="needs an asyncio event loop"):
        enter().__aenter__().send(None)  # as trio would drive it
