"""What is wrong at the cameras, when the stages after them keep up."""

import functools

from streamflow.engine.context import StageContext
from streamflow.engine.stats import evidence
from streamflow.engine.stats.figures import PipelineFigures, StageStats
from streamflow.engine.stats.findings import Cause, Finding
from streamflow.sources.live.camera_set import CameraSet
from streamflow.system import usable_cores

_BURST_BUFFER = 64
_HICCUP = 15  # frames, which one stall of the machine may cost
_MOST_THREADS = 4
_NAMED = 5


def offer_camera_advice(context: StageContext, cameras: CameraSet, *, capacity: int) -> None:
    for stage in (context.counters, *context.fused):
        stage.executor, stage.role, stage.lanes = "thread", "arrivals", 1
    threads = max((camera.settings.stream.threads for camera in cameras.cameras()), default=1)
    context.counters.advice = functools.partial(_advise, capacity, threads)


def _advise(capacity: int, threads: int, stage: StageStats, stats: PipelineFigures) -> Finding | None:
    if not stats.sources:
        return None
    down = [repr(name) for name, figures in stats.sources.items() if not figures["up"] and not figures.get("ended")]
    if down and stats.running:
        names = ", ".join(down[:_NAMED]) + f" and {len(down) - _NAMED} more" * (len(down) > _NAMED)
        return Finding(Cause.CAMERA_DOWN, f"No frames come from {names}: status() says why.")
    in_cameras, spare = [each for each in stats.stages if each.role == "arrivals"], evidence.spare_cores(stats)
    if evidence.falls_behind(stats) and evidence.load(in_cameras, stats) > evidence.SATURATED:
        reason = "The cameras' frames come faster than they are decoded."
        cores_each = usable_cores() // len(stats.sources)
        if threads < min(cores_each, _MOST_THREADS) and spare > 0.5:
            wanted = min(cores_each + 1, _MOST_THREADS)  # one more than the cores, since frames wait for each other
            return Finding(Cause.DECODING, reason, (f"Give {stage.name!r} threads={wanted}.",))
        return Finding(Cause.CORES, f"{reason} Only smaller streams, fewer cameras or more cores will help.")
    if evidence.lost_share(stats) > evidence.NEGLIGIBLE_LOSS and stage.drops > _HICCUP:
        if spare < 0.1 * usable_cores():
            return Finding(Cause.CORES, "Frames wait for a core. Only less work or more cores will help.")
        step = f'Give {stage.name!r} when_full="drop_oldest" and buffer={max(_BURST_BUFFER, 4 * capacity)}.'
        return Finding(Cause.BURSTS, "The stages have time to spare, but frames come in bursts.", (step,))
    return None
