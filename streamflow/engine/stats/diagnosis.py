"""Names the stage that limits a pipeline, and asks it why and what to do. Pure functions of a reading."""

from typing import NamedTuple

from streamflow.engine.stats import evidence, remedies
from streamflow.engine.stats.evidence import NEARLY, NEGLIGIBLE_LOSS, SATURATED, WORTHWHILE
from streamflow.engine.stats.figures import PipelineFigures, StageStats, duration
from streamflow.engine.stats.findings import NEXT_STEPS, Cause, Finding

__all__ = ["CONSUMER", "NEXT_STEPS", "Cause", "diagnose", "find_cause", "judge", "waits_for_storage"]

CONSUMER = "consumer"
NEGLIGIBLE_WAIT = 0.1

_STUCK_S = 3.0  # and so many times as long as its calls usually take:
_STUCK_TIMES = 10


class Diagnosis(NamedTuple):
    bottleneck: str
    finding: Finding


def judge(stats: PipelineFigures) -> Diagnosis | None:
    if not stats.elapsed_s or not stats.stages:
        return None
    if hung := [stage for stage in stats.stages if _is_overdue(stage, _STUCK_S) and stats.consumer_step_s < 1]:
        # While an inline function has the event loop, no async one can return either.
        stage = max(hung, key=lambda stage: (stage.executor == "inline", stage.longest_call_s))
        return Diagnosis(stage.name, _stuck(stage))
    if stats.stages[0].role == "arrivals":
        return _judge_live(stats) if stats.sources else _judge_serving(stats)
    if stats.wait_share < NEGLIGIBLE_WAIT:
        return Diagnosis(CONSUMER, Finding(Cause.CONSUMER, NEXT_STEPS[Cause.CONSUMER]))
    # Segments before the slow one are blocked and those after it are starved, so it alone keeps working. But while an
    # inline function has the event loop, the others can't say that they are done; then time spent on items decides.
    segments = _segments(stats)
    most_s = max(_working_s(members[0], stats) for members in segments)
    working = [members for members in segments if _working_s(members[0], stats) >= NEARLY * most_s]
    return _blame(_busiest(max(working, key=lambda members: evidence.load(members, stats)), stats), stats)


def find_cause(stats: PipelineFigures) -> Cause | None:
    return None if (found := judge(stats)) is None else found.finding.cause


def diagnose(stats: PipelineFigures) -> str:
    if (found := judge(stats)) is None:
        return "The pipeline has not run yet."
    name, (cause, reason, steps) = found
    waits = f"The consumer waits {stats.wait_share:.0%} of the time"
    if cause is Cause.CONSUMER:
        return f"{waits}: the consumer is the bottleneck; the loader is fast enough."
    if cause in (Cause.ARRIVALS, Cause.CAMERA_DOWN):
        return f"{waits}, for {name!r}. {reason}"
    sentences = [] if cause is Cause.STUCK else [_symptom(stats) or f"{waits}."]
    sentences += [f"The bottleneck is {'the consumer' if name == CONSUMER else repr(name)}.", reason, *steps[:1]]
    sentences += [f"Or {_lower(step)}" for step in steps[1:]]
    if steps and (most := evidence.demand(stats)) < WORTHWHILE and cause is not Cause.BATCHING:
        sentences.append(f"There is about {most - 1:.0%} to gain.")
    return " ".join(sentences)


def waits_for_storage(head: StageStats, stats: PipelineFigures) -> bool:
    busy_s = sum(each.busy_s for each in evidence.segment_of(head, stats))
    read_s, open_cpu_s = head.tallies.get("read_seconds", 0), head.tallies.get("open_cpu_seconds", 0)
    # Opening a file is also computing, which busy cores or a busy GIL stretch as much as they stretch the rest.
    stretch = max(1.0, (busy_s - read_s) / max(head.cpu_s - open_cpu_s, 1e-9))
    return read_s - stretch * open_cpu_s > 0.5 * busy_s and head.cpu_s < 0.6 * busy_s


def _judge_live(stats: PipelineFigures) -> Diagnosis:
    """Cameras set the pace, however busy the stages are, unless frames are lost or fall behind."""
    usual_step_s = (stats.elapsed_s - stats.consumer_wait_s - stats.consumer_step_s) / max(1, stats.items - 1)
    if stats.consumer_step_s > max(_STUCK_S, _STUCK_TIMES * usual_step_s):
        reason = f"It has had its last item for {duration(stats.consumer_step_s)}: look at what it waits for."
        return Diagnosis(CONSUMER, Finding(Cause.CONSUMER_BEHIND, reason))
    loads = {name: load for name, load in _loads(stats).items() if stats[name].role != "arrivals"}
    loads[CONSUMER] = 1 - stats.wait_share
    name = max(loads, key=loads.__getitem__)
    dropping = evidence.lost_share(stats) > NEGLIGIBLE_LOSS
    if dropping and loads[name] < NEARLY:
        # Frames go through one at a time where overlapping would only age them. Then the times add up, on any workers.
        in_turns = {each: stats[each].busy_s / stats.elapsed_s if each != CONSUMER else loads[each] for each in loads}
        name, dropping = max(in_turns, key=in_turns.__getitem__), sum(in_turns.values()) > 0.5
    if not dropping and not (evidence.falls_behind(stats) and loads[name] > SATURATED):
        return _blame_input(stats)
    return Diagnosis(CONSUMER, _consumer_behind(stats)) if name == CONSUMER else _blame(stats[name], stats)


def _judge_serving(stats: PipelineFigures) -> Diagnosis:
    """Callers set the pace, however busy the stages are, unless their requests queue or are refused."""
    loads = _loads(stats)
    name = max(loads, key=loads.__getitem__)
    if loads[name] > NEARLY and (evidence.demand(stats) > WORTHWHILE or stats.drop_share > NEGLIGIBLE_LOSS):
        return _blame(stats[name], stats)
    holder = max(stats.stages, key=lambda stage: stage.timeout_s)
    waited_out = stats.items and 0.8 * holder.timeout_s < stats.latency.mean_s < 2 * holder.timeout_s
    if waited_out and holder.timeout_s > max(0.01, 2 * evidence.service_s(stats)) and loads[name] < 0.5:
        reason = "Too few come to fill it, so each waits for its time-out while the later stages are idle."
        return Diagnosis(holder.name, Finding(Cause.BATCHING, reason, (f"Give {holder.name!r} timeout_s=0.",)))
    return _blame_input(stats)


def _blame_input(stats: PipelineFigures) -> Diagnosis:
    source = stats.stages[0]
    if finding := source.advice(source, stats) if source.advice else None:
        return Diagnosis(source.name, finding)
    if not stats.sources and stats.drop_share > NEGLIGIBLE_LOSS:
        reason = "The stages have time to spare, but requests come in bursts."
        return Diagnosis(source.name, Finding(Cause.BURSTS, reason, ("Give serve() a larger max_pending.",)))
    return Diagnosis(source.name, Finding(Cause.ARRIVALS, NEXT_STEPS[Cause.ARRIVALS]))


def _blame(stage: StageStats, stats: PipelineFigures) -> Diagnosis:
    """Ask the stage. Its steps are of use only if those that are nearly as slow get faster too."""
    finding = _ask(stage, stats)
    for name, load in _loads(stats).items() if finding.steps else ():
        other = stats[name]
        if other.segment == stage.segment or other.role == "arrivals" or load * WORTHWHILE < 1:
            continue
        # What holds the loop or the GIL makes the others seem slow.
        if finding.cause in (Cause.EVENT_LOOP, Cause.GIL) and other.cpu_s < 0.5 * other.busy_s:
            continue
        reason = f"{finding.reason} {name!r} is nearly as slow."
        if its := _ask(other, stats).steps:
            steps = tuple(f"{step[:-1]}, and {_lower(its[0])}" for step in finding.steps)
            finding = Finding(finding.cause, reason, steps)
        elif load > SATURATED:
            return Diagnosis(stage.name, Finding(finding.cause, f"{reason} No setting would speed up both."))
    return Diagnosis(stage.name, finding)


def _ask(stage: StageStats, stats: PipelineFigures) -> Finding:
    if not evidence.has_worked(stage) or _is_overdue(stage, max(0.5, 0.25 * stats.elapsed_s)):
        return _stuck(stage)
    if finding := stage.advice(stage, stats) if stage.advice else None:
        return finding
    if stage is stats.stages[0] and stage.executor != "inline" and stage.latency.mean_s > 1e-4:
        options = remedies.parallel_options(stats)
        steps = (f"Let it give only names, and load them in a map() with {options}.",) if options else ()
        return Finding(Cause.SOURCE, f"It takes {duration(stage.latency.mean_s)} to give an item.", steps)
    return remedies.advise_without_settings(stage, stats)


def _is_overdue(stage: StageStats, least_s: float) -> bool:
    return stage.longest_call_s > max(least_s, _STUCK_TIMES * stage.usual_call_s)


def _stuck(stage: StageStats) -> Finding:
    if stage.usual_call_s and stage.longest_call_s:
        times = f"has lasted {duration(stage.longest_call_s)}, where most take under {duration(stage.usual_call_s)}"
        return Finding(Cause.STUCK, f"One of its calls {times}, so it seems stuck: look at what it waits for.")
    starting = "still starting, " if stage.executor in ("process", "ray") and not stage.usual_call_s else ""
    return Finding(Cause.STUCK, f"It has finished no item in this time, so it is {starting}very slow or stuck.")


def _consumer_behind(stats: PipelineFigures) -> Finding:
    step_s = (stats.elapsed_s - stats.consumer_wait_s) / max(1, stats.items)
    options = remedies.parallel_options(stats)
    steps = (f"Move its work into a map() with {options}.",) if options else ()
    return Finding(Cause.CONSUMER_BEHIND, f"It spends {duration(step_s)} on each item.", steps)


def _symptom(stats: PipelineFigures) -> str | None:
    if stats.stages[0].role != "arrivals":
        return None
    if stats.drop_share > NEGLIGIBLE_LOSS:
        return f"{stats.drop_share:.0%} of the {'frames are dropped' if stats.sources else 'requests are refused'}."
    if stats.sources:
        return f"Frames come {duration(max(each.get('lag_s', 0.0) for each in stats.sources.values()))} late."
    return f"An answer takes {duration(stats.latency.mean_s)}, of which {duration(evidence.service_s(stats))} is work."


def _segments(stats: PipelineFigures) -> list[list[StageStats]]:
    """Return the stages that share their workers or the loop. Cameras have threads apart from the rest of theirs."""
    segments: dict[tuple[str, bool], list[StageStats]] = {}
    for stage in stats.stages:
        segments.setdefault((stage.segment, stage.role == "arrivals"), []).append(stage)
    return list(segments.values())


def _loads(stats: PipelineFigures) -> dict[str, float]:
    """Return each segment's load, under the name of its busiest stage."""
    return {_busiest(members, stats).name: evidence.load(members, stats) for members in _segments(stats)}


def _working_s(head: StageStats, stats: PipelineFigures) -> float:
    """Return a segment's time at work, less the start of its processes, which happens once."""
    starting_s = stats.startup_s if head.executor in ("process", "ray") else 0.0
    return max(head.working_s - starting_s, head.busy_s / head.workers)


def _busiest(members: list[StageStats], stats: PipelineFigures) -> StageStats:
    return max(members, key=lambda stage: evidence.utilization(stage, stats))


def _lower(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:]
