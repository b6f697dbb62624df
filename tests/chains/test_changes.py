from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conftest import need_module

need_module("hypothesis")

from hypothesis import HealthCheck, Phase, given, seed, settings  # noqa: E402
from hypothesis import strategies as st  # noqa: E402

from tests.chains import changes  # noqa: E402
from tests.chains.chain import Chain, Step  # noqa: E402
from tests.chains.checks import Case  # noqa: E402
from tests.chains.drawing import OPTIONS  # noqa: E402
from tests.chains.meanings import pixels, sources  # noqa: E402
from tests.chains.samples import Refusal, Senseless  # noqa: E402

SOURCES = [sources.every_clip, sources.some_clips, sources.clips_by_length, sources.streams]
DECODE = Step(pixels.decode, {"on_error": "skip"})


@st.composite
def cases(draw):
    source = draw(st.sampled_from(SOURCES))
    later = [key for key in OPTIONS if key.__module__ == pixels.__name__ and key is not pixels.decode]
    steps = [Step(key, draw(OPTIONS[key])) for key in [source, *draw(st.lists(st.sampled_from(later), max_size=2))]]
    return Case(Chain((steps[0], DECODE, *steps[1:]), draw(st.integers(1, 2))))


@pytest.mark.slow
@pytest.mark.parametrize(
    "check", [changes.check_other_ranks, changes.check_changed_dataset, changes.check_whole_videos]
)
def test_a_job_that_starts_again_gets_what_was_left(check):
    checked = Counter()

    @seed(0)
    @settings(
        max_examples=60, deadline=None, database=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )
    @given(cases())
    def holds(case):
        try:
            case.chain.expect()
        except (Refusal, Senseless):
            return
        with ThreadPoolExecutor(2) as pool:
            checked[changes.check_restarts(case, pool, only=check)] += 1

    holds()
    assert checked[True] > 15
