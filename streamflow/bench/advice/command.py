"""Plants bottlenecks, does what `stats()` says about each, and measures again."""

import argparse
import contextlib
import fnmatch
import logging
import os
import tempfile
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from streamflow.bench.advice.cases import CASES, PlantedCase
from streamflow.bench.advice.inputs import CaseInputs
from streamflow.bench.advice.scenario import follow
from streamflow.bench.advice.trial import measure
from streamflow.bench.machine import describe_machine
from streamflow.engine.stats.diagnosis import judge
from streamflow.errors import StreamflowError

_TAKE_WORKERS = ("map", "stateful", "decode")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m streamflow.bench.advice", description=__doc__)
    parser.add_argument("cases", nargs="*", help='names, or patterns such as "live-*" (default: all)')
    parser.add_argument("--seconds", type=float, default=1.0, help="the length of each timed run (default 1)")
    parser.add_argument("--list", action="store_true", help="print the cases' names, and stop")
    parser.add_argument("--stats", action="store_true", help="print each case's whole stats()")
    options = parser.parse_args(argv)
    if not 0.05 <= options.seconds <= 30:
        parser.error("--seconds must be from 0.05 to 30")
    if unknown := [pattern for pattern in options.cases if not fnmatch.filter(CASES, pattern)]:
        parser.error(f"there is no case {unknown[0]!r}: --list prints them")
    names = [name for name in CASES if any(fnmatch.fnmatch(name, each) for each in options.cases or ["*"])]
    if options.list:
        print(*names, sep="\n")
        return 0
    print(", ".join(f"{key}: {value}" for key, value in describe_machine([]).items() if key != "GPU"))
    print("Rates are clips, frames or answers a second.", flush=True)
    failed = False
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="streamflow-advice-")))
        stack.enter_context(_indexes_in(folder))
        logging.disable(logging.ERROR)  # what the planted faults log would break up the report
        stack.callback(logging.disable, logging.NOTSET)
        inputs = CaseInputs(folder, stack)
        for name in names:
            try:
                for line in _try_case(name, CASES[name], inputs, folder / name, options.seconds, whole=options.stats):
                    print(line, flush=True)
            except (StreamflowError, LookupError, ImportError) as error:
                failed = True
                print(f"{name} could not be run: {error}", flush=True)
    return int(failed)


def _try_case(
    name: str, case: PlantedCase, inputs: CaseInputs, folder: Path, seconds: float, *, whole: bool
) -> Iterator[str]:
    scenario, seconds = case.make(inputs), seconds * case.length
    before, stats = measure(scenario, seconds)
    found = judge(stats)
    assert found is not None
    _, (cause, reason, steps) = found
    causes = f"Planted: {case.bottleneck}, {case.cause}. Named: {found.bottleneck}, {cause.value}."
    yield f"\n{name}: {before:,.0f}/s. {causes}"
    yield textwrap.indent(str(stats) if whole else textwrap.fill(stats.diagnosis, 110), "    ")
    changes = [(step, step) for step in steps]
    # What it says will not help is held to its word too.
    if (
        "ore workers will not help" in reason
        and (stage := stats[stats[found.bottleneck].segment]).kind in _TAKE_WORKERS
    ):
        changes.append((f"Give {stage.name!r} workers={2 * stage.workers}.", "Against its word, twice the workers."))
    subject = next((each for each in stats.stages if each.name == found.bottleneck), None)
    for step, shown in changes:
        after = measure(follow(step, scenario, folder, subject), seconds).rate
        yield f"  {f'{after / before:.2f}×' if before else '-':>7} {after:9,.0f}/s  {shown}"


@contextlib.contextmanager
def _indexes_in(folder: Path) -> Iterator[None]:
    """Keep the indexes of files that are about to be deleted out of the user's cache."""
    earlier = os.environ.get("STREAMFLOW_CACHE_DIR")
    os.environ["STREAMFLOW_CACHE_DIR"] = str(folder / "cache")
    try:
        yield
    finally:
        del os.environ["STREAMFLOW_CACHE_DIR"]
        os.environ.update({} if earlier is None else {"STREAMFLOW_CACHE_DIR": earlier})
