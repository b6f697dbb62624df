"""Advice on where a function runs, and on how many workers. A stage that takes those settings offers it."""

import functools
import math
from dataclasses import dataclass
from typing import Any

from streamflow.engine.stats import evidence
from streamflow.engine.stats.advice import Action, Advice, Cause, Change, give
from streamflow.engine.stats.evidence import WORTHWHILE
from streamflow.engine.stats.figures import PipelineFigures, StageStats
from streamflow.system import usable_cores

_HEADROOM = 1.25
_LARGEST_STEP = 8  # times the present workers
_IDLING = 0.6  # a load under which workers lack items
_QUICK_S = 300e-6  # a call that no worker would gain much on
_TO_SAMPLE_S = 0.25  # before which it isn't known whether a function holds the GIL


@dataclass(frozen=True)
class WorkerAdvice:
    """For a stage that takes `workers=` and `executor=`."""

    stays_here: bool = False  # its items lie on a GPU, which other processes can't reach
    importable: bool = True

    def __call__(self, stage: StageStats, stats: PipelineFigures) -> Advice:
        if 0 < stage.latency.mean_s < _QUICK_S:
            return Advice(Cause.SERIAL, stage.name)
        if stage.executor == "inline" or stage.tallies.get("loop_seconds", 0) > 0.5 * stats.elapsed_s:
            settings = parallel_settings(stats, evidence.lanes(stage, stats))
            return Advice(Cause.EVENT_LOOP, stage.name, self._move(stage, settings))
        if stage.executor == "thread" and stats.elapsed_s < _TO_SAMPLE_S and stage.cpu_s > 0.5 * stage.busy_s:
            return Advice(Cause.WORKERS, stage.name)
        if evidence.holds_the_gil(stage, stats):
            return self._out_of_the_gil(stage, stats)
        return advise_on_workers(stage, stats)

    def _out_of_the_gil(self, stage: StageStats, stats: PipelineFigures) -> Advice:
        own, most = stage.cpu_s / stats.elapsed_s, evidence.lanes(stage, stats) or usable_cores()
        if self.stays_here or (stage.lanes and most / own < WORTHWHILE):
            return Advice(Cause.SERIAL, stage.name)
        if evidence.gain_from_cores(stats) < WORTHWHILE:
            return Advice(Cause.CORES, stage.name)
        settings = {"executor": "process", "workers": min(most, _workers_for_cores(own, stats))}
        return Advice(Cause.GIL, stage.name, self._move(stage, settings))

    def _move(self, stage: StageStats, settings: dict[str, Any]) -> tuple[Change, ...]:
        leaves = settings.get("executor") == "process"
        if not settings or (leaves and self.stays_here):
            return ()
        if stage.executor == "async":
            return (Change(Action.MAKE_PLAIN, stage.name, settings),)
        action = Action.MAKE_IMPORTABLE if leaves and not self.importable else Action.SET
        return (Change(action, stage.name, {"executor": "thread"} | settings),)


def is_importable(thing: object) -> bool:
    """Return whether a process could find this function, or this object's class, by its name."""
    while isinstance(thing, functools.partial):
        thing = thing.func
    return "<" not in str(getattr(thing, "__qualname__", type(thing).__qualname__))


def advise_on_workers(head: StageStats, stats: PipelineFigures) -> Advice:
    """Advise more workers, if it has items for them and the machine has cores for them."""
    most = evidence.lanes(head, stats)
    if most is not None and most < WORTHWHILE * head.workers:
        return Advice(Cause.SERIAL, head.name)
    elsewhere = head.executor in ("ray", "executor")  # whose cores aren't known
    if not elsewhere and evidence.gain_from_cores(stats) < WORTHWHILE:
        return Advice(Cause.CORES, head.name)
    load = evidence.load(evidence.segment_of(head, stats), stats) / max(0.1, 1 - stats.startup_s / stats.elapsed_s)
    if head.workers > 1 and load < _IDLING:
        return Advice(Cause.SERIAL, head.name)
    workers = math.ceil(head.workers * _wanted_gain(stats))
    if not elsewhere:
        fitting = round(head.workers * evidence.gain_from_cores(stats))
        workers = min(workers, max(fitting, math.ceil(WORTHWHILE * head.workers)), most or workers)
    executor = {"executor": "thread"} if head.executor == "inline" else {}
    return Advice(Cause.WORKERS, head.name, (give(head.name, **executor, workers=workers),))


def parallel_settings(stats: PipelineFigures, most: int | None = None) -> dict[str, Any]:
    """Return the settings that speed up work that now runs outside any worker. They are empty if none would.

    Whether such work holds the GIL is not known, so if it computes it gets processes, which help either way.
    """
    own = min(1.0, evidence.other_cores(stats))
    if own < 0.4:
        workers = min(math.ceil(_wanted_gain(stats)), most or _LARGEST_STEP)
        return {"workers": workers} if workers > 1 and evidence.gain_from_cores(stats) >= WORTHWHILE else {}
    if min(own + evidence.spare_cores(stats), most or math.inf) < WORTHWHILE * own:
        return {}
    return {"executor": "process", "workers": min(_workers_for_cores(own, stats), most or usable_cores())}


def _wanted_gain(stats: PipelineFigures) -> float:
    # A consumer that only waits says nothing of how much it could use, so the step is a modest one.
    largest = _LARGEST_STEP if stats.stages[0].role == "arrivals" else _LARGEST_STEP / 2
    return min(largest, max(2.0, _HEADROOM * evidence.demand(stats)))


def _workers_for_cores(own: float, stats: PipelineFigures) -> int:
    fitting = math.ceil(own + evidence.spare_cores(stats) - 0.25)
    return max(1, min(fitting, math.ceil(_HEADROOM * evidence.demand(stats)), usable_cores()))
