"""The five promises that every chain keeps, unless it is refused."""

import asyncio
import contextlib
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import islice

import pytest

import streamflow as sf
from tests.chains.chain import Chain, Way
from tests.chains.changes import check_restarts
from tests.chains.compare import check_item, check_values
from tests.chains.samples import Refusal, Senseless

STARTS_ANEW = ("seen",)  # what a stateful stage has counted is not in a state


@dataclass(frozen=True)
class Case:
    chain: Chain
    epoch: int = 0
    way: Way = field(default_factory=Way)
    other_way: Way = field(default_factory=Way)  # in which it is resumed
    stops: tuple[float, ...] = (0.5,)  # each a share of the items that are left
    rank: int = 0  # the one that is resumed, from the states of rank 0


def check(case):
    """Return what kind of chain it was. Raises `Senseless` for one that has no meaning."""
    chain = case.chain
    with ThreadPoolExecutor(2) as pool:
        try:
            expected = [chain.expect(rank, case.epoch) for rank in range(chain.world)]
            next_epoch = chain.expect(case.rank, case.epoch + 1)
        except Refusal:
            with pytest.raises(sf.UsageError):
                chain.build(0, case.way, pool).explain()
            return "refused"
        for epoch in case.epoch, case.epoch + 1:
            has_real = any(sample.any_real for sample in Chain(chain.steps).expect(0, epoch)[0])
            if not has_real and (chain.world > 1 or chain.expect(0, epoch)[0]):
                raise Senseless("nothing in the whole dataset shows what should fill a hole")
        # The oracle deals one epoch out among the ranks, so ranks that agree with it are disjoint and complete, and
        # each sample has the draws that it would have on a single rank.
        epochs = [check_epoch(case, rank, *expected[rank], pool) for rank in range(chain.world)]
        assert len({len(items) for items in epochs}) == 1, f"ranks fall out of step: {[*map(len, epochs)]} items"
        if not expected[0][1].has_state:
            try:
                chain.build(0, case.way, pool).state_dict()
            except sf.UsageError:
                return "right"
            case = replace(case, other_way=case.way)  # one worker keeps the order, whatever `ordered` says
        check_resuming(case, epochs[case.rank], *expected[case.rank], next_epoch, pool)
        check_restarts(case, pool)
    return "right"


def check_epoch(case, rank, samples, line, pool):
    with opened(case.chain, rank, case.way, pool) as pipeline:
        pipeline.set_epoch(case.epoch)
        try:
            length = len(pipeline)
        except TypeError:
            assert not line.has_length, "it has no len"
            length = None
        items = read(pipeline, case.way)
    assert length in (None, len(items)) or (line.may_fall_short and length > len(items)), f"len is {length}"
    check_items(items, samples, line)
    return items


def check_items(items, samples, line):
    assert len(items) == len(samples), f"wrong count: {len(items)} items came, not {len(samples)}"
    waiting = list(samples)
    for number, item in enumerate(items):
        at = 0 if line.ordered else next((at for at, sample in enumerate(waiting) if fits(item, sample, line)), 0)
        with noted(f"At item {number} of rank {line.rank}"):
            check_item(item, waiting.pop(at), line)


def fits(item, sample, line):
    with contextlib.suppress(AssertionError):
        check_item(item, sample, line)
        return True
    return False


def check_resuming(case, whole, samples, line, next_epoch, pool):
    state, done = None, 0
    for share in case.stops:
        with opened(case.chain, 0, case.way, pool) as pipeline:
            restore(pipeline, state, case.epoch)
            done += len(read(pipeline, case.way, round(share * (len(whole) - done))))
            state = json.loads(json.dumps(pipeline.state_dict()))
    with opened(case.chain, case.rank, case.other_way, pool) as pipeline, noted(f"Resumed after {done}: {state}"):
        restore(pipeline, state, case.epoch)
        rest = read(pipeline, case.other_way)
        assert len(rest) == len(whole) - done, f"resumed with {len(rest)} items, not {len(whole) - done}"
        for item, before, sample in zip(rest, whole[done:], samples[done:], strict=True):
            check_item(item, sample, line, ignore=STARTS_ANEW)
            if sample.all_real:
                check_values(item, before, exact=True, ignore=STARTS_ANEW)
        with noted("In the epoch after that"):
            check_items(read(pipeline, case.other_way), *next_epoch)


def restore(pipeline, state, epoch):
    if state:
        pipeline.load_state_dict(state)
    pipeline.set_epoch(epoch)


def opened(chain, rank, way, pool):
    pipeline = chain.build(rank, way, pool)
    return pickle.loads(pickle.dumps(pipeline)) if way.pickled and "pool" not in way.executors else pipeline


def read(pipeline, way, most=None):
    async def on_own_loop():
        items = []
        async with pipeline.open() as stream:
            async for item in stream:
                items.append(item)
                if len(items) == most:
                    break
        return items

    if way.on_own_loop and most != 0:
        return asyncio.run(on_own_loop())
    with contextlib.closing(iter(pipeline)) as items:
        return list(islice(items, most))


@contextlib.contextmanager
def noted(text):
    try:
        yield
    except Exception as error:
        error.add_note(text)
        raise
