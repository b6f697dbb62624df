import argparse
import os
import tempfile
from pathlib import Path

from streamflow.bench import datasets
from streamflow.bench.datasets import shards, starts


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m streamflow.bench.datasets", description=datasets.__doc__)
    parser.add_argument("work", choices=("manifest", "sequential", "shards"))
    parser.add_argument("--count", type=int, help="rows (5,000,000), files (100,000) or videos (48)")
    parser.add_argument("--folder", help="where the inputs and indexes are made and kept; by default a temporary one")
    options = parser.parse_args()
    works = {
        "manifest": (starts.manifest, 5_000_000),
        "sequential": (starts.sequential, 100_000),
        "shards": (shards.race, 48),
    }
    work, count = works[options.work]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.folder or scratch) / f"{options.work}-{options.count or count}"
        folder.mkdir(parents=True, exist_ok=True)
        os.environ["STREAMFLOW_CACHE_DIR"] = str(folder / ".cache")
        work(folder, options.count or count)


if __name__ == "__main__":
    main()
