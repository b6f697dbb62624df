"""The benchmark: races video loaders against each other, and measures a model's own throughput."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streamflow.bench.throughput import ModelThroughput

__all__ = ["ModelThroughput", "main"]


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    """Run the benchmark's command line, and return its exit status."""
    from streamflow.bench.command import run

    return run(argv, prog)


def __getattr__(name: str) -> Any:
    if name == "ModelThroughput":  # it needs torch, which takes seconds to load
        from streamflow.bench.throughput import ModelThroughput

        return ModelThroughput
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
