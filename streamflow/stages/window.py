"""`window`: sliding clips for each camera, slot or video."""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamflow.engine.envelope import HOLE, VALUE, Envelope, Lane
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Plan, Stage
from streamflow.engine.runtime.steps import Operator
from streamflow.engine.runtime.worker_step import Call
from streamflow.engine.stats.counters import StageCounters
from streamflow.engine.workers.work import Task, Work
from streamflow.errors import UsageError, check_count
from streamflow.items import ORIGINAL, Clip
from streamflow.stages.batch.collate import stack
from streamflow.stages.decode.work import DecodeWork
from streamflow.stages.pixels.work import PixelWork

Row = tuple[Clip, int]  # one frame


def window(frames: int, step: int = 1, *, name: str | None = None) -> Pipeline:
    """Give the last `frames` frames of each camera, slot or video as one clip, after every `step` new ones.

    A window never spans two videos or connections. A slow consumer of `live` misses whole windows, never frames of one.
    """
    return Pipeline(Window(check_count("frames", frames), check_count("step", step), name))


@dataclass(eq=False)
class Window(Stage):
    kind = "window"

    frames: int
    step: int
    name: str | None

    def compile(self, plan: Plan) -> None:
        if plan.batched or plan.serving:
            raise plan.refuse("it goes before batch(), and needs a source")
        if plan.notes.setdefault("window", plan.counters.name) != plan.counters.name:
            raise plan.refuse("there is a window() before it already")
        if "make windows" in plan.notes and all(map(_only_converts, plan.steps[1:])):
            plan.notes["make windows"](self.frames, self.step, plan.counters)
        else:
            _check_consecutive(plan)
            plan.add(_Slide(plan.counters, self.frames, self.step))
            plan.add(Call(plan, _Join()))
            plan.lose_count(f"{plan.counters.name!r} regroups frames")
            plan.unresumable = plan.unresumable or f"{plan.counters.name!r} remembers earlier frames"
            plan.slots, plan.has_holes = None, False
        plan.shape = plan.shape and (self.frames, *plan.shape[1:])


def _only_converts(step: object) -> bool:
    """Such a step does the same to a window as to its frames, so the window can be made before it."""
    return isinstance(step, Call) and isinstance(step.work, DecodeWork | PixelWork)


def _check_consecutive(plan: Plan) -> None:
    if plan.on_demand:
        raise plan.refuse(
            "live() drops frames before your own stages, which would leave gaps in a window. "
            'Put window() before those stages, or give live() when_full="block"'
        )
    plan.need_decoded()
    if plan.unordered:
        raise plan.refuse(f"it needs clips in order, but {plan.unordered}")
    if plan.ranks > 1:
        raise plan.refuse("ranks would get different numbers of windows. Use clips(frames=, step=)")
    clips = plan.identity.get("clips")
    if clips and (not plan.reads_in_runs or clips["step"] != clips["frames"] * clips["stride"]):
        raise plan.refuse("these clips don't follow each other. Use clips(frames=, step=), which slides by itself")


class _Recent:
    """The last frames of one unbroken run."""

    def __init__(self, run: tuple[Lane | None, str], frames: int) -> None:
        self.run = run
        self.rows: deque[Row] = deque(maxlen=frames)
        self.to_go = frames
        self.first = True


@dataclass(repr=False)
class _Rows:
    rows: Sequence[Row]
    first: bool

    def __repr__(self) -> str:
        return f"a window of {self.rows[0][0].path}"


class _Slide(Operator):
    """Picks the frames of each window. A worker copies them."""

    def __init__(self, stage: StageCounters, frames: int, step: int) -> None:
        super().__init__(None)
        self._blamed = stage
        self._frames = frames
        self._step = step
        self._recent: dict[Hashable, _Recent] = {}

    def push(self, chunk: list[Envelope]) -> list[Envelope]:
        passed = []
        for envelope in chunk:
            key = envelope.lane.name if envelope.lane else None
            if envelope.kind is HOLE:
                self._recent.pop(key, None)
            elif envelope.kind is not VALUE:
                passed.append(envelope)
            elif isinstance(envelope.value, Clip):
                passed += self._add(key, envelope)
            else:
                self._blamed.errors += 1
                error = UsageError(f"window() takes clips, not a {type(envelope.value).__name__}")
                passed.append(envelope.fail(error, self._blamed.name))
        return passed

    def _add(self, key: Hashable, envelope: Envelope) -> list[Envelope]:
        clip, windows = envelope.value, []
        recent, run = self._recent.get(key), (envelope.lane, clip.path)
        if recent is None or clip.first or recent.run != run:
            recent = self._recent[key] = _Recent(run, self._frames)
        for row in np.flatnonzero(np.asarray(clip.valid)).tolist():
            recent.rows.append((clip, row))
            recent.to_go -= 1
            if not recent.to_go:
                made = Envelope(_Rows(list(recent.rows), recent.first), 0, envelope.arrival)
                made.start, made.end, made.lane, made.seed = envelope.start, envelope.end, envelope.lane, envelope.seed
                made.nbytes = envelope.nbytes // len(clip.valid) * self._frames
                recent.to_go, recent.first = self._step, False
                windows.append(made)
        return windows


class _Join(Work):
    label = "joining a window"

    def run(self, task: Task) -> Clip:
        rows: Sequence[Row] = task.value.rows
        last = rows[-1][0]
        fields: dict[str, Any] = {
            field: stack([getattr(clip, field)[row] for clip, row in rows])
            for field in ("frames", "times", "indices", "valid")
        }
        extras = dict(last.extras)
        if ORIGINAL in extras:
            extras[ORIGINAL] = stack([clip.extras[ORIGINAL][row] for clip, row in rows])
        return last.replace(**fields, first=task.value.first, extras=extras)
