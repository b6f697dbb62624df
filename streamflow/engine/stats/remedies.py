"""Advice on where a function runs, and on how many workers. A stage that takes those settings offers it."""

import functools
import math
from dataclasses import dataclass

from streamflow.engine.stats import evidence
from streamflow.engine.stats.evidence import NEARLY, WORTHWHILE
from streamflow.engine.stats.figures import PipelineFigures, StageStats, duration
from streamflow.engine.stats.findings import Cause, Finding
from streamflow.system import usable_cores

_HEADROOM = 1.25
_LARGEST_STEP = 8  # times the present workers
_IDLING = 0.6  # a load under which workers lack items
_TINY_S = 100e-6  # a call that holds up nothing on the event loop
_QUICK_S = 300e-6  # one that no worker would gain much on
_TO_SAMPLE_S = 0.25


@dataclass(frozen=True)
class WorkerAdvice:
    """For a stage that takes `workers=` and `executor=`."""

    stays_here: str = ""  # why it can't run in another process
    importable: bool = True
    may_run_inline: bool = True
    may_reorder: bool = False

    def __call__(self, stage: StageStats, stats: PipelineFigures) -> Finding:
        if stage.executor == "inline":
            return self._off_the_loop(stage, stats)
        if stage.executor == "async" and stage.tallies.get("loop_seconds", 0) > 0.5 * stats.elapsed_s:
            return self._off_the_loop(stage, stats)
        if stage.executor in ("thread", "process") and _costs_less_than_its_trip(stage):
            steps = (f'Give {stage.name!r} executor="inline".',) if self.may_run_inline else ()
            return Finding(Cause.OVERHEAD, "Its calls cost less than their trip to a worker.", steps)
        if stage.executor == "thread" and stats.elapsed_s < _TO_SAMPLE_S and stage.cpu_s > 0.5 * stage.busy_s:
            return Finding(Cause.WORKERS, "It computes, but has not run long enough to show if it holds the GIL.")
        if evidence.holds_the_gil(stage, stats):
            return self._out_of_the_gil(stage, stats)
        if self.may_reorder and _waits_for_stragglers(stage, stats):
            reason = "Its workers stand idle behind a few slow items, since results leave in order."
            return Finding(Cause.SERIAL, reason, (f"If order doesn't matter, give {stage.name!r} ordered=False.",))
        return advise_on_workers(stage, stats)

    def _out_of_the_gil(self, stage: StageStats, stats: PipelineFigures) -> Finding:
        reason, own = "It holds the GIL, so more threads will not help.", stage.cpu_s / stats.elapsed_s
        most = evidence.lanes(stage, stats) or usable_cores()
        if most / own < WORTHWHILE and stage.lanes:
            return _one_lane_at_a_time(most)
        if self.stays_here or stage.latency.mean_s < _QUICK_S:
            return Finding(Cause.GIL, f"{reason} {self.stays_here or 'Its calls are too short for processes.'}")
        if evidence.gain_from_cores(stats) < WORTHWHILE:
            return _no_cores(stats)
        workers = min(most, _workers_for_cores(own, stats))
        return Finding(Cause.GIL, reason, (self._step(stage, f'executor="process" and workers={workers}'),))

    def _off_the_loop(self, stage: StageStats, stats: PipelineFigures) -> Finding:
        if stage.latency.mean_s < _QUICK_S:
            return Finding(Cause.OVERHEAD, "Its calls are too short to gain from workers. Fewer, larger items would.")
        reason = "It holds up the event loop, one item at a time."
        options = parallel_options(stats, evidence.lanes(stage, stats))
        if options is None or ("process" in options and self.stays_here):
            return Finding(Cause.EVENT_LOOP, f"{reason} Workers would not make it faster here.")
        if stage.executor == "inline" and "executor" not in options:
            options = f'executor="thread" and {options}'
        return Finding(Cause.EVENT_LOOP, reason, (self._step(stage, options),))

    def _step(self, stage: StageStats, options: str) -> str:
        first = ["make it a plain function"] * (stage.executor == "async")
        first += ["define it at the top of a module"] * ("process" in options and not self.importable)
        step = ", and ".join([*first, f"give {stage.name!r} {options}."])
        return step[0].upper() + step[1:]


def is_importable(thing: object) -> bool:
    """Return whether a process could find this function, or this object's class, by its name."""
    while isinstance(thing, functools.partial):
        thing = thing.func
    return "<" not in str(getattr(thing, "__qualname__", type(thing).__qualname__))


def advise_on_workers(head: StageStats, stats: PipelineFigures) -> Finding:
    """Advise more workers, if it has items for them and the machine has cores for them."""
    most = evidence.lanes(head, stats)
    if most is not None and most < WORTHWHILE * head.workers:
        return _one_lane_at_a_time(most)
    elsewhere = head.executor in ("ray", "executor")
    if not elsewhere and evidence.gain_from_cores(stats) < WORTHWHILE:
        return _no_cores(stats)
    load = evidence.load(evidence.segment_of(head, stats), stats) / max(0.1, 1 - stats.startup_s / stats.elapsed_s)
    if head.workers > 1 and load < _IDLING:
        reason = f"Its workers are idle {1 - load:.0%} of the time already, so more workers will not help."
        if stats.sources:
            return Finding(Cause.SERIAL, f"{reason} Frames overlap by degrees, and only while that slows none down.")
        return Finding(Cause.SERIAL, f"{reason} Items wait for each other, or on their way to the workers.")
    workers = math.ceil(head.workers * _wanted_gain(stats))
    if elsewhere:
        room = "the cluster has cores for them" if head.executor == "ray" else "its executor has as many"
        return Finding(Cause.WORKERS, "Its workers are busy.", (f"If {room}, give {head.name!r} workers={workers}.",))
    cpu_share = head.cpu_s / max(1e-9, sum(stage.busy_s for stage in evidence.segment_of(head, stats)))
    fitting = round(head.workers * evidence.gain_from_cores(stats))
    workers = min(workers, max(fitting, math.ceil(WORTHWHILE * head.workers)), most or workers)
    reason = "It computes, and cores are free." if cpu_share > 0.5 else "It mostly waits."
    return Finding(Cause.WORKERS, reason, (f"Give {head.name!r} workers={workers}.",))


def advise_without_settings(stage: StageStats, stats: PipelineFigures) -> Finding:
    """For a stage that has no advice of its own, and so is not known to take any."""
    if stage.latency.mean_s < _QUICK_S:
        return Finding(Cause.OVERHEAD, "Passing its items on costs more than its work. Fewer, larger items would help.")
    if evidence.gain_from_cores(stats) < WORTHWHILE:
        return _no_cores(stats)
    return Finding(Cause.SERIAL, f"It takes {duration(stage.latency.mean_s)} an item, and has no workers to raise.")


def parallel_options(stats: PipelineFigures, most: int | None = None) -> str | None:
    """Return the settings that speed up work that now runs outside any worker, or None if none would.

    Whether such work holds the GIL is not known, so if it computes it gets processes, which help either way.
    """
    own = min(1.0, evidence.other_cores(stats))
    if own < 0.4:
        workers = min(math.ceil(_wanted_gain(stats)), most or _LARGEST_STEP)
        return f"workers={workers}" if workers > 1 and evidence.gain_from_cores(stats) >= WORTHWHILE else None
    if min(own + evidence.spare_cores(stats), most or math.inf) < WORTHWHILE * own:
        return None
    return f'executor="process" and workers={min(_workers_for_cores(own, stats), most or usable_cores())}'


def _wanted_gain(stats: PipelineFigures) -> float:
    # A consumer that only waits says nothing of how much it could use, so the step is a modest one.
    largest = _LARGEST_STEP if stats.stages[0].role == "arrivals" else _LARGEST_STEP / 2
    return min(largest, max(2.0, _HEADROOM * evidence.demand(stats)))


def _workers_for_cores(own: float, stats: PipelineFigures) -> int:
    fitting = math.ceil(own + evidence.spare_cores(stats) - 0.25)
    return max(1, min(fitting, math.ceil(_HEADROOM * evidence.demand(stats)), usable_cores()))


def _costs_less_than_its_trip(stage: StageStats) -> bool:
    return 0 < stage.latency.mean_s < _TINY_S and stage.utilization < NEARLY


def _waits_for_stragglers(stage: StageStats, stats: PipelineFigures) -> bool:
    uneven = stage.latency.quantile(0.99) > 5 * stage.latency.quantile(0.5)
    return uneven and stage.workers > 1 and evidence.utilization(stage, stats) < _IDLING


def _one_lane_at_a_time(lanes: int) -> Finding:
    return Finding(
        Cause.SERIAL,
        f"It takes the items of each camera or slot in order, and there {'is' if lanes == 1 else 'are'} {lanes}, "
        "so more workers will not help. Only less work on each item will.",
    )


def _no_cores(stats: PipelineFigures) -> Finding:
    others = stats.machine_cpu_s / stats.elapsed_s - evidence.worker_cores(stats, "thread", "process")
    if others > 0.3 * usable_cores():
        reason = f"The cores are busy, {others:.1f} of them with other work, from which more workers would take time."
        return Finding(Cause.CORES, reason)
    return Finding(Cause.CORES, "The cores are busy, so more workers will not help. Only less work or more cores will.")
