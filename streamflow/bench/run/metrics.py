"""`--metrics-port` and `--watch`: the runs, each in a process of its own, as one set of series and one table."""

import contextlib
import http.client
import logging
import os
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families

from streamflow.bench.results import Reading, Row
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.stats.table import align
from streamflow.monitor.board import Board
from streamflow.monitor.exporter import LOOPBACK, serve_metrics
from streamflow.monitor.metrics import family
from streamflow.monitor.recent import as_label
from streamflow.monitor.server import MetricsServer
from streamflow.monitor.terminal import Screen
from streamflow.monitor.view import Json

log = logging.getLogger("streamflow.bench")

_PORT_FILE = "metrics-port"
_SCRAPE_TIMEOUT_S = 2.0
_LAST_SCRAPE_S = 7.0
_SHORTEST_SHOWN_S = 0.5  # a shorter time may hold nothing but a prefetched batch
_SERIES = (
    ("bench_frames_total", "units", "Frames (in the items workload, items) that the loader gave while it was timed."),
    ("bench_wait_seconds_total", "wait_s", "Time that the consumer waited for the loader."),
    ("bench_cpu_seconds_total", "cpu_s", "CPU time of the loader and all its processes while it was timed."),
    ("bench_measured_seconds_total", "measured_s", "Time for which the loader was timed."),
    ("bench_memory_bytes", "memory_bytes", "The most memory that the loader and its processes have held."),
)
_NOTHING = Reading(0.0, 0.0, 0.0, 0.0, 0)


def export_from_run(source: Any, loader: str, folder: Path) -> Any:
    """In a run's process: if the loader is a pipeline, serve its stages just as a user would, and say where."""
    if isinstance(source, Pipeline):
        server = serve_metrics(source.named(loader), port=0)  # it ends with the process
        (folder / f"{_PORT_FILE}.new").write_text(str(server.port))
        os.replace(folder / f"{_PORT_FILE}.new", folder / _PORT_FILE)
    return source


@dataclass
class _Score:
    """One loader on one workload."""

    row: Row
    runs: dict[Path, Reading] = field(default_factory=dict)

    @property
    def total(self) -> Reading:
        *figures, memory = zip(*self.runs.values(), strict=True)
        units, wait_s, cpu_s, measured_s = map(sum, figures)
        return Reading(units, wait_s, cpu_s, measured_s, max(memory))


class LiveView:
    """In the command's process: takes a reading of the current run each second, and serves or shows the sum."""

    def __init__(self, port: int | None, host: str, watch: bool) -> None:
        self._scores: dict[tuple[str, str], _Score] = {}
        self._current: tuple[str, str] | None = None
        self._stage_series: dict[str, bytes] = {}  # by loader, of the case that is running
        self._lock = threading.Lock()
        self._scraped = threading.Event()
        self._screen = Screen(sys.stderr) if watch else None
        board = Board(self._read_for_page)
        self._server = None if port is None else MetricsServer({"/metrics": self._page}, host, port, board=board)
        if self._server:
            where = f"The race is live at {self._server.page_url} and metrics are served at {self._server.url}"
            print(where, file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._current, self._stage_series = None, {}
        if self._screen:
            self._screen.clear()
        if self._server:
            with contextlib.closing(self._server):
                if self._scraped.is_set() and failure is None:  # or Prometheus would miss the end of the last run
                    self._scraped.clear()
                    self._scraped.wait(_LAST_SCRAPE_S)

    def update(self, row: Row, folder: Path, reading: Reading, running: bool) -> None:
        """Take a reading. Only a loader that is `running` can answer a scrape."""
        key = as_label(row.loader), as_label(f"{row.contest} {row.setting}".strip())
        # Scraped even when nobody will read it, since `--opt-in exporter` measures just this.
        stage_series = _fetch(folder, "/metrics", row) if running else b""
        with self._lock:
            runs = self._scores.setdefault(key, _Score(row)).runs
            # CPU time seems to fall when a worker process ends, but a counter may not.
            runs[folder] = Reading._make(map(max, runs.get(folder, _NOTHING), reading))
            if self._current and self._current[1] != key[1]:
                self._stage_series = {}
            self._current = key
            if stage_series:
                self._stage_series[row.loader] = stage_series
        if self._screen:
            stages = _fetch(folder, "/stats", row).decode() if running else ""
            self._screen.show(f"{self._standings(*key)}\n\n{stages}".rstrip())

    def collect(self) -> Iterator[Metric]:
        totals = {key: score.total for key, score in self._scores.items()}
        for name, figure, text in _SERIES:
            metric = family(name, text, ["loader", "workload"])
            for key, total in totals.items():
                metric.add_metric(key, getattr(total, figure))
            yield metric
        running = family("bench_running", "1 for the loader whose turn it is.", ["loader", "workload"])
        failed = family(
            "bench_failed", "1 for a loader that crashed, hung or gave wrong frames.", ["loader", "workload"]
        )
        for key, score in self._scores.items():
            running.add_metric(key, key == self._current)
            failed.add_metric(key, score.row.status != "ok")
        yield from (running, failed)
        merged: dict[str, Metric] = {}  # a page may name each family only once
        for page in self._stage_series.values():
            for parsed in text_string_to_metric_families(page.decode()):
                if parsed.name.startswith("streamflow_process_"):  # a run's process ends by design
                    continue
                if merged.setdefault(parsed.name, parsed) is not parsed:
                    merged[parsed.name].samples += parsed.samples
        yield from merged.values()

    def _page(self) -> bytes:
        with self._lock:
            self._scraped.set()
            return generate_latest(self)

    def _read_for_page(self) -> tuple[Json, Json]:
        with self._lock:
            units = {workload: score.row.unit for (_, workload), score in reversed(self._scores.items())}
            races = [{"name": name, "unit": unit, "loaders": self._loaders(name)} for name, unit in units.items()]
        # No stages: a loader is stopped while others have their turns, so its own clock would misstate its rate.
        return {"name": "streamflow bench", "own": True, "races": races, "pipelines": []}, {}

    def _loaders(self, workload: str) -> list[Json]:
        loaders = []
        for key, score in self._scores.items():
            if key[1] == workload:
                units, wait_s, cpu_s, seconds, memory = score.total
                tone, state = ("ok", "running") if key == self._current else ("idle", "")
                tone, state = (tone, state) if score.row.status == "ok" else ("bad", score.row.status)
                timed = seconds >= _SHORTEST_SHOWN_S and score.row.status == "ok"
                totals = {"rate": units, "wait": wait_s, "cores": cpu_s}
                figures = {name: total / seconds if timed else None for name, total in totals.items()}
                loaders.append({"name": key[0], "tone": tone, "state": state, "memory_bytes": memory} | figures)
        return loaders

    def _standings(self, current: str, workload: str) -> str:
        rows = [[workload, "", f"{self._scores[current, workload].row.unit}/s", "wait", "cores", "memory"]]
        for each in self._loaders(workload):
            figures = "---" if each["rate"] is None else "{rate:,.0f} {wait:.0%} {cores:.1f}".format(**each).split()
            rows.append([each["name"], each["state"], *figures, f"{each['memory_bytes'] / 2**20:,.0f} MiB"])
        return "\n".join(align(rows, left=2))


def _fetch(folder: Path, path: str, row: Row) -> bytes:
    """Return a page of the run's own exporter, or nothing if it has none."""
    if not (folder / _PORT_FILE).exists():
        return b""
    connection = http.client.HTTPConnection(LOOPBACK, int((folder / _PORT_FILE).read_text()), _SCRAPE_TIMEOUT_S)
    try:
        connection.request("GET", path)
        if (response := connection.getresponse()).status == http.client.OK:
            return response.read()
        problem = response.reason
    except (OSError, http.client.HTTPException) as error:
        problem = str(error)
    finally:
        connection.close()
    log.warning("%s: a scrape of its exporter failed: %s", row.loader, problem)
    return b""
