"""Names the stage that limits a pipeline, why, and the next step. Pure functions of a reading."""

import enum

from streamflow.engine.stats.figures import PipelineFigures, StageStats
from streamflow.system import usable_cores

CONSUMER = "consumer"
NEGLIGIBLE_WAIT = 0.1

_NEARLY = 0.7
_FEWEST_GIL_SAMPLES = 5


class Cause(enum.Enum):
    """Why the bottleneck is slow: one of a fixed few, so that it can be the label of a metric."""

    CONSUMER = "consumer"
    ARRIVALS = "arrivals"
    STUCK = "stuck"
    SOURCE = "source"
    STORAGE = "storage"
    DECODING = "decoding"
    MODEL = "model"
    EVENT_LOOP = "event_loop"
    GIL = "gil"
    CORES = "cores"
    WORKERS = "workers"


NEXT_STEPS = {
    Cause.CONSUMER: "The loader is fast enough.",
    Cause.ARRIVALS: "The stages wait for input, so the cameras or callers set the pace.",
    Cause.STUCK: "It has finished no item in this time, so it is very slow or stuck.",
    Cause.SOURCE: "The source is slow to give items: let it give only names, and load them in map(workers=...).",
    Cause.STORAGE: "Storage is slow: use more workers than cores, cache(), or a local copy.",
    Cause.DECODING: "Use a worker for each core, then make decoding cheaper with `streamflow prepare` or cache().",
    Cause.MODEL: "The model is the ceiling: give it larger batches, smaller frames or a faster device.",
    Cause.EVENT_LOOP: 'It runs on the event loop, one item at a time: give it executor="thread" and more workers.',
    Cause.GIL: 'It holds the GIL, so more threads will not help: give it executor="process" and more workers.',
    Cause.CORES: "Every core is busy, so more workers will not help: make its work cheaper, or add cores.",
    Cause.WORKERS: "Give it more workers.",
}


def find_bottleneck(stats: PipelineFigures) -> str | None:
    if not stats.elapsed_s or not stats.stages:
        return None
    if stats.wait_share < NEGLIGIBLE_WAIT:
        return CONSUMER
    segments: dict[str, list[StageStats]] = {}
    for stage in stats.stages:
        segments.setdefault(stage.segment, []).append(stage)
    if stats.stages[0].role == "arrivals":
        return _behind_arrivals(list(segments.values()), stats)
    # Segments before the slow one are blocked and those after it are starved, so it alone keeps working. But while an
    # inline function has the event loop, the others can't say that they are done; then time spent on items decides.
    most_s = max(_working_s(members[0], stats) for members in segments.values())
    working = [members for members in segments.values() if _working_s(members[0], stats) >= _NEARLY * most_s]
    return _busiest(max(working, key=lambda members: _load(members, stats)))


def find_cause(stats: PipelineFigures) -> Cause | None:
    name = find_bottleneck(stats)
    if name is None or name == CONSUMER:
        return None if name is None else Cause.CONSUMER
    stage = stats[name]
    head = stats[stage.segment]
    if stage is stats.stages[0] and stage.role == "arrivals":
        return Cause.ARRIVALS
    if not _finished(stage):
        return Cause.STUCK
    if stage is stats.stages[0]:
        return Cause.SOURCE
    if stage.role == "storage":
        return Cause.STORAGE
    if head.role == "decoding" and stage.executor == head.executor:
        return Cause.STORAGE if waits_for_storage(head, stats) else Cause.DECODING
    if stage.role == "model":
        return Cause.MODEL
    if stage.executor == "inline":
        return Cause.EVENT_LOOP
    if holds_the_gil(head, stats):
        return Cause.GIL
    # A stage that mostly waits gains from more workers even when others keep the cores busy.
    computes = head.cpu_s > 0.2 * head.busy_s or head.cpu_s > 0.4 * usable_cores() * stats.elapsed_s
    return Cause.CORES if computes and cores_are_full(stats) else Cause.WORKERS


def diagnose(stats: PipelineFigures) -> str:
    name, cause = find_bottleneck(stats), find_cause(stats)
    if name is None or cause is None:
        return "The pipeline has not run yet."
    waits = f"The consumer waits {stats.wait_share:.0%} of the time"
    if cause is Cause.CONSUMER:
        return f"{waits}: the consumer is the bottleneck; the loader is fast enough."
    if cause is Cause.ARRIVALS:
        return f"{waits}, for {name!r}. {_next_step(stats[name], stats, cause)}"
    return f"{waits}. The bottleneck is {name!r}. {_next_step(stats[name], stats, cause)}"


def waits_for_storage(head: StageStats, stats: PipelineFigures) -> bool:
    busy_s = sum(each.busy_s for each in stats.stages if each.segment == head.segment)
    read_s, open_cpu_s = head.tallies.get("read_seconds", 0), head.tallies.get("open_cpu_seconds", 0)
    # Opening a file is also computing, which busy cores or a busy GIL stretch as much as they stretch the rest.
    stretch = max(1.0, (busy_s - read_s) / max(head.cpu_s - open_cpu_s, 1e-9))
    return read_s - stretch * open_cpu_s > 0.5 * busy_s and head.cpu_s < 0.6 * busy_s


def holds_the_gil(stage: StageStats, stats: PipelineFigures) -> bool:
    if stage.executor != "thread":
        return False
    cores = stage.cpu_s / stats.elapsed_s
    if (samples := stage.tallies.get("gil_samples", 0)) >= _FEWEST_GIL_SAMPLES:
        return stage.tallies.get("gil_taken", 0) > _NEARLY * samples and 0.03 < cores < 1.3
    # Where the GIL can't be sampled: several threads are at work, and yet they use just one core.
    return stage.busy_s > 1.7 * stats.elapsed_s and 0.85 < cores < 1.15 and usable_cores() > 1


def cores_are_full(stats: PipelineFigures) -> bool:
    local = sum(stage.cpu_s for stage in stats.stages if stage.executor in ("thread", "process"))
    return local / stats.elapsed_s > 0.8 * usable_cores()


def _behind_arrivals(segments: list[list[StageStats]], stats: PipelineFigures) -> str:
    """A source that waits for cameras or callers always seems at work, so it is named only if all else keeps up."""
    source = stats.stages[0]
    later = [members for members in (segments[0][1:], *segments[1:]) if members]
    loads = {_busiest(members): _load(members, stats) for members in later}
    # Fresh frames go through in rounds, in which the stages and the consumer take turns. Then their times add up.
    in_turns = loads | {CONSUMER: 1 - stats.wait_share}
    if source.drops > 0.05 * source.items and sum(in_turns.values()) > _NEARLY:
        return max(in_turns, key=in_turns.__getitem__)
    return max(loads, key=loads.__getitem__) if max(loads.values(), default=0) > _NEARLY else source.name


def _next_step(stage: StageStats, stats: PipelineFigures, cause: Cause) -> str:
    head = stats[stage.segment]
    if cause is Cause.STUCK:
        # An inline function is timed only when it returns, so until then it can't be told from the stage before it.
        inline = [repr(s.name) for s in stats.stages if s.executor == "inline" and s not in (stage, stats.stages[0])]
        return NEXT_STEPS[cause] + (f" Or {' or '.join(inline)} is holding up the event loop." if inline else "")
    if advice := stage.advice(stage, stats) if stage.advice else None:
        return advice
    if cause is not Cause.WORKERS:
        return NEXT_STEPS[cause]
    in_rounds = stats.sources and stats.stages[0].drops
    how = ", and a batch() after it, so that they have several frames to work on" if in_rounds else ""
    return f"Give it more workers than its {head.workers}{how}."


def _working_s(head: StageStats, stats: PipelineFigures) -> float:
    """Return a segment's time at work, less the start of its processes, which happens once."""
    starting_s = stats.startup_s if head.executor in ("process", "ray") else 0.0
    return max(head.working_s - starting_s, head.busy_s / head.workers)


def _load(members: list[StageStats], stats: PipelineFigures) -> float:
    """Return the share of its capacity that a segment used. An item counts once it is done, so one in hand may not."""
    head = members[0]
    if head.executor != "inline" and not _finished(head):
        return head.working_s / stats.elapsed_s
    return sum(stage.utilization for stage in members)


def _finished(stage: StageStats) -> bool:
    return bool(stage.items or stage.busy_s > 1e-3)  # a filter may have kept none


def _busiest(members: list[StageStats]) -> str:
    return max(members, key=lambda stage: stage.utilization).name
