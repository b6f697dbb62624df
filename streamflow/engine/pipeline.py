"""The object that users hold."""

import copy
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

from streamflow.engine import serving
from streamflow.engine.context import Settings
from streamflow.engine.explain import explain
from streamflow.engine.plan import Stage
from streamflow.engine.progress import Progress
from streamflow.engine.runtime import reading
from streamflow.engine.session import Session
from streamflow.engine.stats.counters import PipelineCounters
from streamflow.engine.stats.snapshot import Stats
from streamflow.errors import UsageError, check_count, check_positive


class Pipeline:
    """A line of stages. Join lines with `|`; read one epoch with `for`, or with `open()` on your own event loop.

    A newer iteration ends an older one. Stages without a source join too, into a piece to reuse or to serve. A
    pipeline of `clips` or `streams` also has `classes`, the class names by number, and `videos`, the entries that
    `video_ids` index. A pickle or a copy has the same stages, settings, name and position, and workers and counters
    of its own. To pickle it, your functions must be importable.

    A stage's `workers="auto"` starts with one for each usable core, and settles on the fewest that keep up with your
    loop. For work that mostly waits it goes up to four a core. Results never depend on the number.

    With `executor="process"`, a worker that dies is a `WorkerError`. With `executor="ray"`, each worker is an actor
    that reserves one CPU, and "auto" starts at the cluster's CPUs divided by the ranks. Workers take turns on this
    process's actors if CPUs are short, and no actor for 120 s, or three lost on one item, is a `WorkerError`. Relative
    paths start at your current directory, if a node has that folder. Both kinds of worker outlive an epoch that runs
    to its end, and end at `close()`, a `break` or an error. A thread that is stuck in your function is left to end by
    itself, with a warning.

    Args:
        *stages: For stages of your own class. Functions such as `clips` and `decode` return pipelines already.
    """

    def __init__(self, *stages: Stage) -> None:
        self._session = Session(stages, Settings())

    def __or__(self, other: "Pipeline") -> "Pipeline":
        if not isinstance(other, Pipeline):
            hint = " Wrap a function in map()." if callable(other) else ""
            raise TypeError(f"only stages can follow `|`, not a {type(other).__name__}.{hint}")
        left, right = self._session, other._session
        if right.stages[0].is_source:
            raise UsageError(f"{right.stages[0].kind}() is a source, so it must come first")
        joined = Pipeline(*left.stages, *right.stages)
        joined._session.settings = left.settings.over(right.settings)
        joined._session.given_name = joined._session.counters.name = left.given_name or right.given_name
        return joined

    def __iter__(self) -> Iterator[Any]:
        return reading.iterate(self._session)

    def open(self) -> AbstractAsyncContextManager[AsyncIterator[Any]]:
        """Run one epoch on the caller's event loop: `async with pipeline.open() as items: async for item in items`."""
        return reading.open_epoch(self._session)

    def serve(
        self, *, max_pending: int = 256, timeout_s: float | None = None
    ) -> AbstractAsyncContextManager[Callable[[Any], Awaitable[Any]]]:
        """Answer requests with stages that have no source: `async with stages.serve() as infer: await infer(item)`.

        Any number of tasks on the serving event loop may call `infer`. Their items share batches, and each gets its
        own answer, or its own error. If a stage raises on a batch, each of its requests runs again alone, so a stage
        may see an item twice. An item that is filtered out or skipped is answered with None. No stage starts on a
        request that was cancelled or is past its deadline. When the block ends, unanswered requests raise
        `StreamflowError`.

        Args:
            max_pending: With so many requests unanswered, the next raises `OverloadedError` at once.
            timeout_s: A request that is unanswered after so long raises `TimeoutError`. One that would be, going by
                the recent answers and the requests ahead of it, raises `OverloadedError` at once. Without it, once
                callers start to cancel waiting requests, the newest are served first until none waits.
        """
        timeout_s = None if timeout_s is None else check_positive("timeout_s", timeout_s)
        return serving.serve(self._session, check_count("max_pending", max_pending), timeout_s)

    def close(self) -> None:
        """Stop the current iteration and the worker processes. The pipeline can be read again afterwards."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        """The number of items in the running epoch, or else in the next, on this rank."""
        spec = self._session.plan().spec
        if spec.count is None:
            raise TypeError(f"this pipeline has no length: {spec.uncounted}")
        return spec.count()

    def __copy__(self) -> "Pipeline":
        twin = Pipeline()
        twin._session = copy.copy(self._session)
        return twin

    def __bool__(self) -> bool:
        return True

    def named(self, name: str) -> Self:
        """Set the name that stats and metrics show, and return the pipeline.

        Args:
            name: Any text. Without one, pipelines are numbered.
        """
        if not isinstance(name, str) or not name:
            raise UsageError(f"a pipeline's name must be some text, not {name!r}")
        self._session.given_name = self._session.counters.name = name
        return self

    def configure(self, *, prefetch: int | None = None, max_bytes: int | None = None, fuse: bool | None = None) -> Self:
        """Set how much the pipeline holds, and return it. What is left out stays as it was.

        A stage with workers holds at most 3 × `max_bytes`, and an input and an output for each of its workers and
        two more. A `batch` that `decode` writes straight into holds two batches. On top come the open decoders, up to
        three for each worker and one for each slot of `streams`; 256 MiB of free buffers of each kind (ordinary,
        pinned, and shared with processes); and 128 MiB of indexes in each process.

        Args:
            prefetch: The items in each queue. By default 2, or 32 tiny ones.
            max_bytes: The bytes in each queue and stage. By default 64 MiB for each core, and at least 256 MiB.
            fuse: False gives each stage a step of its own, which is slower and gives the same results.
        """
        for name, value in {"prefetch": prefetch, "max_bytes": max_bytes}.items():
            if value is not None:
                check_count(name, value)
        given = Settings(prefetch, max_bytes, None if fuse is None else bool(fuse))
        self._session.settings = given.over(self._session.settings)
        return self

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next iteration. A position that was restored in that epoch is kept.

        Args:
            epoch: From 0. Without this call, each iteration is the next epoch, even after a `break`.
        """
        self._session.progress = self._session.progress.at_epoch(check_count("epoch", epoch, least=0))

    batch_sampler = None  # Lightning reads this wherever it finds `sampler`

    @property
    def sampler(self) -> SimpleNamespace:
        """What Lightning, and loops written for DataLoader, call `set_epoch` on."""

        def set_epoch(epoch: int) -> None:
            # Lightning reads ahead from a loader with no length, and names the epoch only then.
            if self._session.run is None or self._session.progress.epoch != epoch:
                self.set_epoch(epoch)

        return SimpleNamespace(set_epoch=set_epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last item received, as small, plain data."""
        return copy.deepcopy(self._session.state())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from a saved position.

        Args:
            state: From `state_dict`. One of another dataset or other settings is refused, with the difference.
        """
        self._session.progress = Progress.restore(state, self._session.plan())

    def stats(self) -> Stats:
        """Return the counters of all epochs so far. Print them for a table that ends with the bottleneck."""
        return self._session.counters.read()

    def explain(self) -> str:
        """Return the plan as text: what is fused, where it runs, and the queues between."""
        feed = None if self._session.stages[0].is_source else serving.RequestSource()
        return explain(self._session.plan(feed), self._session.settings)

    def __repr__(self) -> str:
        return f"<Pipeline {' | '.join(stage.title for stage in self._session.stages)}>"

    if not TYPE_CHECKING:  # or type checkers would accept any misspelt method

        def __getattr__(self, name):
            if not name.startswith("_") and name in (source := self._session.stages[0]).offers:
                return getattr(source, name)
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


def counters_of(pipeline: Pipeline) -> PipelineCounters:
    return pipeline._session.counters


def stages_of(pipeline: Pipeline) -> tuple[Stage, ...]:
    return pipeline._session.stages
