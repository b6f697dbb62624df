"""Names the stage that limits a pipeline, and asks it why and what to do. Pure functions of a reading."""

from streamflow.engine.stats import evidence, remedies
from streamflow.engine.stats.advice import CONSUMER, Action, Advice, Cause, Change
from streamflow.engine.stats.evidence import NEARLY, NEGLIGIBLE_LOSS, SATURATED, WORTHWHILE
from streamflow.engine.stats.figures import PipelineFigures, StageStats

_NEGLIGIBLE_WAIT = 0.1
_BLOCKED_LOOP, _SHORTEST_BLOCK_S = 0.25, 1.0
_FEWEST_FAILURES = 3


def judge(stats: PipelineFigures) -> Advice | None:
    if not stats.elapsed_s or not stats.stages:
        return None
    return _find_fault(stats) or _find_limit(stats)


def _find_fault(stats: PipelineFigures) -> Advice | None:
    """Find what is broken. It would make any stage seem slow, or quick."""
    for stage in stats.stages:
        failures = stage.errors + stage.skips  # in rows, where its items are batches
        if failures >= _FEWEST_FAILURES and failures > 0.5 * max(stats.stages[0].items, stage.items + failures):
            return Advice(Cause.FAILING, stage.name)
    blocked = stats.loop_blocked_s > _SHORTEST_BLOCK_S and evidence.blocked_loop_share(stats) > _BLOCKED_LOOP
    if blocked and (not stats.sources or evidence.loses_frames(stats)):
        return Advice(Cause.LOOP_BLOCKED, CONSUMER)
    # While the consumer or an inline function has the event loop, no async function can return either.
    hung = [stage for stage in stats.stages if evidence.is_overdue(stage, stage.longest_call_s)]
    if hung := [stage for stage in hung if stats.consumer_step_s < 1 or evidence.hung_cameras(stage, stats)]:
        stage = max(hung, key=lambda stage: (stage.executor == "inline", stage.longest_call_s))
        return Advice(Cause.STUCK, stage.name, cameras=evidence.hung_cameras(stage, stats))
    return None


def _find_limit(stats: PipelineFigures) -> Advice:
    if stats.stages[0].role == "arrivals":
        return _judge_live(stats) if stats.sources else _judge_serving(stats)
    if stats.wait_share < _NEGLIGIBLE_WAIT:
        return Advice(Cause.CONSUMER, CONSUMER)
    # Segments before the slow one are blocked and those after it are starved, so it alone keeps working. But while an
    # inline function has the event loop, the others can't say that they are done; then time spent on items decides.
    segments = _segments(stats)
    most_s = max(_working_s(members[0], stats) for members in segments)
    working = [members for members in segments if _working_s(members[0], stats) >= NEARLY * most_s]
    return _blame(_busiest(max(working, key=lambda members: evidence.load(members, stats)), stats), stats)


def _judge_live(stats: PipelineFigures) -> Advice:
    """Cameras set the pace, however busy the stages are, unless frames are lost or fall behind."""
    if evidence.consumer_hangs(stats):
        return Advice(Cause.CONSUMER_BEHIND, CONSUMER)
    loads = {name: load for name, load in _loads(stats).items() if stats[name].role != "arrivals"}
    loads[CONSUMER] = 1 - stats.wait_share
    name = max(loads, key=loads.__getitem__)
    dropping = evidence.lost_share(stats) > NEGLIGIBLE_LOSS and loads[name] >= NEARLY
    if not dropping and not (evidence.falls_behind(stats) and loads[name] > SATURATED):
        return _blame_input(stats)
    if name == CONSUMER:
        return Advice(Cause.CONSUMER_BEHIND, CONSUMER, _in_a_map(Action.MOVE_TO_MAP, CONSUMER, stats))
    return _blame(stats[name], stats)


def _judge_serving(stats: PipelineFigures) -> Advice:
    """Callers set the pace, however busy the stages are, unless their requests queue, are refused or time out."""
    loads = _loads(stats)
    name = max(loads, key=loads.__getitem__)
    suffers = evidence.demand(stats) > WORTHWHILE or stats.drop_share > NEGLIGIBLE_LOSS
    if (loads[name] > NEARLY and suffers) or evidence.unanswered_share(stats) > NEGLIGIBLE_LOSS:
        return _blame(stats[name], stats)
    return _blame_input(stats)


def _blame_input(stats: PipelineFigures) -> Advice:
    source = stats.stages[0]
    return (source.advice and source.advice(source, stats)) or Advice(Cause.ARRIVALS, source.name)


def _blame(stage: StageStats, stats: PipelineFigures) -> Advice:
    overdue = evidence.is_overdue(stage, stage.longest_call_s, max(0.5, 0.25 * stats.elapsed_s))
    if overdue or not evidence.has_worked(stage):
        return Advice(Cause.STUCK, stage.name)
    if advice := stage.advice and stage.advice(stage, stats):
        return advice
    if stage is stats.stages[0] and stage.executor != "inline":
        return Advice(Cause.SOURCE, stage.name, _in_a_map(Action.LOAD_IN_MAP, stage.name, stats))
    return Advice(Cause.CORES if evidence.gain_from_cores(stats) < WORTHWHILE else Cause.SERIAL, stage.name)


def _in_a_map(action: Action, name: str, stats: PipelineFigures) -> tuple[Change, ...]:
    return (Change(action, name, settings),) if (settings := remedies.parallel_settings(stats)) else ()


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
