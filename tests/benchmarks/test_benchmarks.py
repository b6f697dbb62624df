"""The benchmarks run, and their figures reach the docs. They depend on the machine, so none is judged."""

import importlib
import re
import shutil
from functools import partial
from xml.etree import ElementTree

import pytest

from benchmarks.__main__ import NAMES, main
from benchmarks.kit.bench import CannotRunError, FailedSideError, open_bench
from benchmarks.kit.headline import ROWS
from benchmarks.kit.publishing import DOCS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def numbers(first=0):
    return range(first, first + 3)


async def awaited():
    yield 0


def absent():
    import absent_module  # noqa: F401


@pytest.fixture(scope="module")
def bench():
    with open_bench(quick=True, seconds=0.05) as bench:
        yield bench


@pytest.mark.parametrize("name", NAMES)
def test_a_benchmark_loads(name):
    assert callable(importlib.import_module(f"benchmarks.{name}").run)


# One of each way to be timed. `python -m benchmarks all --quick` runs the rest, which takes minutes.
@pytest.mark.parametrize("name", ["decoding", "overload", "prepare", "recorder"])
def test_a_benchmark_runs_or_says_what_it_lacks(name, capsys):
    assert main([name, "--quick"]) == 0
    if left_out := re.search(rf"{name} is left out: .*", printed := capsys.readouterr().out):
        pytest.skip(left_out[0])
    assert re.search(r"\n  \S.*\d", printed)


@pytest.mark.parametrize("by", ["time", "cpu"])
def test_sides_are_read_again_when_they_end_and_one_that_is_absent_is_shown(bench, by):
    sides = {"range": numbers, "async": awaited, "absent": absent}
    rows = bench.race("Sides", sides, each=5, by=by, same=int.__eq__, target=1e9, skip=3)
    assert [row.counts and row.mean("units") / row.mean("batches") for row in rows.values()] == [5, 5, False]
    assert [line[1] for line in bench.tables[-1].cells][2] == "not installed"
    assert bench.tables[-1].notes[0].startswith("The target of 1e+09× is ")


def test_sides_that_do_other_work_or_fail_are_not_raced(bench):
    with pytest.raises(FailedSideError, match="later gives other items than first"):
        bench.race("Sides", {"first": numbers, "later": partial(numbers, 1)}, same=int.__eq__)
    with pytest.raises(FailedSideError, match="the side gave no item"):
        bench.race("Sides", {"empty": list})
    with pytest.raises(CannotRunError, match="absent_module"):
        bench.race("Sides", {"absent": absent, "range": numbers})


def test_a_row_is_read_in_this_process(capsys):
    assert main(["row", "clips-unopened", "upload-25s", "--quick", "--batches", "1"]) == 0
    assert len(re.findall(r"bare decoding .* 1\.00\n", capsys.readouterr().out)) == 2


def test_figures_replace_their_own_blocks_of_the_page_and_nothing_else(tmp_path):
    def prose(text):
        return re.sub(r"<!-- figures.*?<!-- end -->", "", text, flags=re.S)

    shutil.copy(DOCS / "performance.md", tmp_path)
    main(["headline", "clips-454", "--quick"])  # its status says whether every peer is installed
    assert main(["large_datasets", "--quick"]) == main(["docs", "--quick", "--docs", str(tmp_path)]) == 0
    page = (tmp_path / "performance.md").read_text()
    assert prose(page) == prose((DOCS / "performance.md").read_text())
    assert [row.title for row in ROWS.values() if f"| {row.title} " in page] == ["Random clips, H.264"]
    assert "A CSV of 1,000 rows" in page
    assert "streamflow threads" in ElementTree.parse(tmp_path / "throughput.svg").getroot().itertext()
