"""What is wrong at the cameras, when the stages after them keep up."""

import functools

from streamflow.engine.context import StageContext
from streamflow.engine.stats import evidence
from streamflow.engine.stats.advice import AT_CAMERAS, Advice, Cause, give
from streamflow.engine.stats.cameras import camera_fault
from streamflow.engine.stats.figures import PipelineFigures, StageStats
from streamflow.sources.live.camera_set import CameraSet
from streamflow.system import usable_cores

_BURST_BUFFER = 64
_HICCUP = 15  # frames, which one stall of the machine may cost
_MOST_THREADS = 4


def offer_camera_advice(context: StageContext, cameras: CameraSet, *, capacity: int, under_way: int = 0) -> None:
    for stage in (context.counters, *context.fused):
        stage.executor, stage.role, stage.lanes = "thread", "arrivals", 1
    threads = max((camera.settings.stream.threads for camera in cameras.cameras()), default=1)
    context.counters.advice = functools.partial(_advise, capacity, under_way, threads)


def _advise(capacity: int, under_way: int, threads: int, stage: StageStats, stats: PipelineFigures) -> Advice | None:
    if not stats.sources:
        return None
    in_cameras, spare = [each for each in stats.stages if each.role == "arrivals"], evidence.spare_cores(stats)
    overworked = evidence.falls_behind(stats) and evidence.load(in_cameras, stats) > evidence.SATURATED
    for cause in AT_CAMERAS if stats.running and not overworked else ():
        if names := tuple(name for name, figures in stats.sources.items() if camera_fault(figures) is cause):
            return Advice(cause, stage.name, cameras=names)
    if overworked:
        cores_each = usable_cores() // len(stats.sources)
        if threads < min(cores_each, _MOST_THREADS) and spare > 0.5:
            wanted = min(cores_each + 1, _MOST_THREADS)  # one more than the cores, since frames wait for each other
            return Advice(Cause.DECODING, stage.name, (give(stage.name, threads=wanted),))
        return Advice(Cause.CORES, stage.name)
    if evidence.lost_share(stats) > evidence.NEGLIGIBLE_LOSS and stage.drops > _HICCUP:
        later_s = sum(each.busy_s for each in stats.stages if each.role != "arrivals")
        if under_way and later_s / stats.elapsed_s + 1 - stats.wait_share > 0.6 * under_way:
            return Advice(Cause.IN_TURNS, stage.name, (give(stage.name, under_way=2 * under_way),))
        if spare < 0.1 * usable_cores():
            return Advice(Cause.CORES, stage.name)
        more_room = give(stage.name, when_full="drop_oldest", buffer=max(_BURST_BUFFER, 4 * capacity))
        return Advice(Cause.BURSTS, stage.name, (more_room,))
    return None
