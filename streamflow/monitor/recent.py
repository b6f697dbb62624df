"""Which pipelines an exporter shows, under which names, and how each has done of late."""

import itertools
import re
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from streamflow.engine.pipeline import Pipeline, counters_of
from streamflow.engine.stats.counters import PipelineCounters, published_counters
from streamflow.engine.stats.crashes import Crash, latest_crashes
from streamflow.engine.stats.snapshot import Stats
from streamflow.errors import UsageError, redact
from streamflow.forks import ForkSafeLock

_WINDOW_S = 5.0
_FEWEST_ITEMS = 3  # with fewer, a window shows one phase of a slow step, and not the balance
_MOST_KEPT, _SPACING_S = 64, 1.0
_ADDRESS = re.compile(
    r"://|^(?!/dev/)/|\.(mp4|m4v|mov|mkv|webm|avi|m?ts|mpe?g|m?jpe?g|flv|wmv|og[gv]|gif|3gp|h26[45])$", re.I
)
_HOST = re.compile(r"://(?:[^/]*@)?([\w.-]+)")


class RecentStats(NamedTuple):
    label: str
    total: Stats
    recent: Stats


def as_label(name: str, taken: Container[str] = ()) -> str:
    """Return a user's name with no password in it, safe to quote in a query, and numbered if it is taken."""
    # Grafana escapes the quotes of a name that it puts into a query, but neither backslashes nor line breaks.
    label = "".join(each if each.isprintable() and each != "\\" else "_" for each in redact(name))
    numbered = (f"{label} ({number})" for number in itertools.count(2))
    return next(option for option in itertools.chain([label], numbered) if option not in taken)


def labels_of(names: list[str], shown: Callable[[str], str] = str) -> dict[str, str]:
    labels: dict[str, str] = {}
    for name in names:
        labels[name] = as_label(shown(name), labels.values())
    return labels


def kind_of(stats: Stats) -> str:
    """What is healthy depends on this: only a loader's consumer should never wait."""
    if not stats.stages:  # cameras that are only recorded
        return "live"
    if stats.stages[0].role == "arrivals":
        return "serve" if stats.stages[0].kind == "requests" else "live"
    return "job" if any(stage.kind in ("model", "write") for stage in stats.stages) else "loader"


def _without_files(stats: Stats) -> Stats:
    """Whoever may read metrics is not thereby meant to see the names of files, or the addresses of cameras."""
    if not stats.sources and not stats.skipped:
        return stats
    labels = labels_of(list(stats.sources), _without_address)
    stages = tuple(
        replace(stage, calls=tuple((labels.get(name, ""), age_s) for name, age_s in stage.calls))
        for stage in stats.stages
    )
    return replace(stats, stages=stages, skipped={}, sources={labels[name]: stats.sources[name] for name in labels})


def _without_address(camera: str) -> str:
    """A camera with no name goes by its file or URL, whose path may hold a key. Keep only what tells them apart."""
    if not _ADDRESS.search(camera):
        return camera
    host = _HOST.search(redact(camera))
    return f"{host[1] if host else 'file'}-{zlib.crc32(ascii(redact(camera)).encode()) & 0xFFFF:04x}"


def _pipeline_label(name: str, taken: Container[str] = ()) -> str:
    return as_label(redact(name).replace("`", "_"), taken)  # the live dashboard puts these names between backticks


@dataclass
class _Watched:
    name: str
    label: str | None  # None while a successor has it
    earlier: deque[Stats] = field(default_factory=lambda: deque(maxlen=_MOST_KEPT))

    def recent(self, now: Stats) -> Stats:
        """Return the last few seconds of running, as far as earlier readings allow. Pauses don't count."""
        earlier = self.earlier

        def spans_enough(then: Stats) -> bool:
            return now.elapsed_s - then.elapsed_s >= _WINDOW_S

        # A consumer with long steps needs a longer window. A pipeline that is stuck must show at once.
        def is_telling(then: Stats) -> bool:
            return now.items - then.items >= _FEWEST_ITEMS or now.consumer_wait_s - then.consumer_wait_s >= _WINDOW_S

        start = next((then for then in reversed(earlier) if spans_enough(then) and is_telling(then)), None)
        if start is None and len(earlier) == _MOST_KEPT:
            start = earlier[0]
        while start is not None and earlier[0] is not start:
            earlier.popleft()
        if not earlier or now.elapsed_s - earlier[-1].elapsed_s >= _SPACING_S / 2:
            earlier.append(now)
        return now if start is None else now.since(start)


class Watcher:
    """Reads the given pipelines, or with none every pipeline of this process. Any thread may call it."""

    def __init__(self, pipelines: Sequence[Pipeline]) -> None:
        for pipeline in pipelines:
            if not isinstance(pipeline, Pipeline):
                hint = " Give a port as port=." if isinstance(pipeline, int) else ""
                raise UsageError(f"only pipelines have metrics, not a {type(pipeline).__name__}.{hint}")
        self._chosen = list(dict.fromkeys(map(counters_of, pipelines)))
        self._watched: weakref.WeakKeyDictionary[PipelineCounters, _Watched] = weakref.WeakKeyDictionary()
        self._lock = ForkSafeLock()

    def read(self) -> list[RecentStats]:
        with self._lock:
            if any(counters.inherited for counters in self._chosen):
                raise UsageError("these pipelines were chosen before this process was forked. Choose them in this one")
            for counters in self._chosen:
                if counters.name is None:
                    counters.publish()
            totals = {counters: _without_files(counters.read()) for counters in self._chosen or published_counters()}
            for counters in totals:
                self._label(counters, totals)
            return [
                RecentStats(watched.label, total, watched.recent(total))
                for counters, total in totals.items()
                if (watched := self._watched[counters]).label is not None
            ]

    def crashes(self) -> dict[str, Crash]:
        """Return the last crash of each pipeline, by its label, even if the pipeline is no more."""
        names = {counters.name for counters in self._chosen}
        return {_pipeline_label(name): crash for name, crash in latest_crashes().items() if name in names or not names}

    def _label(self, counters: PipelineCounters, totals: dict[PipelineCounters, Stats]) -> None:
        stats, known = totals[counters], self._watched.get(counters)
        if known and known.name == stats.name and (known.label is not None or not stats.running):
            return
        others = {each.label: other for other, each in self._watched.items() if each.label and other is not counters}
        # A loader that is built anew for each epoch takes over the series of the one before, which awaits collection.
        holder = others.get(_pipeline_label(stats.name))
        if holder and not known and not self._chosen and not totals[holder].running:
            self._watched[others.pop(_pipeline_label(stats.name))].label = None
        self._watched[counters] = _Watched(stats.name, _pipeline_label(stats.name, others))
