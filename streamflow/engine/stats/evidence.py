"""What a reading says about loads, cores and losses. Shares are of the time, and CPU time is given in cores."""

from streamflow.engine.stats.figures import PipelineFigures, StageStats
from streamflow.system import usable_cores

NEARLY = 0.7
SATURATED = 0.85
NEGLIGIBLE_LOSS = 0.05
WORTHWHILE = 1.45  # the gain that must be possible for advice to be given, since little of it is ever had in full

_STUCK_S = 3.0  # and so many times as long as its calls usually take:
_STUCK_TIMES = 10
_FEWEST_GIL_SAMPLES = 5
_FEWEST_UNANSWERED = 3
_FAIR_SHARE = 0.5  # of a core, which the system gives a process even while others want it


def segment_of(stage: StageStats, stats: PipelineFigures) -> list[StageStats]:
    return [each for each in stats.stages if each.segment == stage.segment]


def lanes(stage: StageStats, stats: PipelineFigures) -> int | None:
    """Return how many items it can work on at once with any number of workers, or None for no limit."""
    cameras = sum(bool(figures["frames"]) for figures in stats.sources.values())
    return None if stage.lanes is None else max(stage.lanes, cameras)


def utilization(stage: StageStats, stats: PipelineFigures) -> float:
    """Return the share that it used of the workers that it can use, with the call that is under way."""
    most = lanes(stage, stats)
    if stage.role == "arrivals":  # each camera has a thread
        there_s = stats.elapsed_s * (most or 1)
    else:
        there_s = stage.worker_s * min(1.0, (most or stage.workers) / stage.workers)
    return min(1.0, (stage.busy_s + stage.under_way_s) / there_s) if there_s else 0.0


def has_worked(stage: StageStats) -> bool:
    return bool(stage.items or stage.busy_s > 1e-3)  # a filter may have kept none


def load(members: list[StageStats], stats: PipelineFigures) -> float:
    """Return the share of its capacity that a segment used."""
    head = members[0]
    if head.executor != "inline" and head.role != "arrivals" and not has_worked(head):
        return head.working_s / stats.elapsed_s
    return sum(utilization(stage, stats) for stage in members)


def lost_share(stats: PipelineFigures) -> float:
    """Return the share of the input that was dropped or refused, but for what a slow start cost."""
    startup = stats.startup_s / stats.elapsed_s if stats.sources else 0.0
    return max(0.0, (stats.drop_share - startup) / (1 - startup)) if startup < 0.5 else stats.drop_share


def falls_behind(stats: PipelineFigures) -> bool:
    held_s = max(figures["held_s"] for figures in stats.sources.values())
    return max(held_s, stats.lag_growth_s) > max(0.5, NEGLIGIBLE_LOSS * stats.elapsed_s)


def loses_frames(stats: PipelineFigures) -> bool:
    return lost_share(stats) > NEGLIGIBLE_LOSS or falls_behind(stats)


def unanswered_share(stats: PipelineFigures) -> float:
    """Return the share of the accepted requests that ran out of time, or whose callers gave up."""
    requests = stats.stages[0]
    lost = requests.timeouts + requests.tallies.get("cancelled", 0)
    return lost / max(lost, requests.items) if lost >= _FEWEST_UNANSWERED else 0.0


def service_s(stats: PipelineFigures) -> float:
    """Return the time that an item takes if it waits nowhere."""
    return sum(stage.latency.mean_s for stage in stats.stages)


def demand(stats: PipelineFigures) -> float:
    """Return how many times the present rate the consumer, the cameras or the callers could use."""
    if stats.stages[0].role != "arrivals":
        return 1 / max(1 - stats.wait_share, 0.01)
    kept = 1 - lost_share(stats)
    if stats.sources:
        return 1 / max(min(kept, 1 - stats.lag_growth_s / stats.elapsed_s), 0.01)
    # Callers who wait for their answers ask again sooner, once their requests no longer queue.
    kept *= 1 - unanswered_share(stats)
    return max(1 / max(kept, 0.01), stats.latency.mean_s / max(service_s(stats), 1e-4))


def worker_cores(stats: PipelineFigures, *executors: str) -> float:
    return sum(stage.cpu_s for stage in stats.stages if stage.executor in executors) / stats.elapsed_s


def other_cores(stats: PipelineFigures) -> float:
    """Return what this process used outside its workers: on the loop, in the consumer, in a library's own threads."""
    return max(0.0, stats.process_cpu_s / stats.elapsed_s - worker_cores(stats, "thread"))


def spare_cores(stats: PipelineFigures) -> float:
    """Return the cores that neither this program nor any other used."""
    unused = usable_cores() - worker_cores(stats, "thread", "process") - other_cores(stats)
    return max(0.0, min(unused, usable_cores() - stats.machine_cpu_s / stats.elapsed_s))


def gain_from_cores(stats: PipelineFigures) -> float:
    """Return by how much the rate can rise before the cores run out, since all work on items rises with it."""
    on_loop_s = sum(stage.busy_s for stage in stats.stages if stage.executor == "inline")
    elsewhere = min(other_cores(stats), 1 - stats.wait_share + on_loop_s / stats.elapsed_s)
    arriving = sum(stage.cpu_s for stage in stats.stages if stage.role == "arrivals") / stats.elapsed_s
    used = max(0.01, worker_cores(stats, "thread", "process") - arriving + elsewhere)
    return max(used + spare_cores(stats), _FAIR_SHARE) / used


def holds_the_gil(stage: StageStats, stats: PipelineFigures) -> bool:
    if stage.executor != "thread":
        return False
    cores = stage.cpu_s / stats.elapsed_s
    if (samples := stage.tallies.get("gil_samples", 0)) >= _FEWEST_GIL_SAMPLES:
        return stage.tallies.get("gil_taken", 0) > NEARLY * samples and 0.1 < cores < 1.3
    # Where the GIL can't be sampled: several threads are at work, and yet they use just one core, of more.
    return stage.busy_s > 1.7 * stats.elapsed_s and 0.85 < cores < 1.15 and spare_cores(stats) > 0.5


def waits_for_storage(head: StageStats, stats: PipelineFigures) -> bool:
    busy_s = sum(each.busy_s for each in segment_of(head, stats))
    read_s, open_cpu_s = head.tallies.get("read_seconds", 0), head.tallies.get("open_cpu_seconds", 0)
    # Opening a file is also computing, which busy cores or a busy GIL stretch as much as they stretch the rest.
    stretch = max(1.0, (busy_s - read_s) / max(head.cpu_s - open_cpu_s, 1e-9))
    return read_s - stretch * open_cpu_s > 0.5 * busy_s and head.cpu_s < 0.6 * busy_s


def is_overdue(stage: StageStats, call_s: float, least_s: float | None = None) -> bool:
    return call_s > max(least_s or _STUCK_S, _STUCK_TIMES * stage.usual_call_s)


def hung_cameras(stage: StageStats, stats: PipelineFigures) -> tuple[str, ...]:
    return tuple(name for name, call_s in stage.calls if name in stats.sources and is_overdue(stage, call_s))


def consumer_hangs(stats: PipelineFigures) -> bool:
    usual_step_s = (stats.elapsed_s - stats.consumer_wait_s - stats.consumer_step_s) / max(1, stats.items - 1)
    return stats.consumer_step_s > max(_STUCK_S, _STUCK_TIMES * usual_step_s)


def blocked_loop_share(stats: PipelineFigures) -> float:
    """Return the share of the time that the event loop stood still for code that is not the pipeline's."""
    own_s = 0.0
    for stage in stats.stages:
        on_loop = stage.executor == "inline" or holds_the_gil(stage, stats)
        own_s += stage.busy_s + stage.longest_call_s if on_loop else stage.tallies.get("loop_seconds", 0)
    return min(1.0, max(0.0, stats.loop_blocked_s - own_s) / stats.elapsed_s)
