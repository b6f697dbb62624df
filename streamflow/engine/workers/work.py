"""What a worker is given, what it does, and what it hands back."""

import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from streamflow.engine.workers.scope import Scope
from streamflow.errors import WorkerError


class Task(NamedTuple):
    value: Any
    seed: str = ""
    out: Any = None  # the row of a batch to write the result into
    lane: Any = None
    row: Any = None  # of its `Sample`
    rows: int | None = None  # how many it has, if it is a batch


@dataclass(slots=True, eq=False)
class Outcome:
    value: Any = None
    error: BaseException | None = None
    skipped: tuple[str, str] | None = None  # what was skipped, and why
    shares: dict[str, float] | None = None  # the seconds that belong to fused stages
    tallies: dict[str, float] | None = None
    warnings: list[tuple[str, Warning]] | None = None  # each is shown once for its subject
    failed_stage: str | None = None  # if the error is a fused stage's
    row: Any = None  # a new one for its `Sample`
    seconds: float = 0.0
    cpu_s: float = 0.0


# None puts a task off to a later call. The first task of a call is never put off.
Outcomes = list[Outcome | None]


class Work:
    """The part of a stage that runs in workers. Threads share one instance; processes get copies."""

    label = "a built-in function"  # named when it gets stuck
    runs_user_code = False  # which may keep the GIL, or mostly wait
    always_returns = False  # and must, before Python exits: torch aborts the process if its thread is cut off
    random = False  # wants `Task.seed`
    stateful = False  # keeps something between calls, which dies with its process
    longest_call_s = 0.12  # of tasks that go together only because one call does them for less
    scope: Scope | None = None  # set by its step, if it runs in this process

    def fit(self, workers: int, window: int) -> None:
        """Learn how many workers will share this work, and how many tasks are under way at once."""

    def run(self, task: Task) -> Any:
        """Return the result of one task. Work that gains from several at once overrides `run_many` instead."""
        raise NotImplementedError

    def doubt(self, value: Any) -> str | None:
        """Return a warning if `value` is probably not what the user meant to give. It is shown once."""
        return None

    def run_many(self, tasks: list[Task]) -> Outcomes:
        outcomes: Outcomes = []
        for task in tasks:
            try:
                doubt = self.doubt(task.value)
                outcomes.append(Outcome(self.run(task), warnings=[(doubt, UserWarning(doubt))] if doubt else None))
            except BaseException as error:
                outcomes.append(Outcome(error=error))
        return outcomes

    def after_crash(self, task: Task, error: WorkerError) -> Outcome | None:
        """Return what stands in for a task that kills its process, or None if that ends the run."""
        return None

    def hurry(self) -> None:
        """Learn that the run is stopping, though some calls may yet come. Called from another thread."""

    def interrupt(self) -> None:
        """Ask running calls to end early. Called from another thread."""

    def close(self) -> None:
        """Let go of what the run held open."""


def perform(work: Work, tasks: list[Task]) -> Outcomes:
    """Run `tasks` in this thread, and time them."""
    start, cpu_start = time.monotonic(), time.thread_time()
    try:
        if work.scope is None:
            outcomes = work.run_many(tasks)
        else:
            with work.scope():
                outcomes = work.run_many(tasks)
    except BaseException as error:
        outcomes = failure(error, tasks)
    done = [outcome for outcome in outcomes if outcome is not None]
    seconds, cpu_s = (time.monotonic() - start) / len(done), (time.thread_time() - cpu_start) / len(done)
    for outcome in done:
        outcome.seconds, outcome.cpu_s = seconds, cpu_s
    return outcomes


def failure(error: BaseException, tasks: list[Task]) -> Outcomes:
    """Blame the first task of a call that failed as a whole, and put the others off."""
    return [Outcome(error=error), *[None] * (len(tasks) - 1)]
