"""`window`: sliding clips for each camera, slot or video."""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import HOLE, LANE_END, VALUE, Envelope, Lane
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.steps import Operator, Step
from streamflow.engine.runtime.worker_step import WorkerStep
from streamflow.engine.spec import Spec
from streamflow.engine.stats.counters import StageCounters
from streamflow.engine.workers.work import Task, Work
from streamflow.errors import UsageError, check_count
from streamflow.items import AUDIO, AUDIO_VALID, ORIGINAL, Clip
from streamflow.stages.batch.collate import stack

Row = tuple[Clip, int]  # one frame


def window(frames: int, step: int = 1, *, name: str | None = None) -> Pipeline:
    """Give the last `frames` frames of each camera, slot or video as one clip, after every `step` new ones.

    A window never spans two videos or connections. A slow consumer of `live` misses whole windows, never frames of one.
    It follows `live`, `streams` or unshuffled sequential `clips`. With a `live` that drops frames, only `decode` and
    pixel stages may come before it. Windows leave padding out, and start anew after a clip that was skipped or
    filtered out. The pipeline then has no `len`, no state and one rank: for files, `clips(frames=, step=)` gives
    overlapping clips without those limits.

    Args:
        frames: The number of frames in a window.
        step: The number of new frames from one window to the next.
        name: The name in stats and errors.
    """
    return Pipeline(Window(check_count("frames", frames), check_count("step", step), name=name))


@dataclass(frozen=True, eq=False)
class Window(Stage):
    kind = "window"

    frames: int
    step: int

    def describe(self, spec: Spec) -> Spec:
        if spec.batch or spec.serving:
            raise self.refuse("it goes before batch(), and needs a source")
        if spec.unordered:
            raise self.refuse(f"it needs clips in order, but {spec.unordered}")
        if spec.ranks > 1:
            raise self.refuse("ranks would get different numbers of windows. Use clips(frames=, step=)")
        if spec.gaps:
            raise self.refuse(spec.gaps)
        return spec.but(
            shape=spec.shape and (self.frames, *spec.shape[1:]),
            count=None,
            uncounted=f"{self.title!r} regroups frames" if spec.count else spec.uncounted,
            slots=None,
            gaps="there is a window() before it already",
            unresumable=spec.unresumable or f"{self.title!r} remembers earlier frames",
            holes=False,
        )

    def build(self, context: StageContext) -> list[Step]:
        return [_Slide(context.counters, self.frames, self.step), WorkerStep(context, _Join())]


class _Recent:
    """The last frames of one unbroken run."""

    def __init__(self, run: tuple[Lane | None, str], frames: int) -> None:
        self.run = run
        self.rows: deque[Row] = deque(maxlen=frames)
        self.to_go = frames
        self.first = True
        self.turn = 0  # of its last clip

    def goes_on_in(self, envelope: Envelope) -> bool:
        """Return whether this clip follows the last, with nothing of the video left out between them."""
        clip = envelope.value
        if clip.first or self.run != (envelope.sample.lane, clip.path):
            return False
        # What a filter has dropped in between may have been of another video, or no clip at all.
        last, row = self.rows[-1] if self.rows else (clip, 0)
        return _turn(envelope) - self.turn <= 1 or bool(clip.indices[0] == last.indices[row] + 1)


def _turn(envelope: Envelope) -> int:
    return envelope.position if envelope.sample.turn is None else envelope.sample.turn


@dataclass(repr=False)
class _WindowFrames:
    rows: Sequence[Row]
    first: bool
    last: bool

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
            lane = envelope.sample.lane
            key = lane.name if lane else None
            if envelope.kind is HOLE:
                self._recent.pop(key, None)
            elif envelope.kind is not VALUE:
                if envelope.kind is LANE_END and key in self._recent and self._recent[key].run[0] is lane:
                    del self._recent[key]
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
        recent = self._recent.get(key)
        if recent is None or not recent.goes_on_in(envelope):
            recent = self._recent[key] = _Recent((envelope.sample.lane, clip.path), self._frames)
        recent.turn = _turn(envelope)
        rows = np.flatnonzero(np.asarray(clip.valid)).tolist()
        for at, row in enumerate(rows):
            recent.rows.append((clip, row))
            recent.to_go -= 1
            if not recent.to_go:
                last = clip.last and at + self._step >= len(rows)
                frames = _WindowFrames(list(recent.rows), recent.first, last)
                made = Envelope(frames, 0, envelope.arrival, envelope.sample._replace(row=None, affinity=None))
                made.start, made.end = envelope.start, envelope.end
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
        if AUDIO in extras and AUDIO_VALID in extras:
            raise UsageError("window() regroups frames, and not their sound. Use clips(frames=, step=), which slides")
        for key in extras.keys() & {ORIGINAL, *last.pathways}:
            extras[key] = stack([clip.extras[key][row] for clip, row in rows])
        return last.replace(**fields, first=task.value.first, last=task.value.last, extras=extras)
