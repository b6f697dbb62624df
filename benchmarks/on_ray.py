"""Random clips of 720p decoded on Ray, against local threads. The CPU time is that of the consumer's process alone."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

import streamflow as sf
from benchmarks.kit import Bench
from benchmarks.kit.sides import BATCH, random_clips
from streamflow.system import usable_cores

PUBLISHED = False  # Ray listens on every interface, so it starts only when it is asked for by name


def inputs(bench: Bench) -> list[str]:
    return bench.videos(bench.pick((1280, 720), (320, 180)))


def run(bench: Bench) -> None:
    bench.need(find_spec("ray"), "Ray is not installed")
    paths = inputs(bench) * 50
    with _cluster() as address:
        settings = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
        sides = {"Ray": partial(_on_ray, paths, address, settings), "threads": partial(random_clips, paths, 16, 1)}
        bench.race("Clips of 16 frames", sides, unit="clips", each=BATCH, waits=True, seconds=6)


@contextlib.contextmanager
def _cluster() -> Iterator[str]:
    """Give the cluster that RAY_ADDRESS names, or start one in which frames have to cross from one node to another."""
    if address := os.environ.get("RAY_ADDRESS"):
        yield address
        return
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")  # one machine only
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        cluster.add_node(num_cpus=0, include_dashboard=False)
        cluster.add_node(num_cpus=usable_cores())
        yield cluster.address
    finally:
        cluster.shutdown()


def _on_ray(paths: list[str], address: str, settings: dict[str, str]) -> sf.Pipeline:
    os.environ.update(settings)
    import ray

    ray.init(address=address, logging_level="error")
    return random_clips(paths, 16, 1, workers=usable_cores(), executor="ray")
