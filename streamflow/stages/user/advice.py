"""What a stage with the user's function or model can be told, when it is the bottleneck."""

import functools

from streamflow.engine.context import StageContext
from streamflow.engine.stats.advice import Advice, Cause, give
from streamflow.engine.stats.figures import PipelineFigures, StageStats
from streamflow.engine.stats.remedies import WorkerAdvice, is_importable

_LARGE_BATCH = 16
_BATCH_STEP = 4


def offer_function_advice(context: StageContext, fn: object, *, by_lane: bool = False) -> None:
    """With `by_lane`, it takes one item at a time of each camera or slot."""
    spec = context.input
    context.counters.lanes = (spec.slots or 1) if by_lane else None
    context.counters.advice = WorkerAdvice(stays_here=spec.scope is not None, importable=is_importable(fn))


def offer_model_advice(context: StageContext) -> None:
    spec = context.input
    size = spec.batch.size if spec.batch and not spec.slots else None
    context.counters.advice = functools.partial(_advise_on_model, size, spec.scope is not None)


def _advise_on_model(batch_size: int | None, on_gpu: bool, stage: StageStats, stats: PipelineFigures) -> Advice:
    # On the CPU a call's cost goes with its rows. A device that is waited for does a few more for next to nothing.
    waits = on_gpu or stage.cpu_s < 0.3 * stage.busy_s
    batches = [each.name for each in stats.stages[: stats.stages.index(stage)] if each.kind == "batch"]
    full = batch_size and stats.stages[0].items >= 0.8 * batch_size * stage.items
    if waits and batches and full and batch_size and batch_size < _LARGE_BATCH:
        return Advice(Cause.MODEL, stage.name, (give(batches[-1], size=_BATCH_STEP * batch_size),))
    return Advice(Cause.MODEL, stage.name)
