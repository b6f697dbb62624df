"""What one pipeline object remembers between its runs."""

import weakref
from collections.abc import Sequence

from streamflow.engine.plan import Plan, Settings, Stage
from streamflow.engine.progress import Progress
from streamflow.engine.resources import Resources
from streamflow.engine.runtime.run import Run
from streamflow.engine.stats.counters import Ledger
from streamflow.engine.workers.process import guard
from streamflow.errors import StreamflowError, UsageError


class Session:
    def __init__(self, stages: Sequence[Stage], settings: Settings) -> None:
        self.stages = tuple(stages)
        self.settings = settings
        self.ledger = Ledger()
        self.given_name: str | None = None
        self.progress = Progress()
        self.run: Run | None = None
        self._resources = Resources()
        weakref.finalize(self, self._resources.close)

    def describe(self, feed: Stage | None = None) -> Plan:
        """Compile the current epoch without touching the pipeline's counters or workers."""
        epoch = self.progress.epoch if self.run else self.progress.next_epoch
        plan = Plan(self.settings, Ledger(), Resources(), epoch=epoch, cursor=0, serving=feed is not None)
        return plan.compile(self._line(feed))

    def begin(self, feed: Stage | None = None) -> Run:
        """Compile the next epoch, or with `feed` a run that serves requests."""
        guard.check()
        progress = Progress() if feed else self.progress
        cursor = 0 if progress.begun else progress.cursor
        plan = Plan(
            self.settings, self.ledger, self._resources, epoch=progress.next_epoch, cursor=cursor, serving=bool(feed)
        )
        progress.begin(plan.compile(self._line(feed)))
        run = self.run = Run(plan)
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

    def _line(self, feed: Stage | None) -> tuple[Stage, ...]:
        if feed is not None and self.stages[0].is_source:
            raise UsageError(f"serve() is for stages without a source, but these start with {self.stages[0].kind}()")
        if feed is None and not self.stages[0].is_source:
            raise UsageError("these stages have no source: put clips(), streams(), live() or source() before them")
        return (feed, *self.stages) if feed else self.stages
