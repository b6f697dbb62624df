"""`serve_metrics` and `metrics_collector`."""

import dataclasses
import os
import sys
from typing import TYPE_CHECKING

from streamflow.engine.pipeline import Pipeline
from streamflow.errors import UsageError, check_count, check_positive
from streamflow.monitor.farewell import Farewell
from streamflow.monitor.recent import Watcher

if TYPE_CHECKING:
    from streamflow.monitor.metrics import PipelineCollector
    from streamflow.monitor.server import MetricsServer

DEFAULT_PORT = 19100
LOOPBACK = "127.0.0.1"
_LAST_PORT = 65535
_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")  # torchrun, Open MPI, MPICH


def metrics_collector(*pipelines: Pipeline) -> "PipelineCollector":
    """Return a collector for your own `prometheus_client` registry: of `pipelines`, or of all in this process."""
    from streamflow.monitor.metrics import PipelineCollector

    return PipelineCollector(Watcher(pipelines))


def serve_metrics(
    *pipelines: Pipeline, port: int = DEFAULT_PORT, host: str = LOOPBACK, linger_s: float = 30.0
) -> "MetricsServer":
    """Serve Prometheus metrics at `/metrics` and a table at `/stats`: of `pipelines`, or of all in this process.

    In a distributed job each rank adds its number on the host to `port`. Port 0 takes any free one.
    If a Prometheus is scraping, closing or exiting waits up to `linger_s` for it, to tell it that this was no kill.
    """
    from prometheus_client import generate_latest

    from streamflow.monitor.metrics import PipelineCollector
    from streamflow.monitor.server import MetricsServer

    if port := check_count("port", port, least=0):
        port += local_rank()
    if port > _LAST_PORT:
        raise UsageError(f"port, with the rank added, must be at most {_LAST_PORT}, not {port}")
    if not isinstance(host, str) or not host:
        raise UsageError(f'host must be an address of this machine, such as "{LOOPBACK}" or "0.0.0.0", not {host!r}')
    farewell = Farewell(0 if linger_s == 0 else check_positive("linger_s", linger_s))
    watcher = Watcher(pipelines)
    collector = PipelineCollector(watcher, farewell)
    pages = {"/metrics": lambda: generate_latest(collector), "/stats": lambda: _tables(watcher).encode()}
    return MetricsServer(pages, host, port, farewell)


def local_rank() -> int:
    """Return a number that no other rank of this job has on this host."""
    for name in _LOCAL_RANKS:
        if (rank := os.environ.get(name, "")).isdecimal():
            return int(rank)
    task = int(slurm) if (slurm := os.environ.get("SLURM_LOCALID", "")).isdecimal() else None
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        # One Slurm task may have spawned several ranks, which then share its number.
        one_task_each = task is not None and os.environ.get("SLURM_NTASKS") == str(distributed.get_world_size())
        if not one_task_each:
            return int(distributed.get_rank())
    return task or 0


def _tables(watcher: Watcher) -> str:
    # Whoever may read metrics is not thereby meant to see the names of files.
    tables = [str(dataclasses.replace(recent, name=label, skipped={})) for label, _, recent in watcher.read()]
    return "\n\n".join(tables or ["No pipeline has run yet."]) + "\n"
