"""`serve_metrics` and `metrics_collector`."""

import dataclasses
from typing import TYPE_CHECKING

from streamflow.engine.pipeline import Pipeline
from streamflow.errors import UsageError, check_count, check_positive
from streamflow.monitor.farewell import Farewell
from streamflow.monitor.ranks import local_rank, local_size, rank_and_size
from streamflow.monitor.recent import Watcher

if TYPE_CHECKING:
    from streamflow.monitor.metrics import PipelineCollector
    from streamflow.monitor.remote import RemoteTimeline
    from streamflow.monitor.server import MetricsServer

DEFAULT_PORT = 19100
LOOPBACK = "127.0.0.1"
_LAST_PORT = 65535


def metrics_collector(*pipelines: Pipeline) -> "PipelineCollector":
    """Return a collector for your own `prometheus_client` registry, in an app that has its own `/metrics`.

    It reads the counters only when it is scraped. It has no last scrape, so the app raises `StreamflowProcessDied` if
    it goes while a live or served pipeline runs, even on purpose, and reports a crash only if it lives to the next.

    Args:
        *pipelines: Those to report. With none, every pipeline of this process.
    """
    from streamflow.monitor.metrics import PipelineCollector

    return PipelineCollector(Watcher(pipelines))


def serve_metrics(
    *pipelines: Pipeline, port: int = DEFAULT_PORT, host: str = LOOPBACK, linger_s: float = 30.0
) -> "MetricsServer":
    """Serve the live page at `/`, Prometheus metrics at `/metrics`, and the table of `stats()` at `/stats`.

    It serves until `close()`, the end of its `with` block or the end of the program. The figures are read once a
    second, and the page keeps the last five minutes. There is no login. No frames, file names or addresses are shown.

    Each metric's help text says what it counts. The label `pipeline` is the name from `named()`. A second pipeline of
    that name is `train (2)`, unless the first has stopped: then it takes over the series. `stage` is the stage's name,
    `source` a camera's (or its host and a checksum), and `rank` is there in a distributed job. A camera that several
    branches read has the series of its connection under the first that runs, so that a sum counts it once.

    The program counts as finished if it ends by its last line, `sys.exit(0)` or Ctrl-C, and as dead after an exception
    or a signal. Python shows `sys.exit(1)`, and any ending of a child of `multiprocessing`, only to a `with` block.

    Args:
        *pipelines: Those to show. With none, every pipeline of this process that has run. So name a `live()` source
            that is only recorded.
        port: Each rank of a distributed job adds its number on the host, which comes from torchrun, Open MPI, MPICH,
            Slurm or `torch.distributed`: with `mp.spawn`, call `init_process_group` first. Each rank's page shows
            the host's other ranks too. 0 takes any free port. One that is in use raises `StreamflowError`.
        host: The address to listen on. With "0.0.0.0", whoever can reach the machine can read the figures.
        linger_s: If a Prometheus is scraping and is due within this time, closing or exiting waits for it, to tell
            it that this was no kill. With 0, a job that finishes raises `StreamflowProcessDied`.
    """
    from prometheus_client import generate_latest

    from streamflow.monitor.board import Board
    from streamflow.monitor.metrics import PipelineCollector
    from streamflow.monitor.server import MetricsServer
    from streamflow.monitor.view import read_process

    if port := check_count("port", port, least=0):
        port += local_rank()
    if port > _LAST_PORT:
        raise UsageError(f"port, with the rank added, must be at most {_LAST_PORT}, not {port}")
    if not isinstance(host, str) or not host:
        raise UsageError(f'host must be an address of this machine, such as "{LOOPBACK}" or "0.0.0.0", not {host!r}')
    farewell = Farewell(0 if linger_s == 0 else check_positive("linger_s", linger_s))
    watcher = Watcher(pipelines)
    collector = PipelineCollector(watcher, farewell)
    pages = {"/metrics": lambda: generate_latest(collector), "/stats": lambda: _tables(watcher).encode(), "/up": bytes}
    board = Board(lambda: read_process(watcher), lambda: _other_ranks(host, port))
    return MetricsServer(pages, host, port, farewell, board=board)


def _other_ranks(host: str, port: int) -> "list[RemoteTimeline]":
    """Return the ranks on this host, which serve on the ports beside this one's."""
    from streamflow.monitor.remote import RemoteTimeline

    if not port or (place := rank_and_size()) is None:
        return []
    host = {"0.0.0.0": LOOPBACK, "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
    steps = [step for other in range(local_size()) if (step := other - local_rank()) and port + step <= _LAST_PORT]
    return [RemoteTimeline(f"http://{host}:{port + step}/", rank=place[0] + step) for step in steps]


def _tables(watcher: Watcher) -> str:
    tables = [str(dataclasses.replace(recent, name=label)) for label, _, recent in watcher.read()]
    return "\n\n".join(tables or ["No pipeline has run yet."]) + "\n"
