"""Draws chains stage by stage, each from those that can take what the chain gives so far."""

import contextlib
from collections import Counter

from hypothesis import HealthCheck, Phase, assume, given, reject, seed, settings
from hypothesis import strategies as st

from tests.chains.chain import MEANINGS, Chain, Step, Way, options_of
from tests.chains.checks import Case, check
from tests.chains.meanings import robots, rows, skipping, stages, views  # noqa: F401  (importing registers their meanings)
from tests.chains.samples import Refusal, Senseless

MOST_STAGES = 8
MOST_ALIKE = 2  # chains with the same source
TRIAL_SAMPLES = 9  # enough to tell what a chain gives
OPTIONS = {key: options_of(meaning) for key, meaning in MEANINGS.items()}


def fits(meaning, samples):
    return meaning.takes is None if samples is None else meaning.takes and all(map(meaning.takes, samples))


def one_in(count):
    return st.sampled_from([False] * (count - 1) + [True])


@st.composite
def chains(draw, slow=False):
    chain, samples = Chain((), draw(st.sampled_from([1, 1, 2, 3]))), None
    wanted = draw(st.sampled_from(range(2, MOST_STAGES + 1)))
    for _ in range(3 * MOST_STAGES):
        fitting = [key for key, meaning in MEANINGS.items() if fits(meaning, samples) and meaning.slow <= slow]
        key = draw(st.sampled_from([key for key in fitting for _ in range(MEANINGS[key].weight)]))
        longer = Chain((*chain.steps, Step(key, draw(OPTIONS[key]))), chain.world)
        try:
            samples, chain = longer.expect(only=TRIAL_SAMPLES)[0], longer
        except Senseless:
            continue
        except Refusal:
            if draw(one_in(20)):
                return longer
            continue
        if not samples or (len(chain.steps) >= wanted and stages.is_decoded(samples[0])):
            break
    assume(samples is not None and all(map(stages.is_decoded, samples)))
    assume(not samples or any(sample.value is not None for sample in samples))  # skipped items don't show their kind
    return chain


def ways(executors):
    settings = {"fuse": st.booleans(), "prefetch": st.just(1), "max_bytes": st.just(4096)}
    return st.builds(
        Way,
        st.lists(st.sampled_from(executors), min_size=1, max_size=3).map(tuple),
        st.sampled_from([1, 2, 3, "auto"]),
        st.fixed_dictionaries({}, optional=settings),
        one_in(4),
        one_in(6),
    )


def cases(*, processes=False, slow=False):
    """Starting a worker process costs as much as a dozen cases, so with `processes` only the resumed run has them."""
    in_process = ways(["thread", "thread", "inline", "pool"])
    with_processes = st.builds(Way, st.sampled_from([("process",), ("process", "thread"), ("thread", "process")]))
    return st.builds(
        lambda chain, rank, **rest: Case(chain, rank=rank % chain.world, **rest),
        chains(slow),
        epoch=st.sampled_from([0, 3]),
        way=in_process,
        other_way=with_processes if processes else in_process,
        stops=st.lists(st.integers(0, 12).map(lambda part: part / 12), min_size=1, max_size=2).map(tuple),
        rank=st.integers(0, 2),
    )


class _Enough(BaseException):
    pass


def search(count, *, number, processes=False, slow=False, shrink=False):
    """Check `count` cases, which `number` seeds. Raise the first finding, with `shrink` made as small as it can be."""
    outcomes, starts = Counter(), Counter()
    phases = [Phase.generate, Phase.shrink] if shrink else [Phase.generate]

    @seed(number)
    @settings(
        max_examples=20 * count,
        phases=phases,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(cases(processes=processes, slow=slow))
    def chain_is_right_or_refused(case):
        if not outcomes["wrong"]:
            if outcomes.total() == count:
                raise _Enough
            # Hypothesis follows each new chain with many near copies, which cost as much and show little.
            starts[start := repr(case.chain.steps[0])] += 1
            if starts[start] > MOST_ALIKE:
                return
        try:
            outcomes[check(case)] += 1
        except Senseless:
            reject()
        except BaseException:
            outcomes["wrong"] += 1
            raise

    with contextlib.suppress(_Enough):
        chain_is_right_or_refused()
    return outcomes
