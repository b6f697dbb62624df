"""The project's own benchmarks."""

import argparse
import importlib
import inspect
import math
import os
import pkgutil
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

import benchmarks
from benchmarks.kit import headline, publishing
from benchmarks.kit.bench import Bench, CannotRunError, open_bench
from streamflow.system import cache_folder

NAMES = [module.name for module in pkgutil.iter_modules(benchmarks.__path__) if module.name not in ("__main__", "kit")]
_USAGE = f"""python -m benchmarks COMMAND [NAME ...] [options]

  NAME ...            run these: {", ".join(NAMES)}
  all                 run those that the docs show, first the ones with a target
  headline [ROW ...]  race every peer on: {", ".join(headline.ROWS)}
  row ROW             read one of those in this process, by CPU time; put a profiler around this
  inputs [NAME ...]   only make the videos and files, ahead of time
  docs                write the figures that were last taken into docs/performance.md"""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(usage=_USAGE, description=__doc__)
    add = parser.add_argument
    add("words", nargs="+", help=argparse.SUPPRESS)
    add("--videos", nargs="+", default=[], help="the footage (default: a generated sample)")
    add("--folder", type=Path, help="where inputs, indexes and figures are kept (default: streamflow's cache folder)")
    add("--minutes", type=float, default=7.5, help="that `headline` aims at, and after which `all` starts no more")
    add("--seconds", type=float, help="for which each side is timed (default: 2; in the headline, as --minutes allow)")
    add("--quick", action="store_true", help="tiny inputs and short runs, only to show that it works")
    add("--peer-python", metavar="PYTHON", help="of an environment with the newest TorchCodec, and torchvision")
    add("--python", action="append", default=[], metavar="NAME=PYTHON", help="for one loader, or one benchmark's peers")
    add("--against", metavar="PYTHON", help="in the headline: one that has another release of streamflow")
    add("--batches", type=int, default=20, help="that `row` reads (default: 20)")
    add("--docs", type=Path, default=publishing.DOCS, metavar="FOLDER", help="that `docs` writes to")
    options = parser.parse_intermixed_args(argv)
    command, *names = options.words if options.words[0] not in NAMES else ["", *options.words]
    known = {"headline": headline.ROWS, "row": headline.ROWS, "inputs": [*headline.ROWS, *NAMES], "": NAMES}
    if unknown := {command} - {*known, "all", "docs"} or set(names) - set(known.get(command, ())):
        parser.error(f"there is no {min(unknown)!r} here")
    if options.folder:
        os.environ["STREAMFLOW_CACHE_DIR"] = str(options.folder.absolute())
    figures = cache_folder() / "bench" / ("quick-figures" if options.quick else "figures")
    if command == "docs":
        publishing.write_docs(figures, options.docs)
        return 0
    seconds = options.seconds or (0.05 if options.quick else 2.0)
    settings = {"footage": options.videos, "peer_python": options.peer_python, "quick": options.quick}
    if command == "headline":
        with open_bench(**settings, seconds=seconds) as bench:
            return headline.race_rows(bench, names or list(headline.ROWS), options, figures)
    deadline = time.monotonic() + 60 * options.minutes if command == "all" else math.inf
    if command == "all":
        modules = {name: importlib.import_module(f"benchmarks.{name}") for name in NAMES}
        names = [name for name, module in modules.items() if getattr(module, "PUBLISHED", True)]
        names.sort(key=lambda name: "target" not in inspect.getsource(modules[name]).lower())
    failed, pythons = [], dict(pair.partition("=")[::2] for pair in options.python)
    with open_bench(**settings, seconds=seconds) as bench:
        for name in names or known[command]:
            if command == "row":
                headline.cost_of_row(bench, name, options.batches)
            elif time.monotonic() > deadline:
                print(f"\n{name} is left out: the time is up. Run it by name.")
            elif not _run(bench.anew(pythons.get(name)), name, figures, only_inputs=command == "inputs"):
                failed.append(name)
    if failed:
        print(f"\nFailed: {', '.join(failed)}")
    return int(bool(failed))


def _run(bench: Bench, name: str, figures: Path, *, only_inputs: bool) -> bool:
    """Return whether it went well. One that fails leaves the time to the others."""
    began_at = time.monotonic()
    try:
        if name in headline.ROWS:
            headline.videos_of(bench, name)
        elif only_inputs:
            getattr(importlib.import_module(f"benchmarks.{name}"), "inputs", lambda _: None)(bench)
        else:
            module = importlib.import_module(f"benchmarks.{name}")
            module.run(bench)
            publishing.keep_tables(name, (module.__doc__ or "").splitlines()[0], bench.tables, figures)
    except CannotRunError as error:
        print(f"\n{name} is left out: {error}")
    except Exception:
        traceback.print_exc()
        return False
    print(f"\n{name} took {time.monotonic() - began_at:.0f} s.", flush=True)
    return True


if __name__ == "__main__":
    sys.exit(main())
