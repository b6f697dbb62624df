"""What a stage with the user's function or model can be told, when it is the bottleneck."""

import functools

from streamflow.engine.context import StageContext
from streamflow.engine.stats.figures import PipelineFigures, StageStats, duration
from streamflow.engine.stats.findings import Cause, Finding
from streamflow.engine.stats.remedies import WorkerAdvice, is_importable

_LARGE_BATCH = 16
_BATCH_STEP = 4


def offer_function_advice(context: StageContext, fn: object, *, ordered: bool, by_lane: bool = False) -> None:
    """With `by_lane`, it takes one item at a time of each camera or slot."""
    spec = context.input
    context.counters.lanes = (spec.slots or 1) if by_lane else None
    context.counters.advice = WorkerAdvice(
        stays_here="Its items lie on a GPU, which other processes can't reach." if spec.scope else "",
        importable=is_importable(fn),
        may_reorder=ordered and not (by_lane or spec.slots or spec.serving or spec.on_demand),
    )


def offer_model_advice(context: StageContext) -> None:
    spec = context.input
    size = spec.batch.size if spec.batch and not spec.slots else None
    context.counters.advice = functools.partial(_advise_on_model, size, spec.scope is not None)


def _advise_on_model(batch_size: int | None, on_gpu: bool, stage: StageStats, stats: PipelineFigures) -> Finding:
    reason = f"The model is the ceiling: it takes {duration(stage.latency.mean_s)} a call, and one call at a time."
    # On the CPU a call's cost goes with its rows. A device that is waited for does a few more for next to nothing.
    waits = on_gpu or stage.cpu_s < 0.3 * stage.busy_s
    full = batch_size and stats.stages[0].items >= 0.8 * batch_size * stage.items
    if waits and full and batch_size and batch_size < _LARGE_BATCH:
        step = f"If its device has room for more rows, give batch() size={_BATCH_STEP * batch_size}."
        return Finding(Cause.MODEL, reason, (step,))
    return Finding(Cause.MODEL, f"{reason} Only a smaller model, smaller frames or a faster device will help.")
