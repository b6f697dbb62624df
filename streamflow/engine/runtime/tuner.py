"""`workers="auto"`: the fewest workers that keep the consumer's pace."""

import math
from dataclasses import dataclass

import anyio

from streamflow.engine.context import RunContext
from streamflow.engine.runtime.segment import Segment
from streamflow.engine.runtime.worker_step import WorkerStep
from streamflow.engine.stats.evidence import waits_for_storage
from streamflow.engine.stats.snapshot import Stats

_INTERVAL_S = 0.5
_HEADROOM = 1.3
_WAITING = 0.02
_MAX_PREFETCH = 8
_WORKERS_PER_CORE = 4  # for work that mostly waits, as on slow storage


@dataclass(frozen=True)
class Load:
    """One stage over one interval."""

    workers: int
    busy_workers: float
    busy_cores: float
    blocked_share: float
    wait_share: float  # the consumer's
    may_wait: bool = True  # false where its time off the CPU is known to be for lack of a core


def choose_workers(load: Load, cores: int) -> int:
    if load.wait_share > _WAITING:
        if load.workers < cores and load.busy_workers > 0.5 * load.workers:
            return min(cores, 2 * load.workers)
        mostly_waits = load.may_wait and load.busy_cores < min(0.25 * load.busy_workers, 0.5 * cores)
        if mostly_waits and load.busy_workers > 0.8 * load.workers:
            return min(_WORKERS_PER_CORE * cores, 2 * load.workers)
    elif load.blocked_share > 0.2:
        needed = max(1, math.ceil(_HEADROOM * load.busy_workers))
        return max(min(needed, load.workers), (load.workers + 1) // 2)
    return load.workers


async def tune(segments: list[Segment], run: RunContext) -> None:
    tuned = [(segment, head) for segment in segments if isinstance(head := segment.head, WorkerStep) and head.tuned]
    if not tuned:
        return
    # Each time that fewer workers turn out too few, that number is not tried again for longer.
    hold = dict.fromkeys((call for _, call in tuned), (0, 1))
    before = run.counters.read()
    while True:
        await anyio.sleep(_INTERVAL_S)
        now = run.counters.read()
        window = now.since(before)
        if window.items < 2:  # too little has happened to judge by
            continue
        before = now
        for segment, call in tuned:
            load = _load(window, call)
            workers = choose_workers(load, call.backend.default_workers())
            remaining, next_hold = hold[call]
            if workers > load.workers:
                hold[call] = 4 * next_hold, 4 * next_hold
            elif remaining:
                hold[call], workers = (remaining - 1, next_hold), load.workers
            if workers != load.workers:
                call.pool.limit = workers
                segment.clock.resize(workers)
                call.pool.dispatch()
            # Both waiting and blocked means bursts, which a deeper queue evens out.
            if run.settings.prefetch is None and load.wait_share > _WAITING and load.blocked_share > 0.1:
                segments[-1].output.capacity = min(_MAX_PREFETCH, segments[-1].output.capacity + 1)


def _load(window: Stats, call: WorkerStep) -> Load:
    stages = [window[stage.name] for stage in call.stages]
    return Load(
        workers=call.pool.limit,
        busy_workers=sum(stage.busy_s for stage in stages) / window.elapsed_s,
        busy_cores=stages[0].cpu_s / window.elapsed_s,
        blocked_share=stages[0].blocked_s / window.elapsed_s,
        wait_share=window.wait_share,
        may_wait=call.work.runs_user_code or waits_for_storage(stages[0], window),
    )
