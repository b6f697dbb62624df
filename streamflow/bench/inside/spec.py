"""What the command tells a run, and what the run answers. Both travel as pickles."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

ALIAS = "streamflow_bench_inside"  # this package's name in another Python


@dataclass(frozen=True)
class Loader:
    """A function that takes a workload and returns batches."""

    name: str
    place: str  # a file, or the name of one of our modules
    function: str = "build"
    role: str = "baseline"  # or "named", "listed" (in a named folder), "limit", "model", "opt-in", "side"
    ours: bool = False
    unexported: bool = False  # runs without the exporter even when others have it, to show its cost
    python: str | None = None  # the program that runs it, if that isn't the command's own
    crops: bool = False  # it delivers the square in the middle of each picture
    channels_first: bool = False  # its batches are views of memory that is dense in that order
    reads_uploads: bool = False


@dataclass(frozen=True)
class RunSpec:
    loader: Loader
    workload: Any  # a Workload or an ItemWorkload, or whatever a "side" takes
    batches: int
    batch_units: int
    step_s: float = 0.0
    model: str | None = None
    inference_s: float = 0.0  # for how long to time the model's forward pass, at the end
    export: bool = False
    period: int = 1  # a loader may deliver this many batches in one burst, so timing starts and ends between them
    warm_cache: str | None = None  # a cache folder that the runs share, in place of an empty one each
    device: str = "cpu"
    one_at_a_time: bool = False  # each batch is computed when it is asked for, and may take seconds
    helpers: tuple[str, ...] = ()  # files that the loader may import, wherever it has been copied to


@dataclass
class RunResult:
    status: str = "ok"
    problem: str = ""
    note: str = ""
    ran_out: bool = False  # the list of clips was too short
    made_ahead: bool = False  # `build` returned every batch at once, so only the whole run can be timed
    inference_rate: float | None = None


class _UnderOurName(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        package, _, file = module.rpartition(".")
        ours = package in (ALIAS, "streamflow.bench.inside")
        return super().find_class(f"{__package__}.{file}" if ours else module, name)


def unpickle(file: BinaryIO) -> Any:
    return _UnderOurName(file).load()


def read_pickle(path: Path) -> Any:
    with path.open("rb") as file:
        return unpickle(file)
