"""What one pipeline object remembers between its runs."""

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from streamflow.engine.context import RunContext, Settings
from streamflow.engine.plan import Plan, Stage
from streamflow.engine.progress import Progress
from streamflow.engine.resources import Resources
from streamflow.engine.runtime.run import Run
from streamflow.engine.stats.counters import PipelineCounters
from streamflow.engine.workers.process import guard
from streamflow.engine.workers.ray import inheritance  # noqa: F401  (it must be there before any fork)
from streamflow.errors import StreamflowError, UsageError
from streamflow.forks import ProcessBound


class Session(ProcessBound):
    def __init__(self, stages: Sequence[Stage], settings: Settings) -> None:
        self.stages = tuple(stages)
        self.settings = settings
        self.counters = PipelineCounters(self._read_sources())
        self.given_name: str | None = None
        self.progress = Progress()
        self.run: Run | None = None
        self._resources = Resources()
        weakref.finalize(self, self._resources.close)

    def after_fork(self) -> None:
        self.run, self.counters = None, PipelineCounters(self._read_sources())
        self.counters.name = getattr(self, "given_name", None)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the stages, settings, name and position. Its workers and counters are its own."""
        return {name: copy.copy(getattr(self, name)) for name in ("stages", "settings", "given_name", "progress")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Session.__init__(self, state["stages"], state["settings"])
        self.given_name = self.counters.name = state["given_name"]
        self.progress = state["progress"]

    def plan(self, feed: Stage | None = None) -> Plan:
        """Return the plan of the running epoch, or else of the next."""
        epoch = self.progress.epoch if self.run else self.progress.next_epoch
        return Plan(self._line(feed), self.settings, epoch=epoch, serving=feed is not None)

    def state(self) -> dict[str, Any]:
        return self.progress.save(Plan(self._line(None), self.settings, epoch=self.progress.epoch, serving=False))

    def begin(self, feed: Stage | None = None) -> Run:
        """Build the next epoch, or with `feed` a run that serves requests."""
        guard.check()
        progress = Progress() if feed else self.progress
        plan = Plan(self._line(feed), self.settings, epoch=progress.next_epoch, serving=feed is not None)
        context = RunContext(self.settings, self.counters, self._resources, *progress.start_of(plan))
        run = Run(plan, context)
        progress.begin(plan)
        self.run = run
        run.begin()
        # At interpreter exit the newest finalizer runs first, so a run ends before its processes do.
        self._finalizer = weakref.finalize(self, run.close)
        return run

    def end(self, run: Run, reason: str | None = None) -> None:
        try:
            run.close(StreamflowError(reason) if reason else None)
        finally:
            if self.run is run:
                self.run = None
                self._finalizer.detach()

    def end_older_run(self) -> None:
        if (run := self.run) is not None:
            self.end(run, "a newer iteration of the same pipeline has taken over. To read twice at once, build two.")

    def close(self) -> None:
        if (run := self.run) is not None:
            self.end(run, "the pipeline was closed")
        self._resources.close()

    def _read_sources(self) -> Callable[[], dict[str, dict[str, Any]]]:
        return stages[0].read_sources if (stages := getattr(self, "stages", ())) else dict

    def _line(self, feed: Stage | None) -> tuple[Stage, ...]:
        if feed is not None and self.stages[0].is_source:
            raise UsageError(f"serve() is for stages without a source, but these start with {self.stages[0].kind}()")
        if feed is None and not self.stages[0].is_source:
            raise UsageError("these stages have no source: put clips(), streams(), live() or source() before them")
        return (feed, *self.stages) if feed else self.stages
