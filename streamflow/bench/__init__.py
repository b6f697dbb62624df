"""The benchmark: races video loaders against each other, and measures a model's own throughput."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from streamflow.bench.inside.workload import Workload

if TYPE_CHECKING:
    from streamflow.bench.throughput import ModelThroughput

__all__ = ["ModelThroughput", "Workload", "main"]


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    """Run the race's command line, `streamflow bench`.

    Results and a page are always saved: under `bench/results` in streamflow's cache folder, unless a flag names a
    place. The JSON is in format 2, and formats 1 and 2 will open in every later release. Fetched, generated and
    re-encoded videos stay under `bench` there too, which is safe to delete.

    Args:
        argv: The flags, as `streamflow bench --help` lists them. By default, the program's own.
        prog: The command's name in messages and reports.

    Returns:
        0 when it is done, though a baseline may have failed, or a loader in a named folder may not be installed.
        1 if a named loader failed, or `--compare` found a regression or nothing to compare. 2 for bad flags or videos,
        or a GPU that can't be used. 130 if it was interrupted, and the reports then hold what had run.
    """
    from streamflow.bench.command import run

    return run(argv, prog)


def __getattr__(name: str) -> Any:
    if name == "ModelThroughput":  # it needs torch, which takes seconds to load
        from streamflow.bench.throughput import ModelThroughput

        return ModelThroughput
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
