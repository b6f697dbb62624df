"""Names the stage that limits a pipeline, and the next step. Pure functions of a reading."""

import enum
from typing import TYPE_CHECKING

from streamflow.system import usable_cores

if TYPE_CHECKING:
    from streamflow.engine.stats import StageStats, Stats

CONSUMER = "consumer"
NEGLIGIBLE_WAIT = 0.1


class Cause(enum.Enum):
    """Why the bottleneck is slow: one of a fixed few, so that it can be the label of a metric."""

    CONSUMER = "consumer"
    STUCK = "stuck"
    SOURCE = "source"
    STORAGE = "storage"
    DECODING = "decoding"
    MODEL = "model"
    EVENT_LOOP = "event_loop"
    GIL = "gil"
    CORES = "cores"
    WORKERS = "workers"


def find_bottleneck(stats: "Stats") -> str | None:
    if not stats.elapsed_s or not stats.stages:
        return None
    if stats.wait_share < NEGLIGIBLE_WAIT:
        return CONSUMER
    # Segments before the slow one are blocked and those after it are starved, so it alone keeps working.
    slowest = max(stats.stages, key=lambda stage: stage.working_s).segment
    members = [stage for stage in stats.stages if stage.segment == slowest]
    return max(members, key=lambda stage: stage.utilization).name


def diagnose(stats: "Stats") -> str:
    name = find_bottleneck(stats)
    if name is None:
        return "The pipeline has not run yet."
    waits = f"The consumer waits {stats.wait_share:.0%} of the time"
    if name == CONSUMER:
        return f"{waits}: the consumer is the bottleneck; the loader is fast enough."
    stage = stats[name]
    advice = stage.advice(stage, stats) if stage.advice else None
    return f"{waits}. The bottleneck is {name!r}. {advice or general_advice(stage, stats)}"


def find_cause(stats: "Stats") -> Cause | None:
    name = find_bottleneck(stats)
    if name is None or name == CONSUMER:
        return None if name is None else Cause.CONSUMER
    stage = stats[name]
    head = stats[stage.segment]
    if stage is stats.stages[0]:
        return Cause.SOURCE
    if not stage.items:
        return Cause.STUCK
    if head.kind == "decode" and stage.executor == head.executor:
        return Cause.STORAGE if waits_for_storage(head, stats) else Cause.DECODING
    if stage.kind == "model":
        return Cause.MODEL
    if stage.executor == "inline":
        return Cause.EVENT_LOOP
    if holds_the_gil(head, stats):
        return Cause.GIL
    return Cause.CORES if cores_are_full(stats) else Cause.WORKERS


def waits_for_storage(head: "StageStats", stats: "Stats") -> bool:
    busy_s = sum(each.busy_s for each in stats.stages if each.segment == head.segment)
    return head.tallies.get("read_seconds", 0) > 0.5 * busy_s and head.cpu_s < 0.6 * busy_s


def general_advice(stage: "StageStats", stats: "Stats") -> str:
    head = stats[stage.segment]
    if not stage.items:
        return "It has finished no item in this time, so it is very slow or stuck."
    if stage.executor == "inline":
        return 'It runs on the event loop, one item at a time: give it executor="thread" and more workers.'
    if holds_the_gil(head, stats):
        return 'It holds the GIL, so more threads will not help: give it executor="process" and more workers.'
    if cores_are_full(stats):
        return "Every core is busy, so more workers will not help: make its work cheaper, or add cores."
    return f"Give {head.name!r} more workers than its {head.workers}."


def holds_the_gil(stage: "StageStats", stats: "Stats") -> bool:
    """Tell from the loop's wake-ups: behind a thread that keeps the GIL, nearly all of them come late."""
    wakes = stage.tallies.get("wakes", 0)
    late = wakes > 0 and stage.tallies.get("late_wakes", 0) > 0.6 * wakes
    return stage.executor == "thread" and late and 0.25 < stage.cpu_s / stats.elapsed_s < 1.15


def cores_are_full(stats: "Stats") -> bool:
    local = sum(stage.cpu_s for stage in stats.stages if stage.executor in ("thread", "process"))
    return local / stats.elapsed_s > 0.8 * usable_cores()
