import argparse
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from streamflow.bench import datasets
from streamflow.bench.datasets import shards, starts


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m streamflow.bench.datasets", description=datasets.__doc__)
    parser.add_argument("work", choices=("manifest", "sequential", "shards"))
    parser.add_argument("--count", type=int, help="rows (5,000,000), files (100,000) or videos (24)")
    parser.add_argument("--folder", help="where the inputs and indexes are made and kept; by default a temporary one")
    parser.add_argument("--seconds", type=float, default=60, help="how long the race of shards lasts (default: 60)")
    options = parser.parse_args()
    works: dict[str, tuple[Callable[[Path, int], None], int]] = {
        "manifest": (starts.manifest, 5_000_000),
        "sequential": (starts.sequential, 100_000),
        "shards": (partial(shards.race, seconds=options.seconds), 24),
    }
    work, count = works[options.work]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.folder or scratch) / f"{options.work}-{options.count or count}"
        folder.mkdir(parents=True, exist_ok=True)
        os.environ["STREAMFLOW_CACHE_DIR"] = str(folder / ".cache")
        work(folder, options.count or count)


if __name__ == "__main__":
    main()
