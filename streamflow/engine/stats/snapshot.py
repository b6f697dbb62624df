"""A reading of a pipeline's counters, as users get it."""

from streamflow.engine.stats import diagnosis, table
from streamflow.engine.stats.figures import PipelineFigures


class Stats(PipelineFigures):
    """A pipeline's counters over all its epochs. `print` it for a table and a diagnosis; index it by stage name."""

    @property
    def bottleneck(self) -> str | None:
        """The name of the stage that limits the pipeline, or "consumer", or None before it has run."""
        return None if (found := diagnosis.judge(self)) is None else found.bottleneck

    @property
    def diagnosis(self) -> str:
        return diagnosis.diagnose(self)

    def __str__(self) -> str:
        return table.render(self, self.diagnosis)

    __repr__ = __str__
