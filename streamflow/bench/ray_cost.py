"""What a clip costs on Ray, against local threads: `python -m streamflow.bench.ray_cost`."""

import argparse
import contextlib
import os
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import streamflow as sf
from streamflow.bench.machine import describe_machine
from streamflow.bench.ratios import ratio_of
from streamflow.bench.workloads.videos import Encoding, gather
from streamflow.engine.runtime.worker_step import Executor
from streamflow.system import usable_cores

_EXECUTORS: tuple[Executor, ...] = ("thread", "ray")
_HEADINGS = ("elapsed", "CPU in workers", "CPU of this process", "CPU of this machine")


class Cost(NamedTuple):
    """Milliseconds for one clip."""

    elapsed: float
    workers: float
    process: float
    machine: float


def measure(pipeline: sf.Pipeline) -> Cost:
    """Read one epoch."""
    before, clocks = pipeline.stats(), _clocks()
    for _ in pipeline:
        pass
    elapsed, process, machine = (now - then for now, then in zip(_clocks(), clocks, strict=True))
    decode = pipeline.stats().since(before)["decode"]
    return Cost(*(1000 * seconds / decode.items for seconds in (elapsed, decode.cpu_s, process, machine)))


def _clocks() -> tuple[float, float, float]:
    machine = psutil.cpu_times()  # Ray's workers run at a low priority, which counts as `nice`
    return time.perf_counter(), time.process_time(), machine.user + machine.nice + machine.system


@contextlib.contextmanager
def _cluster(address: str | None, cpus: int) -> Iterator[None]:
    """Join a cluster, or start one in which frames have to cross from one node to another."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address is None:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this keeps Ray on loopback
    import ray
    from ray.cluster_utils import Cluster

    with contextlib.ExitStack() as stack:
        if address is None:
            cluster = Cluster()
            stack.callback(cluster.shutdown)
            cluster.add_node(num_cpus=0, include_dashboard=False)
            cluster.add_node(num_cpus=cpus)
            address = cluster.address
        stack.enter_context(ray.init(address=address, logging_level="error"))
        yield


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m streamflow.bench.ray_cost", description=__doc__)
    parser.add_argument("videos", nargs="*", help="files or folders that every node sees (default: a 720p sample)")
    parser.add_argument("--address", help="of a running cluster (default: two nodes on this machine)")
    parser.add_argument("--workers", type=int, default=usable_cores())
    parser.add_argument("--frames", type=int, default=16)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--clips", type=int, default=32, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    return parser.parse_args(arguments)


def _pipeline(paths: list[str], options: Any, executor: Executor) -> sf.Pipeline:
    # An entry for each clip and a group for each entry, or clips would share passes that a real dataset's can't.
    entries = [paths[number % len(paths)] for number in range(options.clips)]
    source = sf.clips(entries, options.frames, sampling="random", group_size=1)
    decode = sf.decode(workers=options.workers, executor=executor)
    return source | decode | sf.resize(options.size, options.size) | sf.batch(8)


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        sources, facts = gather(options.videos, Encoding(), 0, Path(scratch))
        stack.enter_context(_cluster(options.address, options.workers))
        paths = [source.path for source in sources]
        pipelines = [stack.enter_context(_pipeline(paths, options, executor)) for executor in _EXECUTORS]
        # The first round starts the actors and indexes the files.
        rounds = [[measure(pipeline) for pipeline in pipelines] for _ in range(1 + options.rounds)][1:]
    print(", ".join(f"{key}: {value}" for key, value in describe_machine([]).items() if key != "GPU"))
    print(f"{facts['origin']}; {options.workers} workers")
    print(f"A clip is {options.frames} frames, {options.frames * options.size**2 * 3 / 1e6:.2f} MB.\n")
    print(f"{'ms for one clip':22}{'threads':>9}{'Ray':>9}   Ray / threads")
    for at, heading in enumerate(_HEADINGS):
        local, remote = ([costs[side][at] for costs in rounds] for side in (0, 1))
        ratio = ratio_of(remote, local) if all(local + remote) else "too short to tell"
        print(f"{heading:22}{statistics.fmean(local):9.1f}{statistics.fmean(remote):9.1f}   {ratio}")


if __name__ == "__main__":
    main()
