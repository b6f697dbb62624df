import pytest

from tests.fuzz.campaign import fuzz
from tests.fuzz.inputs import INPUTS

CASES = 60


@pytest.mark.slow
@pytest.mark.parametrize("name", INPUTS)
def test_a_spoilt_input_is_read_or_refused_with_no_crash_hang_or_large_allocation(name):
    found = fuzz(name, cases=CASES)
    assert (found.cases, found.failures) == (CASES, {})


@pytest.mark.slow
def test_a_failure_is_told_with_its_case_and_the_run_goes_on():
    found = fuzz("no such input", 7, cases=2)
    assert list(found.failures) == [7, 8] and "KeyError" in found.failures[7]
