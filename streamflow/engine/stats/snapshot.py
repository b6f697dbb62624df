"""A reading of a pipeline's counters, as users get it."""

from streamflow.engine.stats import diagnosis, table, wording
from streamflow.engine.stats.advice import Advice
from streamflow.engine.stats.figures import PipelineFigures


class Stats(PipelineFigures):
    """A pipeline's figures over all its epochs, without the time between them.

    Print it for a table that ends with the bottleneck and what to do. `stats["decode"]` gives one stage's figures.

    A healthy pipeline gets no advice, however busy its stages are. A loader is healthy while its consumer waits under
    10% of the time, cameras while under 5% of their frames are dropped and none fall ever further behind, and
    `serve()` while under 5% of the requests are refused or time out and none queue at a busy stage. A call is taken
    for stuck once it has lasted 3 s, and ten times as long as 99% of that stage's items; that still shows after Ctrl-C.

    Workers are advised only where there are free cores, and cameras or files, for about half as many again. The cores
    of a Ray cluster or of your own executor aren't known, nor is what a function waits for. Only on Linux can it be
    seen who holds the GIL: elsewhere that is inferred when several threads use just one core.

    Attributes:
        stages: Each stage's figures, in order.
        elapsed_s: The time for which it has been read or served.
        items: The items, usually batches, that the consumer received, which held so many `frames`.
        latency: The time from an item's arrival at the source, or a frame's capture, to its delivery.
        skipped: Why each skipped file could not be read, by its path.
        sources: Each camera's figures, by its name.
    """

    @property
    def advice(self) -> Advice | None:
        """The cause, the stage and the changes that should help, as data. It is None before the pipeline has run."""
        return diagnosis.judge(self)

    @property
    def bottleneck(self) -> str | None:
        """The name of the stage that limits the pipeline, or "consumer", or None before it has run."""
        return None if (advice := self.advice) is None else advice.stage

    @property
    def diagnosis(self) -> str:
        """The advice in words."""
        return wording.describe(self.advice, self)

    def __str__(self) -> str:
        return table.render(self, self.diagnosis)

    __repr__ = __str__
